"""The first derivative of f(A) x, in memory that does not grow with the steps.

Write x = Σⱼ vⱼ, with the Ritz vectors of its run, whose values are μⱼ. Then

    dy = f(A) dx + Σⱼ df(μⱼ) vⱼ + Σⱼ f[A, μⱼ] dA vⱼ

The sums go over a few vⱼ at a time. In reverse, one run from the cotangent serves every μⱼ.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.rules import Moving
from jaxdecomp._quadrature.action import applied, converged_run
from jaxdecomp._quadrature.nodes import Heights, Nodes, divided_differences, on_nodes
from jaxdecomp._quadrature.recurrence import Recurrence, Run

_CHUNK, _NARROWEST = 64, 8
# A chunk is narrower where it would hold more numbers than this.
_CHUNK_ENTRIES = 2**22


class Solved(NamedTuple):
    """What the call leaves to its derivative. The arguments that move are A, f and x."""

    recurrence: Recurrence
    run: Run
    f: Heights
    tol: Array


def _over_chunks(solved: Solved, term: Callable[[Array, Array], Any], width: int, zero: Any) -> Any:
    """The sum of `term(values, vectors)`, with shapes (columns, width) and (n, columns, width)."""
    recurrence, run, f, _ = solved
    width = min(width, recurrence.memory.steps, max(_CHUNK_ENTRIES // run.vector.size, _NARROWEST))

    def add(index: Array, total: Any) -> Any:
        def some(nodes: Nodes) -> tuple[Array, Array]:
            used = nodes.first != 0
            places = jnp.where(used, jnp.cumsum(used) - 1, -1)
            picks = places[:, None] == index * width + jnp.arange(width)
            chosen = jnp.where(picks.any(0), picks.argmax(0), jnp.argmax(jnp.abs(nodes.first)))
            values = jnp.broadcast_to(nodes.values[chosen], picks.shape)
            return values, nodes.coefficients(picks.astype(values.dtype))

        values, coefficients = on_nodes(run, f, some)
        return jax.tree.map(
            jnp.add, total, term(values[:, 0], applied(recurrence, run, coefficients))
        )

    return lax.fori_loop(0, -(-run.depth // width), add, zero)


def _differenced(solved: Solved, run: Run, values: Array) -> Array:
    """The coefficients of f[A, μ] on the start vectors of `run`, for (columns, c) `values`."""

    def of_column(nodes: Nodes, values: Array) -> Array:
        return nodes.coefficients(divided_differences(solved.f, nodes.values, values)[0])

    return on_nodes(run, solved.f, of_column, values)


def _images(vectors: Array) -> Callable[..., Array]:
    return lambda a, *_: a.matmul(vectors.reshape(len(vectors), -1))


def _scaled(values: Array, vectors: Array) -> Callable[..., Array]:
    return lambda _, f, __: jnp.sum(f(values) * vectors, axis=-1)


def forward(solved: Solved, moving: Moving, changes: Any) -> Array:
    recurrence, run, f, tol = solved

    def term(values: Array, vectors: Array) -> Array:
        total = jnp.zeros_like(run.vector)
        if moving.arguments[1]:
            total += moving.push(_scaled(values, vectors), changes)
        if moving.arguments[0]:
            # Each dA vⱼ has a run of its own, and so it keeps fewer vectors.
            lean = recurrence.sharing(values.shape[1])
            other, _ = converged_run(lean, moving.push(_images(vectors), changes), f, tol)
            parts = applied(lean, other, _differenced(solved, other, values.reshape(-1, 1)))
            total += jnp.sum(parts.reshape(vectors.shape), axis=-1)
        return total

    total = jnp.zeros_like(run.vector)
    if any(moving.arguments[:2]):
        total = _over_chunks(solved, term, _CHUNK // 4, total)
    if moving.arguments[2]:
        other, found = converged_run(recurrence, moving.push(lambda *x: x[2], changes), f, tol)
        total += applied(recurrence, other, found.coefficients[..., None])[..., 0]
    return total


def backward(solved: Solved, moving: Moving, cotangent: Array) -> Any:
    recurrence, _, f, tol = solved
    other, found = converged_run(recurrence, cotangent.conj(), f, tol)

    def transposed(coefficients: Array) -> Array:
        """g(A)ᵀ on the cotangent, given g(T) e₁."""
        return applied(recurrence, other, coefficients.conj()).conj()

    def term(values: Array, vectors: Array) -> Any:
        functions, cotangents = [], []
        if moving.arguments[0]:
            functions.append(_images(vectors))
            cotangents.append(
                transposed(_differenced(solved, other, values)).reshape(len(vectors), -1)
            )
        if moving.arguments[1]:
            functions.append(_scaled(values, vectors))
            cotangents.append(cotangent)
        return moving.pull(lambda *x: [g(*x) for g in functions], cotangents)

    direct = transposed(found.coefficients[..., None])[..., 0] if moving.arguments[2] else cotangent
    total = moving.pull(lambda *x: x[2], direct)
    return _over_chunks(solved, term, _CHUNK, total) if any(moving.arguments[:2]) else total
