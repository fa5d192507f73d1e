"""Sizes rounded up, so that the folds and the values of k in a search share compiled code."""

from typing import Any

import numpy as np

# Above this many entries, the work that is added would rival a compilation.
_MAX_ENTRIES = 2**25


def may_pad(table: Any) -> bool:
    """A table on the host must be copied in any case."""
    return isinstance(table, np.ndarray) and table.ndim == 2 and 0 < table.size <= _MAX_ENTRIES


def with_spare_rows(table: np.ndarray, weights: Any) -> tuple[np.ndarray, np.ndarray]:
    """Up to an eighth more, and at least one, which have a weight of zero."""
    count = len(table)
    step = max(2 ** max(count.bit_length() - 4, 0), 64)
    spare = step - count % step
    weights = np.ones(count, np.float32) if weights is None else np.asarray(weights)
    return np.pad(table, ((0, spare), (0, 0))), np.pad(weights, (0, spare))


def roomier_k(k: int, shape: tuple[int, ...]) -> int:
    """The next of 16, 48, 144, …, unless the centred table has fewer components."""
    room = 16
    while room < k:
        room *= 3
    room = min(room, shape[1])
    return room if room < shape[0] else k
