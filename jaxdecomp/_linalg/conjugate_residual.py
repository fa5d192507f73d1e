"""The conjugate residual method, on each column of a block at once.

For a positive definite operator it is MINRES with short recurrences. It also watches the
Rayleigh quotient of the residual, which finds a singular or indefinite operator and a vector
that proves it.
"""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._backend import (
    repeat,
    xp,
)
from jaxdecomp._linalg.products import column_dots
from jaxdecomp._linalg.scaling import column_scales, reciprocal


class Descent(NamedTuple):
    solution: Array
    residual: Array
    solved: Array  # per column: ‖r‖ ≤ tol ‖b‖
    flat: Array  # per column: stopped unsolved, at rᴴ M r ≤ min_curvature · rᴴ r
    steps: Array


def conjugate_residual(
    apply: Callable[[Array], Array],
    rhs: Array,
    tol: ArrayLike,
    min_curvature: ArrayLike,
    max_steps: ArrayLike | None = None,
) -> Descent:
    """Solve M x = b for each column, where M is Hermitian with norm near 1.

    A column that is neither `solved` nor `flat` ran out of steps or met a NaN.
    """
    size = column_scales(rhs)
    rhs = rhs / size
    target = xp.square(tol) * column_dots(rhs, rhs)
    limit = min(1000 + 20 * len(rhs), 100_000) if max_steps is None else max_steps
    State = tuple[Descent, Array, Array, Array, Array]

    def step(state: State) -> State:
        (x, r, solved, flat, steps), direction, image, last_curvature, active = state
        applied = apply(r)
        curvature = column_dots(r, applied)
        flat = flat | (active & (curvature <= min_curvature * column_dots(r, r)))
        active = active & ~flat & xp.isfinite(curvature)
        momentum = (curvature * reciprocal(last_curvature, active)).astype(r.dtype)
        direction, image = r + momentum * direction, applied + momentum * image
        length = (curvature * reciprocal(column_dots(image, image), active)).astype(r.dtype)
        x, r = x + length * direction, r - length * image
        solved = column_dots(r, r) <= target
        return Descent(x, r, solved, flat, steps + 1), direction, image, curvature, active & ~solved

    def unfinished(state: State) -> Array:
        return xp.any(state[-1]) & (state[0].steps < limit)

    zero, solved = xp.zeros_like(rhs), column_dots(rhs, rhs) == 0
    start = Descent(zero, rhs, solved, xp.zeros_like(solved), xp.int32(0))
    state = (start, zero, zero, xp.ones_like(target), ~solved)
    end = repeat(unfinished, step, state)[0]
    return end._replace(solution=end.solution * size, residual=end.residual * size)
