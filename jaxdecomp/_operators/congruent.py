"""D A D for a diagonal D, in a dtype that may be wider than A's."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np
from jax import Array

from jaxdecomp._jax.pytree import pytree, static
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.views import in_parts


def congruent(operator: Operator, diagonal: Array, dtype: np.dtype) -> Operator:
    if operator.storage == "function":
        return _Congruent(operator, diagonal[:, None], dtype)
    return operator.map_entries(lambda i, j, entry: entry.astype(dtype) * diagonal[i] * diagonal[j])


@pytree
class _Congruent(Operator):
    base: Operator
    diagonal_column: Array
    wider: np.dtype = static()

    noisy: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, int]:
        return self.base.shape

    @property
    def dtype(self) -> np.dtype:
        return self.wider

    @property
    def self_adjoint(self) -> bool:
        return self.base.self_adjoint

    def matmul(self, block: Array) -> Array:
        return self._apply(self.base.matmul, block)

    def rmatmul(self, block: Array) -> Array:
        return self._apply(self.base.rmatmul, block)

    def _apply(self, product: Callable[[Array], Array], block: Array) -> Array:
        image = in_parts(product, self.base.dtype, self.diagonal_column * block)
        return self.diagonal_column * image.astype(self.wider)

    def prepared(self, adjoint: bool = True) -> "_Congruent":
        return _Congruent(self.base.prepared(adjoint), self.diagonal_column, self.wider)
