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
from jaxdecomp._linalg.scaling import column_scales, reciprocal


class Descent(NamedTuple):
    solution: Array
    residual: Array
    solved: Array  # per column: ‖r‖ ≤ tol ‖b‖
    flat: Array  # per column: stopped unsolved, at rᴴ M r ≤ min_curvature · rᴴ r
    steps: Array


class _State(NamedTuple):
    found: Descent
    direction: Array  # p
    image: Array  # M p
    curvature: Array  # rᴴ M r, a step ago
    squares: Array  # ‖r‖²
    active: Array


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

    def step(state: _State) -> _State:
        (x, r, solved, flat, steps), direction, image, last_curvature, squares, active = state
        applied = apply(r)
        curvature = column_dots(weighted(r), applied)
        flat = flat | (active & (curvature <= min_curvature * squares))
        active = active & ~flat & xp.isfinite(curvature)
        momentum = (curvature * reciprocal(last_curvature, active)).astype(r.dtype)
        direction, image = r + momentum * direction, applied + momentum * image
        length = (curvature * reciprocal(column_dots(image, weighted(image)), active)).astype(
            r.dtype
        )
        x, r = x + length * direction, r - length * image
        squares = column_dots(r, weighted(r))
        solved = squares <= target
        found = Descent(x, r, solved, flat, steps + 1)
        return _State(found, direction, image, curvature, squares, active & ~solved)

    def unfinished(state: _State) -> Array:
        return xp.any(state.active) & (state.found.steps < limit)

    zero, solved = xp.zeros_like(rhs), initial == 0
    start = Descent(zero, rhs, solved, xp.zeros_like(solved), xp.int32(0))
    end = repeat(unfinished, step, _State(start, zero, zero, initial, initial, ~solved)).found
    return end._replace(solution=end.solution * size, residual=end.residual * size)
