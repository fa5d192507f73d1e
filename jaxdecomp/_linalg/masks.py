"""Identities and triangles. Small ones are constants: XLA would compile a kernel to make each."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxdecomp._backend import xp

_MAX_CONSTANT = 256


@functools.lru_cache(64)
def _constant(maker: Callable[..., Any], n: int, dtype: DTypeLike) -> Any:
    mask = maker(n, dtype=dtype)
    mask.flags.writeable = False
    return mask


def identity(n: int, dtype: DTypeLike = bool) -> Array:
    return _constant(np.eye, n, np.dtype(dtype)) if n <= _MAX_CONSTANT else xp.eye(n, dtype=dtype)


def lower(n: int) -> Array:
    """True on and below the diagonal."""
    return _constant(np.tri, n, bool) if n <= _MAX_CONSTANT else xp.tri(n, dtype=bool)


def triu(a: Array) -> Array:
    return xp.where(lower(len(a)).T, a, 0)
