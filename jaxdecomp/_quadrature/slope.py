"""The first derivative of f(A) x, in memory that does not grow with the steps.

Write x = Σⱼ vⱼ, with the Ritz vectors of its run, whose values are μⱼ. Then

    dy = f(A) dx + Σⱼ df(μⱼ) vⱼ + Σⱼ f[A, μⱼ] dA vⱼ

The sums go over a few vⱼ at a time. In reverse, one run from the cotangent serves every μⱼ. All
runs are new ones, since the slopes of f may take more steps than f did.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdecomp._backend import get_rows, loop
from jaxdecomp._jax.moving import Moving
from jaxdecomp._linalg.products import totals
from jaxdecomp._quadrature.action import Action, converge
from jaxdecomp._quadrature.heights import Heights
from jaxdecomp._quadrature.recurrence import NODES_AT_ONCE, Recurrence

_NARROWEST = 8
# A chunk is narrower where it would hold more numbers than this.
_CHUNK_ENTRIES = 2**22
# The slopes of f aim at so many `tol`. A run that ends this far above its aim has failed.
_SLOPE_TOL, _SLACK = 10, 100


class Solved(NamedTuple):
    """What the call leaves to its derivative. The arguments that move are A, f and x."""

    recurrence: Recurrence
    x: Array
    f: Heights
    tol: Array

    def run_from(self, block: Array, moving: Moving | None = None) -> Action:
        """Long enough for f, and for its slopes in what is `moving`."""

        def family(x: Array) -> Array:
            return jnp.stack([self.f(x), *(self.f.derived(moving, x) if moving else [])], axis=-1)

        count = jax.eval_shape(family, self.tol).shape[-1]
        tol = jnp.where(jnp.arange(count) == 0, self.tol, _SLOPE_TOL * self.tol)
        usable = jnp.isfinite(totals(0 * jnp.abs(block))[0])
        return converge(self.recurrence, block, self.f, family, tol, usable).or_nan(_SLACK)

    def applied(self, block: Array, transposed: bool = False) -> Array:
        """f(A) block, or f(A)ᵀ block."""
        turned = jnp.conj if transposed else jnp.asarray
        found = self.run_from(turned(block))
        heights = turned(self.f.alone(found.nodes.values))
        return turned(found.images(self.recurrence, heights))[..., 0]

    def over_chunks(
        self, found: Action, add: Callable[[Array, Array, Any], Any], width: int, total: Any
    ) -> Any:
        """`add(values, picks, total)` for a few nodes of x at a time, whose heights are `picks`."""
        while width > _NARROWEST and width * self.x.size > _CHUNK_ENTRIES:
            width //= 2
        values = found.nodes.values[:, : self.x.shape[1]]

        def add_chunk(index: Array, total: Any) -> Any:
            picks = jnp.arange(len(values))[:, None, None] == index * width + jnp.arange(width)
            picks = jnp.broadcast_to(picks, (*values.shape, width)).astype(values.dtype)
            return add(get_rows(values, index * width, width).T, picks, total)

        return loop(-(-found.run.depth // width), add_chunk, total)

    def differences(self, nodes: Array, values: Array) -> Array:
        """The heights of f[·, μ] at (nodes, columns), for (columns, c) `values`."""
        return jnp.swapaxes(self.f.divided_differences(nodes.T, values), 0, 1)


def _images(vectors: Array) -> Callable[..., Array]:
    return lambda a, *_: a.matmul(vectors.reshape(len(vectors), -1))


def _scaled(values: Array, vectors: Array) -> Callable[..., Array]:
    return lambda _, f, __: jnp.sum(f(values) * vectors, axis=-1)


def forward(solved: Solved, moving: Moving, changes: Any) -> Array:
    total = jnp.zeros_like(solved.x)
    if moving.arguments[2]:
        total = solved.applied(moving.push(lambda *x: x[2], changes))
    if not any(moving.arguments[:2]):
        return total
    found = solved.run_from(solved.x, moving)

    def add(values: Array, picks: Array, total: Array) -> Array:
        vectors = found.images(solved.recurrence, picks)
        if moving.arguments[1]:
            total += moving.push(_scaled(values, vectors), changes)
        if moving.arguments[0]:
            # Each dA vⱼ has a run of its own, and so it keeps fewer vectors.
            lean = solved._replace(recurrence=solved.recurrence.sharing(values.shape[1]))
            in_matrix = moving._replace(places=moving.places_in(0))
            other = lean.run_from(moving.push(_images(vectors), changes), in_matrix)
            heights = solved.differences(other.nodes.values, values.reshape(-1, 1))
            total += jnp.sum(other.images(lean.recurrence, heights).reshape(vectors.shape), axis=-1)
        return total

    return solved.over_chunks(found, add, NODES_AT_ONCE // 4, total)


def backward(solved: Solved, moving: Moving, cotangent: Array) -> Any:
    if not any(moving.arguments[:2]):
        return moving.pull(lambda *x: x[2], solved.applied(cotangent, transposed=True))
    found = solved.run_from(jnp.hstack([solved.x, cotangent.conj()]), moving)
    others = found.nodes.values[:, solved.x.shape[1] :]

    def add(values: Array, picks: Array, state: tuple[Any, Array]) -> tuple[Any, Array]:
        """One pass over the vectors gives the vⱼ, the f[A, μⱼ]ᵀ c, and f(A)ᵀ c."""
        theirs = jnp.dstack([solved.differences(others, values), solved.f.alone(others)])
        heights = jnp.hstack([jnp.pad(picks, ((0, 0), (0, 0), (0, 1))), theirs.conj()])
        vectors, pulled = jnp.split(found.images(solved.recurrence, heights), 2, axis=1)
        vectors, pulled = vectors[..., :-1], pulled.conj()
        functions, cotangents = [], []
        if moving.arguments[0]:
            functions.append(_images(vectors))
            cotangents.append(pulled[..., :-1].reshape(len(vectors), -1))
        if moving.arguments[1]:
            functions.append(_scaled(values, vectors))
            cotangents.append(cotangent)
        terms = moving.pull(lambda *x: [g(*x) for g in functions], cotangents)
        return jax.tree.map(jnp.add, state[0], terms), pulled[..., -1]

    zero = jnp.zeros_like(cotangent)
    start = moving.pull(lambda *x: x[2], zero), zero
    total, direct = solved.over_chunks(found, add, NODES_AT_ONCE, start)
    is_lost = jnp.any(jnp.isnan(found.run.lengths))  # also where it has taken no step
    total = jax.tree.map(jnp.add, total, moving.pull(lambda *x: x[2], direct))
    return [x * jnp.where(is_lost, jnp.nan, 1).astype(x.dtype) for x in total]
