"""f(T) for a core T = diag(λ) + E, where E is off the diagonal and zero in value. To second order,

    f(T)ᵢⱼ = f(λ)ᵢ δᵢⱼ + f[λᵢ, λⱼ] Eᵢⱼ + Σₗ f[λᵢ, λₗ, λⱼ] Eᵢₗ Eₗⱼ

The divided differences f[…] turn into derivatives of f where values meet, so nothing is ever
divided by a closing gap.

f maps all k values to k heights. It may read the whole spectrum, as w / w.sum() does, and then a
height also follows the second-order shifts of the other values. A slope between two values is then
taken along eᵢ − eⱼ, which at a tie leaves every symmetric function of the spectrum unchanged.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._backend import constant, on_host, stored, xp
from jaxdecomp._jax.rules import Along, unchanged, with_tangent
from jaxdecomp._jax.vanishing import second_order, vanishing
from jaxdecomp._linalg.diagonal import scaled
from jaxdecomp._linalg.products import (
    adjoint,
    column_sums,
    diagonal,
    hermitian_part,
    largest,
    matmul,
    real_diagonal,
)
from jaxdecomp._linalg.scaling import epsilon, power_of_two, reciprocal
from jaxdecomp._rounding import CROWDED, NULL, Sides

Function = Callable[[Array], Array]


class Curve(NamedTuple):
    """f about the values of a core, with lengths in units of `scale` to avoid overflow."""

    f: Function  # a pytree, whose leaves are all that it closes over
    points: Array  # the values, with those that are rounding error at zero
    errors: Array
    scale: Array

    @classmethod
    def of(cls, f: Function, core: Array, errors: Array) -> "Curve":
        values, errors = constant((real_diagonal(core), errors))
        scale = power_of_two(largest(xp.abs(values)))
        points = xp.where(xp.abs(values) <= NULL * errors, 0, values)
        return cls(f, points / scale, errors / scale, scale)

    def heights(self, x: Array) -> Array:
        return self.f(x * self.scale)

    def tamed(self, in_reverse: bool = False) -> Function:
        """`heights`, with derivatives of zero where it is finite and they are not, as √x at 0.

        In reverse mode, a branch of a `where` that is not taken can spoil them too.
        """
        fixed, points = lax.stop_gradient(self), self.points
        ones = jnp.ones_like(points)

        def probe(x: Array) -> tuple[Array, Array, Array]:
            (height, slope), (_, bend) = _along_line(fixed.heights, x, ones)
            finite = jnp.isfinite(slope) & jnp.isfinite(bend)
            if in_reverse:
                finite &= jnp.isfinite(jax.vjp(fixed.heights, x)[1](jnp.ones_like(height))[0])
            slope, bend = (jnp.where(jnp.isfinite(y), y, 0) for y in (slope, bend))
            return jnp.isfinite(height) & ~finite, slope, bend

        # An infinite slope at zero would spoil every height that reads that value.
        rough, slope, bend = probe(points)
        nudge = jnp.where(rough & (points == 0), epsilon(points.dtype) ** 2, 0)
        rough = (nudge != 0) | probe(points + nudge)[0]

        def tame(x: Array) -> Array:
            free, step = self.heights(jnp.where(rough, points + nudge, x)), x - points
            return jnp.where(rough, self.heights(points) + step * (slope + step * bend / 2), free)

        return tame


def _along_line(f: Function, x: Array, direction: Array) -> Any:
    return jax.jvp(lambda x: jax.jvp(f, (x,), (direction,)), (x,), (direction,))


def _mirrored(f: Function, parity: int) -> Function:
    """f on the values (σ, −σ) of [[0, S], [Sᴴ, 0]], made even or odd."""
    return lambda x: jnp.append(f(x[: len(x) // 2]), parity * f(-x[len(x) // 2 :]))


def _tangent_plane(f: Function, x: Array) -> tuple[Array, Array]:
    """The heights, and their Jacobian."""
    return stored(lambda: (f(x), jax.jacfwd(f)(x)))


def _first_differences(
    tangent_plane: tuple[Array, Array], x: Array, errors: Array, parity: int = 0
) -> tuple[Array, Array]:
    """f[xᵢ, xⱼ], and whether the two nearly meet. With a `parity`, it is f[xᵢ, −xⱼ] instead."""
    eps, (height, jacobian) = epsilon(x.dtype), tangent_plane
    slope = diagonal(jacobian)
    own = slope[:, None] - jacobian
    if parity:
        own = jnp.where(jnp.eye(len(x), dtype=bool), slope, own)
        gap, rise, other = x[:, None] + x, height[:, None] - parity * height, -parity * own.T
    else:
        gap, rise, other = x[:, None] - x, height[:, None] - height, own.T
    trapezoid = (own + other) / 2

    # The mean slope replaces rise / gap wherever the two agree to the rounding error of the rise.
    # That needs no length scale for f, and it leaves a kink between two values to the quotient.
    size = jnp.abs(height) + jnp.abs(slope * x)
    steady = jnp.abs(own - other) <= 0.01 * jnp.abs(trapezoid)
    error = 4 * eps * jnp.where(steady, 2 * largest(constant(size)), size[:, None] + size)
    smooth = jnp.abs(rise - trapezoid * gap) <= error
    # A jump between values that differ by rounding alone is a tie across a cut: no derivative.
    unresolved = jnp.abs(gap) <= CROWDED * jnp.maximum(errors, errors[:, None])
    jump = unresolved & (
        jnp.abs(rise) > 2 * jnp.abs(gap) * largest(constant(jnp.abs(slope))) + error
    )
    close = jump | (gap == 0) | (smooth & (jnp.abs(gap) <= eps ** (1 / 3)))
    quotient = rise * reciprocal(gap, ~close)
    value = lax.stop_gradient(jnp.where(smooth, trapezoid, quotient))
    return value + vanishing(jnp.where(close & smooth, trapezoid, quotient)), close


def _fixed_differences(f: Function, curve: Curve, *parities: int) -> list[Array]:
    def tables() -> list[Array]:
        plane = _tangent_plane(f, curve.points)
        found = [_first_differences(plane, curve.points, curve.errors, x)[0] for x in parities]
        return lax.stop_gradient(found)

    return stored(tables)


def _linear_heights(f: Function, fixed: Array, x: Array) -> Array:
    """The first-order change of the heights. Only forward mode goes through f."""
    return column_sums(lax.stop_gradient(jax.jacfwd(f)(fixed)).T * (x - fixed)[:, None])


def _beyond_linear(f: Function, x: Array, errors: Array, e: Array) -> Array:
    """The terms of f(diag(x) + E) that vanish to first order."""
    fixed = lax.stop_gradient(x)
    curved = f(x) - f(fixed) - _linear_heights(f, fixed, x)
    moving, close = _first_differences(_tangent_plane(f, x), x, errors)
    first, x, eye = lax.stop_gradient(moving), fixed, jnp.eye(len(x), dtype=bool)
    inverse_gap = reciprocal(x[:, None] - x, ~close)
    slope, curvature, coupling, tied_coupling = lax.stop_gradient(_own_and_shared(f, x, close))

    # f[i,l,j] is (f[i,l] − f[l,j]) / (xᵢ − xⱼ) for distant i and j, and (f[i,i,l] + f[l,j,j]) / 2
    # for close ones. Both make the sum over l a matrix product.
    taylor = (2 * curvature[:, None] + curvature) / 6
    second = jnp.where(close, taylor, (slope[:, None] - first) * inverse_gap)
    distant = (matmul(first * e, e) - matmul(e, first * e)) * inverse_gap
    near = (matmul(second * e, e) + matmul(e, second.T * e)) / 2
    # Value l shifts by Σₘ |Eₗₘ|² / (xₗ − xₘ). Within a tie, those terms have a limit in pairs.
    squares = (e * e.conj()).real
    shifts = jnp.sum(squares * inverse_gap, axis=1)
    tied_squares = jnp.sum(jnp.where(close, squares, 0), axis=1)
    shared = jnp.sum(coupling * shifts + tied_coupling * tied_squares / 2, axis=1)
    own = jnp.where(eye, shared + curved, 0)
    return (moving - first) * e + jnp.where(close, near, distant) + own


def _own_and_shared(f: Function, x: Array, close: Array) -> tuple[Array, ...]:
    """Each height's slope and curvature in its own value, and two tables of all that is shared.

    Write height i as g(xᵢ, Σₗ φ(xₗ)). The tables hold ∂₂g·φ′(xₗ), and for a tied l, ∂₂g·φ″(xₗ). The
    curvature along eₗ less a tied partner is twice the latter, except in those two heights.
    """
    eye = jnp.eye(len(x), dtype=bool)
    distance = jnp.where(close & ~eye, jnp.abs(x[:, None] - x), jnp.inf)

    def nearest(distance: Array) -> Array:
        first = jnp.arange(len(x)) == jnp.argmin(distance, axis=1, keepdims=True)
        return first & jnp.isfinite(distance)

    partner = nearest(distance)
    third = nearest(jnp.where(partner, jnp.inf, distance))
    directions = eye.astype(x.dtype) - partner
    (_, slopes), (_, bends) = jax.vmap(lambda line: _along_line(f, x, line))(directions)
    slope, shared = jnp.diagonal(slopes), jnp.sum(jnp.where(third, bends, 0), axis=1) / 2
    tied = jnp.where(eye | partner, shared[:, None], bends / 2).T
    return slope, jnp.diagonal(bends) - 2 * shared, jax.jacfwd(f)(x) - jnp.diag(slope), tied


def _refuse(*_: Any) -> Array:
    raise NotImplementedError("reconstruct(f) and whitening have no third derivative")


def _guard(x: Array, order: int = 2) -> Array:
    """Zero, with zero derivatives up to `order`. Asking for the next one is an error."""

    def tangent(along: Along, zero: Array, x: Array) -> Array:
        return unchanged(along) * _guard(x, order - 1)

    return with_tangent(tangent if order else _refuse)(jnp.zeros_like)(x)


def _split(curve: Curve, offset: Array) -> tuple[Array, Array]:
    """The values and E, from a change of the core that is zero in value."""
    offset = offset / curve.scale.astype(offset.dtype)
    x = real_diagonal(offset)
    return curve.points + x, offset - jnp.diag(x).astype(offset.dtype)


def _on_diagonal(curve: Curve, f: Function, x: Array) -> Array:
    return jnp.diag(curve.heights(curve.points) + vanishing(_linear_heights(f, curve.points, x)))


def hermitian_function(curve: Curve, core: Array) -> Array:
    """f(T) for a Hermitian core."""
    if on_host():
        return xp.diag(curve.heights(curve.points))

    def beyond_linear(curve: Curve, offset: Array) -> Array:
        x, e = _split(curve, offset)
        return _beyond_linear(curve.tamed(in_reverse=True), x, curve.errors, e)

    f, offset = curve.tamed(), vanishing(core)
    x, e = _split(curve, offset)
    (first,) = _fixed_differences(f, curve, 0)
    linear = first * e + _guard(e[0, 0])
    terms = vanishing(linear + second_order(beyond_linear, linear, curve, offset))
    return _on_diagonal(curve, f, x) + terms


def _two_sided_linear(f: Function, curve: Curve, e: Array, parity: int) -> Array:
    same, opposite = _fixed_differences(f, curve, 0, parity)
    return same * hermitian_part(e) + opposite * (e - adjoint(e)) / 2


def _singular_function(curve: Curve, core: Array) -> Array:
    """X f(σ) Yᴴ for a core S = X diag(σ) Yᴴ: a corner of f([[0, S], [Sᴴ, 0]]), with f made odd."""
    if on_host():
        return hermitian_function(curve, core)

    def beyond_linear(curve: Curve, offset: Array) -> Array:
        (x, e), k = _split(curve, offset), len(offset)
        even, odd = hermitian_part(e), (e - adjoint(e)) / 2
        dilation = jnp.block([[even, -odd], [odd, -even]])  # in the basis (u, ±v)
        f, errors = _mirrored(curve.tamed(in_reverse=True), -1), jnp.tile(curve.errors, 2)
        terms = _beyond_linear(f, jnp.append(x, -x), errors, dilation)
        return terms[:k, :k] - terms[:k, k:]

    f, offset = curve.tamed(), vanishing(core)
    x, e = _split(curve, offset)
    linear = _two_sided_linear(f, curve, e, -1) + _guard(e[0, 0])
    terms = vanishing(linear + second_order(beyond_linear, linear, curve, offset))
    return _on_diagonal(curve, f, x) + terms


def _spill_term(curve: Curve, core: Array, spill: Array) -> Array:
    """spill · Y (f(σ) / σ) Yᴴ, with the limit f′(0) at null values where f(0) = 0."""

    def ratios(curve: Curve, in_reverse: bool) -> Function:
        f, null = curve.tamed(in_reverse), curve.points == 0
        height, slope = jax.jvp(f, (curve.points,), (null.astype(curve.points.dtype),))
        through_zero = jnp.abs(height) <= CROWDED * curve.errors * jnp.abs(slope)
        limit = jnp.where(through_zero, slope, 0)
        return lambda x: jnp.where(null, limit, f(x) * reciprocal(x, ~null))

    def beyond_linear(curve: Curve, offset: Array, spill: Array) -> Array:
        (x, e), f = _split(curve, offset), ratios(curve, in_reverse=True)
        moved = jnp.diag(f(x) - lax.stop_gradient(f(x))) + _two_sided_linear(f, curve, e, 1)
        return matmul(spill.astype(moved.dtype), moved)

    spill = spill / curve.scale.astype(spill.dtype)
    linear = spill * lax.stop_gradient(ratios(curve, in_reverse=False)(curve.points))
    return vanishing(linear + second_order(beyond_linear, linear, curve, vanishing(core), spill))


def two_sided_product(curve: Curve | None, bases: Sides, core: Array, spill: Array | None) -> Array:
    """U f(S) Vᴴ, or without a `curve`, U S Vᴴ."""
    right, left = bases
    if len(left) < len(right):  # the transpose, unlike the adjoint, leaves a complex f as it is
        bases, spill = (left.conj(), right.conj()), None if spill is None else spill.conj()
        return two_sided_product(curve, bases, core.T, spill).T
    middle = core if curve is None else _singular_function(curve, core)
    long_factor = scaled(left.astype(middle.dtype), middle)
    if spill is not None and not on_host():
        long_factor += vanishing(spill) if curve is None else _spill_term(curve, core, spill)
    return matmul(long_factor, adjoint(right).astype(middle.dtype))
