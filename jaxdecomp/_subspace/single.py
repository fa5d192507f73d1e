"""Single pairs from a subspace and its core.

The core is diagonal in value, so the vectors are the basis itself. Their tangents add a rotation,
dTᵢⱼ / (λⱼ − λᵢ). Between clusters that is exact, and keeps the core block diagonal. Within one,
forward mode divides by the separated gaps, and reverse mode reads the cotangents.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._backend import batch_max
from jaxdecomp._jax.rules import Along, unchanged, with_tangent
from jaxdecomp._jax.vanishing import latent, vanishing, vanishing_times
from jaxdecomp._linalg.diagonal import turned
from jaxdecomp._linalg.products import (
    adjoint,
    column_norms,
    hermitian_part,
    matmul,
    real_diagonal,
    skew_part,
)
from jaxdecomp._linalg.scaling import epsilon, reciprocal
from jaxdecomp._rounding import Sides
from jaxdecomp._subspace.clusters import Clusters, Resolution, has_near_ties
from jaxdecomp._subspace.cotangents import MAX_ERROR, pairs_cotangent, values_cotangent

Change = tuple[Array, Array | None]  # of the core and of the spill


class Diagonal(NamedTuple):
    """The values, and what takes the basis Q of each side to its vectors, Q · turn + offset."""

    values: Array
    turns: Sides
    offsets: Sides


class _Point(NamedTuple):
    block: Array  # the block diagonal core
    clusters: Clusters
    vectors: Sides
    near: Array  # whether some member of the batch has near ties


def block_diagonalize(core: Array, clusters: Clusters, sides: int) -> tuple[Array, Sides]:
    """B and Y with T = Y B Yᴴ, or B, Y and X with S = X B Yᴴ. B has a block for each cluster."""

    def tangent(
        along: Along, output: tuple[Array, Sides], core: Array, clusters: Clusters
    ) -> tuple[Array, Sides]:
        block, turns = output
        d_block, spins = _split(block, clusters, sides, _within(turns, unchanged(along)))
        return d_block, tuple(map(_turned_rows, turns, spins))

    @with_tangent(tangent)
    def blocks(core: Array, clusters: Clusters) -> tuple[Array, Sides]:
        identity = jnp.eye(len(core), dtype=core.dtype)
        return identity * clusters.values.astype(core.dtype), (identity,) * sides

    return blocks(core, lax.stop_gradient(clusters))


def _turned_rows(turn: Array, x: Array) -> Array:
    """turn · x."""
    return turned(x.T, turn.T).T


def _within(turns: Sides, d_core: Array) -> Array:
    return _turned_rows(adjoint(turns[-1]), turned(d_core, turns[0]))


def _split(block: Array, clusters: Clusters, sides: int, change: Array) -> tuple[Array, Sides]:
    """dB and the skew Ω of each side, from change = dB + Ω B − B Ω, a Sylvester equation.

    For triplets, the Hermitian part turns both sides alike, and the skew part turns them apart.
    """
    values, both_null = real_diagonal(block), clusters.null * clusters.null[:, None] > 0
    over_gaps = reciprocal(values - values[:, None], ~clusters.together).astype(block.dtype)
    over_sums = reciprocal(values + values[:, None], ~both_null).astype(block.dtype)

    def spins(change: Array) -> Sides:
        alike, apart = hermitian_part(change) * over_gaps, skew_part(change) * over_sums
        return (alike,) if sides == 1 else (alike - apart, alike + apart)

    def commutator(coupling: Array, spins: Sides) -> Array:
        return matmul(spins[-1], coupling) - matmul(coupling, spins[0])

    # The entries of B that are off its diagonal are zero, and count only in a second derivative.
    change -= latent(commutator, jnp.where(clusters.partners, block, 0), change, spins(change))
    d_block = hermitian_part(change) + (sides - 1) * jnp.where(both_null, skew_part(change), 0)
    return jnp.where(clusters.together, d_block, 0), spins(change)


def _forward(turning: bool, point: _Point, change: Change) -> Diagonal:
    (block, clusters, vectors, _), dtype = point, point.block.dtype
    d_block, spins = _split(block, clusters, len(vectors), change[0])
    over_gaps = reciprocal(clusters.gaps, clusters.partners & (clusters.gaps != 0))
    inside = hermitian_part(d_block) * over_gaps.astype(dtype)
    d_values = real_diagonal(d_block) + 2 * jnp.sum(vanishing_times(block, inside.conj()).real, 0)
    if turning:
        # The user's own sums form the quotients, which rounding costs eps·|λ| / gap. Values at zero
        # are so close that a rotation among them would swamp everything else.
        step = epsilon(dtype) * jnp.abs(clusters.values)
        lost = jnp.where(clusters.partners, step / jnp.maximum(jnp.abs(clusters.gaps), step), 0)
        trust = jnp.where(column_norms(lost) > MAX_ERROR * len(lost) ** 0.5, jnp.nan, 1)
        spins = tuple(
            x + inside * jnp.where(clusters.null > 0, 0, trust).astype(dtype) for x in spins
        )
    return Diagonal(d_values, spins, tuple(map(jnp.zeros_like, vectors)))


def _backward(has_spill: bool, point: _Point, cotangents: Diagonal) -> Change:
    """Cotangents are `None` for what the loss does not use."""
    (block, clusters, vectors, near), dtype = point, point.block.dtype
    uses_vectors = any(x is not None for x in (*cotangents.turns, *cotangents.offsets))
    likes = Diagonal(clusters.values, (block,) * len(vectors), vectors)
    given = jax.tree.map(lambda x, y: jnp.zeros_like(x) if y is None else y, likes, cotangents)

    def between_clusters(block: Array, given: Diagonal) -> Array:
        split = functools.partial(_split, block, clusters, len(vectors))
        spins = tuple(map(skew_part, given.turns))  # the rest must not meet a 1 / gap
        return jax.vjp(split, block)[1]((jnp.diag(given.values).astype(dtype), spins))[0]

    fixed, lifts = lax.stop_gradient(given), jnp.zeros_like(clusters.values)
    slopes, bends = values_cotangent(clusters, fixed.values)
    core = jnp.diag(slopes).astype(dtype)
    if uses_vectors:
        core, lifts = lax.cond(
            near,
            lambda: pairs_cotangent(clusters, vectors, *fixed),
            lambda: (between_clusters(lax.stop_gradient(block), fixed), lifts),
        )
        # A loss on V f(Λ) Vᴴ leaves no trace of f″ in a cluster.
        change = jnp.abs(core - jnp.eye(len(core)) * slopes) + jnp.abs(slopes - slopes[:, None])
        uneven = (
            clusters.together & (100 * change > jnp.abs(slopes)) & jnp.any(sum(fixed.turns) != 0, 0)
        )
        bends = jnp.where(clusters.maxima(jnp.any(uneven, 0) * 1.0)[0] > 0, jnp.nan, bends)
    # The gradient of Σ h(λ) is h′(B), whose entries within a cluster move by h″ dB.
    core += vanishing_times(block.conj(), jnp.where(clusters.partners, bends, 0))
    core += vanishing(between_clusters(block, given))
    return core, max(given.offsets, key=len) * lifts.astype(dtype) if has_spill else None


def diagonalize(bases: Sides, core: Array, spill: Array | None, resolution: Resolution) -> Diagonal:
    Output = tuple[Diagonal, Clusters]

    def at_rest(core: Array, spill: Array | None, bases: Sides, resolution: Resolution) -> Output:
        values, turns = real_diagonal(core), (jnp.eye(len(core), dtype=core.dtype),) * len(bases)
        offsets = tuple(map(jnp.zeros_like, bases))
        return Diagonal(values, turns, offsets), Clusters.alone(values, resolution.errors)

    def moved(core: Array, spill: Array | None, bases: Sides, resolution: Resolution) -> Output:
        (values, turns, offsets), alone = at_rest(core, spill, bases, resolution)

        def separated() -> tuple[Sides, Clusters]:
            clusters = Clusters.separated(values, resolution)
            return tuple(matmul(x, clusters.mixing(x.dtype)) for x in bases), clusters

        near = batch_max(has_near_ties(values, resolution.errors))
        offsets, clusters = lax.cond(near, separated, lambda: (offsets, alone))
        return Diagonal(clusters.values, turns, offsets), clusters

    def tangent(
        turning: bool,
        along: Along,
        output: Output,
        core: Array,
        spill: Array | None,
        bases: Sides,
        resolution: Resolution,
    ) -> Output:
        (_, _, offsets), clusters = lax.stop_gradient(output)
        if not turning:
            clusters = clusters._replace(tie_labels=clusters.labels)
        block, turns = block_diagonalize(core, clusters, len(bases))
        near = batch_max(has_near_ties(real_diagonal(lax.stop_gradient(core)), resolution.errors))
        point = _Point(block, clusters, tuple(map(jnp.add, bases, offsets)), near)
        forward, backward = (
            functools.partial(_forward, turning),
            functools.partial(_backward, spill is not None),
        )
        linear = with_tangent(lambda along, *_: along(forward), transpose=backward, sparse=True)(
            forward
        )
        d_core, d_spill = along(lambda core, spill, *_: (core, spill))
        found = linear(point, (_within(turns, d_core), d_spill))
        found = found._replace(turns=tuple(map(_turned_rows, turns, found.turns)))
        return found, jax.tree.map(jnp.zeros_like, clusters)

    # For a second derivative, vectors do not turn within a cluster: that would add only noise.
    second = with_tangent(functools.partial(tangent, False))(moved)
    first = with_tangent(functools.partial(tangent, True), differentiated=second)(at_rest)
    return first(core, spill, *lax.stop_gradient((bases, resolution)))[0]
