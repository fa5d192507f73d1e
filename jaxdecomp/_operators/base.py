"""The operator interface, and the views of an operator that solvers and rules work on."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdecomp._jax.control import batch_max, when
from jaxdecomp._jax.pytree import pytree, static
from jaxdecomp._kernels.products import adjoint, column_dots, hermitian_part

Tree = TypeVar("Tree")

_COLUMNS_AT_ONCE = 32


class Operator(abc.ABC):
    """A linear map known by its products. `operator` and `hessian_operator` make one.

    It is a pytree whose leaves are the map's parameters. `op @ x` applies it to a vector, or to
    several along a last axis. `op.T` is its transpose and `op.H` its adjoint.

    `shape` is `(m, n)`, `matmul` takes `(n, b)` to `(m, b)`, and `rmatmul` applies the adjoint.
    Pytrees count as flat vectors in those three.

    >>> steps = jd.operator(jnp.diff, 3)
    >>> steps.shape, (steps @ jnp.array([1.0, 2.0, 4.0])).tolist(), (steps.T @ jnp.ones(2)).tolist()
    ((2, 3), [1.0, 2.0], [-1.0, 0.0, 1.0])
    """

    storage: ClassVar[Literal["array", "sparse", "function"]] = "function"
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

    def __matmul__(self, x: Any) -> Any:
        from jaxdecomp._operators.vectors import as_block  # both build on this class
        from jaxdecomp._operators.views import times

        if isinstance(x, Operator):
            raise TypeError("to compose operators, write jd.operator(lambda v: a @ (b @ v), like)")
        block, restore = as_block(self, x)
        return restore(times(self, block))

    __array_ufunc__ = None  # so that NumPy leaves `x @ op` to the method below

    def __rmatmul__(self, x: Any) -> Any:
        raise TypeError("an operator applies from the left; write op.T @ x for x @ op")

    @property
    def T(self) -> "Operator":
        return self.turned(conjugated=False)

    @property
    def H(self) -> "Operator":
        return self.turned(conjugated=True)

    def turned(self, conjugated: bool) -> "Operator":
        from jaxdecomp._operators.views import Turned

        return Turned(self, True, conjugated)

    @property
    def has_costly_products(self) -> bool:
        """Whether one costs as much as reading hundreds of vectors."""
        return self.storage == "array"

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes that every leaf carries. Products see one member only."""
        return ()

    @property
    def self_adjoint(self) -> bool:
        """Whether the map is Hermitian by construction."""
        return False

    @property
    def sharded(self) -> bool:
        """Whether one member may lie on several devices, so that a copy would gather it."""
        return False

    @property
    def given_adjoint(self) -> bool:
        """Whether `rmatmul` is the user's own code, which may be wrong."""
        return False

    def prepared(self, adjoint: bool = True) -> "Operator":
        """The same map, laid out for many products; with its adjoint too, unless that is rare."""
        return self

    def is_cheap_to_copy(self) -> bool:
        """Whether a copy is better than a branch in each product, which stalls an accelerator."""
        return False

    def copied(self, f: Callable[[Array], Array]) -> "Operator":
        """For one that is, the operator of `f(entries)`."""
        raise NotImplementedError

    def settled(self, use: Callable[["Operator"], Tree]) -> Tree:
        """`use(self)`, for a `use` with many products: any branch in them is taken just once."""
        return use(self)

    def added_to(self, total: Array, factor: Array, block: Array) -> Array:
        """total + factor · A block, in one pass where it can be. It need have no derivative."""
        return total + factor * self.matmul(block)

    def diagonal(self) -> Array:
        """The diagonal of a square matrix whose entries are stored."""
        raise NotImplementedError

    def shifted(self, shift: Array) -> "Operator":
        """A − shift·I for stored entries, subtracted from them so that products lose no digits."""
        raise NotImplementedError

    def map_entries(self, f: Callable[[Array, Array, Array], Array]) -> "Operator":
        """The matrix of `f(row, column, entry)` over the stored entries."""
        raise NotImplementedError

    def gram(self, factor: Array, flipped: bool) -> Array:
        """Bᴴ B as an array, where B is `factor` · A, or its adjoint if `flipped`."""
        view = Scaled(self.prepared(), factor, flipped)
        return view.by_columns(view.rmatmul)

    def squared_norm(self, factor: Array, flipped: bool) -> Array:
        """The sum of the squared entries of that B."""
        view = Scaled(self.prepared(), factor, flipped)
        return jnp.sum(view.by_columns(lambda block: column_dots(block, block)[None]))

    def by_columns(self, reduce: Callable[[Array], Array]) -> Array:
        """`reduce` of the columns, a few at a time, joined along the last axis."""
        width = self.shape[1]

        def some(first: Array) -> Array:
            picks = jnp.arange(width)[:, None] == first + jnp.arange(_COLUMNS_AT_ONCE)
            return reduce(self.matmul(picks.astype(self.dtype)))

        parts = lax.map(jax.checkpoint(some), jnp.arange(0, width, _COLUMNS_AT_ONCE))
        return jnp.moveaxis(parts, 0, 1).reshape(parts.shape[1], -1)[:, :width]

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

    def prepared(self, adjoint: bool = True) -> "Scaled":
        return Scaled(self.base.prepared(adjoint), self.factor, self.flipped)

    def settled(self, use: Callable[[Operator], Tree]) -> Tree:
        return self.base.settled(lambda base: use(Scaled(base, self.factor, self.flipped)))

    def added_to(self, total: Array, factor: Array, block: Array) -> Array:
        if self.flipped:
            return super().added_to(total, factor, block)
        return self.base.added_to(total, factor * self.factor.astype(self.dtype), block)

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

    def prepared(self, adjoint: bool = True) -> Operator:
        if self.base.is_cheap_to_copy():
            return self.base.copied(hermitian_part)
        return HermitianPart(self.base.prepared(adjoint=False), self.skewed)

    def settled(self, use: Callable[[Operator], Tree]) -> Tree:
        if self.skewed is None:
            return use(self)
        return lax.cond(
            batch_max(self.skewed), lambda: use(HermitianPart(self.base)), lambda: use(self.base)
        )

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
