"""The leading eigenpairs of any square matrix."""

from functools import partial
from typing import Any, get_args

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._api.options import (
    check_choice,
    check_k,
    make_settings,
    square_operator,
    start_from_columns,
)
from jaxdecomp._failure import ConvergenceError, enforce, make_info
from jaxdecomp._jax.dispatch import dispatched
from jaxdecomp._jax.rules import deferred
from jaxdecomp._jax.transforms import over_batch
from jaxdecomp._jax.vanishing import vanishing
from jaxdecomp._linalg.general import refuse_tpu
from jaxdecomp._linalg.products import column_norms, inner, matmul
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.outline import Outline
from jaxdecomp._problems.base import Settings, Target, Which
from jaxdecomp._problems.general import General
from jaxdecomp._results import EighResult, EigResult, SVDResult
from jaxdecomp._solvers.plan import Plan
from jaxdecomp._solvers.plan_eig import choose_for_eig, solve_eig
from jaxdecomp._solvers.sylvester import solve_sylvester
from jaxdecomp._subspace.oblique import diagonalized
from jaxdecomp._subspace.signs import phases


def eig(
    a: Any,
    k: int | None = None,
    *,
    which: Which = "magnitude",
    method: str = "auto",
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    key: Array | None = None,
    init: Any = None,
    strict: bool | Array = True,
) -> EigResult:
    """The k leading eigenpairs of a square matrix that need not be Hermitian.

    Args:
        a: an array or sparse matrix of shape `(..., n, n)`, or an `Operator`.
        k: how many pairs, from 1 to n. `None` means all.
        which: `"magnitude"`, or `"largest"` or `"smallest"` by the real part. Of a conjugate pair,
            the positive imaginary part comes first.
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
    """
    refuse_tpu()
    operator = square_operator(a)
    check_choice("which", which, get_args(Which))
    check_choice("method", method, ("auto", "arnoldi", "dense"))
    if isinstance(init, SVDResult):
        raise TypeError("init must be a result of eig, or its eigenvectors")
    start = init.eigenvectors if isinstance(init, EigResult | EighResult) else init
    target, settings = (
        Target(check_k(k, operator.shape), which),
        make_settings(operator, tol, max_iter, key),
    )
    plan = choose_for_eig(operator, target.k, method)
    try:
        return enforce(_eig(operator, start, settings, target=target, plan=plan), strict)
    except ConvergenceError as error:
        worst = float(np.fmax.reduce(jax.device_get(error.result.conditions), axis=None))
        if not worst > 1e3:
            raise
        raise ConvergenceError(
            f"a value has a condition number of {worst:.1e}, so it may have no right digit. "
            "Use float64, make the matrix more nearly normal by scaling its rows and columns, or "
            "pass strict=False to take the best effort, which this error holds as .result",
            error.result,
        ) from None


def _normalised(vectors: Array, reference: Array | None) -> Array:
    vectors = vectors / column_norms(vectors)
    return vectors * phases(vectors, reference)


@dispatched
def _eig(
    operator: Operator, columns: Any, settings: Settings, *, target: Target, plan: Plan
) -> EigResult:
    def member(operator: Operator, start: Array | None) -> EigResult:
        problem = General.pose(operator, target, settings, start, plan.first == "dense")
        pairs, validation = deferred(partial(solve_eig, plan), problem), problem.validation
        basis, core = problem.invariant(pairs, partial(solve_sylvester, plan))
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
        return EigResult(
            values * validation.scale,
            operator.unflatten(vectors, 1),
            pairs.conditions,
            pairs.errors * validation.scale,
            basis,
            core * validation.scale,
            info,
        )

    outline = Outline.of(operator)._replace(dtype=np.promote_types(operator.dtype, np.complex64))
    return over_batch(member, operator.batch_shape)(
        operator, start_from_columns(operator, columns, target.k, outline)
    )
