"""Flexible conjugate gradients, on each column of a block. The preconditioner is not trusted."""

from collections.abc import Callable

from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._backend import (
    repeat,
    xp,
)
from jaxdecomp._linalg.conjugate_residual import Descent
from jaxdecomp._linalg.products import column_dots
from jaxdecomp._linalg.scaling import column_scales, reciprocal

# A preconditioner that needs more steps than this is no help.
_MAX_STEPS = 150


def conjugate_gradient(
    apply: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    rhs: Array,
    tol: ArrayLike,
    min_curvature: ArrayLike,
) -> Descent:
    """Solve M x = b. A `flat` column has the direction that shows it in place of its residual.

    Both outcomes are true of M, whatever the preconditioner is. A column ends with neither where
    that turns out not to be definite.
    """
    size = column_scales(rhs)
    rhs = rhs / size
    target = xp.square(tol) * column_dots(rhs, rhs)
    State = tuple[Descent, Array, Array, Array, Array]

    def step(state: State) -> State:
        (x, r, solved, flat, steps, _), direction, dual, last_slope, active = state
        z = precondition(r)
        z = z / column_scales(z)
        slope = column_dots(r, z)
        active &= xp.isfinite(slope) & (slope != 0) & (slope * last_slope >= 0)
        direction = xp.where(active, z - direction * xp.sum(dual.conj() * z, axis=0), 0)
        image = apply(direction)
        curvature = column_dots(direction, image)
        is_flat = active & (curvature <= min_curvature * column_dots(direction, direction))
        active &= ~is_flat
        inverse = reciprocal(curvature, active).astype(r.dtype)
        length = xp.sum(direction.conj() * r, axis=0) * inverse
        x, r = x + length * direction, xp.where(is_flat, direction, r - length * image)
        solved |= active & (column_dots(r, r) <= target)
        found = Descent(x, r, solved, flat | is_flat, steps + 1)
        return found, direction, image * inverse, xp.sign(slope), active & ~solved

    zero, solved = xp.zeros_like(rhs), column_dots(rhs, rhs) == 0
    start = Descent(zero, rhs, solved, xp.zeros_like(solved), xp.int32(0))
    state = (start, zero, zero, xp.zeros_like(target), ~solved)
    end = repeat(lambda state: xp.any(state[-1]) & (state[0].steps < _MAX_STEPS), step, state)[0]
    return end._replace(solution=end.solution * size)
