"""The leading eigenpairs of any square matrix."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._api.options import (
    advice_for,
    as_inverse,
    check_choice,
    checked_sigma,
    make_settings,
    square_operator,
    start_from_columns,
    target_for,
    with_structure,
)
from jaxdecomp._backend import constant, xp
from jaxdecomp._failure import ConvergenceError, enforce, make_info
from jaxdecomp._jax.dispatch import dispatched
from jaxdecomp._jax.rules import deferred
from jaxdecomp._jax.transforms import over_batch
from jaxdecomp._jax.vanishing import vanishing
from jaxdecomp._linalg.general import refuse_tpu
from jaxdecomp._linalg.products import column_norms, inner, matmul
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.congruent import congruent
from jaxdecomp._operators.convert import as_operator
from jaxdecomp._operators.outline import Outline
from jaxdecomp._problems.general import General
from jaxdecomp._problems.records import Settings, Target, Which
from jaxdecomp._results import EighResult, EigResult, SVDResult
from jaxdecomp._solvers.plan import Plan, factors_for
from jaxdecomp._solvers.plan_eig import choose_for_eig, solve_eig
from jaxdecomp._solvers.sylvester import solve_bordered
from jaxdecomp._subspace.oblique import diagonalized
from jaxdecomp._subspace.signs import phases


def eig(
    a: Any,
    k: int | None = None,
    *,
    b: Any = None,
    sigma: ArrayLike | None = None,
    solve: Any = None,
    which: Which | None = None,
    method: str = "auto",
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    key: Array | None = None,
    init: Any = None,
    strict: bool | Array = True,
) -> EigResult:
    """k eigenpairs of any square matrix: the leading ones, or those near a shift.

    Args:
        a: an array or sparse matrix of shape `(..., n, n)`, or an `Operator`.
        k: how many pairs, from 1 to n. `None` means all.
        b: solve A v = λ B v. It is anything that `a` may be, and is factored. With `sigma` it may
            be singular.
        sigma: find the k values nearest this real or complex number, the nearest first, by a
            factorisation of A − σB. It may be traced, and may be exactly an eigenvalue.
        solve: (A − σB)⁻¹, or with no `sigma` B⁻¹, in place of the factorisation: a matrix, an
            `Operator` or a function of one vector. An operator needs it.
        which: without `sigma`: `"magnitude"` (the default), or `"largest"` or `"smallest"` by the
            real part. Of a conjugate pair, the positive imaginary part comes first.
        method: `"auto"`, `"arnoldi"` or `"dense"`.
        tol: as in `eigh`. So are `max_iter`, `key`, `init` and `strict`.

    Returns:
        An `EigResult`: complex `eigenvalues`, `(..., k)`, and `eigenvectors`, `(..., n, k)`.

    Raises:
        ValueError: `a` is not finite. Traced, that batch member is NaN instead.
        ConvergenceError: `tol` was not reached, or a value is so ill-conditioned that it may have
            no right digit. Traced, that batch member is NaN instead.

    >>> w, V = jd.eig(jnp.array([[0.0, -2.0, 0.0], [2.0, 0.0, 0.0], [0.0, 0.0, 1.0]]), 2)
    >>> w.imag.round().tolist(), V.shape
    ([2.0, -2.0], (3, 2))
    >>> jd.eig(jnp.diag(jnp.array([1j, 2j, 3j])), 1, sigma=1 + 2j).eigenvalues.tolist()
    [2j]
    """
    refuse_tpu()
    operator, mass = square_operator(a), None if b is None else as_operator(b)
    target = target_for(k, which, sigma, operator.shape, "magnitude")
    check_choice("method", method, ("auto", "arnoldi", "dense"))
    if isinstance(init, SVDResult):
        raise TypeError("init must be a result of eig, or its eigenvectors")
    start = init.eigenvectors if isinstance(init, EigResult | EighResult) else init
    outline, factors = Outline.of(operator).joined(mass, "b"), None
    dtype = outline.dtype
    if sigma is not None:
        sigma = checked_sigma(sigma, operator, dtype, is_real=False)
        dtype = np.promote_types(dtype, sigma.dtype)
    inverse = as_inverse(solve, "solve", with_structure(operator, mass), dtype)
    if sigma is not None or mass is not None:
        outline, factors = outline.fitting(inverse, "solve"), factors_for(operator, mass, inverse)
    elif solve is not None:
        raise ValueError("solve goes with sigma or b")
    settings = make_settings(operator, tol, max_iter, key, dtype)
    plan = choose_for_eig(outline, target.k, method, factors, mass is not None)
    try:
        found = _eig(
            (operator, mass, inverse),
            sigma,
            start,
            settings,
            target=target,
            outline=outline,
            plan=plan,
        )
        return enforce(found, strict, advice_for(sigma, mass))
    except ConvergenceError as error:
        worst = float(np.fmax.reduce(jax.device_get(error.result.conditions), axis=None))
        if not worst > 1e3 or (mass is not None and np.isinf(worst)):
            raise
        raise ConvergenceError(
            f"a value has a condition number of {worst:.1e}, so it may have no right digit. "
            "Use float64, make the matrix more nearly normal by scaling its rows and columns, or "
            "pass strict=False to take the best effort, which this error holds as .result"
            + advice_for(sigma, mass),
            error.result,
        ) from None


def _normalised(vectors: Array, reference: Array | None) -> Array:
    vectors = vectors / column_norms(vectors)
    return vectors * phases(vectors, reference)


@dispatched
def _eig(
    operators: tuple[Any, ...],  # A, B and the solve; the last two may be None
    sigma: Array | None,
    columns: Any,
    settings: Settings,
    *,
    target: Target,
    outline: Outline,
    plan: Plan,
) -> EigResult:
    def posed(operator: Operator, start: Array | None) -> General:
        if operator.dtype != outline.dtype:
            operator = congruent(
                operator, xp.ones(operator.shape[0], settings.tol.dtype), outline.dtype
            )
        return General.pose(
            operator, target, settings, start, plan.first == "dense" and plan.factors != "sparse"
        )

    def member(batched: tuple[Any, ...], start: Array | None) -> EigResult:
        a, b, inverse = (own or shared for own, shared in zip(batched, operators, strict=True))
        problem = posed(a, start).completed(b and posed(b, None), *constant((sigma, inverse)))
        pairs, validation = deferred(partial(solve_eig, plan), problem), problem.validation
        basis, core = problem.invariant(pairs, partial(solve_bordered, plan))
        vectors, fixed = pairs.vectors
        values, turn = diagonalized(core, (pairs.values, inner(fixed, vectors)), pairs.errors)
        # The solver's own vectors keep their small entries, which the basis would round away.
        vectors = _normalised(vectors, start) + vanishing(_normalised(matmul(basis, turn), start))
        info = make_info(
            validation.status,
            pairs.converged,
            pairs.residuals * validation.scale,
            pairs.matvecs + validation.matvecs,
        )
        assert pairs.conditions is not None
        unit, vectors = constant(problem.value_unit), model.unflatten(vectors, 1)
        return EigResult(
            values * unit, vectors, pairs.conditions, pairs.errors * unit, basis, core * unit, info
        )

    model, wide = with_structure(*operators[:2]), np.promote_types(outline.dtype, np.complex64)
    start = start_from_columns(model, columns, target.k, outline._replace(dtype=wide))
    batched = tuple(x if x and x.batch_shape else None for x in operators)
    return over_batch(member, outline.batch_shape)(batched, start)
