"""A v = λ v for a Hermitian A."""

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.pytree import pytree
from jaxdecomp._jax.rules import Along, with_tangent
from jaxdecomp._kernels.full import full_eigh
from jaxdecomp._kernels.jacobi import jacobi_eigh
from jaxdecomp._kernels.products import hermitian_part, inner, matmul, project_out
from jaxdecomp._kernels.scaling import reciprocal
from jaxdecomp._kernels.stacks import on_whole_batch
from jaxdecomp._operators.base import HermitianPart, Operator, Scaled
from jaxdecomp._operators.survey import survey_hermitian
from jaxdecomp._problems.base import (
    Extenders,
    Gap,
    Outside,
    Pairs,
    Problem,
    Settings,
    Target,
    hermitian_solve,
)
from jaxdecomp._rounding import Sides
from jaxdecomp._subspace.subspace import Subspace


@pytree
class Hermitian(Problem):
    @classmethod
    def pose(
        cls,
        operator: Operator,
        target: Target,
        settings: Settings,
        start: Array | None,
        by_entries: bool,
    ) -> "Hermitian":
        frozen, settings = lax.stop_gradient((operator, settings))
        survey, working, shift = survey_hermitian(frozen, settings.seed(0), by_entries)
        # With all pairs only the core moves, and the rule takes the Hermitian part of that itself.
        as_it_is = operator.self_adjoint or target.k == operator.shape[0]
        source = Scaled(operator if as_it_is else HermitianPart(operator), 1 / survey.scale)
        return cls(working, source, shift, survey, settings, start, target)

    @property
    def lengths(self) -> tuple[int, ...]:
        return self.operator.shape[:1]

    def images(self, vectors: Sides) -> Sides:
        return (self.operator.matmul(vectors[0]),)

    def extend(self, new_part: Extenders, block: Array, seed: Array) -> tuple[Sides, Sides]:
        """A step of block Lanczos, with full reorthogonalisation."""
        vectors = (new_part[0](block, seed),)
        return vectors, self.images(vectors)

    def decompose(self, matrix: Array) -> tuple[Array, Sides]:
        values, vectors = full_eigh(matrix)
        return values, (vectors,)

    def rotate(self, square: Array) -> Sides:
        return (on_whole_batch(jacobi_eigh)(hermitian_part(square))[1],)

    def gap(self, pairs: Pairs, bars: Array, nearest: Array | slice) -> Gap:
        """±(bar − A) outside the kept vectors, over the pair's size; along them, about 1."""
        (kept,), size = pairs.vectors, self._sizes(pairs)[nearest]
        weight, dtype = self.side(bars) / size, kept.dtype
        damping = pairs.rounding.damping(bars, size)
        stiffness = reciprocal(inner(jnp.abs(kept) ** 2, damping**2)).astype(dtype)
        damping, operator = damping.astype(dtype), self.operator.prepared()

        def apply(block: Array) -> Array:
            block = damping * block
            along = inner(kept, block)
            outside = block - matmul(kept, along)
            image = outside * bars.astype(dtype) - operator.matmul(outside)
            image *= weight.astype(dtype)
            return damping * (image + matmul(kept, stiffness * along - inner(kept, image)))

        return Gap(apply, damping, lambda values: (bars - values) * weight)

    def subspace(self, pairs: Pairs, outside: Outside) -> Subspace:
        def tangent(
            along: Along, output: tuple[Array, Array], problem: Hermitian, pairs: Pairs
        ) -> tuple[Array, Array]:
            pushed = along(lambda moved, _: moved.source.matmul(output[0]))
            return problem._tangent(pairs, outside, *output, pushed)

        @with_tangent(tangent)
        def invariant(problem: Hermitian, pairs: Pairs) -> tuple[Array, Array]:
            (basis,) = pairs.vectors
            return basis, jnp.diag(pairs.values + problem.shift).astype(basis.dtype)

        basis, core = invariant(self, pairs)
        return Subspace((basis,), core, self.resolution(pairs), self.survey.scale)

    def _tangent(
        self, pairs: Pairs, outside: Outside, basis: Array, core: Array, pushed: Array
    ) -> tuple[Array, Array]:
        """For A Q = Q T and P = I − Q Qᴴ, given dA Q:

            dT = Qᴴ dA Q        dQ T − P A dQ = P dA Q,  with dQ = P dQ

        This is written for a full core, so that it can be differentiated again.
        """
        d_core = hermitian_part(inner(basis, pushed))
        if basis.shape[0] == basis.shape[1]:
            return jnp.zeros_like(basis), d_core
        Point = tuple[Hermitian, Pairs, Array, Array]

        # The term in `norm` makes the system invertible along the kept vectors too.
        def apply(point: Point, unknowns: Sides) -> Sides:
            problem, pairs, basis, core = point
            x = project_out(basis, unknowns[0])
            image = project_out(basis, problem.source.matmul(x))
            return (matmul(x, core) - image + problem.norm(pairs) * (unknowns[0] - x),)

        def solve(point: Point, rhs: Sides) -> Sides:
            problem, pairs, _, _ = point
            b = project_out(pairs.vectors[0], rhs[0])
            x, _ = outside(problem, pairs, b * (problem.side(pairs.values) / problem._sizes(pairs)))
            return (x + (rhs[0] - b) / problem.norm(pairs),)

        point, rhs = (self, pairs, basis, core), (project_out(basis, pushed),)
        return hermitian_solve(apply, solve, point, rhs)[0], d_core

    def _sizes(self, pairs: Pairs) -> Array:
        """A positive scale for each pair's own system, in the shifted operator."""
        sizes = pairs.rounding.sizes(pairs.vectors) + jnp.abs(pairs.values)
        sizes += pairs.rounding.eps * jnp.abs(self.shift)
        return jnp.where(sizes > 0, sizes, 1)
