"""What the operators of one problem have in common."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxdecomp._operators.base import Operator


class Outline(NamedTuple):
    shape: tuple[int, int]
    dtype: np.dtype
    batch_shape: tuple[int, ...]
    storage: str  # "array" only if all are arrays
    sharded: bool

    @classmethod
    def of(cls, operator: Operator) -> "Outline":
        return cls(*(getattr(operator, name) for name in cls._fields))

    def fitting(self, other: Operator | None, name: str) -> "Outline":
        """With the batch axes of `other`, which must be the same or absent on one side."""
        if other is None:
            return self
        batches = {self.batch_shape, other.batch_shape} - {()}
        if other.shape != self.shape or len(batches) > 1:
            raise ValueError(
                f"{name} must have the shape of a, {self.batch_shape + self.shape}, though either "
                f"may lack the batch axes; got {other.batch_shape + other.shape}"
            )
        return self._replace(batch_shape=max(batches, default=()))

    def joined(self, other: Operator | None, name: str) -> "Outline":
        """The same, and with its dtype and storage too."""
        if other is None:
            return self
        return self.fitting(other, name)._replace(
            dtype=jnp.promote_types(self.dtype, other.dtype),
            storage=other.storage if self.storage == "array" else self.storage,
            sharded=self.sharded or other.sharded,
        )
