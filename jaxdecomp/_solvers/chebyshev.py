"""Lanczos on a Chebyshev polynomial of A, for products that cost less than orthogonalisation.

T_d((A − centre) / radius) is at most 1 on the unwanted values and steep beyond them, so one step on
it does most of the work of d steps on A. See Fang and Saad, "A filtered Lanczos procedure for
extreme and interior eigenvalue problems" (2012).
"""

import dataclasses
from functools import partial
from typing import NamedTuple

from jax import Array

from jaxdecomp._backend import batch_max, for_members, loop, repeat, select, xp
from jaxdecomp._jax.platform import on_cpu
from jaxdecomp._linalg.products import largest
from jaxdecomp._operators.base import Operator
from jaxdecomp._problems.base import Problem
from jaxdecomp._rounding import is_steep
from jaxdecomp._solvers.lanczos import Estimates, Goal, lanczos
from jaxdecomp._solvers.plan import Sizes

# The filter magnifies the best value by at most cosh of this, so that the others survive rounding.
_GAIN = 4.5
_MAX_DEGREE = 127
# An accelerator's host waits at each test of a loop, so it takes this many products between two.
_UNTESTED = 16
# The far end of the spectrum is taken to lie this share of its width beyond the last Ritz value.
_OVERSHOOT = 0.04
# Each run's values place the next run's filter. The first has none, and only the last restarts.
_MAX_RESTARTS = 48
_RESTARTS = 1, 1, _MAX_RESTARTS


def _arccosh(x: Array) -> Array:
    """Zero up to 1. JAX's own compiles several kernels."""
    excess = xp.maximum(x - 1, 0)
    return xp.log1p(excess + xp.sqrt(excess * (excess + 2)))


class Filter(NamedTuple):
    centre: Array
    radius: Array  # negative if the low end is wanted
    degree: Array  # odd, so that a value beyond the far end stays unwanted

    @classmethod
    def beyond(cls, problem: Problem, found: Estimates, needed: Array) -> "Filter":
        """Ritz values interlace, so every wanted value lies beyond the cut."""
        ends = found.highest, found.lowest
        near, far = ends if problem.target.which == "largest" else ends[::-1]
        cut, far = found.values[problem.k + 1], far + _OVERSHOOT * (far - near)
        centre, radius = (cut + far) / 2, (cut - far) / 2
        degree = xp.fmin(_GAIN / _arccosh((near - centre) / radius), _MAX_DEGREE)
        degree = -batch_max(-xp.where(needed, degree, _MAX_DEGREE).astype(xp.int32))
        return cls(centre, radius, xp.maximum((degree - 1) | 1, 1))

    def apply(self, a: Operator, block: Array) -> Array:
        recur = partial(self._recurrence, block)
        return recur(a) if on_cpu() else a.settled(recur)

    def _recurrence(self, block: Array, a: Operator) -> Array:
        """By T₁ = x and Tⱼ₊₁ = 2 x Tⱼ − Tⱼ₋₁, starting from T₋₁ = 0 with half the weight."""

        def step(index: Array, terms: tuple[Array, Array]) -> tuple[Array, Array]:
            older, newer = terms
            image = a.matmul(newer)
            image -= self.centre * newer
            image *= (1 + (index > 0).astype(self.radius.dtype)) / self.radius
            image -= older
            return newer, image

        def run(index: Array, terms: tuple[Array, Array]) -> tuple[Array, Array]:
            first = index * _UNTESTED
            return loop(
                _UNTESTED,
                lambda i, x: select(first + i < self.degree, step(first + i, x), x),
                terms,
            )

        count, body = (self.degree, step) if on_cpu() else (-(-self.degree // _UNTESTED), run)
        return loop(count, body, (xp.zeros_like(block), block))[1]


@dataclasses.dataclass
class _Filtered(Goal):
    filter: Filter

    @property
    def end(self) -> int:
        return 1

    def unfiltered(self, values: Array) -> tuple[Array, Array]:
        """Beyond either end, by T_d(cosh t) = cosh d t."""
        centre, radius, degree = self.filter
        sizes, degree = xp.abs(values), degree.astype(values.dtype)
        beyond, growth = (sizes > 1) & (degree > 1), xp.exp(_arccosh(sizes) / degree)
        plain = xp.where(beyond, xp.sign(values) * (growth + 1 / growth) / 2, values)
        return centre + radius * plain, xp.where(beyond, sizes, 1) / xp.abs(radius)


class _State(NamedTuple):
    found: Estimates
    filter: Filter
    runs: Array


def filtered_lanczos(problem: Problem, sizes: Sizes, max_restarts: Array) -> Estimates:
    """For one end of the spectrum. Each run starts from a blend of the last one's Ritz vectors."""
    max_restarts = xp.minimum(max_restarts, _MAX_RESTARTS)
    if (diagonal := getattr(problem, "diagonal", None)) is not None:
        # Beside far stiffer rows no polynomial reaches the soft modes, and a preconditioner does.
        stiffest, softest = (
            largest(xp.abs(diagonal)),
            -largest(xp.where(diagonal == 0, -xp.inf, -xp.abs(diagonal))),
        )
        max_restarts = xp.where(is_steep(stiffest, softest), 1, max_restarts)

    def is_open(found: Estimates) -> Array:
        return problem.usable & ~found.converged & (found.restarts < max_restarts)

    def run(state: _State) -> _State:
        old, product = state.found, partial(state.filter.apply, problem.operator)
        # An outlier among the wanted values keeps the degree low, and then patience does not pay.
        restarts = xp.minimum(xp.array(_RESTARTS, xp.int32)[state.runs], 8 * state.filter.degree**2)
        # Nor does it where the cut lies in a tie, since the filter magnifies rounding there.
        last, cut = old.values[problem.k - 1], old.values[problem.k + 1]
        is_tied = xp.abs(last - cut) < problem.tolerances(last, old.highest - old.lowest)
        restarts = xp.minimum(xp.where(is_tied, 1, restarts), max_restarts - old.restarts)
        new = lanczos(_Filtered(problem, state.filter), product, sizes, old.blend, restarts)
        new = new._replace(
            highest=xp.maximum(new.highest, old.highest),
            lowest=xp.minimum(new.lowest, old.lowest),
            matvecs=old.matvecs + new.matvecs * state.filter.degree,
            restarts=old.restarts + new.restarts,
        )
        found = for_members(is_open(old), new, old)
        return _State(found, Filter.beyond(problem, found, is_open(found)), state.runs + 1)

    zero, none = xp.zeros_like(problem.shift), xp.int32(0)
    values = xp.zeros(sizes.keep, zero.dtype)
    vectors, blend = (
        xp.zeros((*problem.lengths, n), problem.dtype) for n in (problem.k, sizes.block)
    )
    blank = Estimates(
        values, vectors, zero - xp.inf, zero + xp.inf, xp.bool_(False), none, none, blend
    )
    first = _State(blank, Filter(zero, problem.side(zero), xp.int32(1)), none)
    return repeat(
        lambda state: is_open(state.found) & (state.runs < len(_RESTARTS)), run, first
    ).found
