"""The ways in which a table marks a missing cell. From here on it is NaN."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxdecomp._operators.convert import as_numbers
from jaxdecomp._pca.names import Names, names_of

_NAMED = 10


def holes_as_nan(x: Any) -> Array | np.ndarray:
    """`as_numbers(x)`, with NaN for masked cells, `None`, `pd.NA` and `NaT`."""
    parts = jax.tree.leaves(x) if isinstance(x, list | tuple) else [x]
    if any(isinstance(part, Array) for part in parts):
        return as_numbers(x)
    dtypes = list(x.dtypes) if hasattr(x, "iloc") and x.ndim == 2 else []
    if dtypes and all(dtype.kind in "biuf" for dtype in dtypes):  # many times as fast as by objects
        return (
            as_numbers(x)
            if len(set(dtypes)) == 1 and isinstance(dtypes[0], np.dtype)
            else x.to_numpy(float, na_value=np.nan)
        )
    marked = np.ma.asarray(x) if any(map(np.ma.is_masked, parts)) else x
    array, holes = (
        np.asarray(marked),
        np.ma.getmask(marked) if np.ma.isMaskedArray(marked) else np.False_,
    )
    if array.dtype.kind == "m":
        array, holes = array.astype(np.int64), holes | np.isnat(array)
    elif array.dtype == object:
        holes = holes | marked_holes(array)
    return as_numbers(np.where(holes, np.nan, array) if holes.any() else array, names_of(x))


def marked_holes(objects: np.ndarray) -> np.ndarray:
    return np.vectorize(_is_hole, otypes=[bool])(objects)


def _is_hole(cell: Any) -> bool:
    is_time = isinstance(cell, np.timedelta64 | np.datetime64)
    return (
        cell is None or type(cell).__name__ in ("NAType", "NaTType") or (is_time and np.isnat(cell))
    )


def _listed(chosen: np.ndarray, names: Names) -> str:
    places = np.flatnonzero(chosen.reshape(-1, chosen.shape[-1]).any(axis=0)).tolist()
    labels = [names[place] for place in places] if names else places
    return f"{labels[:_NAMED]}" + (
        f" and {len(labels) - _NAMED} more" if len(labels) > _NAMED else ""
    )


def refuse_holes(table: Any, weights: Any, names: Names, fitted: bool = False) -> None:
    """Name the columns with a hole in a row that counts; or if holes are `fitted`, with no cell."""
    live = np.True_ if weights is None else jax.device_get(weights)[..., None] != 0
    holes = np.isnan(jax.device_get(table))
    seen = (~holes & live).any(axis=-2)
    if fitted and (empty := ~seen & seen.any(axis=-1, keepdims=True)).any():
        raise ValueError(
            f"columns {_listed(empty, names)} have no cell to fit; drop them"
        ) from None
    if not fitted and (holes & live).any():
        raise ValueError(
            f"columns {_listed(holes & live, names)} have missing cells (NaN, pd.NA, NaT or "
            'masked); pass missing="fit" to fit the cells that are there, or drop those rows'
        ) from None
