"""The conjugate residual method, on each column of a block at once.

For a positive definite operator it is MINRES with short recurrences. It also watches the
Rayleigh quotient of the residual, which finds a singular or indefinite operator and a vector
that proves it.
"""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._backend import repeat, xp
from jaxdecomp._linalg.orthonormal import Weighted, unweighted
from jaxdecomp._linalg.products import column_dots
from jaxdecomp._linalg.scaling import column_scales


class Descent(NamedTuple):
    solution: Array
    residual: Array
    solved: Array  # per column: ‖r‖ ≤ tol ‖b‖
    flat: Array  # per column: stopped unsolved, at rᴴ M r ≤ min_curvature · rᴴ r
    steps: Array
    image: Array | None = None  # M r, for the columns that are `flat`


class _State(NamedTuple):
    solution: Array  # x
    residual: Array  # r
    direction: Array  # p
    image: Array  # M p
    curvature: Array  # rᴴ M r, before the last step
    squares: Array  # ‖r‖²
    steps: Array


def step_limit(length: int) -> int:
    return min(1000 + 20 * length, 100_000)


def conjugate_residual(
    apply: Callable[[Array], Array],
    rhs: Array,
    tol: ArrayLike,
    min_curvature: ArrayLike,
    max_steps: ArrayLike | None = None,
    weighted: Weighted = unweighted,
) -> Descent:
    """Solve M x = b for each column, where M is Hermitian, if `weighted`, with norm near 1.

    A column that is neither `solved` nor `flat` ran out of steps or met a NaN.
    """
    size = column_scales(rhs)
    rhs = rhs / size
    initial = column_dots(rhs, weighted(rhs))
    target = xp.square(tol) * initial
    limit = step_limit(len(rhs)) if max_steps is None else max_steps

    def is_active(curvature: Array, squares: Array) -> Array:
        """Once it is not, a column's residual stays put, and so do these two."""
        return (squares > target) & (curvature > min_curvature * squares) & xp.isfinite(curvature)

    def step(state: _State) -> _State:
        x, r, direction, image, last_curvature, squares, steps = state
        applied = apply(r)
        curvature = column_dots(weighted(r), applied)
        active = is_active(curvature, squares)
        momentum = xp.where(active, curvature / last_curvature, 0).astype(r.dtype)
        direction, image = r + momentum * direction, applied + momentum * image
        length = xp.where(active, curvature / column_dots(image, weighted(image)), 0)
        x, r = x + length.astype(r.dtype) * direction, r - length.astype(r.dtype) * image
        return _State(x, r, direction, image, curvature, column_dots(r, weighted(r)), steps + 1)

    def unfinished(state: _State) -> Array:
        return xp.any(is_active(state.curvature, state.squares)) & (state.steps < limit)

    zero, steep = xp.zeros_like(rhs), xp.full_like(initial, xp.finfo(initial.dtype).max)
    end = repeat(unfinished, step, _State(zero, rhs, zero, zero, steep, initial, xp.int32(0)))
    solved = end.squares <= target
    flat = ~solved & (end.curvature <= min_curvature * end.squares)
    return Descent(
        end.solution * size, end.residual * size, solved, flat, end.steps, end.image * size
    )
