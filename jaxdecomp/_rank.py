"""The fewest triplets that leave a given share of ‖A‖², for `svd(error=)` and a float k of `pca`.

Shapes are static, so Python steers the search.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array

from jaxdecomp._backend import constant, when, xp
from jaxdecomp._jax.vanishing import vanishing
from jaxdecomp._linalg.dense import direct_floor
from jaxdecomp._linalg.full import full_eigh
from jaxdecomp._linalg.products import column_dots, inner, project_out, real_diagonal
from jaxdecomp._linalg.scaling import epsilon, reciprocal, root
from jaxdecomp._problems.singular import Singular
from jaxdecomp._rounding import CANCELLED, FLOOR, MAX_FLOOR
from jaxdecomp._solvers.plan import Plan
from jaxdecomp._subspace.subspace import Subspace

Result = TypeVar("Result")

_FIRST_K = 16


def fewest(
    most: int,
    plan_for: Callable[[int], Plan],
    solve: Callable[[int], tuple[Result, int]],
    estimate: Callable[[], Array] | None,
) -> tuple[Result, int]:
    """`solve(k)` gives a result and its rank, or if k is too small, the least that it can be.

    Once a solve would form Aᴴ A anyway, the rank is read off its spectrum by `estimate`.
    """
    k = min(_FIRST_K, most)
    while True:
        plan = plan_for(k)
        if estimate and most > 3 * _FIRST_K and (plan.formed or plan.first != "lanczos"):
            k, estimate = min(host_maximum(estimate()), most), None
            plan = plan_for(k)
        k = most if plan.first == "dense" else k
        result, rank = solve(k)
        if rank <= k or k == most:
            return result, min(rank, k)
        k = min(max(2 * k, rank + rank // 2), most)


def host_maximum(counts: Array) -> int:
    if isinstance(counts, jax.core.Tracer):
        raise TypeError(
            "the result's shape would depend on the data, which jit and vmap do not allow; pass an "
            "integer k, which for svd may stand as a cap beside error"
        )
    return int(jax.device_get(counts).max(initial=0))


def estimated_rank(problem: Singular, error: Array) -> Array:
    """From the values of Aᴴ A, as far as they are resolved, and with one to spare."""
    a = constant(problem.operator)
    energies = xp.cumsum(full_eigh(a.base.gram(a.factor, a.flipped))[0])
    share = 1 - xp.maximum(error**2, MAX_FLOOR * epsilon(error.dtype))
    return xp.sum(energies < share * energies[-1], dtype=xp.int32) + 2


def least_rank(shares: Array, wanted: Array, most: int) -> Array:
    """How many of the descending `shares` exceed what is `wanted`, if the last went on forever."""
    sums = xp.cumsum(shares, axis=-1)
    beyond = xp.clip((wanted - sums[..., -1]) * reciprocal(shares[..., -1]), 0, most)
    return xp.sum((sums <= wanted) & (sums > 0), axis=-1) + 1 + beyond.astype(xp.int32)


def allowed_error(error: Array, columns: int) -> Array:
    """No triplet is kept for what is rounding error."""
    return xp.maximum(error, direct_floor(columns) / FLOOR * epsilon(error.dtype))


def rank_within(problem: Singular, subspace: Subspace, error: Array) -> tuple[Array, Array]:
    """How many of the triplets to keep, and the relative error that they leave."""
    tall, live = problem.in_own_terms(subspace), problem.squared_norm()
    squares = real_diagonal(inner(tall.core, tall.core))
    fixed, total, left = constant((squares, live, tall.bases[1]))
    eps, columns = epsilon(total.dtype), problem.operator.shape[1]
    allowed = allowed_error(error, columns) ** 2 * total

    def cut(rest: Array) -> tuple[Array, Array]:
        tails = rest + xp.pad(xp.cumsum(fixed[::-1])[::-1], (0, 1))
        rank = xp.sum(tails[:-1] > allowed, dtype=xp.int32)
        return rank, tails[rank]

    def measured() -> tuple[Array, Array]:
        def outside(block: Array) -> Array:
            rest = project_out(left, project_out(left, block))
            return column_dots(rest, rest)[None]

        a = problem.operator
        return cut(
            xp.sum(outside(a.entries()) if problem.storage == "array" else a.by_columns(outside))
        )

    if problem.k == columns:
        rank, tail = cut(xp.zeros_like(total))
    else:
        rank, tail = cut(xp.maximum(total - xp.sum(fixed), 0))
        rank, tail = when(problem.usable & (tail < CANCELLED * eps * total), measured, (rank, tail))
    # The values carry their own second derivative, which the core's diagonal lacks.
    kept = xp.where(xp.arange(problem.k) < rank, (subspace.pairs(None)[0] / subspace.scale) ** 2, 0)
    moves = tail > allowed_error(0 * error, columns) ** 2 * total  # at zero it has a kink
    tail, total = tail + moves * vanishing(live - xp.sum(kept)), total + vanishing(live)
    return rank, root(tail * reciprocal(total))
