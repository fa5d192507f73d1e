"""The operators that users hold, apply and transpose."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from jax import Array

from jaxdecomp._jax.pytree import pytree, static
from jaxdecomp._operators import base
from jaxdecomp._operators.vectors import as_vectors
from jaxdecomp._operators.views import times


class Operator(base.Operator):
    """A linear map known by its products. `operator` and `hessian_operator` make one.

    It is a pytree whose leaves are the map's parameters. `op @ x` applies it to a vector, or to
    several along a last axis. `op.T` is its transpose and `op.H` its adjoint.

    `shape` is `(m, n)`, `matmul` takes `(n, b)` to `(m, b)`, and `rmatmul` applies the adjoint.
    Pytrees count as flat vectors in those three.

    >>> steps = jd.operator(jnp.diff, 3)
    >>> steps.shape, (steps @ jnp.array([1.0, 2.0, 4.0])).tolist(), (steps.T @ jnp.ones(2)).tolist()
    ((2, 3), [1.0, 2.0], [-1.0, 0.0, 1.0])
    """

    noisy: ClassVar[bool] = True

    def __matmul__(self, x: Any) -> Any:
        if isinstance(x, Operator):
            raise TypeError("to compose operators, write jd.operator(lambda v: a @ (b @ v), like)")
        x, form = as_vectors(self, x)
        return form.restored(self, times(self, form.block(self, x)))

    __array_ufunc__ = None  # so that NumPy leaves `x @ op` to the method below

    def __rmatmul__(self, x: Any) -> Any:
        raise TypeError("an operator applies from the left; write op.T @ x for x @ op")

    @property
    def T(self) -> "Operator":
        return self._transposed(conjugated=False)

    @property
    def H(self) -> "Operator":
        return self._transposed(conjugated=True)

    def _transposed(self, conjugated: bool) -> "Operator":
        return Transposed(self, True, conjugated)


@pytree
class Transposed(Operator):
    """A with its two sides swapped if `flipped`, and its entries conjugated if `conjugated`."""

    base: Any
    flipped: bool = static()
    conjugated: bool = static()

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

    def _transposed(self, conjugated: bool) -> Operator:
        flags = not self.flipped, self.conjugated != conjugated
        return Transposed(self.base, *flags) if any(flags) else self.base

    def prepared(self, adjoint: bool = True) -> Operator:
        return Transposed(self.base.prepared(), self.flipped, self.conjugated)

    def unflatten(self, block: Array, axis: int) -> Any:
        return self.base.unflatten(block, axis ^ self.flipped)

    def flatten(self, vectors: Any, axis: int) -> Array:
        return self.base.flatten(vectors, axis ^ self.flipped)
