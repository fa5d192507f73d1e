"""The fewest triplets that leave a given share of ‖A‖², for `svd(error=)` and a float k of `pca`.

Shapes are static, so the host steers the search. One Lanczos run on Aᴴ A goes on in larger and
larger arrays, and the usual call then only checks its pairs on A.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.control import when
from jaxdecomp._jax.rules import deferred, vanishing
from jaxdecomp._jax.transforms import compiled, over_batch
from jaxdecomp._kernels.products import column_dots, inner, project_out, real_diagonal
from jaxdecomp._kernels.scaling import epsilon, reciprocal, root
from jaxdecomp._operators.base import Normal, Operator
from jaxdecomp._operators.dense import Dense
from jaxdecomp._problems.base import Pairs, Settings, Target
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.singular import Singular
from jaxdecomp._rounding import CANCELLED, FLOOR, MAX_FLOOR, direct_floor
from jaxdecomp._solvers.base import Fallback, Solver
from jaxdecomp._solvers.direct import Direct
from jaxdecomp._solvers.gram import ViaGram
from jaxdecomp._solvers.growing import Growing, Known, count_for
from jaxdecomp._solvers.lanczos import Lanczos, State
from jaxdecomp._subspace.subspace import Subspace

Result = TypeVar("Result")
# From one member's input to its problem and ‖A‖² on that problem's scale. It is static.
Pose = Callable[[Any, Settings, Target], tuple[Singular, Array]]

_FIRST_CAP = 16


class Found(NamedTuple):
    pairs: Pairs  # of Aᴴ A
    total: Array


class _Search(NamedTuple):
    found: Found
    rank: Array
    state: State | None
    square: Hermitian | None  # once Aᴴ A is an array


class Ranking(NamedTuple):
    """What a call must supply for its rank to be found."""

    operator: Operator
    source: Any  # the arrays that `pose` reads
    pose: Pose | None  # without one, all pairs are computed
    settings: Settings
    solver_for: Callable[[int], Solver]

    def fewest(
        self, error: Array, solve: Callable[[int, Solver, Found | None], tuple[Result, int]]
    ) -> tuple[Result, int]:
        """`solve(k, solver, found)` gives a result, and its rank or else k + 1."""
        most = min(self.operator.shape)
        k, found = self._searched(error)
        while True:
            solver = self.solver_for(k) if found is None else _checking(self.solver_for(k).expected)
            result, rank = solve(k, solver, found)
            if rank <= k or k == most:
                return result, min(rank, k)
            # Aᴴ A did not resolve the values that matter.
            k, found = min(2 * k + _FIRST_CAP, most), None
            k = most if isinstance(self.solver_for(k).expected, Direct) else k

    def _searched(self, error: Array) -> tuple[int, Found | None]:
        most, cap = min(self.operator.shape), _FIRST_CAP
        source, settings, error = lax.stop_gradient((self.source, self.settings, error))
        state = square = total = block = None
        while self.pose is not None and most > 3 * _FIRST_CAP:
            usual = self.solver_for(min(cap, most // 2)).expected.without_fallbacks()
            formed = square is not None or (usual.formed if isinstance(usual, ViaGram) else False)
            inner = usual.inner if isinstance(usual, ViaGram) else usual
            block = block or max(min(inner.block, 8) if isinstance(inner, Lanczos) else 4, 4)
            plan: Growing | None = Growing.up_to(cap, block)
            if isinstance(inner, Direct) or 2 * Growing.up_to(cap, block).size > most:
                if self.operator.storage != "array":
                    break
                cap, plan, formed, state = most, None, True, None
            search = _search(
                source if square is None else None,
                square,
                state,
                total,
                settings,
                error,
                pose=self.pose,
                plan=plan,
                cap=cap,
                formed=formed,
                batch=self.operator.batch_shape,
            )
            rank = host_maximum(search.rank)
            if rank <= cap or plan is None:
                return max(min(rank, most), 1), search.found
            state, square, total = search.state, search.square, search.found.total
            while cap < rank:
                cap *= 2
        return most, None


def _checking(usual: Solver) -> Solver:
    """`usual`, with the pairs that are known in place of its own on Aᴴ A."""
    if isinstance(usual, Fallback) and isinstance(usual.first, ViaGram):
        return Fallback(dataclasses.replace(usual.first, inner=Known(), formed=False), usual.second)
    return Fallback(ViaGram(Known(), formed=False), usual)


def host_maximum(counts: Array) -> int:
    if isinstance(counts, jax.core.Tracer):
        raise TypeError(
            "the result's shape would depend on the data, which jit and vmap do not allow; pass an "
            "integer k, which for svd may stand as a cap beside error"
        )
    return int(jax.device_get(counts).max(initial=0))


@compiled
def _search(
    source: Any,
    square: Hermitian | None,
    state: State | None,
    total: Array | None,
    settings: Settings,
    error: Array,
    *,
    pose: Pose,
    plan: Growing | None,
    cap: int,
    formed: bool,
    batch: tuple[int, ...],
) -> _Search:
    def member(
        source: Any, square: Hermitian | None, state: State | None, total: Array | None
    ) -> _Search:
        if square is None:
            problem, measured = pose(source, settings, Target(cap))
            a, total = problem.operator, measured if total is None else total
            normal = Dense(a.base.gram(a.factor, a.flipped)) if formed else Normal(a)
            square = Hermitian.derived(normal, problem, None)
        assert total is not None
        energy = total * (1 - jnp.maximum(error**2, MAX_FLOOR * epsilon(total.dtype)))
        square = dataclasses.replace(square, source=None, target=Target(cap), energy=energy)  # type: ignore[arg-type]
        if plan is None:
            pairs = deferred(Direct(max_polishes=0).solve, square)._replace(dropped=None)
            # The least pairs may fall short. Those that are kept are checked on A.
            pairs = pairs._replace(converged=square.usable)
            state, rank = None, count_for(pairs.values, energy)
        else:
            state, pairs, rank = plan.resume(square, state)
        kept = square if formed and plan is not None else None
        return _Search(Found(pairs, total), jnp.where(square.usable, rank, 1), state, kept)

    return over_batch(member, batch)(source, square, state, total)


def allowed_error(error: Array, columns: int) -> Array:
    """No triplet is kept for what is rounding error."""
    return jnp.maximum(error, direct_floor(columns) / FLOOR * epsilon(error.dtype))


def rank_within(
    problem: Singular, subspace: Subspace, error: Array, total: Array | None
) -> tuple[Array, Array]:
    """How many of the triplets to keep, and the relative error that they leave."""
    tall, live = problem.in_own_terms(subspace), problem.squared_norm()
    squares = real_diagonal(inner(tall.core, tall.core))
    fixed, total, left = lax.stop_gradient(
        (squares, live if total is None else total, tall.bases[1])
    )
    eps, columns = epsilon(total.dtype), problem.operator.shape[1]
    allowed = allowed_error(error, columns) ** 2 * total

    def cut(rest: Array) -> tuple[Array, Array]:
        tails = rest + jnp.append(jnp.cumsum(fixed[::-1])[::-1], 0)
        rank = jnp.sum(tails[:-1] > allowed, dtype=jnp.int32)
        return rank, tails[rank]

    def measured() -> tuple[Array, Array]:
        def outside(block: Array) -> Array:
            rest = project_out(left, project_out(left, block))
            return column_dots(rest, rest)[None]

        a = problem.operator
        return cut(
            jnp.sum(outside(a.entries()) if a.base.storage == "array" else a.by_columns(outside))
        )

    if problem.k == columns:
        rank, tail = cut(jnp.zeros_like(total))
    else:
        rank, tail = cut(jnp.maximum(total - jnp.sum(fixed), 0))
        rank, tail = when(problem.usable & (tail < CANCELLED * eps * total), measured, (rank, tail))
    # The values carry their own second derivative, which the core's diagonal lacks.
    kept = jnp.where(
        jnp.arange(problem.k) < rank, (subspace.pairs(None)[0] / subspace.scale) ** 2, 0
    )
    moves = tail > allowed_error(0 * error, columns) ** 2 * total  # at zero it has a kink
    tail, total = tail + moves * vanishing(live - jnp.sum(kept)), total + vanishing(live)
    return rank, root(tail * reciprocal(total))
