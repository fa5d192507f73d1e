"""Chebyshev filters, which spend cheap products to save costly orthogonalisation."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._numerics.control import batch_max
from jaxdecomp._operators.base import Operator

_FIRST_DEGREE = 16
_DOUBLINGS = 4
# The most that one application may magnify the best pair, so that the others survive rounding.
_MAX_GAIN = 1000.0


class Filter(NamedTuple):
    """T_degree((A − centre) / radius): at most 1 on the unwanted values, and steep beyond."""

    centre: Array
    radius: Array
    degree: Array

    @classmethod
    def identity(cls, like: Array) -> "Filter":
        return cls(jnp.zeros_like(like), jnp.ones_like(like), jnp.int32(1))


def design_filter(values: Array, k: int, far: Array, cycle: Array, needed: Array) -> Filter:
    """A filter that damps everything from the last of the Ritz `values` to `far`.

    `far` is only an estimate of the spectrum's other end. The degree doubles from cycle to cycle,
    so a value beyond it shows up in the basis, and corrects it, long before it can overflow.
    """
    limit = _FIRST_DEGREE << jnp.minimum(cycle, _DOUBLINGS)
    span = far - values[k - 1]
    # The lower bound keeps a gain of cosh(3) for pair k even if every kept value ties with it.
    share = jnp.clip((values[-1] - values[k - 1]) / span, (1.5 / limit.astype(far.dtype)) ** 2, 0.5)
    cut = values[k - 1] + share * span
    centre, radius = (far + cut) / 2, jnp.abs(far - cut) / 2
    growth = jnp.arccosh(jnp.maximum(jnp.abs(values[0] - centre) / radius, 1))
    usable = needed & (radius > 0) & jnp.isfinite(growth)
    degree = jnp.clip(jnp.log(2 * _MAX_GAIN).astype(far.dtype) / growth, 1, limit.astype(far.dtype))
    shared = -batch_max(-jnp.where(usable, degree.astype(jnp.int32), limit))
    return Filter(jnp.where(usable, centre, 0), jnp.where(usable, radius, jnp.inf), shared)


def apply_filter(operator: Operator, polynomial: Filter, block: Array, image: Array) -> Array:
    """The filter applied to `block`, given `image` = A block."""
    centre, gain = (
        polynomial.centre.astype(block.dtype),
        (1 / polynomial.radius).astype(block.dtype),
    )

    def advance(older: Array, newer: Array) -> Array:
        return 2 * gain * (operator.matmul(newer) - centre * newer) - older

    def step(_: Array, terms: tuple[Array, Array]) -> tuple[Array, Array]:
        return terms[1], advance(*terms)

    return lax.fori_loop(1, polynomial.degree, step, (block, gain * (image - centre * block)))[1]
