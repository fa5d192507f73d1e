"""Truncated singular value decompositions."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdecomp._derivatives.complement import Solved
from jaxdecomp._derivatives.single import diagonalize_two_sided, turned
from jaxdecomp._derivatives.span import span
from jaxdecomp._derivatives.subspace import singular_subspaces
from jaxdecomp._failure import Info, enforce, make_info
from jaxdecomp._numerics.noise import fill_block, fold
from jaxdecomp._numerics.products import adjoint, column_norms, inner, matmul
from jaxdecomp._numerics.rules import vanishing
from jaxdecomp._numerics.scaling import reciprocal
from jaxdecomp._numerics.signs import phases
from jaxdecomp._operators.base import Operator, Scaled
from jaxdecomp._operators.convert import as_operator
from jaxdecomp._operators.dense import Dense
from jaxdecomp._operators.survey import Survey, survey_products
from jaxdecomp._options import (
    Settings,
    check_choice,
    check_count,
    check_k,
    make_settings,
    seed_from,
    start_columns,
)
from jaxdecomp._results import EighResult, SVDResult
from jaxdecomp._solve import describe, may_fall_back, solve_surveyed, take_survey
from jaxdecomp._solvers.routes import Route, Task, choose_route
from jaxdecomp._transforms import compiled, over_batch

METHODS = ("auto", "randomized", "lanczos", "dense")
_SKETCH_OVERSAMPLE = 10


def svd(
    a: Any,
    k: int | None = None,
    *,
    method: str = "auto",
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    key: Array | None = None,
    init: Any = None,
    strict: bool | Array = True,
) -> SVDResult:
    """The k largest singular triplets, with repeated values in full.

    Args:
        a: an array or sparse matrix of shape `(..., m, n)`, or an `Operator`.
        k: how many triplets, from 1 to min(m, n). `None` means all.
        method: `"auto"`, `"randomized"` (block Krylov from a sketch of more than k vectors),
            `"lanczos"` (block Golub–Kahan–Lanczos) or `"dense"`. All run to `tol`.
        tol: the residual to reach, relative to each value. By default 1e-5 in single and 1e-10
            in double precision.
        max_iter: the most restart cycles to run; 1000 by default.
        key: a PRNG key for the start vectors. `None` means a fixed one.
        init: an earlier result, or its `Vh`, to start from and to align signs with.
        strict: if false, return the best effort instead of failing to converge.

    Returns:
        An `SVDResult`: `U` of shape `(..., m, k)`, `S` of `(..., k)` and `Vh` of `(..., k, n)`.

    Raises:
        ValueError: `a` is not finite. Traced, that batch member is NaN instead.
        ConvergenceError: `tol` was not reached. Traced, that batch member is NaN instead.

    >>> a = jax.random.normal(jax.random.key(0), (500, 300))
    >>> U, S, Vh = jd.svd(a, 4)
    >>> bool(jnp.allclose(S, jnp.linalg.svdvals(a)[:4], rtol=1e-5))
    True
    """
    check_choice("method", method, METHODS)
    operator = as_operator(a)
    task = describe(operator, check_k(k, operator.shape), False, warm=init is not None)
    route, settings = choose_route(task, method), make_settings(operator.dtype, tol, max_iter, key)

    def densely() -> SVDResult:
        return svd(a, k, method="dense", tol=tol, init=init, strict=strict)

    result = _svd(operator, _start_rows(init), settings, task=task, route=route, n_iter=None)
    return enforce(
        result, strict, densely if may_fall_back(task, route, method, max_iter) else None
    )


def randomized_svd(
    a: Any,
    k: int,
    *,
    n_iter: int | None = None,
    oversample: int | None = None,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    key: Array | None = None,
    init: Any = None,
    strict: bool | Array = True,
) -> SVDResult:
    """The k largest singular triplets from a random sketch of `k + oversample` vectors.

    By default this is `svd(a, k, method="randomized")`, which runs to `tol`. Other arguments,
    shapes and errors are those of `svd`.

    Args:
        n_iter: do exactly this many power steps instead, at a fixed cost. The result is then
            never refused for its residuals, which `info` reports, and derivatives are those of
            the sketch that was computed.
        oversample: extra vectors in the sketch. By default 10 with `n_iter`, else max(8, k / 4).

    >>> a = jax.random.normal(jax.random.key(0), (500, 300))
    >>> bool(jd.randomized_svd(a, 4).info.converged)
    True
    >>> bool(jd.randomized_svd(a, 4, n_iter=2).info.converged)
    False
    """
    operator = as_operator(a)
    k = check_k(k, operator.shape)
    oversample = None if oversample is None else check_count("oversample", oversample, 0)
    task = describe(operator, k, False, warm=init is not None, oversample=oversample)
    settings = make_settings(operator.dtype, tol, max_iter, key)
    if n_iter is None:
        route = choose_route(task, "randomized")
    elif max_iter is None:
        route, n_iter, strict = Route(), check_count("n_iter", n_iter, 0), False
    else:
        raise ValueError("n_iter fixes the number of steps, so max_iter cannot be given with it")
    result = _svd(operator, _start_rows(init), settings, task=task, route=route, n_iter=n_iter)
    return enforce(result, strict)


def _start_rows(init: Any) -> Any:
    if isinstance(init, EighResult):
        raise TypeError("init must be a result of svd, or its Vh")
    return init.Vh if isinstance(init, SVDResult) else init


def start_from_rows(operator: Operator, rows: Any, k: int) -> Array | None:
    """Right vectors to start from, given the `Vh` or `components` of `init`."""
    if rows is None:
        return None
    axis = -2 if isinstance(rows, Array) and rows.shape[-1:] == operator.shape[1:] else 0
    columns = jax.tree.map(lambda x: jnp.moveaxis(jnp.atleast_2d(x) if axis else x, axis, -1), rows)
    vectors = operator.flatten(columns, 1).conj()
    return start_columns(vectors, operator.batch_shape, operator.shape[1], k, operator.dtype)


@compiled
def _svd(
    operator: Operator,
    rows: Any,
    settings: Settings,
    *,
    task: Task,
    route: Route,
    n_iter: int | None,
) -> SVDResult:
    def member(operator: Operator, start: Array | None) -> SVDResult:
        if n_iter is not None:
            return _sketched(operator, start, settings, task, n_iter)
        survey = take_survey(operator, task, route, settings)
        return triplets(operator, survey, start, settings, task, route)

    return over_batch(member, operator.batch_shape)(
        operator, start_from_rows(operator, rows, task.k)
    )


def triplets(
    operator: Operator,
    survey: Survey,
    start: Array | None,
    settings: Settings,
    task: Task,
    route: Route,
    faint: Array | None = None,
) -> SVDResult:
    """Solve one batch member, and attach the derivative rule. `faint` marks very small rows."""
    solved, info = solve_surveyed(survey, task, route, settings, start)
    if faint is not None:
        solved = _with_exact_rows(solved, survey.operator, faint)
    tall = Scaled(operator, 1 / survey.scale, survey.operator.flipped)
    return _result(operator, tall, singular_subspaces(tall, solved), solved, info, start)


def _with_exact_rows(solved: Solved, tall: Scaled, faint: Array) -> Solved:
    """A solver's U has errors near eps in every row. Those of A V / S shrink with the row."""
    pairs = solved.pairs
    assert pairs.left is not None
    resolved = pairs.values > solved.floor
    inverse = reciprocal(pairs.values, resolved).astype(tall.dtype)
    if tall.flipped:
        right = jnp.where(faint & resolved, tall.rmatmul(pairs.left) * inverse, pairs.right)
        return solved._replace(pairs=pairs._replace(right=right))
    left = jnp.where(faint & resolved, tall.matmul(pairs.right) * inverse, pairs.left)
    return solved._replace(pairs=pairs._replace(left=left))


def _sketched(
    operator: Operator, start: Array | None, settings: Settings, task: Task, n_iter: int
) -> SVDResult:
    """The SVD of Q Qᴴ A, for a basis Q of (A Aᴴ)^n_iter A Ω."""
    seed = seed_from(settings.key_words)
    survey = survey_products(lax.stop_gradient(operator), False, fold(seed, 0))
    tall = Scaled(operator, 1 / survey.scale, survey.operator.flipped).prepared()
    rows, columns = tall.shape
    width = min(
        task.k + (_SKETCH_OVERSAMPLE if task.oversample is None else task.oversample), columns
    )
    guess = jnp.zeros((columns, 0), tall.dtype) if start is None else start
    if start is not None and tall.flipped:
        guess = survey.operator.rmatmul(start)

    def power_step(blocks: tuple[Array, Array], step: Array) -> tuple[tuple[Array, Array], None]:
        streams = fold(fold(seed, 2), step)
        basis = span(tall.matmul(span(blocks[1], fold(streams, 0))), fold(streams, 1))
        return (basis, tall.rmatmul(basis)), None

    blocks = (jnp.zeros((rows, width), tall.dtype), fill_block(guess, width, fold(seed, 1)))
    (basis, projected), _ = lax.scan(power_step, blocks, jnp.arange(n_iter + 1))

    small = Scaled(Dense(projected), jnp.ones_like(survey.scale))
    small_survey = survey._replace(operator=lax.stop_gradient(small))
    solved, _ = solve_surveyed(small_survey, task, Route(), settings, None)
    right, core, turn = singular_subspaces(small, solved)
    left = matmul(basis, turn)

    values = solved.pairs.values
    error = tall.matmul(right) - left * values.astype(left.dtype)
    residuals = column_norms(lax.stop_gradient(error))
    converged = jnp.all(residuals <= settings.tol * values + solved.floor)
    matvecs = jnp.int32(survey.matvecs + 2 * width * (n_iter + 1) + task.k)
    info = make_info(survey.status, converged, residuals * survey.scale, matvecs)
    return _result(operator, tall, (left, adjoint(core), right), solved, info, start)


def _result(
    operator: Operator,
    tall: Scaled,
    subspaces: tuple[Array, Array, Array],
    solved: Solved,
    info: Info,
    start: Array | None,
) -> SVDResult:
    """The triplets of `operator`, from the subspaces of its tall, scaled view."""
    left, core, right = subspaces
    scale = 1 / tall.factor
    spill = None
    if len(left) > len(right) == len(core):
        image = tall.matmul(right)
        core = core + vanishing(inner(left, image) - core)
        spill = vanishing((image - matmul(left, core)) * scale.astype(core.dtype))
    if tall.flipped:
        left, core, right = right, adjoint(core), left
    left_turn, values, right_turn = diagonalize_two_sided(core, solved.tie_width)
    u, v = turned(left, left_turn), turned(right, right_turn)
    phase = phases(v, start)
    v_rows = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0).conj(), operator.unflatten(v * phase, 1))
    u = operator.unflatten(u * phase, 0)
    core = core * scale.astype(core.dtype)
    return SVDResult(u, values * scale, v_rows, info, left, core, right, spill)
