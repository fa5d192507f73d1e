"""An orthonormal basis of a block's span, differentiable at any rank."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdecomp._numerics.orthonormal import orthonormalize
from jaxdecomp._numerics.products import inner, matmul, project_out
from jaxdecomp._numerics.scaling import epsilon


@jax.custom_jvp
def span(block: Array, seed: Array) -> Array:
    """Q with the span of `block`. Only what does not depend on the choice of Q may be derived."""
    return orthonormalize(block, seed)


@span.defjvp
def _span_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    """For Y = Q R, dQ = (I − Q Qᴴ) dY R⁺. Directions that only pad the rank stay put."""
    block, seed = primals
    basis = span(block, seed)
    inverse = jnp.linalg.pinv(inner(basis, block), rtol=16 * epsilon(block.dtype))
    return basis, matmul(project_out(basis, tangents[0]), inverse)
