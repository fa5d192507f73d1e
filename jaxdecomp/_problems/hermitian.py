"""A v = λ v for a Hermitian A."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdecomp._jax.pytree import pytree
from jaxdecomp._jax.rules import Along, with_tangent
from jaxdecomp._kernels.conjugate_gradient import conjugate_gradient
from jaxdecomp._kernels.conjugate_residual import Descent
from jaxdecomp._kernels.diagonal import scaled
from jaxdecomp._kernels.full import full_eigh
from jaxdecomp._kernels.jacobi import jacobi_eigh
from jaxdecomp._kernels.products import hermitian_part, inner, matmul, project_out
from jaxdecomp._kernels.scaling import reciprocal
from jaxdecomp._kernels.stacks import on_whole_batch
from jaxdecomp._operators.base import HermitianPart, Operator, Scaled
from jaxdecomp._operators.survey import survey_hermitian
from jaxdecomp._problems.base import (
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

Factors = tuple[Array, Array]  # the basis and the core

# A derived problem is solved to this share of `tol`. The rest is left for rounding in the check.
_TOL_SHARE = 0.8


@pytree
class Hermitian(Problem):
    """It is written with a B, which is the identity here, so that `Pencil` shares all of it."""

    preconditioner: Operator | None = None
    diagonal: Array | None = None  # (n, 1), of `operator`, if its entries are stored
    energy: Array | None = None  # the sum that the wanted values must reach, with k as a cap

    @classmethod
    def pose(
        cls,
        operator: Operator,
        target: Target,
        settings: Settings,
        start: Array | None,
        by_entries: bool,
        shifts: bool = True,
    ) -> "Hermitian":
        frozen, settings = lax.stop_gradient((operator, settings))
        survey, working, shift = survey_hermitian(frozen, settings.seed(0), by_entries, shifts)
        # With all pairs only the core moves, and the rule takes the Hermitian part of that itself.
        as_it_is = operator.self_adjoint or target.k == operator.shape[0]
        source = Scaled(operator if as_it_is else HermitianPart(operator), 1 / survey.scale)
        diagonal = None
        if not shifts and operator.storage != "function":
            diagonal = frozen.diagonal().real[:, None] / survey.scale
        return cls(working, source, shift, survey, settings, start, target, None, diagonal)

    @classmethod
    def derived(cls, square: Operator, problem: Problem, start: Array | None) -> "Hermitian":
        """A step on the way to `problem`, which has been surveyed. It has no derivative."""
        settings = problem.settings._replace(tol=_TOL_SHARE * problem.settings.tol)
        return cls(
            square,
            square,
            problem.shift,
            problem.survey,
            settings,
            start,
            problem.target,
            known=problem.known,
        )

    def source_weighted(self, block: Array) -> Array:
        return block

    @property
    def lengths(self) -> tuple[int, ...]:
        return self.operator.shape[:1]

    def images(self, vectors: Sides) -> Sides:
        return (self.operator.matmul(vectors[0]),)

    def decompose(self, matrix: Array) -> tuple[Array, Sides]:
        values, vectors = full_eigh(matrix)
        return values, (vectors,)

    def rotate(self, square: Array) -> Sides:
        return (on_whole_batch(jacobi_eigh)(hermitian_part(square))[1],)

    def gap(self, pairs: Pairs, bars: Array, nearest: Array | slice) -> Gap:
        """±(bar·B − A) outside the kept vectors, over the pair's size; along them, about 1."""
        (kept,), size, operator = (
            pairs.vectors,
            self._sizes(pairs)[nearest],
            self.operator.prepared(),
        )
        weight, dual, dtype = self.side(bars) / size, self.weighted(kept), kept.dtype
        damping = pairs.rounding.damping(bars / self.stretch(pairs)[nearest], size)
        stiffness = reciprocal(inner(jnp.abs(dual) ** 2, damping**2)).astype(dtype)
        damping = damping.astype(dtype)

        def shifted(block: Array) -> Array:
            image = self.weighted(block) * bars.astype(dtype) - operator.matmul(block)
            return image * weight.astype(dtype)

        def apply(block: Array) -> Array:
            block = damping * block
            along = inner(dual, block)
            image = shifted(block - matmul(kept, along))
            return damping * (image + matmul(dual, stiffness * along - inner(kept, image)))

        def guided(rhs: Array, tol: ArrayLike, min_curvature: ArrayLike) -> Descent:
            def precondition(block: Array) -> Array:
                assert self.preconditioner is not None
                return project_out(kept, self.preconditioner.matmul(block), dual)

            outside = partial(project_out, dual, dual=kept)
            return conjugate_gradient(
                lambda x: outside(shifted(x)), precondition, outside(rhs), tol, min_curvature
            )

        return Gap(
            apply,
            damping,
            lambda values: (bars - values) * weight,
            guided if self.preconditioner else None,
        )

    def subspace(self, pairs: Pairs, outside: Outside) -> Subspace:
        def tangent(along: Along, output: Factors, problem: Hermitian, pairs: Pairs) -> Factors:
            basis, core = output
            pushed = along(lambda moved, _: moved.source.matmul(basis))
            if not problem.has_mass:
                return problem._tangent(pairs, outside, output, pushed)
            weighed = along(lambda moved, _: moved.source_weighted(basis))
            d_basis, d_core = problem._tangent(
                pairs, outside, output, pushed - scaled(weighed, core)
            )
            return d_basis - matmul(basis, hermitian_part(inner(basis, weighed))) / 2, d_core

        @with_tangent(tangent)
        def invariant(problem: Hermitian, pairs: Pairs) -> Factors:
            (basis,) = pairs.vectors
            return basis, jnp.diag(pairs.values + problem.shift).astype(basis.dtype)

        basis, core = invariant(self, pairs)
        return Subspace((basis,), core, self.resolution(pairs), self.survey.scale)

    def _tangent(self, pairs: Pairs, outside: Outside, factors: Factors, pushed: Array) -> Factors:
        """For A Q = B Q T and P = I − B Q Qᴴ, given R = dA Q − dB Q T:

            dT = (Qᴴ R + Rᴴ Q) / 2        B Z T − P A Z = P R,  with Qᴴ B Z = 0

        Then dQ = Z − Q Qᴴ dB Q / 2. It is written for a full core, to be differentiated again.
        """
        basis = factors[0]
        d_core = hermitian_part(inner(basis, pushed))
        if basis.shape[0] == basis.shape[1]:
            return jnp.zeros_like(basis), d_core
        Point = tuple[Hermitian, Pairs, Factors]

        # The term in `norm` makes the system invertible along the kept vectors too.
        def apply(point: Point, unknowns: Sides) -> Sides:
            problem, pairs, (basis, core) = point
            dual = problem.source_weighted(basis)
            along = inner(dual, unknowns[0])
            x = unknowns[0] - matmul(basis, along)
            image = matmul(problem.source_weighted(x), core) - problem.source.matmul(x)
            return (image + matmul(dual, problem.norm(pairs) * along - inner(basis, image)),)

        def solve(point: Point, rhs: Sides) -> Sides:
            problem, pairs, _ = point
            (kept,), along = pairs.vectors, inner(pairs.vectors[0], rhs[0])
            b = rhs[0] - matmul(problem.weighted(kept), along)
            x, _ = outside(problem, pairs, b * (problem.side(pairs.values) / problem._sizes(pairs)))
            return (x + matmul(kept, along) / problem.norm(pairs),)

        rhs = (project_out(self.source_weighted(basis), pushed, basis),)
        return hermitian_solve(apply, solve, (self, pairs, factors), rhs)[0], d_core

    def _sizes(self, pairs: Pairs) -> Array:
        """A positive scale for each pair's own system, in the shifted operator."""
        sizes = self.sizes(pairs.rounding, pairs.values, pairs.vectors) + jnp.abs(pairs.values)
        sizes = sizes / self.stretch(pairs) + pairs.rounding.eps * jnp.abs(self.shift)
        return jnp.where(sizes > 0, sizes, 1)
