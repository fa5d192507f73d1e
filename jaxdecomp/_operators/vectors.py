"""From the vectors that a user applies an operator to, to a block of columns and back."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.convert import as_array


def as_block(operator: Operator, x: Any) -> tuple[Array, Callable[[Array], Any]]:
    """`x` as (..., n, b), and the function that gives its images the form that `x` had."""
    n, batch = operator.shape[1], operator.batch_shape
    model = jax.eval_shape(lambda: operator.unflatten(jnp.zeros((n, 1)), 1))
    structure: Any = jax.tree.structure(model)
    shapes = [leaf.shape[:-1] for leaf in jax.tree.leaves(model)]

    def as_vector(block: Array) -> Any:
        return jax.tree.map(lambda y: jnp.squeeze(y, -1), operator.unflatten(block, 0))

    is_array = isinstance(model, jax.ShapeDtypeStruct)
    if is_array or structure == jax.tree.structure(x):
        x = as_array(x) if is_array else jax.tree.map(as_array, x)
        given = [leaf.shape for leaf in jax.tree.leaves(x)]
        if given == shapes or (batch and given == [(*batch, n)]):
            return operator.flatten(jax.tree.map(lambda y: jnp.expand_dims(y, -1), x), 1), as_vector
        if given[0] and given == [(*shape, given[0][-1]) for shape in shapes]:
            return operator.flatten(x, 1), lambda block: operator.unflatten(block, 0)
    if hasattr(x, "shape"):  # a pytree's entries in one flat vector
        if x.shape == (n,):
            return jnp.expand_dims(as_array(x), -1), lambda block: jnp.squeeze(block, -1)
        if x.shape[-2:-1] == (n,) and (not batch or x.shape[:-2] == batch):
            return as_array(x), lambda block: block
    wanted = jax.tree.unflatten(structure, [list(shape) for shape in shapes])
    raise ValueError(
        f"x must have shape {wanted}, with or without a last axis of columns"
        f"{f' or the batch axes {batch}' if batch else ''}; "
        f"got {jax.tree.map(lambda y: list(jnp.shape(y)), x)}"
    )
