"""The operator interface, and the views of an operator that solvers and rules work on."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import numpy as np
from jax import Array

from jaxdecomp._backend import (
    branch,
    mapped,
    on_host,
    xp,
)
from jaxdecomp._jax.pytree import pytree, static
from jaxdecomp._linalg.products import adjoint, column_dots, hermitian_part

_COLUMNS_AT_ONCE = 32


class Operator(abc.ABC):
    """A linear map of shape `(m, n)`, as a pytree whose leaves are its parameters.

    `matmul` takes `(n, b)` to `(m, b)`, and `rmatmul` applies the adjoint.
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

    def rough_matmul(self, block: Array) -> Array:
        """A product whose rows have about the right sizes, and which needs no branch."""
        return self.matmul(block)

    def settled(self, use: Callable[["Operator"], Array]) -> Array:
        """`use(self)`, with any branch of its products taken once, outside them all."""
        return use(self)

    def is_cheap_to_copy(self) -> bool:
        """Whether a copy is better than a branch in each product, which stalls an accelerator."""
        return False

    def copied(self, f: Callable[[Array], Array]) -> "Operator":
        """For one that is, the operator of `f(entries)`."""
        raise NotImplementedError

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
        return xp.sum(view.by_columns(lambda block: column_dots(block, block)[None]))

    def by_columns(self, reduce: Callable[[Array], Array]) -> Array:
        """`reduce` of the columns, a few at a time, joined along the last axis."""
        width = self.shape[1]

        def some(first: Array) -> Array:
            picks = xp.arange(width)[:, None] == first + xp.arange(_COLUMNS_AT_ONCE)
            return reduce(self.matmul(picks.astype(self.dtype)))

        parts = mapped(some, sequential=True)(xp.arange(0, width, _COLUMNS_AT_ONCE))
        return xp.moveaxis(parts, 0, 1).reshape(parts.shape[1], -1)[:, :width]

    def entries(self) -> Array:
        """The map as an array, found by as few products as it takes."""
        rows, columns = self.shape
        if rows < columns:
            return adjoint(self.rmatmul(xp.eye(rows, dtype=self.dtype)))
        return self.matmul(xp.eye(columns, dtype=self.dtype))

    def compressed(self) -> Any:
        """On the host, a sparse matrix as SciPy's CSR."""
        raise NotImplementedError

    def unflatten(self, block: Array, axis: int) -> Any:
        """Columns of the range (axis 0) or the domain (axis 1), in the user's structure."""
        return block

    def flatten(self, vectors: Any, axis: int) -> Array:
        """The inverse of `unflatten`."""
        return xp.asarray(vectors)

    def recentred(self) -> "Operator":
        """For centred data whose arrays have been widened, the same with its mean to all digits."""
        return self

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
        return product(block) * self.factor

    def prepared(self, adjoint: bool = True) -> "Scaled":
        return Scaled(self.base.prepared(adjoint), self.factor, self.flipped)

    @property
    def noisy(self) -> bool:  # type: ignore[override]
        return self.base.noisy

    def settled(self, use: Callable[[Operator], Array]) -> Array:
        return self.base.settled(lambda base: use(Scaled(base, self.factor, self.flipped)))

    def rough_matmul(self, block: Array) -> Array:
        return self.matmul(block) if self.flipped else self.base.rough_matmul(block) * self.factor

    def recentred(self) -> "Scaled":
        return Scaled(self.base.recentred(), self.factor, self.flipped)

    def entries(self) -> Array:
        matrix = self.base.entries() * self.factor
        return adjoint(matrix) if self.flipped else matrix

    def compressed(self) -> Any:
        matrix = self.base.compressed() * self.factor
        return matrix.T.conj().tocsr() if self.flipped else matrix


@pytree
class HermitianPart(Operator):
    """(A + Aᴴ) / 2 − shift·I. Unless it is `irregular` that is A itself, which saves a product."""

    base: Operator
    irregular: Array | None = None
    shift: Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.base.shape

    @property
    def dtype(self) -> np.dtype:
        return self.base.dtype

    @property
    def noisy(self) -> bool:  # type: ignore[override]
        return self.base.noisy

    def _shifted(self) -> Operator:
        return self.base if self.shift is None else self.base.shifted(self.shift)

    def matmul(self, block: Array) -> Array:
        def averaged(a: Operator, image: Array | None = None) -> Array:
            return ((a.matmul(block) if image is None else image) + a.rmatmul(block)) / 2

        if self.irregular is None:
            return averaged(self._shifted())
        if self.shift is None:  # both branches share one product
            image = self.base.matmul(block)
            return branch(self.irregular, lambda: averaged(self.base, image), lambda: image)
        return branch(
            self.irregular, lambda: averaged(self._shifted()), lambda: self.base.matmul(block)
        )

    rmatmul = matmul

    def rough_matmul(self, block: Array) -> Array:
        image = self.base.matmul(block)
        return image if self.shift is None else image - self.shift * block

    def settled(self, use: Callable[[Operator], Array]) -> Array:
        averaged = HermitianPart(self.base, None, self.shift)
        if self.irregular is None:
            return use(averaged)
        return branch(self.irregular, lambda: use(averaged), lambda: use(self.base))

    def prepared(self, adjoint: bool = True) -> Operator:
        if on_host() and self.irregular is not None and not self.irregular:
            return self.base.prepared()
        if self.base.is_cheap_to_copy():
            return self._shifted().copied(hermitian_part)
        return HermitianPart(self.base.prepared(adjoint=False), self.irregular, self.shift)

    def entries(self) -> Array:
        return hermitian_part(self._shifted().entries())

    def compressed(self) -> Any:
        matrix = self._shifted().compressed()
        return matrix / 2 + matrix.T.conj() / 2
