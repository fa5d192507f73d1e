"""Eigenpairs of Hermitian matrices and operators."""

from functools import partial
from typing import Any, get_args

from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._derivatives.single import diagonalize, turned
from jaxdecomp._derivatives.subspace import invariant_subspace
from jaxdecomp._failure import enforce
from jaxdecomp._numerics.pairs import Which
from jaxdecomp._numerics.signs import phases
from jaxdecomp._operators.base import HermitianPart, Operator, Scaled
from jaxdecomp._operators.convert import as_operator
from jaxdecomp._operators.locality import Numbering, renumbered
from jaxdecomp._options import Settings, check_choice, check_k, make_settings, start_columns
from jaxdecomp._results import EighResult, SVDResult
from jaxdecomp._solve import describe, may_fall_back, solve_surveyed, take_survey
from jaxdecomp._solvers.routes import Route, Task, choose_route
from jaxdecomp._transforms import compiled, over_batch


def eigh(
    a: Any,
    k: int | None = None,
    *,
    which: Which = "largest",
    method: str = "auto",
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    key: Array | None = None,
    init: Any = None,
    strict: bool | Array = True,
) -> EighResult:
    """The k extreme eigenpairs of a Hermitian matrix, with repeated values in full.

    Args:
        a: an array or sparse matrix of shape `(..., n, n)`, or an `Operator`. A matrix within 1%
            of Hermitian stands for its Hermitian part.
        k: how many pairs, from 1 to n. `None` means all.
        which: `"largest"` (descending), `"smallest"` (ascending) or `"magnitude"`.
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
        ValueError: `a` is not finite or not Hermitian. Traced, that batch member is NaN instead.
        ConvergenceError: `tol` was not reached. Traced, that batch member is NaN instead.

    >>> a = jnp.diag(jnp.array([-10.0, 8.0, -6.0, 4.0]))
    >>> w, V = jd.eigh(a, 2, which="magnitude")
    >>> w.tolist(), V.shape
    ([-10.0, 8.0], (4, 2))
    """
    matrix, numbering = renumbered(a)
    operator = as_operator(matrix)
    if operator.shape[0] != operator.shape[1]:
        raise ValueError(f"eigh needs a square matrix, but got {operator.shape}; use svd")
    check_choice("which", which, get_args(Which))
    check_choice("method", method, ("auto", "lanczos", "dense"))
    if isinstance(init, SVDResult):
        raise TypeError("init must be a result of eigh, or its eigenvectors")
    start = init.eigenvectors if isinstance(init, EighResult) else init
    task = describe(operator, check_k(k, operator.shape), True, which=which, warm=init is not None)
    route, settings = choose_route(task, method), make_settings(operator.dtype, tol, max_iter, key)

    def densely() -> EighResult:
        return eigh(a, k, which=which, method="dense", tol=tol, init=init, strict=strict)

    result = _eigh(operator, numbering, start, settings, task=task, route=route)
    return enforce(
        result, strict, densely if may_fall_back(task, route, method, max_iter) else None
    )


@compiled
def _eigh(
    operator: Operator,
    numbering: Numbering | None,
    start: Any,
    settings: Settings,
    *,
    task: Task,
    route: Route,
) -> EighResult:
    if start is not None:
        start = operator.flatten(start, 1)
        start = start_columns(start, operator.batch_shape, task.shape[1], task.k, operator.dtype)
    member = partial(eigenpairs, settings=settings, task=task, route=route, numbering=numbering)
    return over_batch(member, operator.batch_shape)(operator, start)


def eigenpairs(
    operator: Operator,
    start: Array | None,
    settings: Settings,
    task: Task,
    route: Route,
    numbering: Numbering | None = None,
) -> EighResult:
    """Solve one batch member, and attach the derivative rule. Only `operator` is renumbered."""
    guess = start if start is None or numbering is None else start[numbering.nodes]
    survey = take_survey(operator, task, route, settings)
    solved, info = solve_surveyed(survey, task, route, settings, guess)
    # With all pairs only the core moves, and the rule takes the Hermitian part of that itself.
    as_it_is = operator.self_adjoint or task.k == task.shape[0]
    hermitian = operator if as_it_is else HermitianPart(operator)
    basis, core = invariant_subspace(Scaled(hermitian, 1 / survey.scale), solved)
    basis = basis if numbering is None else basis[numbering.places]
    values, turn = diagonalize(core, solved.tie_width)
    vectors = turned(basis, turn)
    vectors = operator.unflatten(vectors * phases(vectors, start), 1)
    core = core * survey.scale.astype(core.dtype)
    return EighResult(values * survey.scale, vectors, info, basis, core)
