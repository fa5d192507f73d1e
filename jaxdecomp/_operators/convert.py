"""From whatever the user passes to an operator."""

import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.experimental.sparse import BCOO, BCSR

from jaxdecomp._jax.transforms import compiled, may_be_sharded
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.dense import Dense
from jaxdecomp._operators.sparse import Sparse

# Below 2³¹, with room for the padding of packed rows.
_MAX_INDEX = 2_000_000_000


def working_dtype(dtype: np.dtype) -> np.dtype:
    """At least float32, and as wide as the input where JAX allows it."""
    if dtype.kind == "c":
        wanted = np.complex128 if dtype.itemsize > 8 else np.complex64
        return jax.dtypes.canonicalize_dtype(wanted)
    return jax.dtypes.canonicalize_dtype(np.float64 if dtype.itemsize > 4 else np.float32)


def refuse_hidden_holes(x: Any) -> np.ndarray:
    """`np.asarray(x)`, unless that would turn masked cells or NaT into ordinary numbers."""
    if any(map(np.ma.is_masked, jax.tree.leaves(x) if isinstance(x, list | tuple) else [x])):
        raise ValueError("the input is a masked array; fill or drop its masked entries first")
    array = np.asarray(x)
    times: list[Any] = [array] if array.dtype.kind in "mM" else []
    if array.dtype == object:
        times = [cell for cell in array.flat if isinstance(cell, np.timedelta64 | np.datetime64)]
    if np.any([np.isnat(time).any() for time in times]):
        raise ValueError("the input holds NaT, a missing time; fill or drop such entries first")
    return array


def as_numbers(x: Any, names: Sequence[Any] | None = None) -> Array | np.ndarray:
    """A JAX array as it is; anything else as a numeric NumPy array, at its own precision."""
    if isinstance(x, Array):
        return x
    if isinstance(x, list | tuple) and any(isinstance(part, Array) for part in jax.tree.leaves(x)):
        return jnp.asarray(x)
    array = refuse_hidden_holes(x)
    array = array.astype(np.int64) if array.dtype.kind == "m" else array
    if array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number):
        return array
    if array.dtype == object and not any(isinstance(entry, str) for entry in array.flat):
        try:
            return array.astype(np.float64)
        except (TypeError, ValueError):
            pass
    culprit = f"this {type(x).__name__} holds"
    if array.ndim == 2:
        labels = list(names or getattr(x, "columns", range(array.shape[1])))
        others = [
            label
            for label, column in zip(labels, array.T, strict=True)
            if not all(isinstance(cell, numbers.Number | np.bool_) for cell in column)
        ]
        culprit = f"columns {others} hold" if others else culprit
    raise TypeError(
        f"the input must be numbers, but {culprit} text, missing values or other objects; "
        "drop or encode them"
    )


def as_array(x: Any) -> Array:
    """`x` on the device, in its working dtype."""
    if isinstance(x, Array) and x.dtype == working_dtype(x.dtype) and not x.weak_type:
        return x
    values = as_numbers(x)
    # Cast on the host: with x64 off, JAX would wrap int64 around to int32 on the way.
    with np.errstate(over="ignore"):
        return jnp.asarray(values.astype(working_dtype(values.dtype), copy=False))


def as_operator(a: Any) -> Operator:
    if isinstance(a, Operator):
        return a
    if isinstance(a, BCOO | BCSR):
        return _from_jax_sparse(a)
    if scipy.sparse.issparse(a):
        return _from_scipy(a)
    if callable(a):
        raise TypeError(
            f"got a {type(a).__name__} where a matrix should be; "
            "wrap a linear JAX function as jaxdecomp.operator(matvec, like)"
        )
    matrix = as_array(a)
    if matrix.ndim < 2:
        raise ValueError(f"expected a matrix or a batch of them, but got shape {matrix.shape}")
    return Dense(matrix, spread=may_be_sharded(matrix))


def _check_sparse_size(shape: tuple[int, ...], stored: int) -> None:
    if len(shape) != 2:
        raise ValueError(f"expected a matrix, but got a sparse array of shape {shape}")
    if max(*shape, stored) > _MAX_INDEX:
        raise ValueError(
            f"sparse indices have 32 bits, so rows, columns and stored entries are limited to "
            f"{_MAX_INDEX:,} each; this matrix has {shape[0]:,}, {shape[1]:,} and {stored:,}"
        )


def canonical_csr(a: Any) -> Any:
    """A SciPy matrix as CSR without duplicates. The caller's own is never changed."""
    _check_sparse_size(a.shape, a.nnz)
    if a.dtype.kind in "iu":  # narrow integers would overflow as duplicates add up
        a = a.astype(np.float64 if a.dtype.itemsize > 4 else np.float32)
    a = a.tocsr()
    if not a.has_canonical_format:
        a = a.copy()
        a.sum_duplicates()
    return a


def _from_scipy(a: Any) -> Sparse:
    a = canonical_csr(a)
    positions = scipy.sparse.csr_array(
        (np.arange(a.nnz, dtype=np.int32), a.indices, a.indptr), a.shape
    )
    indices = (
        jnp.asarray(x, jnp.int32) for x in (*positions.tocoo().coords, positions.tocsc().data)
    )
    data, rows, columns, order = _not_empty(as_array(a.data), *indices)
    size = int(a.shape[0]), int(a.shape[1])
    return Sparse(data, rows, columns, size, column_order=order, sorted_by_row=True, unique=True)


def _from_jax_sparse(a: BCOO | BCSR) -> Sparse:
    _check_sparse_size(a.shape[-2:], a.nse)
    entries = a.to_bcoo() if isinstance(a, BCSR) else a
    if entries.n_sparse != 2 or entries.n_dense:
        layout: dict[str, Any] = {"n_batch": a.ndim - 2, "n_dense": 0, "on_inefficient": None}
        entries = entries.update_layout(**layout)
    in_order = isinstance(a, BCSR) and not a.n_dense
    data, rows, columns = _coordinates(entries)
    return Sparse(data, rows, columns, (a.shape[-2], a.shape[-1]), sorted_by_row=in_order)


@compiled
def _coordinates(a: BCOO) -> tuple[Array, ...]:
    bounds = jnp.array(a.shape[-2:], jnp.int32)
    indices = jnp.broadcast_to(a.indices.astype(jnp.int32), (*a.shape[:-2], a.nse, 2))
    indices = jnp.where(indices < 0, indices + bounds, indices)
    # JAX marks padding with indices out of range.
    data = jnp.where(jnp.all(indices < bounds, axis=-1), as_array(a.data), 0)
    return _not_empty(data, *jnp.unstack(jnp.clip(indices, 0, bounds - 1), axis=-1))


def _not_empty(*arrays: Array) -> tuple[Array, ...]:
    """One stored zero in place of no entries, which spares every product a special case."""
    return tuple(x if x.shape[-1] else jnp.zeros((*x.shape[:-1], 1), x.dtype) for x in arrays)
