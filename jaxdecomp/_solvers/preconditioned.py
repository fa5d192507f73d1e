"""Growth by a preconditioned solve, for soft modes beside stiff ones.

A polynomial in A needs a degree near √(‖A‖ / gap), which under a penalty or in a stiffness matrix
is out of reach. The Jacobi–Davidson method (Sleijpen and van der Vorst, 1996) adds instead a rough
solution t of (θ − A) t = r outside the current vectors, and that solve can be preconditioned.
"""

import dataclasses
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdecomp._kernels.conjugate_residual import conjugate_residual
from jaxdecomp._kernels.products import project_out
from jaxdecomp._problems.base import Pairs, Problem
from jaxdecomp._solvers.growth import Progress, Residuals


class _Memory(NamedTuple):
    pairs: Pairs  # all that are kept
    open: Array  # for each, whether it needs a correction


@dataclasses.dataclass(frozen=True)
class Preconditioned(Residuals):
    """For a basis that keeps one block, and adds one in each cycle."""

    reduction: float = 0.03  # of the residual, by each solve
    steps: int = 300  # for each cycle that `max_iter` allows

    reaches_soft_pairs: ClassVar[bool] = True

    def begin(self, problem: Problem, first: Progress) -> _Memory:
        return self.review(problem, None, first._replace(active=jnp.bool_(False)))[0]

    def propose(
        self, problem: Problem, memory: _Memory, block: Array, image: Array, needed: Array
    ) -> tuple[Array, Array]:
        pairs, open = memory.pairs, memory.open & needed
        gap, dual = problem.gap(pairs, pairs.values, slice(None)), problem.weighted(block)
        residuals = project_out(dual, image - dual * pairs.values.astype(block.dtype), block)
        rhs = jnp.where(open, gap.damping * residuals, 0)
        # A beam or a plate needs a few long solves, so the limit grows with the work so far.
        spent = pairs.matvecs // block.shape[1]
        within_budget = spent // self.steps < problem.settings.max_iter
        limit = jnp.where(within_budget, jnp.maximum(self.steps, spent // 6), 1)
        found = conjugate_residual(gap.apply, rhs, self.reduction, 0.0, limit)
        # Where the system is not definite, its residual is a better vector than the present one.
        correction = gap.damping * jnp.where(found.flat, found.residual, found.solution)
        return jnp.where(open, correction, image), found.steps

    def review(
        self, problem: Problem, memory: _Memory | None, progress: Progress
    ) -> tuple[_Memory, Array]:
        kept = progress.kept
        pairs = progress.best._replace(values=kept.values, vectors=kept.vectors)
        return _Memory(pairs, jnp.full(len(kept.values), progress.active)), jnp.bool_(True)
