"""Operators that hold every entry."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdecomp._numerics.control import batch_max
from jaxdecomp._numerics.products import adjoint, inner, matmul
from jaxdecomp._numerics.pytree import pytree
from jaxdecomp._operators.base import Operator, Scaled

_SLAB_LENGTH = 1024
_PANEL_WIDTH = 192


@pytree
class Dense(Operator):
    """An array. Subclasses redefine `entries`, from leaves that broadcast against `matrix`."""

    matrix: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[-2], self.matrix.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.matrix.shape[:-2]

    def matmul(self, block: Array) -> Array:
        return matmul(self.entries(), block)

    def rmatmul(self, block: Array) -> Array:
        return inner(self.entries(), block)

    def prepared(self) -> "Dense":
        return Dense(self.entries())

    def entries(self) -> Array:
        return self.matrix


def gram_matrix(operator: Scaled, in_slabs: bool) -> Array:
    """Aᴴ A for a view of a `Dense` operator.

    In slabs, each piece is scaled and centred in the cache, so the matrix is never copied, and
    only the lower triangle is computed. That pays on one CPU; slicing would gather shards.
    """
    length, width = operator.shape
    if not in_slabs or length < 2 * _SLAB_LENGTH:
        return _whole_gram(operator)

    axis = int(operator.flipped)
    edges = np.linspace(0, width, min(max(width // _PANEL_WIDTH, 1), 4) + 1).astype(int)
    panels = list(zip(edges[:-1], edges[1:], strict=True))

    def strips(start: Array | int, size: int) -> list[Array]:
        def cut(leaf: Array) -> Array:
            broadcast = leaf.ndim < 2 or leaf.shape[axis] == 1
            return leaf if broadcast else lax.dynamic_slice_in_dim(leaf, start, size, axis)

        slab = jax.tree.map(cut, operator).entries()
        return [inner(slab[:, low:high], slab[:, :high]) for low, high in panels]

    def add_slab(index: Array, total: list[Array]) -> list[Array]:
        return jax.tree.map(jnp.add, total, strips(index * _SLAB_LENGTH, _SLAB_LENGTH))

    count, remainder = divmod(length, _SLAB_LENGTH)
    total = lax.fori_loop(0, count, add_slab, strips(length - remainder, remainder))
    lower = jnp.concatenate([jnp.pad(s, ((0, 0), (0, width - s.shape[1]))) for s in total])
    return jnp.where(jnp.tri(width, dtype=bool), lower, adjoint(lower))


def _whole_gram(operator: Scaled) -> Array:
    def square(matrix: Array) -> Array:
        return matmul(matrix, adjoint(matrix)) if operator.flipped else inner(matrix, matrix)

    factor, entries = operator.factor.astype(operator.dtype), operator.base.entries()
    # Scaling first copies the matrix, so it is done only where squares would leave the range.
    extreme = batch_max(jnp.abs(jnp.log2(operator.factor)) > 30)
    return lax.cond(extreme, lambda: square(entries * factor), lambda: square(entries) * factor**2)
