"""What every solver returns and every derivative rule reads."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

Which = Literal["largest", "smallest", "magnitude"]


class Pairs(NamedTuple):
    """k eigenpairs, or k singular triplets of a tall operator, with the wanted end first."""

    values: Array
    right: Array
    left: Array | None  # None for eigenpairs
    residuals: Array
    converged: Array
    norm: Array  # an estimate of ‖A‖₂
    matvecs: Array
    # By-products that make the derivative cheaper.
    dropped: tuple[Array, Array] | None = None  # all other values, and their right vectors
    gram: tuple[Array, Array] | None = None  # Aᴴ A, and whether it resolves these pairs


def side(values: Array, which: Which) -> Array:
    """+1 for each value that is wanted for being high, −1 for being low.

    So `side * values` is larger for a value that is wanted more.
    """
    if which == "magnitude":
        return jnp.where(values < 0, -1, 1).astype(values.dtype)
    return jnp.full_like(values, 1 if which == "largest" else -1)
