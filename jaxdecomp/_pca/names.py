"""The names of a table's columns, by which a model finds them in another table."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

Names = tuple[Hashable, ...] | None


def names_of(x: Any) -> Names:
    """The column names of a data frame, or the labels of one of its rows."""
    labels = getattr(x, "columns", x.index if hasattr(x, "iloc") else None)
    if labels is None or not all(isinstance(label, Hashable) for label in labels):
        return None
    return tuple(labels)


def column_order(wanted: Names, present: Names) -> list[int] | None:
    """Where each wanted column is, or None if they go by position."""
    if wanted is None or present is None or wanted == present:
        return None
    counts = Counter(present)
    if missing := [name for name in wanted if name not in counts]:
        # 0, 1, 2, … is what a frame has when nobody named its columns.
        if tuple(range(len(wanted))) in (wanted, present) and len(missing) == len(wanted):
            return None
        raise ValueError(f"these columns of the fitted data are missing: {missing}")
    if repeated := [name for name, n in Counter(wanted).items() if n > 1 or counts[name] > 1]:
        raise ValueError(f"columns are matched by name, but these names repeat: {repeated}")
    places = {name: place for place, name in enumerate(present)}
    return [places[name] for name in wanted]


def with_columns(x: Any, wanted: Names) -> Any:
    """The `wanted` columns of `x` in their order, if it has names. Any others are dropped."""
    return x if column_order(wanted, names_of(x)) is None else x[list(wanted or ())]
