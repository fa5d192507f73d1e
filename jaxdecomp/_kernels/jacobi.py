"""Jacobi's eigenvalue method for a large batch of tiny Hermitian matrices.

A library call per matrix costs far more than the arithmetic. Here each entry is a vector over the
batch, so one rotation is a few elementwise operations on all the matrices at once.
"""

import itertools

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.control import batch_max
from jaxdecomp._kernels.scaling import epsilon, power_of_two

_MAX_SWEEPS = 30

Entries = dict[tuple[int, int], Array]
# The upper triangle of the turned matrices, the product of the turns, and the rounds done.
State = tuple[Entries, Entries, Array]


def jacobi_eigh(matrices: Array) -> tuple[Array, Array]:
    """Ascending eigenvalues `(batch, n)` and eigenvectors `(batch, n, n)` of Hermitian input."""
    n, dtype = matrices.shape[-1], matrices.dtype
    places = list(itertools.product(range(n), repeat=2))
    upper = {(i, j): matrices[:, i, j] for i, j in places if i <= j}
    scale = power_of_two(sum((jnp.abs(x) for x in upper.values()), jnp.abs(upper[0, 0])))
    upper = {(i, j): (x.real if i == j else x) / scale for (i, j), x in upper.items()}
    turns = {(i, j): jnp.full_like(scale, i == j, dtype) for i, j in places}

    # A round-robin tournament: each round turns disjoint pairs, then all move on by one seat.
    # With an even n, index 0 keeps its seat; with an odd n, whoever is there sits out.
    moving = list(range(1 - n % 2, n))
    seat = [0] * (1 - n % 2) + moving[1:] + moving[:1]
    pairs = [(p, n - 1 + n % 2 - p) for p in range(n % 2, (n + 1) // 2)]

    def one_round(state: State) -> State:
        upper, turns = dict(state[0]), dict(state[1])
        for p, q in pairs:
            _rotate(upper, turns, p, q, n)
        upper = {(i, j): _entry(upper, seat[i], seat[j]) for i, j in upper}
        return upper, {(i, j): turns[i, seat[j]] for i, j in turns}, state[2] + 1

    def unfinished(state: State) -> Array:
        outside = sum(jnp.abs(x) for (i, j), x in state[0].items() if i != j)
        return batch_max(jnp.max(outside) > epsilon(dtype) / 2) & (state[2] < _MAX_SWEEPS * n)

    upper, turns, _ = lax.while_loop(unfinished, one_round, (upper, turns, jnp.int32(0)))
    values = [upper[i, i] * scale for i in range(n)]
    ahead = [
        [values[j] <= values[i] if j < i else values[j] < values[i] for j in range(n)]
        for i in range(n)
    ]
    ranks = [sum(flags, jnp.int32(0)) for flags in ahead]

    def in_order(row: list[Array]) -> Array:
        terms = [
            jnp.where(ranks[i][:, None] == jnp.arange(n), row[i][:, None], 0) for i in range(n)
        ]
        return sum(terms[1:], terms[0])

    vectors = [in_order([turns[i, j] for j in range(n)]) for i in range(n)]
    return in_order(values), jnp.stack(vectors, axis=1)


def _entry(upper: Entries, i: int, j: int) -> Array:
    return upper[i, j] if i <= j else upper[j, i].conj()


def _rotate(upper: Entries, turns: Entries, p: int, q: int, n: int) -> None:
    """Turn columns p < q by the smaller angle that makes entry (p, q) zero."""
    coupling, half_gap = upper[p, q], (upper[q, q] - upper[p, p]) / 2
    radius = jnp.sqrt(half_gap**2 + (coupling * coupling.conj()).real)
    reach = jnp.abs(half_gap) + radius + epsilon(coupling.dtype) ** 2
    tangent = coupling * (jnp.where(half_gap < 0, -1, 1) / reach)
    cosine = lax.rsqrt(1 + (tangent * tangent.conj()).real)
    sine, shift = cosine * tangent, (tangent.conj() * coupling).real

    def turn(x: Array, y: Array) -> tuple[Array, Array]:
        return cosine * x - sine.conj() * y, sine * x + cosine * y

    upper[p, p], upper[q, q] = upper[p, p] - shift, upper[q, q] + shift
    upper[p, q] = jnp.zeros_like(coupling)
    for i in range(n):
        turns[i, p], turns[i, q] = turn(turns[i, p], turns[i, q])
        if i not in (p, q):
            for j, x in zip((p, q), turn(_entry(upper, i, p), _entry(upper, i, q)), strict=True):
                upper[min(i, j), max(i, j)] = x if i < j else x.conj()
