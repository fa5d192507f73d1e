"""The rule that fixes the sign, or the phase, of each vector."""

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._kernels.products import column_maxima, column_norms, column_sums

# Entries this close to the largest count as tied, so that solver error cannot pick another.
_NEARLY = 1 - 2**-12
# Below this cosine a reference vector says nothing about the sign.
_MIN_OVERLAP = 1e-3


def phases(vectors: Array, reference: Array | None) -> Array:
    """Unit factors for the columns that make their first largest entry real and positive.

    A column with a usable `reference` (of unit norm) gets a positive overlap with that instead.
    """
    size = jnp.abs(lax.stop_gradient(vectors))
    row = lax.broadcasted_iota(jnp.int32, vectors.shape, 0)
    large = size >= _NEARLY * column_maxima(size)
    first = -column_maxima(jnp.where(large, -row, -len(vectors)))
    anchor = column_sums(jnp.where(row == first, vectors, 0))
    if reference is not None:
        overlap = jnp.sum(reference.conj() * vectors, axis=0)
        anchor = jnp.where(jnp.abs(overlap) > _MIN_OVERLAP * column_norms(size), overlap, anchor)
    if jnp.iscomplexobj(vectors):
        return anchor.conj() / jnp.abs(anchor).astype(anchor.dtype)
    return jnp.where(anchor < 0, -1, 1).astype(anchor.dtype)
