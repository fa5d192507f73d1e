"""Random blocks from a counter hash.

Start vectors need only be generic. An integer hash of the entry's index gives that, fuses into
its neighbours, shards like any elementwise operation, and compiles far faster than Threefry.
"""

import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxdecomp._backend import xp
from jaxdecomp._linalg.products import column_squares


def _mix(x: Array) -> Array:
    """MurmurHash3's finaliser: a bijection of 32-bit words in which each bit affects all."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def fold(seed: ArrayLike, stream: ArrayLike) -> Array:
    """The seed of an independent stream."""
    scrambled = _mix(xp.asarray(seed, xp.uint32) + np.uint32(0x9E3779B9))
    return scrambled + xp.asarray(stream).astype(xp.uint32)


def seed_from(words: Array) -> Array:
    """One seed from the raw words of a PRNG key."""
    seed = xp.uint32(0)
    for word in words:
        seed = fold(seed, word)
    return seed


def random_block(seed: Array, shape: tuple[int, int], dtype: DTypeLike) -> Array:
    """Independent real entries, uniform about zero, in columns of expected norm 1."""
    row, column = (
        xp.arange(shape[0], dtype=xp.uint32)[:, None],
        xp.arange(shape[1], dtype=xp.uint32),
    )
    words = _mix(_mix(column ^ _mix(seed)) + row * np.uint32(0x9E3779B9))
    uniform = words.view(xp.int32).astype(xp.finfo(dtype).dtype)
    return (uniform * (2.0**-31 * (3 / shape[0]) ** 0.5)).astype(dtype)


def random_signs(seed: Array, shape: tuple[int, int], dtype: DTypeLike) -> Array:
    return 1 - 2 * (random_block(seed, shape, np.float32) < 0).astype(dtype)


def disjoint_block(seed: Array, shape: tuple[int, int], dtype: DTypeLike) -> Array:
    """Random columns that are orthonormal with no work, since no two share a row."""
    (length, width), real = shape, np.finfo(dtype).dtype
    is_own = xp.arange(length)[:, None] % width == xp.arange(width)
    sizes = ((length - np.arange(width) + width - 1) // width) ** -0.5
    return xp.where(is_own, random_signs(seed, shape, dtype) * sizes.astype(real), 0)


def fill_block(vectors: Array, width: int, seed: Array) -> Array:
    """`vectors`, cut or padded to `width` columns, with noise for missing or zero columns."""
    vectors = vectors[:, :width]
    vectors = xp.pad(vectors, ((0, 0), (0, width - vectors.shape[1])))
    usable = column_squares(vectors) > 0  # and not NaN
    return xp.where(usable, vectors, random_block(seed, (len(vectors), width), vectors.dtype))
