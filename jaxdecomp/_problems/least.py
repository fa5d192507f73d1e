"""The smallest singular triplets. Nothing here divides by a value that may be zero."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.pytree import pytree
from jaxdecomp._jax.rules import curved, vanishing
from jaxdecomp._kernels.products import matmul, project_out
from jaxdecomp._kernels.scaling import epsilon, reciprocal
from jaxdecomp._problems.base import Gap, Outside, Pairs
from jaxdecomp._problems.singular import Singular
from jaxdecomp._rounding import NULL, Sides
from jaxdecomp._subspace.subspace import Subspace


@pytree
class Least(Singular):
    def gap(self, pairs: Pairs, bars: Array, nearest: Array | slice) -> Gap:
        """Aᴴ A − bar² outside the kept vectors, in units of the first dropped value."""
        right, operator, unit = pairs.vectors[0], self.operator.prepared(), self._unit(pairs)

        def apply(block: Array) -> Array:
            outside = project_out(right, block)
            image = project_out(right, operator.rmatmul(operator.matmul(outside) / unit) / unit)
            return image - outside * (bars / unit) ** 2 + (block - outside)

        return Gap(
            apply, jnp.ones((), right.dtype), lambda x: (x - bars) / unit * ((x + bars) / unit)
        )

    def _unit(self, pairs: Pairs) -> Array:
        # Products with Aᴴ A resolve less than a known spectrum does.
        least = (
            pairs.errors[-1]
            if pairs.dropped
            else epsilon(pairs.values.dtype) ** 0.5 * self.norm(pairs)
        )
        unit = jnp.fmax(pairs.following, least)
        return jnp.where(unit > 0, unit, 1)

    def solve_beside(self, pairs: Pairs, outside: Outside, c: Array, b: Array) -> Sides:
        """With G = Aᴴ A − σ², and h the least-squares solution of A h = b:

        y = −G⁻¹ (σ c + Aᴴ b)        x = −A G⁻¹ (σ h + c) + (b − A h) / σ
        """
        (right, left), operator, unit = pairs.vectors, self.operator.prepared(), self._unit(pairs)
        returned, values = project_out(right, operator.rmatmul(b)), pairs.values

        def one_system(h: Array, stage: Array) -> tuple[Array, Array]:
            rhs = jnp.where(stage == 2, values * h + c, returned + stage * values * c)
            shifted = pairs._replace(values=jnp.where(stage == 0, 0, values))
            solution = outside(self, shifted, rhs / unit)[0] / unit
            return jnp.where(stage == 0, solution, h), solution

        found: Any = lax.scan(one_system, jnp.zeros_like(c), jnp.arange(3, dtype=values.dtype))
        h, y, w = found[1]
        x = -operator.matmul(w)
        if len(left) > len(right):
            x += (b - operator.matmul(h)) * reciprocal(values, values > NULL * pairs.errors)
        return -y, x

    def subspace(self, pairs: Pairs, outside: Outside) -> Subspace:
        found, (rows, columns) = super().subspace(pairs, outside), self.operator.shape
        if rows == columns or self.k == columns:
            return found
        # At a value of zero the long vector jumps. The spill holds the first order of that.
        tall, null = self.in_own_terms(found), pairs.values <= NULL * pairs.errors
        spill = self.source.matmul(tall.bases[0]) - matmul(tall.bases[1], tall.core)
        curvature = jnp.where(null, jnp.nan, 0).astype(found.core.dtype)
        bases = tuple(x + curved(vanishing(x), curvature) for x in found.bases)
        return found._replace(bases=bases, spill=vanishing(jnp.where(null, spill, 0)))
