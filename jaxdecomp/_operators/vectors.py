"""From the vectors that a user applies an operator to, to a block of columns and back."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdecomp._backend import xp
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.convert import as_array


class Form(NamedTuple):
    """How the vectors were given."""

    is_flat: bool  # a pytree's entries in one array
    columns: int | None  # None for one vector, with no axis of columns

    def block(self, operator: Operator, x: Any) -> Array:
        """`x` as (..., n, b)."""
        x = x if self.columns is not None else jax.tree.map(lambda y: xp.expand_dims(y, -1), x)
        return x if self.is_flat else operator.flatten(x, 1)

    def restored(self, operator: Operator, images: Array) -> Any:
        y = images if self.is_flat else operator.unflatten(images, 0)
        return y if self.columns is not None else jax.tree.map(lambda z: xp.squeeze(z, -1), y)


def as_vectors(operator: Operator, x: Any) -> tuple[Any, Form]:
    """`x` in its working dtype, if it has a form that fits the operator."""
    n, batch = operator.shape[1], operator.batch_shape
    model = jax.eval_shape(lambda: operator.unflatten(jnp.zeros((n, 1)), 1))
    structure: Any = jax.tree.structure(model)
    shapes = [leaf.shape[:-1] for leaf in jax.tree.leaves(model)]
    is_array = isinstance(model, jax.ShapeDtypeStruct)
    if is_array or structure == jax.tree.structure(x):
        x = as_array(x) if is_array else jax.tree.map(as_array, x)
        given = [leaf.shape for leaf in jax.tree.leaves(x)]
        if given == shapes or (batch and given == [(*batch, n)]):
            return x, Form(False, None)
        if given[0] and given == [(*shape, given[0][-1]) for shape in shapes]:
            return x, Form(False, given[0][-1])
    if hasattr(x, "shape"):
        if x.shape == (n,):
            return as_array(x), Form(True, None)
        if x.shape[-2:-1] == (n,) and (not batch or x.shape[:-2] == batch):
            return as_array(x), Form(True, x.shape[-1])
    wanted = jax.tree.unflatten(structure, [list(shape) for shape in shapes])
    raise ValueError(
        f"x must have shape {wanted}, with or without a last axis of columns"
        f"{f' or the batch axes {batch}' if batch else ''}; "
        f"got {jax.tree.map(lambda y: list(np.shape(y)), x)}"
    )
