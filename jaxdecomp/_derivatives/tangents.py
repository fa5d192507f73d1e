"""Helpers for writing JVP rules."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxdecomp._operators.base import Operator


def directional(function: Callable[[Operator], Any], operator: Operator, tangent: Any) -> Any:
    """The derivative of `function` along `tangent`, through only the leaves that move."""
    leaves, structure = jax.tree.flatten(operator)
    moving = {
        index: leaf
        for index, leaf in enumerate(jax.tree.leaves(tangent))
        if not isinstance(leaf, SymbolicZero) and leaf.dtype != jax.dtypes.float0
    }

    def moved(new: dict[int, Array]) -> Any:
        return function(structure.unflatten([new.get(i, leaf) for i, leaf in enumerate(leaves)]))

    return jax.jvp(moved, ({index: leaves[index] for index in moving},), (moving,))[1]


@jax.custom_jvp
def vanishing(x: Array) -> Array:
    """Zero, with every derivative of `x`: for terms known to be zero, which need no computing."""
    return jnp.zeros_like(x)


vanishing.defjvp(lambda primals, tangents: (vanishing(*primals), *tangents))
