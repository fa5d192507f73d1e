"""A v = σ u and Aᴴ u = σ v. This is the one place that turns a wide matrix into a tall one."""

from typing import Any

import jax
from jax import Array, lax

from jaxdecomp._backend import (
    branch,
    constant,
    xp,
)
from jaxdecomp._jax.double import has_more_digits, in_double
from jaxdecomp._jax.platform import on_cpu
from jaxdecomp._jax.pytree import pytree
from jaxdecomp._jax.rules import Along, with_tangent
from jaxdecomp._jax.vanishing import latent
from jaxdecomp._linalg.dense import Decomposition, dense_svd
from jaxdecomp._linalg.diagonal import inverted, scaled
from jaxdecomp._linalg.orthonormal import cholesky_qr
from jaxdecomp._linalg.products import adjoint, column_any, inner, matmul, project_out
from jaxdecomp._linalg.scaling import reciprocal
from jaxdecomp._linalg.svd import full_svd
from jaxdecomp._operators.base import Operator, Scaled
from jaxdecomp._operators.validation import Validation, validate_general
from jaxdecomp._problems.base import DeflatedSolve, Problem, hermitian_solve
from jaxdecomp._problems.records import Deflated, Pairs, Ritz, Settings, Target
from jaxdecomp._rounding import NULL, Sides
from jaxdecomp._subspace.subspace import Subspace

# The derivative multiplies by a stored Aᴴ A only if the kept values span at most this factor.
_GRAM_RANGE = 30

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
        validation: Validation | None = None,
    ) -> "Singular":
        """A caller that has seen every entry already may give the `validation`."""
        frozen, settings = constant((operator, settings))
        ready = frozen
        if validation is None:
            validation, ready = validate_general(frozen, settings.seed(0), by_entries)
        wide = operator.shape[0] < operator.shape[1]
        working, source = (Scaled(a, 1 / validation.scale, wide) for a in (ready, operator))
        if start is not None and wide:
            start = working.rmatmul(start)
        return cls(
            working,
            source,
            xp.zeros_like(validation.scale),
            validation,
            settings,
            start,
            target,
            operator.storage,
        )

    def squared_norm(self) -> Array:
        """‖A‖², in the Frobenius norm. It is differentiable."""
        return self.source.base.squared_norm(self.source.factor, self.source.flipped)

    @property
    def lengths(self) -> tuple[int, ...]:
        return self.operator.shape[::-1]

    def images(self, vectors: Sides) -> Sides:
        right, left = vectors
        return self.operator.rmatmul(left), self.operator.matmul(right)

    def hermitian_form(self, block: Array) -> Array:
        return self.operator.rmatmul(self.operator.matmul(block))

    def from_hermitian_form(self, values: Array, vectors: Array) -> Ritz:
        image = self.operator.matmul(vectors)
        left = cholesky_qr(image, self.settings.seed(1))
        return Ritz(values, (vectors, left), (self.operator.rmatmul(left), image))

    def _dense_svd(self, matrix: Array, tol: Array, refined: bool = True) -> Decomposition:
        return dense_svd(matrix, tol, self.validation.eps, self.usable if refined else None)

    def decompose(self, refined: bool = True) -> tuple[Decomposition, Ritz]:
        a = self.operator.entries().astype(self.dtype)
        tol = xp.minimum(self.settings.tol, self.flat_rounding().default_tol)
        found = self._dense_svd(a, tol, refined)
        v, u = found.vectors
        return found, Ritz(found.values, (v, u), (inner(a, u), matmul(a, v)))

    def rayleigh_ritz(self, kept: Ritz, new: Array, seed: Array) -> Ritz:
        """From the SVD of A W, which squares nothing. See Goldenberg, Stathopoulos and Romero, "A
        Golub–Kahan Davidson method for accurately computing a few singular triplets" (2019).
        """
        basis = xp.hstack([kept.vectors[0], new])
        image = self.operator.matmul(basis)
        values, vectors = self._projected_svd(self._left_span(kept, image, seed))
        best = self.best_first(values)[: new.shape[1]]
        coefficients, left = (x[:, best] for x in vectors)
        images = self.operator.rmatmul(left), matmul(image, coefficients)
        return Ritz(values[best], (matmul(basis, coefficients), left), images)

    def _projected_svd(self, image: Array) -> tuple[Array, Sides]:
        """With twice the digits, LAPACK needs no refining. But it would gather a sharded block."""
        if has_more_digits(image) and on_cpu() and jax.device_count() == 1:
            left, values, right, _ = in_double(full_svd, image)
            return values, (right, left)
        found = self._dense_svd(image, 0 * self.shift)
        return found.values, found.vectors

    def _left_span(self, kept: Ritz, image: Array, seed: Array) -> Array:
        return image

    def deflated(self, pairs: Pairs, shifts: Array, nearest: Array | slice) -> Deflated:
        """1 − Aᴴ A / shift², with the kept vectors taken out on both sides of both products."""
        (right, left), operator = pairs.vectors, self.operator.prepared()
        inverse = reciprocal(shifts, shifts > NULL * pairs.errors[nearest])

        def normal(block: Array) -> Array:
            def by_products() -> Array:
                return operator.rmatmul(project_out(left, operator.matmul(block)))

            if (gram := pairs.gram) is None:
                return by_products()
            is_blurred = pairs.values[0] > _GRAM_RANGE * pairs.values[-1]
            return branch(is_blurred, by_products, lambda: matmul(gram, block))

        def apply(block: Array) -> Array:
            return block - project_out(right, normal(project_out(right, block))) * inverse**2

        def at(values: Array) -> Array:
            return xp.where(inverse > 0, (shifts - values) * (shifts + values) * inverse**2, 1)

        return Deflated(apply, xp.ones((), right.dtype), at)

    def subspace(self, pairs: Pairs, solver: DeflatedSolve) -> Subspace:
        rows, columns = self.operator.shape

        def tangent(along: Along, output: Output, problem: Singular, pairs: Pairs) -> Output:
            ((right, left), _), spill = output
            pushed = along(lambda moved, _: moved.source.matmul(right))
            if problem.k == columns:
                return _tangent_of_all(pairs, output, pushed)
            pulled = along(lambda moved, _: moved.source.rmatmul(left))
            return problem._tangent(pairs, solver, output[0], (pulled, pushed)), spill

        @with_tangent(tangent)
        def factors(problem: Singular, pairs: Pairs) -> Output:
            # A Rayleigh quotient that is rounding error may be negative.
            core = xp.diag(xp.maximum(pairs.values, 0)).astype(problem.operator.dtype)
            spill = xp.zeros_like(pairs.vectors[1]) if rows > columns == problem.k else None
            return (pairs.vectors, core), spill

        (bases, core), spill = factors(self, self._with_exact_rows(pairs))
        return self.in_own_terms(
            Subspace(bases, core, self.resolution(pairs), self.validation.scale, spill)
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
        vectors[rows] = xp.where(self.faint & resolved, exact, vectors[rows])
        return pairs._replace(vectors=tuple(vectors))

    def _tangent(
        self, pairs: Pairs, solver: DeflatedSolve, factors: Factors, moved: Sides
    ) -> Factors:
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
            y, x = problem.solve_beside(pairs, solver, c, b)
            return y + (rhs[0] - c) / problem.norm(pairs), x + (rhs[1] - b) / problem.norm(pairs)

        rhs = tuple(map(project_out, (right, left), moved))
        return hermitian_solve(apply, solve, (self, pairs, factors), rhs), d_core

    def solve_beside(self, pairs: Pairs, solver: DeflatedSolve, c: Array, b: Array) -> Sides:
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
            solution, tied_part = solver(self, pairs, xp.where(wanted, rhs, 0))
            return column_any(tied_part != 0), (solution, tied_part)

        systems = xp.stack([c + returned, c - returned])
        found: Any = lax.scan(one_system, xp.ones(len(inverse), bool), systems)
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
        return ((xp.zeros_like(right), xp.zeros_like(left)), d_core), None
    beside = pushed - matmul(left, d_core)
    d_left = scaled(beside, inverted(core, pairs.values > NULL * pairs.errors))

    def through_spill(point: Sides, d_left: Array) -> Sides:
        turn = inner(d_left, point[1])
        return turn, matmul(point[0], turn)

    turn, lost = latent(through_spill, (left, spill), (core, spill), d_left)
    d_spill = beside - lost - scaled(d_left, core)
    return ((xp.zeros_like(right), d_left), d_core + turn), d_spill
