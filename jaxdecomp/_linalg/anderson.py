"""A fixed point of a contraction, by Anderson's acceleration (Walker and Ni, 2011)."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxdecomp._backend import repeat, select, xp
from jaxdecomp._linalg.products import matmul
from jaxdecomp._linalg.scaling import epsilon, reciprocal
from jaxdecomp._linalg.sweep import inverses

_MEMORY = 12
# After so many steps with no progress, a residual of so many `tol` is taken for rounding error.
_PATIENCE, _STALLED = 30, 100


class Step(NamedTuple):
    image: Array
    # Of the point, not its image. No plain step lowers it by more than `noise`.
    merit: Array
    noise: Array


class Fixed(NamedTuple):
    point: Array
    residual: Array
    converged: Array
    steps: Array
    merit: Array


class _State(NamedTuple):
    best: Fixed
    trial: Array
    last: Step  # at the last point that was accepted
    change: Array  # its image less that point
    images: Array  # differences between accepted steps, in rows
    changes: Array
    reach: Array  # the share of the extrapolation that is trusted
    highest: Array  # merit so far
    idle: Array  # steps since that rose, or the residual fell


def fixed_point(step: Callable[[Array], Step], start: Array, tol: Array, max_steps: Array) -> Fixed:
    """Until a step moves the real vector by less than `tol`.

    An extrapolation that lowers the merit is shortened. So the search does not end at a saddle.
    """

    def advance(state: _State) -> _State:
        new, steps = step(state.trial), state.best.steps
        change = new.image - state.trial
        residual, is_plain = xp.linalg.norm(change), xp.all(state.trial == state.last.image)
        accepted = is_plain | (xp.isfinite(residual) & (new.merit >= state.last.merit - new.noise))
        unit = reciprocal(xp.linalg.norm(change - state.change), steps > 0)
        unit = xp.where(xp.isfinite(unit), unit, 0)
        history = (
            xp.vstack([unit * (now - before), rows[:-1]])
            for now, before, rows in (
                (new.image, state.last.image, state.images),
                (change, state.change, state.changes),
            )
        )
        kept: Any = select(accepted, (new, change, *history), state[2:6])
        last, change, images, changes = kept
        reach = xp.where(accepted, xp.minimum(2 * state.reach, 1), state.reach / 4)

        gram = matmul(changes, changes.T) + 8 * epsilon(start.dtype) * xp.eye(
            _MEMORY, dtype=start.dtype
        )
        shares = matmul(inverses(gram[..., None])[0][..., 0], matmul(changes, change[:, None]))
        jump = matmul(shares.T, images)[0]
        # A jump against the plain step heads for a point that repels. So go the other way.
        jump = xp.where((xp.sum((change - jump) * change) < 0) & (new.noise > 0), -jump, jump)
        trial = last.image - xp.where(accepted, reach, 0) * jump

        residual = xp.where(accepted, residual, state.best.residual)
        lowest = xp.minimum(residual, state.best.residual)
        gained = (residual < 0.9 * state.best.residual) | (new.merit > state.highest + new.noise)
        idle = xp.where(gained, 0, state.idle + 1)
        converged = (residual <= tol) | ((idle >= _PATIENCE) & (residual <= _STALLED * tol))
        best = Fixed(
            last.image,
            xp.where(gained | converged, residual, lowest),
            converged,
            steps + 1,
            last.merit,
        )
        return _State(
            select(is_open(state), best, state.best),
            trial,
            last,
            change,
            images,
            changes,
            reach,
            xp.fmax(state.highest, new.merit),
            idle,
        )

    def is_open(state: _State) -> Array:
        return (
            ~state.best.converged & (state.best.steps < max_steps) & ~xp.isnan(state.best.residual)
        )

    zero, count = xp.zeros((), start.dtype), xp.int32(0)
    empty, first = (
        xp.zeros((_MEMORY, len(start)), start.dtype),
        Fixed(start, zero + xp.inf, xp.bool_(False), count, zero),
    )
    state = _State(
        first,
        start,
        Step(start, zero, zero),
        xp.zeros_like(start),
        empty,
        empty,
        zero + 1,
        zero - xp.inf,
        count,
    )
    return repeat(is_open, advance, state).best
