"""Truncated singular value decompositions."""

from functools import partial
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._api.options import (
    check_choice,
    check_count,
    check_k,
    check_method,
    check_share,
    is_warm,
    make_settings,
    start_from_rows,
)
from jaxdecomp._backend import constant, xp
from jaxdecomp._failure import enforce
from jaxdecomp._jax.dispatch import dispatched
from jaxdecomp._jax.transforms import beside, is_traced, over_batch
from jaxdecomp._linalg.scaling import reciprocal
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.convert import as_operator
from jaxdecomp._pipeline import decompose, reads_entries
from jaxdecomp._problems.least import Least
from jaxdecomp._problems.records import Settings, Target
from jaxdecomp._problems.singular import Singular
from jaxdecomp._rank import (
    allowed_error,
    estimated_rank,
    fewest,
    host_maximum,
    least_rank,
    rank_within,
)
from jaxdecomp._results import EighResult, SVDResult, SVDWithin, trimmed
from jaxdecomp._sketch import sketch
from jaxdecomp._solvers.plan import Plan, choose

_SKETCH_OVERSAMPLE = 10
_MAX_MEASURED = 2**15
_PROBLEMS: dict[str, type[Singular]] = {"largest": Singular, "smallest": Least}


def svd(
    a: Any,
    k: int | None = None,
    *,
    error: ArrayLike | None = None,
    which: Literal["largest", "smallest"] = "largest",
    method: str = "auto",
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    key: Array | None = None,
    init: Any = None,
    strict: bool | Array = True,
) -> SVDResult:
    """The k largest or smallest singular triplets, with repeated values in full.

    Args:
        a: an array or sparse matrix of shape `(..., m, n)`, or an `Operator`.
        k: how many triplets, from 1 to min(m, n). `None` means all.
        error: keep the fewest triplets with ‖A − Aᵣ‖ ≤ `error`·‖A‖, in the Frobenius norm. With `k`
            as a cap, shapes stay k and the rest is zero, which works under `jit` and `vmap`.
            Without, the result is trimmed, for a batch to its largest rank.
        which: `"largest"` (descending) or `"smallest"` (ascending), of the min(m, n) values.
        method: `"auto"`, `"dense"`, or `"lanczos"` or `"randomized"`, which both mean block
            Lanczos on AᴴA from a few random vectors. All run to `tol`.
        tol: the residual to reach, relative to each value. By default 1e-5 in single and 1e-10
            in double precision.
        max_iter: the most restart cycles to run; 1000 by default.
        key: a PRNG key for the start vectors. `None` means a fixed one.
        init: an earlier result, or its `Vh`, to start from and to align signs with.
        strict: if false, return the best effort instead of failing to converge.

    Returns:
        An `SVDResult`: `U` of shape `(..., m, k)`, `S` of `(..., k)` and `Vh` of `(..., k, n)`.
        With `error` it also has the `rank` that was kept and the `error` that was reached.

    Raises:
        ValueError: `a` is not finite. Traced, that batch member is NaN instead.
        ConvergenceError: `tol` was not reached. Traced, that batch member is NaN instead.

    >>> a = jax.random.normal(jax.random.key(0), (500, 300))
    >>> U, S, Vh = jd.svd(a, 4)
    >>> bool(jnp.allclose(S, jnp.linalg.svdvals(a)[:4], rtol=1e-5))
    True
    >>> jd.svd(a[:, :7] @ a[:7], error=1e-3).S.shape
    (7,)
    """
    check_method(method)
    check_choice("which", which, tuple(_PROBLEMS))
    operator = as_operator(a)
    target = Target(check_k(k, operator.shape), which)
    settings = make_settings(operator, tol, max_iter, key)
    rows, warm = _start_rows(init), is_warm(init, max_iter, strict)

    def plan_for(k: int) -> Plan:
        kind, is_sparse = _PROBLEMS[which], operator.storage == "sparse"
        return choose(kind, operator, Target(k, which), method, warm=warm, is_sparse=is_sparse)

    if error is None:
        return enforce(
            _svd(operator, rows, settings, target=target, plan=plan_for(target.k)), strict
        )
    budget = _checked_error(error, which, operator)

    def within(k: int) -> SVDWithin:
        found = _svd_within(operator, rows, settings, budget, target=Target(k), plan=plan_for(k))
        return enforce(found, strict)

    if k is not None:
        return within(target.k)

    def with_rank(k: int) -> tuple[SVDWithin, int]:
        result = within(k)
        needed = _needed(*constant((result.S, result.rank, result.error, budget)), columns=target.k)
        return result, host_maximum(needed)

    estimate = partial(_estimated_rank, *constant((operator, settings, budget)))
    result, rank = fewest(
        target.k, plan_for, with_rank, estimate if operator.storage == "array" else None
    )
    if rank == result.S.shape[-1]:
        return result
    return within(rank) if rank and is_traced(result) else trimmed(result, k=rank)


def _checked_error(error: ArrayLike, which: str, operator: Operator) -> Array:
    check_share("error", error)
    if which != "largest":
        raise ValueError('error keeps the largest triplets, so it cannot go with which="smallest"')
    if operator.storage == "function" and min(operator.shape) > _MAX_MEASURED:
        raise ValueError(
            f"error needs ‖A‖, which takes one product for each of this operator's "
            f"{min(operator.shape):,} columns, and the limit is {_MAX_MEASURED:,}; pass k alone"
        )
    return beside(operator, error, jnp.finfo(operator.dtype).dtype)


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
    """The k largest singular triplets from a block of random vectors.

    By default this is `svd(a, k, method="randomized")`, which runs to `tol`. Other arguments,
    shapes and errors are those of `svd`.

    Args:
        n_iter: do exactly this many power steps instead, at a fixed cost. The result is then
            never refused for its residuals, which `info` reports, and derivatives are those of
            the sketch that was computed.
        oversample: make the block `k + oversample` vectors wide. By default that is k + 10 with
            `n_iter`; without, the block is narrow and the basis grows from it.

    >>> a = jax.random.normal(jax.random.key(0), (500, 300))
    >>> bool(jd.randomized_svd(a, 4).info.converged)
    True
    >>> bool(jd.randomized_svd(a, 4, n_iter=2).info.converged)
    False
    """
    operator = as_operator(a)
    target = Target(check_k(k, operator.shape))
    oversample = None if oversample is None else check_count("oversample", oversample, 0)
    arguments = operator, _start_rows(init), make_settings(operator, tol, max_iter, key)
    if n_iter is None:
        warm = is_warm(init, max_iter, strict)
        plan = choose(Singular, operator, target, "randomized", warm=warm, oversample=oversample)
        return enforce(_svd(*arguments, target=target, plan=plan), strict)
    if max_iter is not None:
        raise ValueError("n_iter fixes the number of steps, so max_iter cannot be given with it")
    width = min(
        target.k + (_SKETCH_OVERSAMPLE if oversample is None else oversample), *operator.shape
    )
    steps = check_count("n_iter", n_iter, 0)
    return enforce(_sketched(*arguments, target=target, width=width, steps=steps), strict=False)


def _start_rows(init: Any) -> Any:
    if isinstance(init, EighResult):
        raise TypeError("init must be a result of svd, or its Vh")
    return init.Vh if isinstance(init, SVDResult) else init


@dispatched
def _svd(
    operator: Operator, rows: Any, settings: Settings, *, target: Target, plan: Plan
) -> SVDResult:
    def member(operator: Operator, start: Array | None) -> SVDResult:
        problem = _PROBLEMS[target.which].pose(
            operator, target, settings, start, reads_entries(operator, plan)
        )
        return SVDResult.of(*decompose(problem, plan), operator, start)

    start = start_from_rows(operator, rows, target.k)
    return over_batch(member, operator.batch_shape)(operator, start)


@dispatched
def _needed(values: Array, rank: Array, reached: Array, error: Array, *, columns: int) -> Array:
    """The rank, or if these values fall short, the least that it can be."""
    shares = (values * reciprocal(values[..., :1])) ** 2
    shares *= ((1 - reached**2) * reciprocal(xp.sum(shares, axis=-1)))[..., None]
    more = xp.maximum(least_rank(shares, 1 - error**2, columns), rank + 1)
    return xp.where(reached > allowed_error(error, columns), more, rank)


@dispatched
def _estimated_rank(operator: Operator, settings: Settings, error: Array) -> Array:
    def member(operator: Operator) -> Array:
        return estimated_rank(Singular.pose(operator, Target(1), settings, None, False), error)

    return over_batch(member, operator.batch_shape)(operator)


@dispatched
def _svd_within(
    operator: Operator, rows: Any, settings: Settings, error: Array, *, target: Target, plan: Plan
) -> SVDWithin:
    def member(operator: Operator, start: Array | None) -> SVDWithin:
        problem = Singular.pose(operator, target, settings, start, reads_entries(operator, plan))
        subspace, info = decompose(problem, plan)
        rank, reached = rank_within(problem, subspace, constant(error))
        return SVDWithin.cut(SVDResult.of(subspace, info, operator, start), rank, reached)

    start = start_from_rows(operator, rows, target.k)
    return over_batch(member, operator.batch_shape)(operator, start)


@dispatched
def _sketched(
    operator: Operator, rows: Any, settings: Settings, *, target: Target, width: int, steps: int
) -> SVDResult:
    def member(operator: Operator, start: Array | None) -> SVDResult:
        problem = Singular.pose(operator, target, settings, start, by_entries=False)
        return SVDResult.of(*sketch(problem, width, steps), operator, start)

    start = start_from_rows(operator, rows, target.k)
    return over_batch(member, operator.batch_shape)(operator, start)
