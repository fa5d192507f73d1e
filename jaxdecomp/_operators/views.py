"""A real operator on complex vectors."""

from collections.abc import Callable

import numpy as np
from jax import Array

from jaxdecomp._backend import xp
from jaxdecomp._jax.pytree import pytree, static
from jaxdecomp._jax.transforms import compiled
from jaxdecomp._operators.base import Operator


def in_parts(product: Callable[[Array], Array], dtype: np.dtype, block: Array) -> Array:
    """`product(block)`. A map of a real `dtype` takes the two parts of a complex block together."""
    if not xp.iscomplexobj(block) or dtype.kind == "c":
        return product(block)
    real, imaginary = xp.split(product(xp.hstack([block.real, block.imag])), 2, axis=1)
    return real + 1j * imaginary


@compiled
def times(operator: Operator, block: Array) -> Array:
    """For a block of any dtype, with any batch axes."""
    columns = xp.moveaxis(block, -2, 0).reshape(operator.shape[1], -1)
    images = in_parts(operator.matmul, operator.dtype, columns)
    return xp.moveaxis(images.reshape(operator.shape[0], *block.shape[:-2], block.shape[-1]), 0, -2)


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
