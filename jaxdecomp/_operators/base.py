"""The operator interface, and the views of an operator that solvers and rules work on."""

import abc
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdecomp._numerics.control import when
from jaxdecomp._numerics.products import adjoint, hermitian_part, project_out
from jaxdecomp._numerics.pytree import pytree, static


class Operator(abc.ABC):
    """A linear map known by its products. `operator` and `hessian_operator` make one.

    It is a pytree whose leaves are the map's parameters. `shape` is `(m, n)`, `matmul` takes
    `(n, b)` to `(m, b)`, and `rmatmul` applies the adjoint. Pytrees count as flat vectors here.

    >>> double = jd.operator(lambda v: 2 * v, 3)
    >>> double.shape, float(double.matmul(jnp.ones((3, 1))).sum())
    ((3, 3), 6.0)
    """

    # Whether products may err by more than the rounding of their dtype.
    noisy: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    @abc.abstractmethod
    def dtype(self) -> np.dtype: ...

    @abc.abstractmethod
    def matmul(self, block: Array) -> Array: ...

    @abc.abstractmethod
    def rmatmul(self, block: Array) -> Array: ...

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes that every leaf carries. Products see one member only."""
        return ()

    @property
    def self_adjoint(self) -> bool:
        """Whether the map is Hermitian by construction."""
        return False

    def prepared(self) -> "Operator":
        """The same map, laid out for many products."""
        return self

    def entries(self) -> Array:
        """The map as an array, found by as few products as it takes."""
        rows, columns = self.shape
        if rows < columns:
            return adjoint(self.rmatmul(jnp.eye(rows, dtype=self.dtype)))
        return self.matmul(jnp.eye(columns, dtype=self.dtype))

    def unflatten(self, block: Array, axis: int) -> Any:
        """Columns of the range (axis 0) or the domain (axis 1), in the user's structure."""
        return block

    def flatten(self, vectors: Any, axis: int) -> Array:
        """The inverse of `unflatten`."""
        return jnp.asarray(vectors)

    def __repr__(self) -> str:
        return f"Operator(shape={self.shape}, dtype={self.dtype})"


@pytree
class Scaled(Operator):
    """`factor` · A, or its adjoint if `flipped`. It never copies the matrix."""

    base: Operator
    factor: Array
    flipped: bool = static(default=False)

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.base.shape
        return (columns, rows) if self.flipped else (rows, columns)

    @property
    def dtype(self) -> np.dtype:
        return self.base.dtype

    def matmul(self, block: Array) -> Array:
        return self._apply(block, self.flipped)

    def rmatmul(self, block: Array) -> Array:
        return self._apply(block, not self.flipped)

    def _apply(self, block: Array, transposed: bool) -> Array:
        product = self.base.rmatmul if transposed else self.base.matmul
        return product(block) * self.factor.astype(self.dtype)

    def prepared(self) -> "Scaled":
        return Scaled(self.base.prepared(), self.factor, self.flipped)

    def entries(self) -> Array:
        matrix = self.base.entries() * self.factor.astype(self.dtype)
        return adjoint(matrix) if self.flipped else matrix


@pytree
class HermitianPart(Operator):
    """(A + Aᴴ) / 2. Given a false `skewed`, it takes A as Hermitian and saves a product."""

    base: Operator
    skewed: Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.base.shape

    @property
    def dtype(self) -> np.dtype:
        return self.base.dtype

    def matmul(self, block: Array) -> Array:
        forward = self.base.matmul(block)

        def average() -> Array:
            return (forward + self.base.rmatmul(block)) / 2

        return average() if self.skewed is None else when(self.skewed, average, forward)

    rmatmul = matmul

    def prepared(self) -> "HermitianPart":
        return HermitianPart(self.base.prepared(), self.skewed)

    def entries(self) -> Array:
        return hermitian_part(self.base.entries())


@pytree
class Normal(Operator):
    """Aᴴ A."""

    base: Operator

    @property
    def shape(self) -> tuple[int, int]:
        return self.base.shape[1], self.base.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.base.dtype

    def matmul(self, block: Array) -> Array:
        return self.base.rmatmul(self.base.matmul(block))

    rmatmul = matmul


def deflated_normal(operator: Operator, left: Array, right: Array, block: Array) -> Array:
    """Aᴴ A block, with known singular vectors taken out on both sides of both products."""
    image = project_out(left, operator.matmul(project_out(right, block)))
    return project_out(right, operator.rmatmul(image))
