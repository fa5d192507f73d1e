"""Another operator's transpose, and the same operator on complex vectors."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdecomp._jax.pytree import pytree, static
from jaxdecomp._jax.transforms import compiled
from jaxdecomp._operators.base import Operator


def in_parts(product: Callable[[Array], Array], dtype: np.dtype, block: Array) -> Array:
    """`product(block)`. A map of a real `dtype` takes the two parts of a complex block together."""
    if not jnp.iscomplexobj(block) or dtype.kind == "c":
        return product(block)
    return lax.complex(*jnp.split(product(jnp.hstack([block.real, block.imag])), 2, axis=1))


@compiled
def times(operator: Operator, block: Array) -> Array:
    """For a block of any dtype, with any batch axes."""
    columns = jnp.moveaxis(block, -2, 0).reshape(operator.shape[1], -1)
    images = in_parts(operator.matmul, operator.dtype, columns)
    return jnp.moveaxis(
        images.reshape(operator.shape[0], *block.shape[:-2], block.shape[-1]), 0, -2
    )


def widened(operator: Operator, dtype: np.dtype) -> Operator:
    return operator if operator.dtype == dtype else _Widened(operator, dtype)


@pytree
class _Widened(Operator):
    base: Operator
    wider: np.dtype = static()

    @property
    def shape(self) -> tuple[int, int]:
        return self.base.shape

    @property
    def dtype(self) -> np.dtype:
        return self.wider

    def matmul(self, block: Array) -> Array:
        return in_parts(self.base.matmul, self.base.dtype, block).astype(self.wider)

    def rmatmul(self, block: Array) -> Array:
        return in_parts(self.base.rmatmul, self.base.dtype, block).astype(self.wider)

    def prepared(self, adjoint: bool = True) -> Operator:
        return _Widened(self.base.prepared(adjoint), self.wider)


@pytree
class Turned(Operator):
    """A with its two sides swapped if `flipped`, and its entries conjugated if `conjugated`."""

    base: Operator
    flipped: bool = static()
    conjugated: bool = static()

    noisy: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.base.shape
        return (columns, rows) if self.flipped else (rows, columns)

    @property
    def dtype(self) -> np.dtype:
        return self.base.dtype

    @property
    def self_adjoint(self) -> bool:
        return self.base.self_adjoint

    @property
    def given_adjoint(self) -> bool:
        return self.base.given_adjoint

    @property
    def has_costly_products(self) -> bool:
        return self.base.has_costly_products

    def matmul(self, block: Array) -> Array:
        return self._apply(self.base.rmatmul if self.flipped else self.base.matmul, block)

    def rmatmul(self, block: Array) -> Array:
        return self._apply(self.base.matmul if self.flipped else self.base.rmatmul, block)

    def _apply(self, product: Callable[[Array], Array], block: Array) -> Array:
        return product(block) if self.flipped == self.conjugated else product(block.conj()).conj()

    def turned(self, conjugated: bool) -> Operator:
        flags = not self.flipped, self.conjugated != conjugated
        return Turned(self.base, *flags) if any(flags) else self.base

    def prepared(self, adjoint: bool = True) -> Operator:
        return Turned(self.base.prepared(), self.flipped, self.conjugated)

    def unflatten(self, block: Array, axis: int) -> Any:
        return self.base.unflatten(block, axis ^ self.flipped)

    def flatten(self, vectors: Any, axis: int) -> Array:
        return self.base.flatten(vectors, axis ^ self.flipped)
