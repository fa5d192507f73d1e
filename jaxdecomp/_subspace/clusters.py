"""Clusters of values, and how they are separated while they are being differentiated.

The derivative of V f(Λ) Vᴴ holds (f(λᵢ) − f(λⱼ)) / (λᵢ − λⱼ). Written from the unpacked pairs, that
numerator is computed by the user, and at a tie it is zero. So the values of a cluster are moved
apart, by less than the default `tol`, and their vectors are mixed by a rounding error.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdecomp._kernels.products import column_maxima, column_sums, skew_part
from jaxdecomp._kernels.scaling import epsilon
from jaxdecomp._rounding import NULL, TIED, default_tol

# The angle, in eps, by which vectors are mixed. A dense decomposition may err by as much.
_MIXED = 32


class Resolution(NamedTuple):
    """How well a solver's values are known, and where they lie."""

    errors: Array
    side: Array  # +1 where the values fall from one to the next, and −1 where they rise
    width: Array  # of the whole spectrum, as far as the solver has seen it


class Clusters(NamedTuple):
    values: Array  # separated
    moves: Array
    labels: Array  # equal within a cluster
    tie_labels: Array  # equal where rounding alone could join two values
    null: Array  # 1 where the cluster reaches zero, to rounding

    @classmethod
    def unmoved(cls, values: Array, errors: Array, labels: Array | None = None) -> "Clusters":
        """With no value moved. By default each is alone."""
        labels = jnp.arange(len(values), dtype=values.dtype) if labels is None else labels
        null = (jnp.abs(values) <= NULL * errors).astype(values.dtype)
        return cls(values, jnp.zeros_like(values), labels, labels, null)

    @classmethod
    def separated(cls, values: Array, resolution: Resolution) -> "Clusters":
        (errors, side, width), size, eps = resolution, jnp.abs(values), epsilon(values.dtype)
        tol = default_tol(values.dtype)
        labels = chained(values, jnp.maximum(TIED * errors, tol / 2 * size))
        found, index = cls.unmoved(values, errors, labels), jnp.arange(len(values))
        count = column_sums(found.together.astype(values.dtype))
        order = column_sums(jnp.where(found.together, jnp.sign(index[:, None] - index), 0))
        place = side * order.astype(values.dtype) / jnp.maximum(count - 1, 1)  # from −1 to 1
        place = jnp.where((place == 0) & (count > 1), eps, place)  # f may have a root at the centre

        # As in the accuracy contract, `tol` is relative to the spectrum's width, if it has one.
        reach = 0.97 * tol * jnp.where(width <= 2 * tol * size, size, jnp.minimum(size, width))
        ahead = (values[:, None] - values) * jnp.sign(place)
        room = -column_maxima(jnp.where(found.together | (ahead < 0), -jnp.inf, -ahead))
        reach = jnp.minimum(reach, -found.largest(-room, place * place[:, None] > 0) / 3)
        move = jnp.sign(place) * jnp.maximum(
            jnp.abs(place) * reach, (1 + jnp.abs(place)) * eps * size
        )
        # Zeros move up, so that they keep a square root, and too little to pass any threshold.
        least = float(jnp.finfo(values.dtype).tiny) ** 0.5
        moved = values + jnp.where(size == 0, (place + 2) * least, move)
        ties = chained(values, TIED * errors)
        return cls(moved, moved - values, labels, ties, found.largest(found.null))

    @property
    def together(self) -> Array:
        return self.labels == self.labels[:, None]

    @property
    def tied(self) -> Array:
        return self.tie_labels == self.tie_labels[:, None]

    @property
    def norm(self) -> Array:
        """A lower bound on that of the matrix, whose largest entry has been scaled to 1."""
        return jnp.maximum(column_maxima(jnp.abs(self.values)), 1)

    @property
    def partners(self) -> Array:
        """`together`, less the diagonal."""
        return self.together & ~jnp.eye(len(self.values), dtype=bool)

    @property
    def gaps(self) -> Array:
        """λⱼ − λᵢ, at (i, j)."""
        return self.values - self.values[:, None]

    def largest(self, x: Array, among: Array | bool = True) -> Array:
        """For each value, the largest `x` in its cluster."""
        return column_maxima(jnp.where(self.together & among, x[:, None], x))

    def spread(self, x: Array) -> Array:
        return self.largest(x) + self.largest(-x)

    def mixing(self, dtype: np.dtype) -> Array:
        """A skew K, so that I + K mixes the vectors of near values, in no special direction.

        Then any loss on them shows on the diagonal, as one on a single entry would not at I.
        """
        index, size = jnp.arange(len(self.values), dtype=self.values.dtype), jnp.abs(self.values)
        near = jnp.abs(self.gaps) <= 4 * _near_width(self.values)
        # A small value keeps its own precision if it takes that much less of a large one's vector.
        grading = jnp.minimum(size, size[:, None]) / jnp.maximum(size, size[:, None])
        share = jnp.where(self.together, 1, near * grading) * (index[:, None] < index)
        count = jnp.maximum(column_sums(share + share.T), 1)
        upper = share * (2 + jnp.sin(1.7 * index * index[:, None] + index)) / 3
        upper *= _MIXED * epsilon(dtype) / jnp.sqrt(jnp.maximum(count, count[:, None]))
        return 2 * skew_part(upper * np.array(0.8 + 0.6j if dtype.kind == "c" else 1, dtype))


def chained(values: Array, widths: Array) -> Array:
    """A label for each value, which rises at every gap that is wider than `widths`."""
    index = jnp.arange(len(values))
    wide = jnp.abs(jnp.diff(values)) > jnp.maximum(widths[1:], widths[:-1])
    return column_sums(
        ((index[:, None] < index) & jnp.append(wide, False)[:, None]).astype(values.dtype)
    )


def _near_width(values: Array) -> Array:
    return epsilon(values.dtype) ** 0.5 * column_maxima(jnp.abs(values))


def has_near_ties(values: Array, errors: Array) -> Array:
    """Whether a value is so near the next, or zero, that a plain derivative would lose digits."""
    near = _near_width(values) + NULL * errors
    return column_maxima(jnp.minimum(jnp.abs(jnp.diff(values, append=0)), jnp.abs(values)) <= near)
