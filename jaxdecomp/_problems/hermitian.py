"""A v = λ v for a Hermitian A."""

import dataclasses
from functools import partial

from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._backend import constant, xp
from jaxdecomp._jax.pytree import pytree
from jaxdecomp._jax.rules import Along, with_tangent
from jaxdecomp._linalg.conjugate_gradient import conjugate_gradient
from jaxdecomp._linalg.conjugate_residual import Descent
from jaxdecomp._linalg.dense import Decomposition, dense_eigh
from jaxdecomp._linalg.diagonal import scaled
from jaxdecomp._linalg.orthonormal import Weighted, unweighted
from jaxdecomp._linalg.products import hermitian_part, inner, largest, matmul, project_out, squared
from jaxdecomp._linalg.scaling import epsilon, reciprocal
from jaxdecomp._operators.base import HermitianPart, Operator, Scaled
from jaxdecomp._operators.congruent import congruent
from jaxdecomp._operators.validation import validate_hermitian
from jaxdecomp._problems.base import DeflatedSolve, Problem, hermitian_solve
from jaxdecomp._problems.records import Deflated, Pairs, Ritz, Settings, Target
from jaxdecomp._rounding import Rounding, Sides, is_steep
from jaxdecomp._status import Status
from jaxdecomp._subspace.subspace import Subspace

Factors = tuple[Array, Array]  # the basis and the core


@pytree
class Hermitian(Problem):
    """It is written with a B, which is the identity here, so that `Pencil` shares all of it."""

    preconditioner: Operator | None = None
    diagonal: Array | None = None  # (n, 1), of `operator`, where it serves as a preconditioner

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
        frozen, settings = constant((operator, settings))
        validation, working, shift = validate_hermitian(
            frozen, settings.seed(0), by_entries, shifts
        )
        # With all pairs only the core moves, and the rule takes the Hermitian part of that itself.
        is_whole = target.k == operator.shape[0] and target.which != "nearest"
        as_it_is = operator.self_adjoint or is_whole
        source = Scaled(operator if as_it_is else HermitianPart(operator), 1 / validation.scale)
        diagonal = None
        if target.which == "smallest" and operator.storage != "function":
            diagonal = frozen.diagonal().real[:, None] / validation.scale - shift
        return cls(
            working,
            source,
            shift,
            validation,
            settings,
            start,
            target,
            operator.storage,
            None,
            diagonal,
        )

    def near(self, sigma: Array, solve: Operator | None) -> "Hermitian":
        """With the user's shift and solve, which are in the input's terms."""
        units = xp.ones(self.lengths[0], self.shift.dtype)
        return self._near(sigma / self.validation.scale, solve, units)

    def _near(self, sigma: Array, solve: Operator | None, units: Array) -> "Hermitian":
        validation = self.validation.refusing(~xp.isfinite(sigma), Status.NOT_FINITE)
        problem = dataclasses.replace(self, validation=validation, sigma=sigma)
        if solve is not None:
            solve = Scaled(congruent(solve, units, self.dtype), validation.scale).prepared(False)
        return problem.with_solve(solve, self.operator, self.mass_operator)

    @property
    def mass_operator(self) -> Operator | None:
        return None

    @property
    def mass_rows(self) -> ArrayLike:
        """The size of each row of B."""
        return 1.0

    def metric(self) -> Weighted:
        """`weighted`, by a B that is moved by a rounding error so that it is not singular."""
        return unweighted

    def source_weighted(self, block: Array) -> Array:
        return block

    @property
    def lengths(self) -> tuple[int, ...]:
        return self.operator.shape[:1]

    def images(self, vectors: Sides) -> Sides:
        return (self.operator.matmul(vectors[0]),)

    def rough_images(self, vectors: Sides) -> Sides:
        return (self.operator.rough_matmul(vectors[0]),)

    def mass_entries(self) -> tuple[Array | None, Array | None]:
        """B, and if it has been factored, W with Wᴴ B W = I."""
        return None, None

    def decompose(self, refined: bool = True) -> tuple[Decomposition, Ritz]:
        a, (b, whitener) = self.operator.entries().astype(self.dtype), self.mass_entries()
        tol = xp.minimum(self.settings.tol, self.flat_rounding().default_tol)
        found = dense_eigh(
            a, b, tol, self.validation.eps, self.usable if refined else None, whitener
        )
        (v,) = found.vectors
        duals = None if b is None else matmul(b, v)
        return found, Ritz(found.values, (v,), (matmul(a, v),), duals)

    def rayleigh_ritz(self, kept: Ritz, new: Array, seed: Array) -> Ritz:
        basis = xp.hstack([kept.vectors[0], new])
        image, dual = self.operator.matmul(basis), self.weighted(basis) if self.has_mass else None
        a = hermitian_part(inner(basis, image))
        b = None if dual is None else hermitian_part(inner(basis, dual))
        found = dense_eigh(a, b, 0 * self.shift, epsilon(basis.dtype), self.usable)
        (mix,) = found.vectors
        vectors, images = matmul(basis, mix), matmul(image, mix)
        duals = None if dual is None else matmul(dual, mix)
        ritz = Ritz(found.values, (vectors,), (images,), duals).with_quotients()
        order = self.best_first(ritz.values, self.errors(found.values, found.sizes))
        return ritz.take(order[: new.shape[1]])

    def _damping(self, rounding: Rounding, values: Array, sizes: Array) -> Array:
        """For pairs of these values and sizes, diagonals S that even out the rows of S (λ − A) S.

        Without A's own diagonal, S is the identity unless the pairs are soft enough to need it.
        """
        rows = xp.broadcast_to(rounding.rows, (*self.lengths, 1))
        helps = is_steep(rounding.norm, -largest(-sizes)) | (self.diagonal is not None)
        if self.diagonal is not None:
            rows = xp.maximum(xp.abs(self.diagonal), rows / 32)
        return xp.where(helps, xp.sqrt(sizes / (rows + xp.abs(values) + rounding.eps * sizes)), 1)

    def deflated(self, pairs: Pairs, shifts: Array, nearest: Array | slice) -> Deflated:
        """±(shift·B − A) outside the kept vectors, over the pair's size; along them, about 1."""
        (kept,), size, operator = (
            pairs.vectors,
            self.system_sizes(pairs)[nearest],
            self.operator.prepared(),
        )
        weight, dual = self.side(shifts) / size, self.weighted(kept)
        damping = self._damping(pairs.rounding, shifts / self.squared_lengths(kept)[nearest], size)
        stiffness = reciprocal(inner(squared(dual), damping**2))

        def shifted(block: Array) -> Array:
            image = self.weighted(block) * shifts - operator.matmul(block)
            return image * weight

        def apply(block: Array) -> Array:
            block = damping * block
            along = inner(dual, block)
            image = shifted(block - matmul(kept, along))
            return damping * (image + matmul(dual, stiffness * along - inner(kept, image)))

        def preconditioned(rhs: Array, tol: ArrayLike, min_curvature: ArrayLike) -> Descent:
            def precondition(block: Array) -> Array:
                assert self.preconditioner is not None
                return project_out(kept, self.preconditioner.matmul(block), dual)

            outside = partial(project_out, dual, dual=kept)
            return conjugate_gradient(
                lambda x: outside(shifted(x)), precondition, outside(rhs), tol, min_curvature
            )

        return Deflated(
            apply,
            damping,
            lambda values: (shifts - values) * weight,
            preconditioned if self.preconditioner else None,
        )

    def subspace(self, pairs: Pairs, solver: DeflatedSolve) -> Subspace:
        def tangent(along: Along, output: Factors, problem: Hermitian, pairs: Pairs) -> Factors:
            basis, core = output
            pushed = along(lambda moved, _: moved.source.matmul(basis))
            if not problem.has_mass:
                return problem._tangent(pairs, solver, output, pushed)
            weighed = along(lambda moved, _: moved.source_weighted(basis))
            d_basis, d_core = problem._tangent(
                pairs, solver, output, pushed - scaled(weighed, core)
            )
            return d_basis - matmul(basis, hermitian_part(inner(basis, weighed))) / 2, d_core

        @with_tangent(tangent)
        def invariant(problem: Hermitian, pairs: Pairs) -> Factors:
            (basis,) = pairs.vectors
            return basis, xp.diag(pairs.values + problem.shift).astype(basis.dtype)

        basis, core = invariant(self, pairs)
        order = None if self.sigma is None else xp.argsort(-pairs.values, stable=True)
        return Subspace((basis,), core, self.resolution(pairs), self.validation.scale, None, order)

    def _tangent(
        self, pairs: Pairs, solver: DeflatedSolve, factors: Factors, pushed: Array
    ) -> Factors:
        """For A Q = B Q T and P = I − B Q Qᴴ, given R = dA Q − dB Q T:

            dT = (Qᴴ R + Rᴴ Q) / 2        B Z T − P A Z = P R,  with Qᴴ B Z = 0

        Then dQ = Z − Q Qᴴ dB Q / 2. It is written for a full core, to be differentiated again.
        """
        basis = factors[0]
        d_core = hermitian_part(inner(basis, pushed))
        if basis.shape[0] == basis.shape[1]:
            return xp.zeros_like(basis), d_core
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
            x, _ = solver(
                problem, pairs, b * (problem.side(pairs.values) / problem.system_sizes(pairs))
            )
            return (x + matmul(kept, along) / problem.norm(pairs),)

        rhs = (project_out(self.source_weighted(basis), pushed, basis),)
        return hermitian_solve(apply, solve, (self, pairs, factors), rhs)[0], d_core

    def system_sizes(self, pairs: Pairs) -> Array:
        """A positive scale for each pair's own system, in the shifted operator."""
        sizes = self.sizes(pairs.rounding, pairs.values, pairs.vectors) + xp.abs(pairs.values)
        sizes = sizes / self.squared_lengths(pairs.vectors[0]) + pairs.rounding.eps * xp.abs(
            self.shift
        )
        return xp.where(sizes > 0, sizes, 1)
