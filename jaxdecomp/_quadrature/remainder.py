"""What a run may have missed of f, at points where the spectrum could lie.

A run gives p(A) x, where the polynomial p meets f at the nodes θ. With π the next orthonormal
polynomial, x has a weight of at most 1 / π(λ)² at any λ, and so the error from there is at most

    |f(λ) − p(λ)| / |π(λ)| = |Σⱼ wⱼ (f(λ) − f(θⱼ)) / (λ − θⱼ)|,    1 / π(λ) = Σⱼ wⱼ / (λ − θⱼ),

where wⱼ is a node's residual times the root of its weight. See Chen, Greenbaum, Musco and Musco,
"Error bounds for Lanczos-based matrix function approximation" (2022).
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxdecomp._backend import get_rows, loop, xp
from jaxdecomp._jax.double import has_more_digits
from jaxdecomp._linalg.full import finite
from jaxdecomp._linalg.products import matmul, reduce_columns
from jaxdecomp._linalg.scaling import epsilon, power_of_two
from jaxdecomp._quadrature.heights import Family
from jaxdecomp._quadrature.nodes import Nodes
from jaxdecomp._quadrature.recurrence import NODES_AT_ONCE
from jaxdecomp._rounding import NULL

_INSIDE, _NEAR, _FAR, _AROUND_ZERO = 512, 8, 64, 16


class Points(NamedTuple):
    """Each is (points, columns)."""

    likely: Array
    remote: Array  # f may be huge there, so its misfit counts only up to its size at the nodes


def outposts(nodes: Nodes, shift: Array) -> Points:
    """Beyond the ends of the nodes, and around zero, where f most often has a feature."""
    high, low, real = nodes.values[0], nodes.values[-1], shift.dtype
    residuals = xp.abs(nodes.last)
    up, down, most = reduce_columns(
        maxima=(*(xp.where(nodes.values == end, residuals, 0) for end in (high, low)), residuals),
        joint=True,
    )
    near, far = (np.arange(1, n + 1, dtype=real)[:, None] / n for n in (_NEAR, _FAR))
    small = np.geomspace(epsilon(real) ** 0.5, 1 / 16, _AROUND_ZERO, dtype=real)
    small, width = np.r_[-small, real.type(0), small][:, None], high - low + most
    return Points(
        xp.vstack([high + up * near, low - down * near]),
        xp.vstack([high + width * far**2, low - width * far**2, width * small - shift]),
    )


def with_inside(points: Points, nodes: Nodes, depth: Array) -> Points:
    """With an even grid between the ends, and one that is as dense as the nodes are."""
    high, low, real = nodes.values[0], nodes.values[-1], nodes.values.dtype
    shares = (np.arange(_INSIDE, dtype=real)[:, None] + 0.5) / _INSIDE
    places = np.sin(np.pi / 2 * shares[:, 0]) ** 2 * (depth - 1).astype(real)
    index = places.astype(xp.int32)
    before, after = (nodes.values[xp.minimum(index + i, depth - 1)] for i in (0, 1))
    between = before + (places - index.astype(real))[:, None] * (after - before)
    return points._replace(likely=xp.vstack([points.likely, low + shares * (high - low), between]))


class Fit(NamedTuple):
    """Each function's interpolant at the nodes, with the functions along the last axis.

    `heights`, `moved` and `remainders` are in multiples of `unit`.
    """

    heights: Array  # at the nodes
    unit: Array  # (columns, functions)
    moved: Array  # how far rounding the nodes may have changed the heights
    remainders: Array  # at the likely points and then the remote ones, less rounding error
    inverse: Array  # 1 / |π| there


def at_most_a_root(moved: Array, is_null: Array, size: Array) -> Array:
    """A value that counts as zero is zero, even if f jumps there. It may cost what √x would."""
    return xp.where(is_null, xp.minimum(moved, epsilon(moved.dtype) ** 0.5 * size), moved)


def fitted(f: Family, nodes: Nodes, points: Points, shift: Array, eps: Array, depth: Array) -> Fit:
    values, count, real = nodes.values, len(nodes.values), nodes.values.dtype
    is_null, tested = values == -shift, xp.vstack(points)
    (reach,) = reduce_columns(maxima=[xp.where(is_null, NULL * eps * nodes.sizes, 0)], joint=True)
    tested = xp.where(xp.abs(tested + shift) <= reach, -shift, tested)
    every = xp.vstack([values, values + eps * (nodes.sizes + xp.abs(shift)), tested])
    found, used = f(every), nodes.first[..., None] != 0
    sizes = xp.where(used, finite(xp.abs(found[:count])), 0)
    (top,) = reduce_columns(maxima=[sizes.reshape(count, -1)], joint=True)
    top = top.reshape(sizes.shape[1:])
    unit = power_of_two(top)
    heights, beside, tried = xp.split(found * (1 / unit), [count, 2 * count])
    heights = xp.where(used, finite(heights), 0)
    moved = xp.where(used, finite(xp.abs(beside - heights)), 0)
    moved = at_most_a_root(moved, is_null[..., None], top / unit)

    # Each entry of T's vectors errs by the eps in which they were found, however small it is.
    shares, working = (nodes.first * nodes.last)[..., None], epsilon(real)
    blur = 2 * eps * xp.abs(shares)
    blur += (working**2 if has_more_digits(values) else working) * xp.abs(nodes.last)[..., None]
    terms = xp.concatenate([shares.astype(heights.dtype), shares * heights], axis=-1)
    errors = xp.concatenate([blur, blur * xp.abs(heights) + xp.abs(shares) * moved], axis=-1)
    places, least = tested.T[..., None], float(xp.finfo(real).tiny) ** 0.5

    def add(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        some = (get_rows(x, index * NODES_AT_ONCE, NODES_AT_ONCE) for x in (values, terms, errors))
        poles, numerators, noise = (xp.swapaxes(x, 0, 1) for x in some)
        gaps = places - poles[:, None]
        cauchy = 1 / xp.where(xp.abs(gaps) < least, least, gaps)
        total = sums[0] + matmul(cauchy.astype(terms.dtype), numerators)
        return total, sums[1] + matmul(xp.abs(cauchy), noise)

    shape = (*places.shape[:2], terms.shape[-1])
    start = xp.zeros(shape, terms.dtype), xp.zeros(shape, real)
    sums, noise = (xp.swapaxes(x, 0, 1) for x in loop(-(-depth // NODES_AT_ONCE), add, start))
    inverse = xp.maximum(xp.abs(sums[..., :1]) - noise[..., :1], 0)
    remainders = xp.abs(tried * sums[..., :1] - sums[..., 1:])
    remainders -= xp.abs(tried) * noise[..., :1] + noise[..., 1:]
    is_remote = (np.arange(len(tried)) >= len(points.likely))[:, None, None]
    capped = xp.fmin(remainders, xp.where(top > 0, 2 * top / unit, 1) * inverse)
    remainders = xp.where(is_remote | ~xp.isfinite(remainders), capped, remainders)
    is_outside = xp.isnan(tried) & ~xp.isinf(tried)  # of the domain of f
    return Fit(
        found[:count], unit, moved, xp.where(is_outside, 0, xp.maximum(remainders, 0)), inverse
    )
