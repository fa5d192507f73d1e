"""Eigenpairs of Hermitian matrices and operators."""

import dataclasses
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._api.options import (
    advice_for,
    as_inverse,
    check_method,
    checked_sigma,
    is_warm,
    make_settings,
    start_from_columns,
    target_for,
    with_structure,
)
from jaxdecomp._backend import constant, xp
from jaxdecomp._failure import enforce
from jaxdecomp._jax.dispatch import dispatched
from jaxdecomp._jax.transforms import over_batch
from jaxdecomp._operators.congruent import congruent
from jaxdecomp._operators.convert import as_operator
from jaxdecomp._operators.outline import Outline
from jaxdecomp._pipeline import decompose, reads_entries
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.pencil import Pencil
from jaxdecomp._problems.records import Settings, Target, Which
from jaxdecomp._results import EighResult, SVDResult
from jaxdecomp._solvers.plan import Plan, choose, choose_near, factors_for

Operators = tuple[Any, ...]  # A, B, and the preconditioner or the solve; the last two may be None


def eigh(
    a: Any,
    k: int | None = None,
    *,
    b: Any = None,
    sigma: ArrayLike | None = None,
    solve: Any = None,
    preconditioner: Any = None,
    which: Which | None = None,
    method: str = "auto",
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    key: Array | None = None,
    init: Any = None,
    strict: bool | Array = True,
) -> EighResult:
    """k eigenpairs of a Hermitian matrix, at one end or near a shift, with all their copies.

    Args:
        a: an array or sparse matrix of shape `(..., n, n)`, or an `Operator`. A matrix within 1%
            of Hermitian stands for its Hermitian part.
        k: how many pairs, from 1 to n. `None` means all.
        b: solve A v = λ B v, with Vᴴ B V = I. It is positive definite, and anything that `a` may
            be. Either may lack the other's batch axes. With `sigma` it may be singular.
        sigma: find the k values nearest this real number, the nearest first, by a factorisation of
            A − σB. It may be traced, and may be exactly an eigenvalue.
        solve: (A − σB)⁻¹, in place of that factorisation, in any form that a preconditioner may
            have. An operator needs it.
        preconditioner: an approximate A⁻¹, to reach the smallest values sooner: a matrix, an
            `Operator` or a function of one vector. It changes the time, never the answer.
        which: without `sigma`: `"largest"` (the default, descending), `"smallest"` (ascending) or
            `"magnitude"`.
        method: `"auto"`, `"lanczos"` or `"dense"`.
        tol: the residual to reach, relative to each value. By default 1e-5 in single and 1e-10
            in double precision.
        max_iter: the most restart cycles to run; 1000 by default.
        key: a PRNG key for the start vectors. `None` means a fixed one.
        init: an earlier result, or its `eigenvectors`, to start from and to align signs with.
        strict: if false, return the best effort instead of failing to converge.

    Returns:
        An `EighResult`: `eigenvalues` of shape `(..., k)` and `eigenvectors` of `(..., n, k)`.

    Raises:
        ValueError: `a` is not finite or not Hermitian, or `b` is not positive definite. Traced,
            that batch member is NaN instead.
        ConvergenceError: `tol` was not reached. Traced, that batch member is NaN instead.

    >>> a = jnp.diag(jnp.array([-10.0, 8.0, -6.0, 4.0]))
    >>> w, V = jd.eigh(a, 2, which="magnitude")
    >>> w.tolist(), V.shape
    ([-10.0, 8.0], (4, 2))
    >>> jd.eigh(a, 1, b=2 * jnp.eye(4)).eigenvalues.round().tolist()
    [4.0]
    >>> jd.eigh(a, 2, sigma=5).eigenvalues.tolist()
    [4.0, 8.0]
    """
    operator, mass = as_operator(a), None if b is None else as_operator(b)
    if operator.shape[0] != operator.shape[1]:
        raise ValueError(f"eigh needs a square matrix, but got {operator.shape}; use svd")
    target = target_for(k, which, sigma, operator.shape, "largest")
    check_method(method, hermitian=True)
    if isinstance(init, SVDResult):
        raise TypeError("init must be a result of eigh, or its eigenvectors")
    if (preconditioner if sigma is not None else solve) is not None:
        raise ValueError("solve goes with sigma, and preconditioner without it")
    name, given = ("preconditioner", preconditioner) if sigma is None else ("solve", solve)
    outline = Outline.of(operator).joined(mass, "b")
    inverse = as_inverse(given, name, with_structure(operator, mass), outline.dtype)
    outline = outline.fitting(inverse, name)
    start = init.eigenvectors if isinstance(init, EighResult) else init
    settings = make_settings(operator, tol, max_iter, key, outline.dtype)
    if sigma is None:
        plan = choose(
            Hermitian if mass is None else Pencil,
            outline,
            target,
            method,
            warm=is_warm(init, max_iter, strict),
            preconditioned=inverse is not None,
            is_sparse=operator.storage == (mass or operator).storage == "sparse",
        )
    else:
        sigma = checked_sigma(sigma, operator, outline.dtype, is_real=True)
        factors = factors_for(operator, mass, inverse)
        plan = choose_near(outline, target.k, method, factors, mass is not None)
    found = _eigh(
        (operator, mass, inverse), sigma, start, settings, target=target, outline=outline, plan=plan
    )
    return enforce(found, strict, "" if sigma is None else advice_for(sigma, mass))


@dispatched
def _eigh(
    operators: Operators,
    sigma: Array | None,
    columns: Any,
    settings: Settings,
    *,
    target: Target,
    outline: Outline,
    plan: Plan,
) -> EighResult:
    def member(batched: Operators, start: Array | None) -> EighResult:
        a, b, inverse = (own or shared for own, shared in zip(batched, operators, strict=True))
        inverse, by_entries = constant(inverse), reads_entries(outline, plan, hermitian=True)
        preconditioner = inverse if sigma is None else None
        problem: Hermitian
        if b is not None:
            # Beside a factorisation, a look at every entry costs little.
            factored = plan.first not in ("davidson", "inverse")
            problem = Pencil.of(
                (a, b, preconditioner), target, settings, start, by_entries or factored, factored
            )
        else:
            problem = Hermitian.pose(a, target, settings, start, by_entries, shifts=sigma is None)
            if preconditioner is not None:
                inverse = congruent(inverse, xp.ones(a.shape[0], settings.tol.dtype), a.dtype)
                problem = dataclasses.replace(problem, preconditioner=inverse.prepared(False))
        if sigma is not None:
            problem = problem.near(constant(sigma), inverse)
        return EighResult.of(*decompose(problem, plan), model, start)

    model = with_structure(*operators[:2])
    start = start_from_columns(model, columns, target.k, outline)
    batched = tuple(x if x and x.batch_shape else None for x in operators)
    return over_batch(member, outline.batch_shape)(batched, start)
