"""Exact scales and guarded division."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxdecomp._kernels.products import column_sums


def epsilon(dtype: DTypeLike) -> float:
    return float(jnp.finfo(dtype).eps)


def power_of_two(size: Array) -> Array:
    """A constant near `size` that divides without rounding; 1 if `size` is zero or not finite."""
    size = lax.stop_gradient(size)
    info = jnp.finfo(size.dtype)
    bits = jnp.dtype(f"int{info.bits}")
    exponent_mask = ((1 << info.nexp) - 1) << info.nmant
    power = lax.bitcast_convert_type(
        lax.bitcast_convert_type(size, bits) & exponent_mask, size.dtype
    )
    return jnp.where((power > 0) & jnp.isfinite(power), jnp.minimum(power, 1 / info.tiny), 1)


def column_scales(block: Array) -> Array:
    """For each column, a power of two that takes its squares into range."""
    return power_of_two(column_sums(jnp.abs(block))).astype(block.dtype)


def reciprocal(x: Array, where: ArrayLike | None = None) -> Array:
    """1 / x where `where` holds (by default, where x is not zero) and 0 elsewhere.

    The inner selection keeps the derivative finite in the masked places.
    """
    where = x != 0 if where is None else where
    return jnp.where(where, 1 / jnp.where(where, x, 1), 0)


def root(x: Array) -> Array:
    """√x, with value and slope 0 where x ≤ 0. NaN stays NaN."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))
