"""f(T) for a core T = diag(λ) + E, where E is zero in value. Exact to second order:

    f(T)ᵢⱼ = f(λᵢ) δᵢⱼ + f[λᵢ, λⱼ] Eᵢⱼ + Σₗ f[λᵢ, λₗ, λⱼ] Eᵢₗ Eₗⱼ

The divided differences f[…] turn into derivatives of f where values meet, so nothing is ever
divided by a closing gap. Whatever f closes over is differentiated through its samples.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._numerics.products import adjoint, hermitian_part, matmul
from jaxdecomp._numerics.rules import Along, unchanged, vanishing, with_tangent
from jaxdecomp._numerics.scaling import epsilon, power_of_two, reciprocal, rounding_floor


class Samples(NamedTuple):
    """f and two derivatives at `points`, with lengths in units of `scale` to avoid overflow."""

    points: Array
    height: Array
    slope: Array
    curvature: Array
    scale: Array


def sample(f: Callable[[Array], Array], core: Array) -> Samples:
    """Samples of `f` on the diagonal of `core`, over any leading axes."""
    values = lax.stop_gradient(jnp.diagonal(core, axis1=-2, axis2=-1).real)
    scale = power_of_two(jnp.max(jnp.abs(values), axis=-1, keepdims=True))
    unit = scale * jnp.ones_like(values)

    def heights(x: Array) -> Array:
        y = jnp.asarray(f(x))
        if y.shape not in (x.shape, ()):
            raise ValueError(f"f must act elementwise, but it maps shape {x.shape} to {y.shape}")
        y = y.astype(jnp.promote_types(x.dtype, jnp.complex64) if jnp.iscomplexobj(y) else x.dtype)
        return y + jnp.zeros_like(y, shape=x.shape) if y.ndim == 0 else y

    (height, slope), (_, curvature) = jax.jvp(
        lambda x: jax.jvp(heights, (x,), (unit,)), (values,), (unit,)
    )

    def finite(derivative: Array) -> Array:
        # Where f is finite but has no slope, as √x at 0, it counts as flat.
        return jnp.where(jnp.isfinite(derivative) | ~jnp.isfinite(height), derivative, 0)

    curvature = lax.stop_gradient(finite(curvature))
    return Samples(values / scale, height, finite(slope), curvature, scale)


def _refuse(*_: Any) -> Array:
    raise NotImplementedError("reconstruct(f) and whitening have no third derivative")


def _guard(x: Array, order: int) -> Array:
    """Zero, with zero derivatives up to `order`. Asking for the next one is an error."""

    def tangent(along: Along, zero: Array, x: Array) -> Array:
        return unchanged(along) * _guard(x, order - 1)

    return with_tangent(tangent if order else _refuse)(jnp.zeros_like)(x)


def _differences(samples: Samples) -> tuple[Array, Array, Array]:
    """f[λᵢ, λⱼ], f[λᵢ, λᵢ, λⱼ], and 1 / (λᵢ − λⱼ), which is zero where the two nearly meet."""
    x, height, slope, curvature, _ = samples
    eps = epsilon(x.dtype)
    gap = x[:, None] - x
    rise = height[:, None] - height
    trapezoid = (slope[:, None] + slope) / 2

    # The mean slope replaces rise / gap wherever the two agree to the rounding error of the rise.
    # That needs no length scale for f, and it leaves a kink between two values to the quotient.
    size = jnp.abs(height) + jnp.abs(slope * x)
    steady = jnp.abs(slope[:, None] - slope) <= 0.01 * jnp.abs(trapezoid)
    error = 4 * eps * jnp.where(steady, 2 * jnp.max(size), size[:, None] + size)
    smooth = jnp.abs(rise - trapezoid * gap.astype(rise.dtype)) <= error
    # A jump between values that differ by rounding alone is a tie across a cut: no derivative.
    unresolved = jnp.abs(gap) <= rounding_floor(jnp.max(jnp.abs(x)))
    jump = unresolved & (jnp.abs(rise) > 2 * jnp.abs(gap) * jnp.max(jnp.abs(slope)) + error)
    quotient = rise * reciprocal(gap, ~smooth & ~jump & (gap != 0)).astype(rise.dtype)
    first = jnp.where(smooth, trapezoid, quotient)

    close = jump | (gap == 0) | (smooth & (jnp.abs(gap) <= eps ** (1 / 3)))
    inverse_gap = reciprocal(gap, ~close).astype(rise.dtype)
    taylor = (2 * curvature[:, None] + curvature) / 6
    second = jnp.where(close, taylor, (slope[:, None] - first) * inverse_gap)
    return first, lax.stop_gradient(second), inverse_gap


def _expansion(samples: Samples, offset: Array, rows: int) -> Array:
    """The first `rows` rows of the terms in E, which is `offset`."""
    first, second, inverse_gap = _differences(samples)
    dtype = jnp.promote_types(first.dtype, offset.dtype)
    first, second, inverse_gap = (table.astype(dtype) for table in (first, second, inverse_gap))
    e = (offset / samples.scale.astype(offset.dtype)).astype(dtype)
    linear = first * e
    # f[i,l,j] is (f[i,l] − f[l,j]) / (λᵢ − λⱼ) for distant i and j, and (f[i,i,l] + f[l,j,j]) / 2
    # for close ones. Both make the sum over l a matrix product.
    distant = matmul(linear[:rows], e) - matmul(e[:rows], linear)
    close = matmul((second * e)[:rows], e) + matmul(e[:rows], second.T * e)
    quadratic = jnp.where(inverse_gap[:rows] == 0, close / 2, distant * inverse_gap[:rows])
    return vanishing(linear[:rows] + quadratic + _guard(e[0, 0], 2))


def hermitian_function(samples: Samples, core: Array) -> Array:
    """f(T) for a Hermitian core."""
    terms = _expansion(samples, vanishing(core), len(core))
    return jnp.diag(samples.height).astype(terms.dtype) + terms


def _on_dilation(samples: Samples, core: Array, parity: int) -> tuple[Array, Array]:
    """The terms in E of f([[0, S], [Sᴴ, 0]]), for f made even or odd, in the basis (u, ±v)."""
    signs = (-1, parity, -parity, parity)
    mirrored = (jnp.append(x, sign * x) for x, sign in zip(samples[:4], signs, strict=True))
    offset = vanishing(core)
    even, odd = hermitian_part(offset), (offset - adjoint(offset)) / 2
    dilation = jnp.block([[even, -odd], [odd, -even]])
    terms = _expansion(Samples(*mirrored, samples.scale), dilation, len(core))  # type: ignore[call-arg]
    return terms[:, : len(core)], terms[:, len(core) :]


def singular_function(samples: Samples, core: Array) -> Array:
    """X f(σ) Yᴴ for a core S = X diag(σ) Yᴴ."""
    same, opposite = _on_dilation(samples, core, parity=-1)
    return jnp.diag(samples.height).astype(same.dtype) + same - opposite


def singular_ratio(samples: Samples, core: Array) -> Array:
    """Y (f(σ) / σ) Yᴴ to first order, with the limit f′(0) at null values where f(0) = 0."""
    x, height, slope, curvature, scale = samples
    floor = rounding_floor(jnp.max(x))
    null = x <= floor
    inverse = reciprocal(x, ~null).astype(height.dtype)
    through_zero = jnp.abs(height) <= 2 * floor * jnp.abs(slope)
    ratio = jnp.where(null, jnp.where(through_zero, slope, 0), height * inverse)
    ratios = Samples(x, ratio, (slope - ratio) * inverse, jnp.zeros_like(curvature), scale)
    same, opposite = _on_dilation(ratios, core, parity=1)
    return (jnp.diag(ratio).astype(same.dtype) + same - opposite) / scale.astype(same.dtype)
