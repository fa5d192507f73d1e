"""Chebyshev filters, which spend cheap products to save costly orthogonalisation.

See Zhou and Saad, "A Chebyshev–Davidson algorithm for large symmetric eigenproblems" (2007).
"""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.control import batch_max, in_strides
from jaxdecomp._kernels.products import column_norms, project_out
from jaxdecomp._operators.base import Operator
from jaxdecomp._problems.base import Problem
from jaxdecomp._rounding import default_tol
from jaxdecomp._solvers.growth import Progress, Residuals

_MAX_DEGREE = 512
# A pair this accurate can be projected out on the way, and then no longer limits the degree.
_LOCKED_ERROR = 1e-4
# Rounding errors build up at the ends of the damped interval, so it overshoots by this share.
_OVERSHOOT = 0.01
# The spectrum is taken to end within this many residuals of the farthest Ritz value.
_REACH = 1.5
# Within a tie, a degree above this can add more rounding error than it removes.
_NOISY_DEGREE = 100


class Filter(NamedTuple):
    """T_degree((A − centre) / radius): at most 1 on the unwanted values, and steep beyond."""

    centre: Array
    radius: Array
    degree: Array  # odd
    next_limit: Array  # on the degree of the following filter
    locked: Array  # how many leading columns, all Ritz vectors, are projected out of the rest
    period: Array  # and after how many pairs of products each time

    @classmethod
    def identity(cls, like: Array, next_limit: int) -> "Filter":
        return cls(
            centre=jnp.zeros_like(like),
            radius=jnp.ones_like(like),
            degree=jnp.int32(1),
            next_limit=jnp.int32(next_limit),
            locked=jnp.int32(0),
            period=jnp.int32(1),
        )


class _Memory(NamedTuple):
    polynomial: Filter
    far: Array  # the least `side * value` that the spectrum is thought to reach
    met_tol: Array  # in any cycle so far


@dataclasses.dataclass(frozen=True)
class Chebyshev(Residuals):
    """For a basis that keeps one block, and adds or replaces one in each cycle."""

    semidefinite: bool = False  # the spectrum is known to end at zero
    first_degree: int = 32
    # The most that one application may magnify the best pair, so that the others survive rounding.
    max_gain: float = 1e5
    stride: int = 1  # pairs of products that run with no test between them

    def begin(self, problem: Problem, first: Progress) -> _Memory:
        zero = jnp.zeros_like(problem.shift)
        return _Memory(Filter.identity(zero, self.first_degree), zero + jnp.inf, jnp.bool_(False))

    def propose(
        self, problem: Problem, memory: _Memory, block: Array, image: Array, needed: Array
    ) -> tuple[Array, Array]:
        degree = jnp.where(needed, memory.polynomial.degree, 1)
        polynomial = memory.polynomial._replace(degree=degree)
        filtered = problem.operator.settled(
            lambda a: _apply_filter(a, polynomial, block, image, self.stride)
        )
        return filtered, degree - 1

    def review(
        self, problem: Problem, memory: _Memory, progress: Progress
    ) -> tuple[_Memory, Array]:
        values, best, farthest = progress.kept.values, progress.best, progress.farthest
        side = problem.side(values[0])
        far = jnp.minimum(
            memory.far, (side * farthest.values - _REACH * farthest.residual_norms)[0]
        )
        far = jnp.zeros_like(far) if self.semidefinite else far
        size = best.rounding.sizes(best.vectors)[-1]
        in_large_tie = jnp.abs(best.values[-1] - values[-1]) <= default_tol(size.dtype) * size
        # After a setback, low degrees clean the vectors again.
        setback = in_large_tie & progress.worse & (memory.polynomial.degree > _NOISY_DEGREE)
        limit = jnp.where(setback, 1, memory.polynomial.next_limit)
        # A value just beyond a tie of m copies adds only 1/√m of its lead to the residuals. The
        # next block is made of those residuals, so one more cycle finds it.
        met_tol, trusted = jnp.max(progress.excess) <= 1, memory.met_tol | ~in_large_tie
        needed = progress.active & ~(met_tol & trusted)
        polynomial = _design_filter(
            values, best.residuals, progress.excess, side * far, limit, needed, self
        )
        return _Memory(polynomial, far, memory.met_tol | met_tol), trusted


def _design_filter(
    values: Array,
    residuals: Array,
    excess: Array,
    far: Array,
    limit: Array,
    needed: Array,
    plan: Chebyshev,
) -> Filter:
    """A filter that damps everything from the last of the Ritz `values` to `far`.

    The wanted pairs' `residuals` must still fall by the factors in `excess`. `far` is only an
    estimate of the spectrum's other end. The `limit` on the degree doubles each cycle, so a
    value beyond `far` shows up in the basis, and corrects it, before it can swamp the rest.
    """
    wanted, stride = values[: len(excess)], plan.stride
    limit = limit.astype(far.dtype)
    span = (1 + _OVERSHOOT) * (far - wanted[-1])
    far = wanted[-1] + span
    # The lower bound keeps a gain of cosh(3) for the last pair even if all kept values tie with it.
    cut = wanted[-1] + span * jnp.clip((values[-1] - wanted[-1]) / span, (1.5 / limit) ** 2, 0.5)
    centre, radius = (far + cut) / 2, jnp.abs(far - cut) / 2
    growth = jnp.arccosh(jnp.maximum(jnp.abs(wanted - centre) / radius, 1))  # per degree
    usable = needed & (radius > 0) & jnp.isfinite(growth[0])
    enough = jnp.fmin(jnp.max(jnp.log(4 * jnp.maximum(excess, 0.25)) / growth) + 1, limit)
    # Until the residuals are well inside the gap, the values are too rough to predict from.
    enough = jnp.where(jnp.max(residuals) < 0.3 * jnp.abs(cut - wanted[-1]), enough, limit)
    settled = (excess <= 1) & (residuals <= _LOCKED_ERROR * jnp.abs(wanted - cut))
    locked = jnp.argmin(settled).astype(jnp.int32)

    def safe_degree(growth: Array) -> Array:
        safe = jnp.fmin(math.log(2 * plan.max_gain) / growth, limit)
        return -batch_max(-jnp.where(usable, safe, limit).astype(jnp.int32))

    degree = batch_max(jnp.where(usable, enough, 1).astype(jnp.int32))

    def whole_strides(steps: Array) -> Array:
        return jnp.where(steps < stride, steps, steps // stride * stride)

    steps = jnp.minimum(degree // 2 + stride - 1, safe_degree(growth[locked]) // 2)
    return Filter(
        centre=jnp.where(usable, centre, 0),
        radius=jnp.where(usable, radius, jnp.inf),
        degree=2 * whole_strides(steps) + 1,
        next_limit=jnp.minimum(2 * limit, _MAX_DEGREE).astype(jnp.int32),
        locked=locked,
        period=whole_strides(jnp.maximum(safe_degree(growth[0]) // 2, 1)),
    )


def _apply_filter(
    operator: Operator, polynomial: Filter, block: Array, image: Array, stride: int
) -> Array:
    """The filter applied to `block`, given `image` = A block. Locked columns stay as they are."""
    centre, gain = (
        polynomial.centre.astype(block.dtype),
        (1 / polynomial.radius).astype(block.dtype),
    )

    def advance(older: Array, newer: Array) -> Array:
        return operator.added_to(-2 * gain * centre * newer - older, 2 * gain, newer)

    # Two degrees per step, so that each term is overwritten in place instead of being swapped.
    def step(terms: tuple[Array, Array]) -> tuple[Array, Array]:
        even = advance(*terms)
        return even, advance(terms[1], even)

    steps, period = polynomial.degree // 2, polynomial.period
    is_locked = jnp.arange(block.shape[1]) < polynomial.locked
    locked = jnp.where(is_locked, block, 0)

    def stretch(index: Array, terms: tuple[Array, Array]) -> tuple[Array, Array]:
        older, newer = (project_out(locked, term) for term in terms)
        return in_strides(jnp.minimum(period, steps - index * period), stride, step, (older, newer))

    terms = (block, gain * (image - centre * block))
    filtered = lax.fori_loop(0, -(-steps // period), stretch, terms)[1]
    # A value far outside all that the basis has seen can overflow. The plain product finds it.
    filtered = jnp.where(jnp.isfinite(column_norms(filtered)), filtered, image)
    return jnp.where(is_locked, block, filtered)
