"""The solution of every problem: a subspace and its core.

A subspace has a derivative whenever the gap at the cut is open, however its own values tie. Its
basis moves only at right angles to itself, and a k×k core takes up the rest: the core is diagonal
in value but full in tangent. Results, `reconstruct` and PCA are all views of this.
"""

from typing import NamedTuple

import jax
from jax import Array

from jaxdecomp._backend import on_host, xp
from jaxdecomp._linalg.diagonal import turned
from jaxdecomp._linalg.products import real_diagonal
from jaxdecomp._rounding import Sides
from jaxdecomp._subspace.clusters import Resolution
from jaxdecomp._subspace.signs import phases
from jaxdecomp._subspace.single import diagonalize


class Subspace(NamedTuple):
    bases: Sides  # Q with A Q = Q T, or V and U with A V = U S
    core: Array  # T or S, over `scale`
    resolution: Resolution
    scale: Array
    # With all triplets of a tall matrix, A V − U S (of a wide one, Aᴴ U − V Sᴴ), over `scale`. It
    # is zero, but its derivative holds what the long side cannot follow at zero singular values.
    spill: Array | None = None
    # For values around a shift, what makes them descend, so that those of a tie are neighbours.
    order: Array | None = None

    def pairs(self, reference: Array | None) -> tuple[Array, Sides]:
        """The single values and vectors, with their signs by the rule or from `reference`."""
        if (order := self.order) is not None and not on_host():
            resolution = self.resolution._replace(errors=self.resolution.errors[order])
            bases, core = (self.bases[0][:, order],), self.core[order][:, order]
            descending, back = Subspace(bases, core, resolution, self.scale), xp.argsort(order)
            found = descending.pairs(None if reference is None else reference[:, order])
            return jax.tree.map(lambda x: x[..., back], found)
        values, vectors = real_diagonal(self.core), list(self.bases)
        if not on_host():  # the same, with their derivatives
            values, turns, offsets = diagonalize(self.bases, self.core, self.spill, self.resolution)
            vectors = list(map(xp.add, map(turned, self.bases, turns), offsets))
        phase = phases(vectors[0], reference)
        return values * self.scale, tuple(x * phase for x in vectors)

    def unscaled(self) -> tuple[Array, Array | None, Array]:
        """The core, the spill and the values' error bounds, in the units of the input."""
        factor = self.scale.astype(self.core.dtype)
        spill = None if self.spill is None else self.spill * factor
        return self.core * factor, spill, self.resolution.errors * self.scale

    def bounds(self) -> Array:
        """How far each value may be off, in the same units. XLA flushes subnormals to zero."""
        bounds = self.resolution.errors + self.resolution.slack
        flushed = len(self.bases[0]) ** 0.5 * float(xp.finfo(bounds.dtype).tiny)
        return xp.where(bounds > 0, xp.maximum(bounds * self.scale, flushed), 0)
