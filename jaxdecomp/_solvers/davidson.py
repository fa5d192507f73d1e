"""Growth by an approximate A⁻¹ on the residuals, which is Davidson's method.

That is the user's preconditioner, or else a few steps of a solve with A under its own diagonal.
Unlike Jacobi–Davidson's, those steps take no product with B and no projection.
"""

import dataclasses
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdecomp._kernels.conjugate_residual import conjugate_residual
from jaxdecomp._kernels.products import column_dots
from jaxdecomp._kernels.scaling import column_scales, reciprocal
from jaxdecomp._problems.base import Problem
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._solvers.growth import Progress, Residuals

# A solve takes this many steps for each √(diagonal / value), within the limits below.
_DEPTH = 2.0
_MIN_STEPS, _MAX_STEPS = 2, 400


class _Memory(NamedTuple):
    rows: Array  # (n, 1): the size of each row of A
    reach: Array  # of the last value that is kept


@dataclasses.dataclass(frozen=True)
class Davidson(Residuals):
    given: bool = False  # take `problem.preconditioner`

    reaches_soft_pairs: ClassVar[bool] = True

    @property
    def may_hide_values(self) -> bool:
        return self.given

    def begin(self, problem: Problem, first: Progress) -> _Memory:
        return self.review(problem, None, first)[0]

    def propose(
        self, problem: Problem, memory: _Memory, block: Array, image: Array, needed: Array
    ) -> tuple[Array, Array]:
        assert isinstance(problem, Hermitian)
        open = needed & jnp.any(image != block)  # a start comes as its own image
        residuals = image - problem.weighted(block) * column_dots(block, image)
        residuals = jnp.where(open, residuals / column_scales(residuals), 0)
        if problem.preconditioner is not None and self.given:
            correction, steps = problem.preconditioner.matmul(residuals), jnp.int32(0)
        else:
            correction, steps = _rough_solve(problem, memory, block, residuals)
        usable = jnp.all(jnp.isfinite(correction), axis=0) & jnp.any(correction != 0, axis=0)
        return jnp.where(open, jnp.where(usable, correction, residuals), image), steps

    def review(
        self, problem: Problem, memory: _Memory | None, progress: Progress
    ) -> tuple[_Memory, Array]:
        assert isinstance(problem, Hermitian)
        rounding, rows = progress.best.rounding, problem.diagonal
        rows = rounding.level * rounding.weights[0] ** 2 if rows is None else jnp.abs(rows)
        return _Memory(rows, jnp.abs(progress.kept.values[-1])), jnp.bool_(True)


def _rough_solve(
    problem: Problem, memory: _Memory, block: Array, residuals: Array
) -> tuple[Array, Array]:
    squares = jnp.abs(block) ** 2
    rows = memory.rows + memory.reach * reciprocal(jnp.max(jnp.sum(squares, axis=0)))
    damping = reciprocal(jnp.sqrt(rows))
    # The Rayleigh quotient of the last kept pair, under the damping. The basis holds softer modes.
    softest = memory.reach * reciprocal(jnp.max(jnp.sum(rows * squares, axis=0)))
    steps = jnp.clip(_DEPTH * reciprocal(jnp.sqrt(softest)), _MIN_STEPS, _MAX_STEPS).astype(
        jnp.int32
    )
    found = conjugate_residual(
        lambda x: damping * problem.operator.matmul(damping * x),
        damping * residuals,
        1e-3,
        softest / 4,
        steps,
    )
    rest = jnp.where(found.flat, found.residual * reciprocal(softest), 0)
    return damping * (found.solution + rest), found.steps
