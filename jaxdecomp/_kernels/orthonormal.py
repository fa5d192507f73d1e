"""Orthonormalisation by repeated, shifted Cholesky QR.

It needs only products and a small Cholesky factor, so it batches on every device and costs a
sharded block one small all-reduce per product.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.control import batch_max, repeat
from jaxdecomp._kernels.full import cholesky
from jaxdecomp._kernels.products import column_norms, column_sums, inner, matmul, real_diagonal
from jaxdecomp._kernels.random import fold, random_block
from jaxdecomp._kernels.scaling import epsilon, power_of_two, reciprocal

_MAX_PASSES = 16


def orthonormalize(
    block: Array,
    seed: Array,
    project: Callable[[Array], Array] | None = None,
    cleared: Array | None = None,
) -> Array:
    """Orthonormal columns that span `block`, less whatever `project` takes out.

    The result always has full rank. Each pass after the first adds noise below the rounding error,
    and where the block has lost rank the next passes magnify that into fresh random directions.
    Columns that are nearly orthonormal take one pass, which keeps their tiny entries accurate.
    If they are `cleared` already, the first pass does not project.
    """
    rows, width = block.shape
    eps = epsilon(block.dtype)
    identity = jnp.eye(width, dtype=block.dtype)

    def one_pass(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        block, passes, rough = state
        stirred = block + eps / 8 * random_block(fold(seed, passes), (rows, width), block.dtype)
        block = jnp.where(rough & (passes > 0), stirred, block)
        if project and cleared is not None:
            block = lax.cond(batch_max(~cleared) | (passes > 0), project, lambda x: x, block)
        elif project:
            block = project(block)
        gram = inner(block, block)
        # A pass over nearly orthonormal columns leaves them orthonormal to rounding.
        rough = jnp.sum(jnp.abs(gram - identity) ** 2) > 0.25
        unit = reciprocal(jnp.sqrt(real_diagonal(gram))).astype(block.dtype)
        shift = jnp.where(rough, (32 * width + rows**0.5) * eps, 0).astype(block.dtype)
        inverse = _inverse_factor(gram * unit * unit[:, None] + shift * identity)
        return matmul(block, unit[:, None] * inverse), passes + 1, rough

    block = block * (1 / power_of_two(column_sums(jnp.abs(block)))).astype(block.dtype)
    block = block * reciprocal(column_norms(block)).astype(block.dtype)
    start = (block, jnp.int32(0), jnp.bool_(True))
    return repeat(lambda state: state[2] & (state[1] < _MAX_PASSES), one_pass, start)[0]


def _inverse_factor(gram: Array) -> Array:
    """L⁻ᴴ for `gram` = L Lᴴ. It is the lower left block of the factor of [[gram, I], [I, ∞]].

    That spares a triangular solve, a second library call that wakes BLAS threads on a CPU.
    """
    width = len(gram)
    if width == 1:
        return reciprocal(jnp.sqrt(gram.real)).astype(gram.dtype)
    identity = jnp.eye(width, dtype=gram.dtype)
    bordered = jnp.block([[gram, identity], [identity, identity / epsilon(gram.dtype) ** 2]])
    return cholesky(bordered)[width:, :width]
