"""Single pairs from a subspace and its core.

The core is diagonal in value, so the vectors are the basis itself. Their tangents add a rotation
inside the subspace, dTᵢⱼ / (λⱼ − λᵢ). `runs.py` says what stands in for that gap at a tie.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.control import batch_max
from jaxdecomp._jax.rules import Along, vanishing, with_tangent
from jaxdecomp._kernels.diagonal import turned
from jaxdecomp._kernels.products import adjoint, hermitian_part, real_diagonal
from jaxdecomp._kernels.scaling import reciprocal
from jaxdecomp._rounding import NULL, Sides
from jaxdecomp._subspace.runs import Resolution, Runs, has_near_ties, read_cotangents

# The values, a turn for each side, and what the long side gains at zero singular values.
Diagonal = tuple[Array, Sides, Array | None]
Change = tuple[Array, Array | None]  # of the core and of the spill


def _turned_rows(turn: Array, x: Array) -> Array:
    """turn · x."""
    return turned(x.T, turn.T).T


def diagonalize(
    core: Array, spill: Array | None, resolution: Resolution, sides: int, spread: bool = True
) -> Diagonal:
    """λ and Y with T = Y diag(λ) Yᴴ, or for two sides σ, Y and X with S = X diag(σ) Yᴴ.

    With `spread`, tied values are moved apart while they are being differentiated.
    """

    def at_rest(core: Array, spill: Array | None, resolution: Resolution) -> Diagonal:
        turns = (jnp.eye(len(core), dtype=core.dtype),) * sides
        return real_diagonal(core), turns, None if spill is None else jnp.zeros_like(spill)

    def tangent(
        along: Along, output: Diagonal, core: Array, spill: Array | None, resolution: Resolution
    ) -> Diagonal:
        values, turns, _ = output
        d_core, d_spill = along(lambda core, spill, _: (core, spill))
        change = _turned_rows(adjoint(turns[-1]), turned(d_core, turns[0]))
        spectrum = _Spectrum(lax.stop_gradient(real_diagonal(core)), vanishing(values), resolution)
        d_values, spins, lift = _spin(sides, spread)(spectrum, (change, d_spill))
        return d_values, tuple(map(_turned_rows, turns, spins)), lift

    @with_tangent(tangent)
    def moved(core: Array, spill: Array | None, resolution: Resolution) -> Diagonal:
        values, turns, lift = at_rest(core, spill, resolution)
        near = batch_max(has_near_ties(values, resolution.errors))
        apart = lambda: Runs.find(values, resolution, spread).moved  # noqa: E731
        return lax.cond(near, apart, lambda: values), turns, lift

    return with_tangent(tangent, differentiated=moved)(at_rest)(core, spill, resolution)


class _Spectrum(NamedTuple):
    values: Array  # without a derivative
    motion: Array  # zero, with the values' derivative
    resolution: Resolution


class _Factors(NamedTuple):
    """What a change is multiplied by, entry by entry."""

    alike: Array  # its Hermitian part, which turns both sides alike: 1 / (λⱼ − λᵢ)
    apart: Array  # its skew part, which turns them apart: 1 / (σⱼ + σᵢ)
    lift: Array  # the spill: 1 / σⱼ, where that is zero


class _Rates(NamedTuple):
    exact: _Factors  # zero where they do not exist
    spread: _Factors  # with the moved values
    runs: Runs


def _plain_factors(spectrum: _Spectrum) -> _Factors:
    values = spectrum.values + spectrum.motion
    gaps, sums = values - values[:, None], values + values[:, None]
    return _Factors(
        reciprocal(gaps, ~jnp.eye(len(values), dtype=bool)), reciprocal(sums), 0 * values
    )


def _rates(spectrum: _Spectrum, spread: bool) -> _Rates:
    runs = Runs.find(lax.stop_gradient(spectrum.values), spectrum.resolution, spread)
    motion, errors = spectrum.motion, spectrum.resolution.errors
    true, moved = runs.values + motion, runs.moved + motion
    null = jnp.abs(runs.values) <= NULL * errors
    both_null = null & null[:, None]
    gaps, moved_gaps = true - true[:, None], moved - moved[:, None]
    exact = _Factors(
        reciprocal(jnp.where(runs.tied, 0, gaps)),
        reciprocal(true + true[:, None], ~both_null & (true + true[:, None] > 0)),
        jnp.zeros_like(true),
    )
    # The gaps in a null run are so small that the derivative of their inverse would overflow.
    fixed = runs.null & runs.together
    inverse_gaps = reciprocal(jnp.where(fixed, 0, moved_gaps))
    inverse_gaps += lax.stop_gradient(reciprocal(jnp.where(fixed, moved_gaps, 0)))
    at_moved = _Factors(
        inverse_gaps,
        jnp.where(both_null, reciprocal(runs.moved + runs.moved[:, None]), exact.apart),
        reciprocal(jnp.where(null, runs.moved, 0)),
    )
    return _Rates(exact, at_moved, runs)


def _apply(sides: int, factors: _Factors, change: Change) -> Diagonal:
    core, spill = change
    alike = hermitian_part(core) * factors.alike.astype(core.dtype)
    apart = (core - adjoint(core)) / 2 * factors.apart.astype(core.dtype)
    spins = (alike,) if sides == 1 else (alike - apart, alike + apart)
    lift = None if spill is None else spill * factors.lift.astype(core.dtype)
    return real_diagonal(core), spins, lift


def _apply_transposed(sides: int, factors: _Factors, cotangents: Diagonal) -> Change:
    d_values, spins, lift = cotangents
    # Only the skew part turns anything. The rest must not meet a factor as large as 1 / gap.
    skew = tuple((s - adjoint(s)) / 2 for s in spins)
    transpose = jax.linear_transpose(functools.partial(_apply, sides, factors), (spins[0], lift))
    return transpose((d_values, skew, lift))[0]


@functools.cache
def _spin(sides: int, spread: bool) -> Callable[[_Spectrum, Change], Diagonal]:
    """From a change of the core to the tangents. Its transpose looks at what the loss asks for."""

    def forward(rates: _Rates, change: Change) -> Diagonal:
        # Values at zero move by so little that the rotations would swamp everything else.
        moved = rates.runs.together & ~rates.runs.null
        alike = jnp.where(moved, rates.spread.alike, rates.exact.alike)
        return _apply(sides, rates.exact._replace(alike=alike), change)

    def backward(rates: _Rates, cotangents: Diagonal) -> Change:
        d_values, spins, _ = cotangents
        reading = read_cotangents(rates.runs, *lax.stop_gradient((d_values, spins)))
        alike = jnp.where(reading.smooth, rates.spread.alike, rates.exact.alike)
        factors = _Factors(
            jnp.where(reading.rounded, 0, alike),
            jnp.where(reading.vanishes, rates.spread.apart, rates.exact.apart),
            jnp.where(reading.vanishes, rates.spread.lift, 0),
        )
        core, spill = _apply_transposed(sides, factors, cotangents)
        return core + hermitian_part(sum(spins) * reading.inferred.astype(core.dtype)), spill

    def either(careful: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
        return lambda spectrum, linear: lax.cond(
            batch_max(has_near_ties(spectrum.values, spectrum.resolution.errors)),
            lambda: careful(_rates(spectrum, spread), linear),
            lambda: plain(sides, _plain_factors(spectrum), linear),
        )

    spin, transpose = either(forward, _apply), either(backward, _apply_transposed)
    return with_tangent(lambda along, *_: along(spin), transpose=transpose)(spin)
