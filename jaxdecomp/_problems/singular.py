"""A v = σ u and Aᴴ u = σ v. This is the one place that turns a wide matrix into a tall one."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.control import batch_max
from jaxdecomp._jax.pytree import pytree
from jaxdecomp._jax.rules import Along, latent, with_tangent
from jaxdecomp._kernels.diagonal import inverted, scaled
from jaxdecomp._kernels.jacobi import jacobi_svd
from jaxdecomp._kernels.products import adjoint, inner, matmul, project_out
from jaxdecomp._kernels.random import fold
from jaxdecomp._kernels.scaling import reciprocal
from jaxdecomp._kernels.stacks import on_whole_batch
from jaxdecomp._kernels.svd import full_svd
from jaxdecomp._operators.base import Operator, Scaled
from jaxdecomp._operators.survey import Survey, survey_general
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
from jaxdecomp._rounding import NULL, Sides
from jaxdecomp._subspace.subspace import Subspace

Factors = tuple[Sides, Array]  # (V, U), and the core
Output = tuple[Factors, Array | None]  # and the spill


@pytree
class Singular(Problem):
    operator: Scaled
    source: Scaled
    # (m, 1): rows of the input so small that U must be accurate relative to them.
    faint: Array | None = None

    @classmethod
    def pose(
        cls,
        operator: Operator,
        target: Target,
        settings: Settings,
        start: Array | None,
        by_entries: bool,
        survey: Survey | None = None,
    ) -> "Singular":
        """A caller that has seen every entry already may give the `survey`."""
        frozen, settings = lax.stop_gradient((operator, settings))
        ready = frozen
        if survey is None:
            survey, ready = survey_general(frozen, settings.seed(0), by_entries)
        wide = operator.shape[0] < operator.shape[1]
        working, source = (Scaled(a, 1 / survey.scale, wide) for a in (ready, operator))
        if start is not None and wide:
            start = working.rmatmul(start)
        return cls(working, source, jnp.zeros_like(survey.scale), survey, settings, start, target)

    def squared_norm(self) -> Array:
        """‖A‖², in the Frobenius norm. It is differentiable."""
        return self.source.base.squared_norm(self.source.factor, self.source.flipped)

    @property
    def lengths(self) -> tuple[int, ...]:
        return self.operator.shape[::-1]

    def images(self, vectors: Sides) -> Sides:
        right, left = vectors
        return self.operator.rmatmul(left), self.operator.matmul(right)

    def extend(self, new_part: Extenders, block: Array, seed: Array) -> tuple[Sides, Sides]:
        """A step of block Golub–Kahan–Lanczos, with full reorthogonalisation."""
        right = new_part[0](block, fold(seed, 0))
        image = self.operator.matmul(right)
        left = new_part[1](image, fold(seed, 1))
        return (right, left), (self.operator.rmatmul(left), image)

    def decompose(self, matrix: Array) -> tuple[Array, Sides]:
        left, values, right = full_svd(matrix)
        return values, (right, left)

    def rotate(self, square: Array) -> Sides:
        left, _, right = on_whole_batch(lambda stack: jacobi_svd(stack)[0])(square)
        return right, left

    def gap(self, pairs: Pairs, bars: Array, nearest: Array | slice) -> Gap:
        """1 − Aᴴ A / bar², with the kept vectors taken out on both sides of both products."""
        (right, left), operator = pairs.vectors, self.operator.prepared()
        inverse = reciprocal(bars, bars > NULL * pairs.errors[nearest])

        def normal(block: Array) -> Array:
            def by_products() -> Array:
                return operator.rmatmul(project_out(left, operator.matmul(block)))

            if pairs.gram is None:
                return by_products()
            gram, resolves = pairs.gram
            return lax.cond(batch_max(~resolves), by_products, lambda: matmul(gram, block))

        def apply(block: Array) -> Array:
            image = project_out(right, normal(project_out(right, block)))
            return block - image * (inverse**2).astype(block.dtype)

        def at(values: Array) -> Array:
            return jnp.where(inverse > 0, (bars - values) * (bars + values) * inverse**2, 1)

        return Gap(apply, jnp.ones((), right.dtype), at)

    def subspace(self, pairs: Pairs, outside: Outside) -> Subspace:
        rows, columns = self.operator.shape

        def tangent(along: Along, output: Output, problem: Singular, pairs: Pairs) -> Output:
            ((right, left), _), spill = output
            pushed = along(lambda moved, _: moved.source.matmul(right))
            if problem.k == columns:
                return _tangent_of_all(pairs, output, pushed)
            pulled = along(lambda moved, _: moved.source.rmatmul(left))
            return problem._tangent(pairs, outside, output[0], (pulled, pushed)), spill

        @with_tangent(tangent)
        def factors(problem: Singular, pairs: Pairs) -> Output:
            # A Rayleigh quotient that is rounding error may be negative.
            core = jnp.diag(jnp.maximum(pairs.values, 0)).astype(problem.operator.dtype)
            spill = jnp.zeros_like(pairs.vectors[1]) if rows > columns == problem.k else None
            return (pairs.vectors, core), spill

        (bases, core), spill = factors(self, self._with_exact_rows(pairs))
        return self.in_own_terms(
            Subspace(bases, core, self.resolution(pairs), self.survey.scale, spill)
        )

    def in_own_terms(self, tall: Subspace) -> Subspace:
        """The subspace of the input, from that of its tall view."""
        if not self.operator.flipped:
            return tall
        return tall._replace(bases=tall.bases[::-1], core=adjoint(tall.core))

    def _with_exact_rows(self, pairs: Pairs) -> Pairs:
        """A solver's U has errors near eps in every row. Those of A V / S shrink with the row."""
        if self.faint is None:
            return pairs
        resolved = pairs.values > NULL * pairs.errors
        inverse = reciprocal(pairs.values, resolved).astype(self.operator.dtype)
        vectors, rows = list(pairs.vectors), 0 if self.operator.flipped else 1
        exact = self.images(pairs.vectors)[rows] * inverse
        vectors[rows] = jnp.where(self.faint & resolved, exact, vectors[rows])
        return pairs._replace(vectors=tuple(vectors))

    def _tangent(self, pairs: Pairs, outside: Outside, factors: Factors, moved: Sides) -> Factors:
        """For A V = U S and Aᴴ U = V Sᴴ, given dAᴴ U and dA V:

            dS = Uᴴ dA V        dU S − P_U A dV = P_U dA V        dV Sᴴ − P_V Aᴴ dU = P_V dAᴴ U

        This is written for a full core, so that it can be differentiated again.
        """
        (right, left), core = factors
        d_core = inner(left, moved[1])
        Point = tuple[Singular, Pairs, Factors]

        # The terms in `norm` make the system invertible along the kept vectors too.
        def apply(point: Point, unknowns: Sides) -> Sides:
            problem, pairs, ((right, left), core) = point
            y, x = map(project_out, (right, left), unknowns)
            pulled = project_out(right, problem.source.rmatmul(x))
            pushed = project_out(left, problem.source.matmul(y))
            return (
                matmul(y, adjoint(core)) - pulled + problem.norm(pairs) * (unknowns[0] - y),
                matmul(x, core) - pushed + problem.norm(pairs) * (unknowns[1] - x),
            )

        def solve(point: Point, rhs: Sides) -> Sides:
            problem, pairs, _ = point
            c, b = map(project_out, pairs.vectors, rhs)
            y, x = problem.solve_beside(pairs, outside, c, b)
            return y + (rhs[0] - c) / problem.norm(pairs), x + (rhs[1] - b) / problem.norm(pairs)

        rhs = tuple(map(project_out, (right, left), moved))
        return hermitian_solve(apply, solve, (self, pairs, factors), rhs), d_core

    def solve_beside(self, pairs: Pairs, outside: Outside, c: Array, b: Array) -> Sides:
        """y, x with σ y − Aᴴ x = c and σ x − A y = b, outside the kept vectors.

        Eliminating x leaves (σ² − Aᴴ A) y = σ c + Aᴴ b, on the short side and in half the steps.
        """
        (right, left), operator = pairs.vectors, self.operator.prepared()
        inverse = reciprocal(pairs.values, pairs.values > NULL * pairs.errors).astype(b.dtype)
        b, c = b * inverse, c * inverse
        returned = project_out(right, operator.rmatmul(b)) * inverse

        # At a tie with a dropped triplet (u, v), only the direction (u, v) is singular. The least-
        # norm answer keeps the part along (u, −v), which is the tied part of a second system.
        def one_system(wanted: Array, rhs: Array) -> tuple[Array, tuple[Array, Array]]:
            solution, tied_part = outside(self, pairs, jnp.where(wanted, rhs, 0))
            return jnp.any(tied_part != 0, axis=0), (solution, tied_part)

        systems = jnp.stack([c + returned, c - returned])
        found: Any = lax.scan(one_system, jnp.ones(len(inverse), bool), systems)
        _, (solutions, tied_parts) = found
        y = solutions[0] + tied_parts[1] / 4
        return y, b + project_out(left, operator.matmul(y - tied_parts[0] / 2)) * inverse


def _tangent_of_all(pairs: Pairs, output: Output, pushed: Array) -> Output:
    """With every triplet, V stays put and nothing is solved. For the spill R = A V − U S:

    dS = Uᴴ dA V + dUᴴ R        dU = P_U dA V S⁺        dR = dA V − U dS − dU S
    """
    ((right, left), core), spill = output
    d_core = inner(left, pushed)
    if spill is None:
        return ((jnp.zeros_like(right), jnp.zeros_like(left)), d_core), None
    beside = pushed - matmul(left, d_core)
    d_left = scaled(beside, inverted(core, pairs.values > NULL * pairs.errors))

    def through_spill(point: Sides, d_left: Array) -> Sides:
        turn = inner(d_left, point[1])
        return turn, matmul(point[0], turn)

    turn, lost = latent(through_spill, (left, spill), (core, spill), d_left)
    d_spill = beside - lost - scaled(d_left, core)
    return ((jnp.zeros_like(right), d_left), d_core + turn), d_spill
