"""The verifier: whether approximate pairs are accurate, orthonormal and complete.

Small residuals prove that each pair is true, not that no better one exists. One can be missing
after a warm start, where a value has more copies than the block has columns, or at the slower end
of a spectrum whose two ends compete.

Let a shift lie just beyond the last kept value. Nothing is missing exactly if its deflated system
is positive definite. The conjugate residual method never shrinks a component of negative curvature,
so it cannot solve a random right-hand side while one exists: it stops at a residual whose Rayleigh
quotient is beyond the shift, and that vector is what the pairs lack.
"""

from typing import NamedTuple

from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._backend import on_host, xp
from jaxdecomp._jax.double import has_more_digits
from jaxdecomp._linalg.products import everywhere, largest, project_out
from jaxdecomp._linalg.random import random_block
from jaxdecomp._linalg.scaling import epsilon
from jaxdecomp._problems.base import Problem
from jaxdecomp._problems.records import Pairs, Ritz
from jaxdecomp._rounding import NULL, OVERLOOKED, Rounding, cluster_width
from jaxdecomp._solvers.deflated import search

_PROBES = 2
# A smallest value may be off by this share of itself, which leaves it two right digits.
_TWO_DIGITS = 0.008
_FAR_BELOW = 1e-4


class Verdict(NamedTuple):
    pairs: Pairs  # converged if every residual is small enough
    ratios: Array  # of each residual to what it may be
    angles: Array  # estimates of how far each vector is off
    is_done: Array


def small_end(
    problem: Problem,
    values: Array,
    noise: Array,
    bounds: Array | float,
    residuals: Array | float,
    next_value: Array,
    last_resort: Array | bool,
) -> tuple[Array, Array]:
    """The values, and for each smallest one whether it has two right digits or is zero.

    Rounding the entries moves it by `noise`, and its residual by `bounds`. To be zero it must be
    within that noise, and unless as a `last_resort`, far below the first value that is not. That
    may yet fall by its whole residual.
    """
    if problem.target.which != "smallest":
        return values, xp.ones(len(values), bool)
    sizes = xp.abs(values + problem.shift)
    own_noise = epsilon(noise.dtype) / problem.validation.eps * noise  # of the working precision
    is_null = sizes <= NULL * noise
    nearest = -largest(-xp.where(is_null, xp.abs(next_value + problem.shift), sizes - residuals))
    # `bounds` trusts a gap that may hide a cluster. With digits to spare, the residual can tell.
    blur = xp.where(own_noise < noise, residuals, bounds) + own_noise
    has_digits = xp.where(last_resort, bounds, blur) <= _TWO_DIGITS * sizes
    is_zero = sizes + bounds <= _FAR_BELOW * nearest
    is_zero |= ~has_digits & last_resort
    if problem.storage == "function" or not has_more_digits(values):  # nothing could tell more
        is_zero |= sizes <= NULL * own_noise
    return xp.where(is_null & is_zero, -problem.shift, values), has_digits | (is_null & is_zero)


def judged(
    problem: Problem,
    ritz: Ritz,
    rounding: Rounding,
    next_value: Array,
    width: Array,
    floor: ArrayLike,
    last_resort: Array | bool = False,
) -> Verdict:
    """By their residuals. `next_value` stands for the nearest value outside the pairs."""
    values, vectors, none = ritz.values, ritz.vectors, xp.int32(0)
    tolerances = problem.tolerances(values, width)
    residuals = problem.judge(rounding, ritz, tolerances, floor)
    # A value is off by at most its residual, and by the square of that over the gap.
    gaps = xp.abs(problem.priority(values) - problem.priority(next_value))
    shares = xp.fmin(residuals.bounds / gaps, 1)
    bounds = residuals.bounds * shares
    noise = problem.errors(values, problem.sizes(rounding, values, vectors))
    values, has_digits = small_end(
        problem, values, noise, bounds, residuals.bounds, next_value, last_resort
    )
    is_done = (residuals.ratios <= 1) & has_digits
    pairs = Pairs(
        values,
        vectors,
        residuals.norms,
        noise + bounds + xp.abs(values - ritz.values),
        next_value,
        width,
        rounding,
        everywhere(is_done),
        none,
        none,
        slack=xp.fmin(residuals.bounds - bounds, tolerances + _TWO_DIGITS / 4 * xp.abs(values)),
    )
    return Verdict(pairs, residuals.ratios, shares, is_done)


def _margins(problem: Problem, pairs: Pairs) -> Array:
    noise = problem.errors(pairs.values, problem.sizes(pairs.rounding, pairs.values, pairs.vectors))
    return problem.tolerances(pairs.values, pairs.width) + NULL * noise


def may_lack_values(problem: Problem, pairs: Pairs, block: int) -> Array:
    """Whether a run from `block` random vectors could have missed one."""
    # One end of the spectrum can converge before the other has shown how far it reaches.
    if problem.target.which == "magnitude" or block >= problem.k:
        return xp.bool_(problem.target.which == "magnitude")
    # A cluster that fills the block may have more members, which would displace the last value.
    priority, count = problem.priority(pairs.values), problem.k + 1 - block
    first, last, margins = priority[:count], priority[block - 1 :], _margins(problem, pairs)[:count]
    assert pairs.slack is not None
    resolved = problem.resolving(margins, (NULL * pairs.errors + pairs.slack)[:count])
    is_full = first - last <= cluster_width(block) * resolved
    return ~everywhere(~(is_full & (first - last[-1] > margins)))


def probe_count(problem: Problem) -> int:
    return _PROBES * (2 if problem.target.which == "magnitude" else 1)


def probing(problem: Problem, pairs: Pairs, width: int, seed: Array) -> tuple[Array, Array, float]:
    """Shifts, right-hand sides and a `tol`: no value is missing if all those systems are solved.

    Any pairs after the first k are ignored.
    """
    k = problem.k
    last, kept, error = pairs.values[k - 1], pairs.vectors[0][:, :k], pairs.errors[k - 1]
    side, margin = problem.side(last), _margins(problem, pairs)[k - 1]
    shifts = xp.full(width, last + side * margin)
    if problem.target.which == "magnitude":
        # The mirror image of the last value, moved to where its priority starts to be higher.
        mirror = -last - 2 * problem.shift
        handicap = problem.priority(last, error) - problem.priority(mirror, error)
        mirror -= side * xp.where(side > 0, handicap + margin, handicap / 2)
        shifts = xp.where(xp.arange(width) % 2 == 0, shifts, mirror)
    probes = project_out(
        problem.weighted(kept), random_block(seed, (len(kept), width), kept.dtype), kept
    )
    return shifts, xp.where(pairs.rounding.norm > 0, probes, 0), OVERLOOKED / len(kept) ** 0.5


def is_complete(problem: Problem, pairs: Pairs, needed: Array, seed: Array) -> tuple[Array, Array]:
    """Whether no value is missing, if that is `needed`, and the products that it took to tell."""
    if on_host() and not needed:
        return xp.bool_(True), xp.int32(0)
    shifts, probes, tol = probing(problem, pairs, probe_count(problem), seed)
    system = problem.deflated(pairs, shifts, slice(-1, None))
    found = search(system, xp.where(needed, probes, 0), tol)
    return everywhere(found.solved), xp.where(needed, found.matvecs * len(problem.lengths), 0)
