"""Truncated singular value decompositions."""

import dataclasses
from functools import partial
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdecomp._api.options import (
    check_choice,
    check_count,
    check_k,
    check_method,
    check_share,
    make_settings,
    start_from_rows,
    use_of,
)
from jaxdecomp._failure import enforce
from jaxdecomp._jax.transforms import beside, compiled, is_traced, over_batch
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.convert import as_operator
from jaxdecomp._pipeline import decompose, reads_entries, run
from jaxdecomp._problems.base import Settings, Target
from jaxdecomp._problems.least import Least
from jaxdecomp._problems.singular import Singular
from jaxdecomp._rank import Found, Ranking, allowed_error, host_maximum, rank_within
from jaxdecomp._results import EighResult, SVDResult, SVDWithin, trimmed
from jaxdecomp._sketch import sketch
from jaxdecomp._solvers.base import Solver
from jaxdecomp._solvers.choose import choose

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
        method: `"auto"`, `"randomized"` (block Krylov on AᴴA from a few random vectors),
            `"lanczos"` (block Golub–Kahan–Lanczos) or `"dense"`. All run to `tol`.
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
    rows, use = _start_rows(init), use_of(init, max_iter, strict)

    def solver_for(k: int) -> Solver:
        return choose(_PROBLEMS[which], operator, Target(k, which), method, start=use)

    if error is None:
        program = partial(_svd, target=target)
        return run(program, operator, rows, settings, solver=solver_for(target.k), strict=strict)
    budget = _checked_error(error, which, operator)

    def within(k: int, solver: Solver, found: Found | None) -> SVDWithin:
        program = partial(_svd_within, target=Target(k))
        return run(program, operator, rows, settings, budget, found, solver=solver, strict=strict)

    if k is not None:
        return within(target.k, solver_for(target.k), None)

    def with_rank(k: int, solver: Solver, found: Found | None) -> tuple[SVDWithin, int]:
        result = within(k, solver, found)
        return result, host_maximum(_needed(result, budget, columns=min(operator.shape)))

    result, rank = Ranking(operator, operator, _posed, settings, solver_for).fewest(
        budget, with_rank
    )
    if rank == result.S.shape[-1]:
        return result
    return (
        within(rank, solver_for(rank), None)
        if rank and is_traced(result)
        else trimmed(result, k=rank)
    )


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
        solver = choose(
            Singular,
            operator,
            target,
            "randomized",
            start=use_of(init, max_iter, strict),
            oversample=oversample,
        )
        return run(partial(_svd, target=target), *arguments, solver=solver, strict=strict)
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


@compiled
def _svd(
    operator: Operator, rows: Any, settings: Settings, *, target: Target, solver: Solver
) -> SVDResult:
    def member(operator: Operator, start: Array | None) -> SVDResult:
        problem = _PROBLEMS[target.which].pose(
            operator, target, settings, start, reads_entries(operator, solver)
        )
        return SVDResult.of(*decompose(problem, solver), operator, start)

    start = start_from_rows(operator, rows, target.k)
    return over_batch(member, operator.batch_shape)(operator, start)


@compiled
def _needed(result: SVDWithin, error: Array, *, columns: int) -> Array:
    return result.rank + (result.error > allowed_error(error, columns))


def _posed(operator: Operator, settings: Settings, target: Target) -> tuple[Singular, Array]:
    problem = Singular.pose(operator, target, settings, None, by_entries=False)
    return problem, problem.squared_norm()


@compiled
def _svd_within(
    operator: Operator,
    rows: Any,
    settings: Settings,
    error: Array,
    found: Found | None,
    *,
    target: Target,
    solver: Solver,
) -> SVDWithin:
    def member(operator: Operator, start: Array | None, found: Found | None) -> SVDWithin:
        problem = Singular.pose(operator, target, settings, start, reads_entries(operator, solver))
        subspace, info = decompose(
            dataclasses.replace(problem, known=found and found.pairs), solver
        )
        rank, reached = rank_within(
            problem, subspace, lax.stop_gradient(error), found and found.total
        )
        return SVDWithin.cut(SVDResult.of(subspace, info, operator, start), rank, reached)

    start = start_from_rows(operator, rows, target.k)
    return over_batch(member, operator.batch_shape)(operator, start, found)


@compiled
def _sketched(
    operator: Operator, rows: Any, settings: Settings, *, target: Target, width: int, steps: int
) -> SVDResult:
    def member(operator: Operator, start: Array | None) -> SVDResult:
        problem = Singular.pose(operator, target, settings, start, by_entries=False)
        return SVDResult.of(*sketch(problem, width, steps), operator, start)

    start = start_from_rows(operator, rows, target.k)
    return over_batch(member, operator.batch_shape)(operator, start)
