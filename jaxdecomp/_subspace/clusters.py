"""Clusters of values, and how they are separated while they are being differentiated.

The derivative of V f(Λ) Vᴴ holds (f(λᵢ) − f(λⱼ)) / (λᵢ − λⱼ). Written from the unpacked pairs, that
numerator is computed by the user, and at a tie it is zero. So the values of a cluster are moved
apart, by less than the default `tol`, and their vectors are mixed by a rounding error.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdecomp._linalg.products import column_maxima, column_sums, reduce_columns
from jaxdecomp._linalg.scaling import epsilon
from jaxdecomp._rounding import NULL, TIED, default_tol

# The angle, in eps, by which vectors are mixed. A dense decomposition may err by as much.
_MIXED = 32


class Resolution(NamedTuple):
    """How well a solver's values are known, and where they lie."""

    errors: Array
    side: Array  # +1 where the values fall from one to the next, and −1 where they rise
    width: Array  # of the whole spectrum, as far as the solver has seen it
    share: ArrayLike = 1.0  # of the default `tol`, by which values may move
    slack: ArrayLike = 0.0  # added to the `errors` that users see


class Clusters(NamedTuple):
    values: Array  # separated
    moves: Array
    labels: Array  # equal within a cluster
    tie_labels: Array  # equal where rounding alone could join two values
    null: Array  # 1 where the cluster reaches zero, to rounding

    @classmethod
    def alone(cls, values: Array, errors: Array) -> "Clusters":
        labels, null = jnp.arange(len(values), dtype=values.dtype), jnp.abs(values) <= NULL * errors
        return cls(values, jnp.zeros_like(values), labels, labels, null.astype(values.dtype))

    @classmethod
    def separated(cls, values: Array, resolution: Resolution) -> "Clusters":
        (errors, side, width, share, _), size = resolution, jnp.abs(values)
        eps, tol = epsilon(values.dtype), default_tol(values.dtype)
        labels, ties = chained(values, jnp.maximum(TIED * errors, tol / 2 * size), TIED * errors)
        together, index, gaps = (
            labels == labels[:, None],
            jnp.arange(len(values)),
            values - values[:, None],
        )
        count, order, null, above, below = reduce_columns(
            (together, together * jnp.sign(index[:, None] - index)),
            (
                together & (size <= NULL * errors)[:, None],
                *(jnp.where(together | (x > 0), -jnp.inf, x) for x in (gaps, -gaps)),
            ),
        )
        place = side * order / jnp.maximum(count - 1, 1)  # from −1 to 1
        place = jnp.where((place == 0) & (count > 1), eps, place)  # f may have a root at the centre

        # As in the accuracy contract, `tol` is relative to the spectrum's width, if it has one.
        reach = 0.97 * tol * jnp.where(width <= 2 * tol * size, size, jnp.minimum(size, width))
        reach = jnp.minimum(share * reach, -jnp.where(place > 0, above, below) / 3)
        move = jnp.sign(place) * jnp.maximum(abs(place) * reach, (1 + abs(place)) * eps * size)
        # Zeros move up, so that they keep a square root, and too little to pass any threshold.
        least = float(jnp.finfo(values.dtype).tiny) ** 0.5
        moved = values + jnp.where(size == 0, (place + 2) * least, move)
        return cls(moved, moved - values, labels, ties, null)

    @property
    def together(self) -> Array:
        return self.labels == self.labels[:, None]

    @property
    def tied(self) -> Array:
        return self.tie_labels == self.tie_labels[:, None]

    @property
    def partners(self) -> Array:
        """`together`, less the diagonal."""
        return self.together & ~jnp.eye(len(self.values), dtype=bool)

    @property
    def gaps(self) -> Array:
        """λⱼ − λᵢ, at (i, j)."""
        return self.values - self.values[:, None]

    @property
    def largest(self) -> Array:
        return jnp.maximum(jnp.abs(self.values[0]), jnp.abs(self.values[-1]))

    @property
    def norm(self) -> Array:
        """A lower bound on that of the matrix, whose largest entry has been scaled to 1."""
        return jnp.maximum(self.largest, 1)

    def maxima(self, *vectors: Array) -> tuple[Array, ...]:
        """Of each vector, over each value's cluster."""
        return reduce_columns(maxima=[jnp.where(self.together, x[:, None], x) for x in vectors])

    def mixing(self, dtype: np.dtype) -> Array:
        """A skew K, so that I + K mixes the vectors of near values, in no special direction.

        Then any loss on them shows on the diagonal, as one on a single entry would not at I.
        """
        index, size = jnp.arange(len(self.values), dtype=self.values.dtype), jnp.abs(self.values)
        near = jnp.abs(self.gaps) <= 4 * epsilon(dtype) ** 0.5 * self.largest
        # A small value keeps its own precision if it takes that much less of a large one's vector.
        grading = jnp.minimum(size, size[:, None]) / jnp.maximum(size, size[:, None])
        order = jnp.sign(index - index[:, None])
        share = jnp.where(self.together, 1, near * grading) * jnp.abs(order)
        count = jnp.maximum(column_sums(share), 1)
        share *= (2 + jnp.sin(1.7 * index * index[:, None] + 1)) / 3
        share *= _MIXED * epsilon(dtype) * lax.rsqrt(jnp.maximum(count, count[:, None]))
        return share * (0.8 * order + 0.6j if dtype.kind == "c" else order)


def chained(values: Array, *widths: Array) -> tuple[Array, ...]:
    """For each of the `widths`, labels for the values that rise at every wider gap."""
    index, gaps = jnp.arange(len(values)), jnp.abs(values - jnp.roll(values, 1))
    wide = (gaps > jnp.maximum(x, jnp.roll(x, 1)) for x in widths)
    return reduce_columns(
        [(x[:, None] & (index[:, None] <= index)).astype(values.dtype) for x in wide]
    )


def has_near_ties(values: Array, errors: Array) -> Array:
    """Whether a value is zero, or so near the next that a plain derivative would lose digits."""
    near = epsilon(values.dtype) ** 0.5 * Clusters.alone(values, errors).largest + NULL * errors
    is_near = jnp.abs(jnp.diff(values, append=jnp.inf)) <= near
    return column_maxima(is_near | (jnp.abs(values) <= NULL * errors))
