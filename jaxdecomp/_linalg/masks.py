"""Identities and triangles. Small ones are constants: XLA would compile a kernel to make each."""

from typing import Any

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxdecomp._backend import xp

_MAX_CONSTANT = 256


def _maker(n: int) -> Any:
    return np if n <= _MAX_CONSTANT else xp


def identity(n: int, dtype: DTypeLike = bool) -> Array:
    return _maker(n).eye(n, dtype=dtype)


def lower(n: int) -> Array:
    """True on and below the diagonal."""
    return _maker(n).tri(n, dtype=bool)


def triu(a: Array) -> Array:
    return xp.where(lower(len(a)).T, a, 0)
