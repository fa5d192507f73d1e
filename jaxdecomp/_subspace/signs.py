"""The rule that fixes the sign, or the phase, of each vector."""

from jax import Array

from jaxdecomp._backend import constant, xp
from jaxdecomp._linalg.products import column_norms, reduce_columns

# Entries this close to the largest count as tied, so that solver error cannot pick another.
_NEARLY = 1 - 2**-12
# Below this cosine a reference vector says nothing about the sign.
_MIN_OVERLAP = 1e-3


def phases(vectors: Array, reference: Array | None) -> Array:
    """Unit factors for the columns that make their first largest entry real and positive.

    A column with a usable `reference` (of unit norm) gets a positive overlap with that instead.
    """
    size = xp.abs(constant(vectors))
    first = xp.argmax(size >= _NEARLY * reduce_columns(maxima=[size])[0], axis=0)
    anchor = xp.take_along_axis(vectors, first[None], axis=0)[0]
    if reference is not None:
        overlap = xp.sum(reference.conj() * vectors, axis=0)
        anchor = xp.where(xp.abs(overlap) > _MIN_OVERLAP * column_norms(size), overlap, anchor)
    if xp.iscomplexobj(vectors):
        return anchor.conj() / xp.abs(anchor).astype(anchor.dtype)
    return xp.where(anchor < 0, -1, 1).astype(anchor.dtype)
