"""Jacobi rotations: for a large batch of small matrices, and wherever a library falls short.

A library call per matrix costs far more than the arithmetic. Here the batch is the last axis, so a
round of rotations is a few vector operations on all the matrices at once. Arrays are indexed as
(column, row, member). Each round turns column j with column n − 1 − j, and then all move on by one
seat, so that every pair meets as in a round-robin tournament.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdecomp._jax.platform import on_cpu
from jaxdecomp._linalg.scaling import epsilon, power_of_two

_MAX_SWEEPS = 30
# Sums are written out for at least this many members, of at most this size.
_WRITTEN_OUT = 24
# It ends after a whole sweep of couplings below this many eps, each of which was still rotated.
_SETTLED = 16

Pair = tuple[Array, Array]  # each (column, member)


def _total(terms: Array, combine: Callable[[Array, Array], Array] = jnp.add) -> Array:
    """Over the rows. Written out, it fuses with its neighbours."""
    if terms.shape[-1] < _WRITTEN_OUT or terms.shape[1] > _WRITTEN_OUT:
        return (jnp.sum if combine is jnp.add else jnp.max)(terms, axis=1)
    return functools.reduce(combine, jnp.unstack(terms, axis=1))


def _rotation(diagonal: Array, coupling: Array) -> Pair:
    """Cosines and tangents of the smaller angle that makes each `coupling` zero."""
    n, tiny = len(diagonal), jnp.finfo(diagonal.dtype).tiny
    side = np.sign(n - 1 - 2 * np.arange(n, dtype=diagonal.dtype))[:, None]  # 0 for one sitting out
    half_gap = (diagonal - diagonal[::-1]) / 2
    # At a tie, rounding error alone would turn the pair by 45° in every sweep, and build up.
    least = epsilon(diagonal.dtype) * jnp.minimum(jnp.abs(diagonal), jnp.abs(diagonal[::-1]))
    coupling = jnp.where(jnp.abs(coupling) <= 2 * least, 0, coupling)
    unit = 1 / (jnp.abs(half_gap) + jnp.abs(coupling) + tiny)
    half_gap, coupling = half_gap * unit, coupling * unit
    reach = jnp.abs(half_gap) + jnp.sqrt(half_gap**2 + (coupling * coupling.conj()).real)
    tangent = coupling.conj() * (
        jnp.where(half_gap == 0, side, jnp.sign(half_gap)) / (reach + tiny)
    )
    return jnp.sqrt(1 / (1 + (tangent * tangent.conj()).real)), tangent


def _turned(x: Array, rotation: Pair, axis: int = 0) -> Array:
    """The columns of `x`, or its rows, rotated and moved on. With an even n, one keeps its seat."""
    cosine, tangent = (jnp.expand_dims(factor, 1 - axis) for factor in rotation)
    x = cosine * (x + (tangent.conj() if axis else tangent) * jnp.flip(x, axis))
    stays = 1 - x.shape[axis] % 2
    first, second, rest = jnp.split(x, [stays, stays + 1], axis)
    return jnp.concatenate([first, rest, second], axis)


def _sweep(
    x: Array, measure: Callable[[Array], Pair], turn: Callable[[Array, Pair], Array]
) -> tuple[Array, Array, Array, Array]:
    """`x` at the end, the product of the rotations, the diagonal, and whether it has settled.

    `measure` gives the diagonal and the couplings. They are part of the loop's state, or XLA would
    compute them again for each use.
    """
    n = len(x)
    State = tuple[Array, Array, Pair, Array, Array]

    def step(state: State) -> State:
        x, turns, (diagonal, coupling), quiet, rounds = state
        rotation = _rotation(diagonal, coupling)
        x, quiet = (
            turn(x, rotation),
            jnp.where(_is_settled(diagonal, coupling), quiet + 1, 0),
        )
        return x, _turned(turns, rotation), measure(x), quiet, rounds + 1

    def whole_sweep(state: State) -> State:
        return lax.fori_loop(0, n, lambda _, state: step(state), state)

    def unfinished(state: State) -> Array:
        return (state[3] < n) & (state[4] < _MAX_SWEEPS * n)

    identity = jnp.broadcast_to(jnp.eye(n, dtype=x.dtype)[..., None], (n, n, x.shape[-1]))
    start = x, identity, measure(x), jnp.int32(0), jnp.int32(0)
    x, turns, (diagonal, _), quiet, _ = lax.while_loop(
        unfinished, step if on_cpu() else whole_sweep, start
    )
    return x, turns, diagonal, quiet >= n


def _is_settled(diagonal: Array, coupling: Array) -> Array:
    half, eps = len(diagonal) // 2, epsilon(diagonal.dtype)
    sizes = jnp.sqrt(jnp.abs(diagonal[:half])) * jnp.sqrt(jnp.abs(diagonal[::-1][:half]))
    excess = _total((jnp.abs(coupling[:half]) - _SETTLED * eps * sizes)[None], jnp.maximum)
    return jnp.max(excess, initial=0) <= jnp.finfo(diagonal.dtype).tiny / eps


def _scaled(matrices: Array) -> tuple[Array, Array]:
    x = lax.optimization_barrier(matrices.T)
    scale = power_of_two(_total(_total(jnp.abs(x), jnp.maximum)[None], jnp.maximum))
    return x * (1 / scale), scale


def _descending(values: Array, *matrices: Array) -> list[Array]:
    """All in the order of the values, and as the caller indexes them."""
    if values.shape[-1] < _WRITTEN_OUT or len(values) > _WRITTEN_OUT:
        order = jnp.argsort(-values, axis=0)[:, None]
        values, *rest = (jnp.take_along_axis(x, order, 0).T for x in (values[:, None], *matrices))
        return [values[:, 0], *rest]
    index = np.arange(len(values), dtype=np.int32)[:, None]
    ahead = (values > values[:, None]) | ((values == values[:, None]) & (index < index[:, None]))
    rank = lax.optimization_barrier(_total(ahead.astype(jnp.int32)))

    def in_order(x: Array) -> Array:
        terms = (jnp.where((rank[i] == index)[:, None], x[i], 0) for i in range(len(x)))
        return lax.optimization_barrier(functools.reduce(jnp.add, terms)).T

    return [in_order(values[:, None])[:, 0], *map(in_order, matrices)]


def jacobi_eigh(matrices: Array) -> tuple[Array, Array]:
    """Descending eigenvalues `(batch, n)` and eigenvectors `(batch, n, n)` of Hermitian input."""
    identity = np.eye(matrices.shape[-1], dtype=bool)[..., None]

    def measure(x: Array) -> Pair:
        across = _total(jnp.where(identity[::-1], x, 0))
        return _total(jnp.where(identity, x.real, 0)), (across.conj() + across[::-1]) / 2

    x, scale = _scaled(matrices)
    _, turns, diagonal, _ = _sweep(x, measure, lambda x, by: _turned(_turned(x, by), by, axis=1))
    values, vectors = _descending(diagonal * scale, turns)
    return values, vectors


def jacobi_svd(matrices: Array) -> tuple[tuple[Array, Array, Array], Array]:
    """U, descending singular values and V of tall input, by making the columns orthogonal.

    Also whether that worked for all. It does not where a column vanishes, and leaves no vector.
    """
    (x, scale), info = _scaled(matrices), jnp.finfo(matrices.dtype)

    def measure(x: Array) -> Pair:
        # Both columns must see one coupling, or near a tie their rotation is not unitary.
        across = _total(x.conj() * x[::-1])
        if jnp.iscomplexobj(x):
            across = (across + across[::-1].conj()) / 2
        return _total((x * x.conj()).real), across

    x, turns, squares, settled = _sweep(x, measure, _turned)
    lengths = jnp.sqrt(squares)
    values, left, right = _descending(lengths, x * (1 / lengths)[:, None], turns)
    return (left, values * scale.T, right), settled & (
        jnp.min(squares, initial=1) > info.tiny / info.eps**2
    )
