"""From whatever the user passes to an operator."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.experimental.sparse import BCOO, BCSR

from jaxdecomp._backend import xp
from jaxdecomp._jax.dispatch import dispatched, on_numpy, suits_host
from jaxdecomp._jax.transforms import is_traced, is_tracing, may_be_sharded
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
    if isinstance(x, Mapping):
        raise TypeError(
            f"expected one array, but got a {type(x).__name__}; for a tree of weights, apply the "
            "call to each leaf with jax.tree.map"
        )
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


def as_array(x: Any) -> Any:
    """`x` in its working dtype. What is on the host stays there, since the solver may too."""
    if isinstance(x, Array) and x.dtype == working_dtype(x.dtype) and not x.weak_type:
        return x
    values = as_numbers(x)
    # Cast on the host: with x64 off, JAX would wrap int64 around to int32 on the way.
    with np.errstate(over="ignore"):
        return values.astype(working_dtype(values.dtype), copy=False)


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
    rows = np.repeat(np.arange(a.shape[0], dtype=np.int32), np.diff(a.indptr))
    arrays = as_array(a.data), rows, a.indices.astype(np.int32, copy=False)
    size = int(a.shape[0]), int(a.shape[1])
    data, rows, columns = on_numpy(_not_empty, *arrays)
    return _with_orders(Sparse(data, rows, columns, size, sorted_by_row=True, unique=True))


def _from_jax_sparse(a: BCOO | BCSR) -> Sparse:
    _check_sparse_size(a.shape[-2:], a.nse)
    size, in_order = (a.shape[-2], a.shape[-1]), isinstance(a, BCSR) and not a.n_dense
    if isinstance(a, BCSR) and in_order and a.ndim == 2:
        pattern: tuple[Array, Array | None] = a.indices, a.indptr
    else:
        a = a.to_bcoo() if isinstance(a, BCSR) else a
        if a.n_sparse != 2 or a.n_dense:
            layout: dict[str, Any] = {"n_batch": a.ndim - 2, "n_dense": 0, "on_inefficient": None}
            a = a.update_layout(**layout)
        pattern = a.indices, None
    # XLA would take seconds to fold what is computed from constant indices.
    is_constant = is_tracing() and not is_traced(pattern)
    coordinates = partial(on_numpy, _coordinates) if is_constant else _coordinates
    valid, rows, columns = coordinates(*pattern, shape=a.shape)
    matrix = Sparse(_masked(as_array(a.data), valid), rows, columns, size, sorted_by_row=in_order)
    return _with_orders(matrix) if is_constant else matrix


def _with_orders(a: Sparse) -> Sparse:
    """For NumPy indices that are on their way to XLA, which sorts slowly."""
    if a.rows.ndim > 1 or suits_host(a):
        return a

    def order(index: Any, length: int) -> Any:
        places = np.arange(len(index) + 1, dtype=np.int32)
        return (
            scipy.sparse.csr_array((places[:-1], index, places), (len(index), length)).tocsc().data
        )

    row_order = None if a.sorted_by_row else order(a.rows, a.size[0])
    return dataclasses.replace(a, row_order=row_order, column_order=order(a.columns, a.size[1]))


@dispatched
def _coordinates(indices: Array, starts: Array | None, *, shape: tuple[int, ...]) -> Any:
    """Which entries count, with their rows and columns. JAX marks padding as out of range."""
    indices, bounds = indices.astype(xp.int32), xp.array(shape[-2:], xp.int32)
    if starts is not None:
        rows = xp.searchsorted(
            starts[1:], xp.arange(len(indices), dtype=starts.dtype), side="right"
        )
        indices = xp.stack([rows.astype(xp.int32), indices], axis=-1)
    indices = xp.broadcast_to(indices, (*shape[:-2], *indices.shape[-2:]))
    rows, columns = (xp.where(indices[..., i] < 0, bounds[i], 0) + indices[..., i] for i in (0, 1))
    valid = (rows < shape[-2]) & (columns < shape[-1])
    return _not_empty(valid, xp.clip(rows, 0, shape[-2] - 1), xp.clip(columns, 0, shape[-1] - 1))


@dispatched
def _masked(data: Array, valid: Array) -> Array:
    return xp.where(valid, _not_empty(data)[0], 0)


def _not_empty(*arrays: Array) -> tuple[Array, ...]:
    """One stored zero in place of no entries, which spares every product a special case."""
    return tuple(x if x.shape[-1] else xp.zeros((*x.shape[:-1], 1), x.dtype) for x in arrays)
