"""The smallest singular triplets. Nothing here divides by a value that may be zero."""

from typing import Any

from jax import Array, lax
from jax.typing import ArrayLike

from jaxdecomp._backend import xp
from jaxdecomp._jax.pytree import pytree
from jaxdecomp._jax.vanishing import curved, vanishing
from jaxdecomp._linalg.conjugate_gradient import conjugate_gradient
from jaxdecomp._linalg.conjugate_residual import Descent
from jaxdecomp._linalg.products import largest, matmul, project_out
from jaxdecomp._linalg.random import random_block
from jaxdecomp._linalg.scaling import epsilon, reciprocal
from jaxdecomp._operators.base import Operator
from jaxdecomp._problems.base import DeflatedSolve
from jaxdecomp._problems.records import Deflated, Pairs, Ritz
from jaxdecomp._problems.singular import Singular
from jaxdecomp._rounding import NULL, Sides
from jaxdecomp._subspace.subspace import Subspace


@pytree
class Least(Singular):
    preconditioner: Operator | None = None  # near (Aᴴ A)⁻¹

    def _left_span(self, kept: Ritz, image: Array, seed: Array) -> Array:
        """A fresh A v would round u = A v / σ anew, so the kept images are carried along.

        A null vector's partner lies outside the range of A, which only noise lets an image leave.
        """
        rounding = epsilon(image.dtype) / 8 * largest(xp.abs(image))
        fresh = image + rounding * random_block(seed, (len(image), image.shape[1]), image.dtype)
        old, new = xp.split(fresh, 2, axis=1)
        carried = kept.vectors[1] * xp.maximum(kept.values, rounding)
        return xp.hstack([xp.where(xp.isfinite(kept.values), carried, old), new])

    def deflated(self, pairs: Pairs, shifts: Array, nearest: Array | slice) -> Deflated:
        """Aᴴ A − bar² outside the kept vectors, in units of the first dropped value."""
        right, operator, unit = pairs.vectors[0], self.operator.prepared(), self._unit(pairs)

        def apply(block: Array) -> Array:
            outside = project_out(right, block)
            image = project_out(right, operator.rmatmul(operator.matmul(outside) / unit) / unit)
            return image - outside * (shifts / unit) ** 2 + (block - outside)

        def preconditioned(rhs: Array, tol: ArrayLike, min_curvature: ArrayLike) -> Descent:
            def precondition(block: Array) -> Array:
                assert self.preconditioner is not None
                return project_out(right, self.preconditioner.matmul(project_out(right, block)))

            return conjugate_gradient(
                apply, precondition, project_out(right, rhs), tol, min_curvature
            )

        return Deflated(
            apply,
            xp.ones((), right.dtype),
            lambda x: (x - shifts) / unit * ((x + shifts) / unit),
            preconditioned if self.preconditioner else None,
        )

    def _unit(self, pairs: Pairs) -> Array:
        # Products with Aᴴ A resolve less than a known spectrum does.
        least = (
            pairs.errors[-1]
            if pairs.dropped
            else epsilon(pairs.values.dtype) ** 0.5 * self.norm(pairs)
        )
        unit = xp.fmax(pairs.next_value, least)
        return xp.where(unit > 0, unit, 1)

    def solve_beside(self, pairs: Pairs, solver: DeflatedSolve, c: Array, b: Array) -> Sides:
        """With G = Aᴴ A − σ², and h the least-squares solution of A h = b:

        y = −G⁻¹ (σ c + Aᴴ b)        x = −A G⁻¹ (σ h + c) + (b − A h) / σ
        """
        (right, left), operator, unit = pairs.vectors, self.operator.prepared(), self._unit(pairs)
        returned, values = project_out(right, operator.rmatmul(b)), pairs.values

        def one_system(h: Array, stage: Array) -> tuple[Array, Array]:
            rhs = xp.where(stage == 2, values * h + c, returned + stage * values * c)
            shifted = pairs._replace(values=xp.where(stage == 0, 0, values))
            solution = solver(self, shifted, rhs / unit)[0] / unit
            return xp.where(stage == 0, solution, h), solution

        found: Any = lax.scan(one_system, xp.zeros_like(c), xp.arange(3, dtype=values.dtype))
        h, y, w = found[1]
        x = -operator.matmul(w)
        if len(left) > len(right):
            x += (b - operator.matmul(h)) * reciprocal(values, values > NULL * pairs.errors)
        return -y, x

    def subspace(self, pairs: Pairs, solver: DeflatedSolve) -> Subspace:
        found, (rows, columns) = super().subspace(pairs, solver), self.operator.shape
        if rows == columns or self.k == columns:
            return found
        # At a value of zero the long vector jumps. The spill holds the first order of that.
        tall, null = self.in_own_terms(found), pairs.values <= NULL * pairs.errors
        spill = self.source.matmul(tall.bases[0]) - matmul(tall.bases[1], tall.core)
        curvature = xp.where(null, xp.nan, 0).astype(found.core.dtype)
        bases = tuple(x + curved(vanishing(x), curvature) for x in found.bases)
        return found._replace(bases=bases, spill=vanishing(xp.where(null, spill, 0)))
