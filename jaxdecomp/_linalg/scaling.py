"""Exact scales and guarded division."""

import functools

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxdecomp._backend import constant, on_host, xp
from jaxdecomp._jax.platform import platform
from jaxdecomp._linalg.products import column_lengths, reduce_columns


@functools.cache
def epsilon(dtype: DTypeLike) -> float:
    return float(xp.finfo(dtype).eps)


def refuse_double_on_tpu(matrix: Array) -> None:
    if platform() == "tpu" and xp.finfo(matrix.dtype).bits > 32:
        raise ValueError(
            f"a TPU cannot decompose {matrix.dtype}: it only emulates double precision, and its "
            "eigensolver stops at single. Cast the input to 32 bits, or put it on a CPU"
        )


def power_of_two(size: Array) -> Array:
    """A constant near `size` that divides without rounding; 1 if `size` is zero or not finite."""
    refuse_double_on_tpu(size)  # which cannot read its bits
    size = constant(size)
    info = xp.finfo(size.dtype)
    exponent_mask = ((1 << info.nexp) - 1) << info.nmant
    power = (size.view(f"int{info.bits}") & exponent_mask).view(size.dtype)
    return xp.where((power > 0) & xp.isfinite(power), xp.minimum(power, 1 / info.tiny), 1)


def column_scales(block: Array) -> Array:
    """For each column, a power of two that takes its squares into range."""
    return power_of_two(reduce_columns(maxima=[xp.abs(block)])[0]).astype(block.dtype)


def scaled_lengths(block: Array) -> Array:
    """`column_lengths`, where the squares might leave the range."""
    unit = column_scales(block)
    return unit.real * column_lengths(block / unit)


def reciprocal(x: Array, where: ArrayLike | None = None) -> Array:
    """1 / x where `where` holds (by default, where that cannot overflow) and 0 elsewhere.

    The inner selection keeps the derivative finite in the masked places.
    """
    if where is None:  # XLA flushes subnormals on a CPU, but NumPy and CUDA keep them
        where = ~(xp.abs(x) < xp.finfo(x.dtype).tiny)
    return xp.where(where, 1 / (x if on_host() else xp.where(where, x, 1)), 0)


def inverse_root(x: Array) -> Array:
    """1 / √x, and 0 where x is below the normal range. It is not for derivatives."""
    return xp.where(x < xp.finfo(x.dtype).tiny, 0, 1 / xp.sqrt(x))


def root(x: Array) -> Array:
    """√x, with value and slope 0 where x ≤ 0. NaN stays NaN."""
    return xp.where(x <= 0, 0, xp.sqrt(xp.where(x <= 0, 1, x)))
