"""Orthonormalisation by repeated, shifted Cholesky QR.

It needs only products and a small Cholesky factor, so it batches on every device and costs a
sharded block one small all-reduce per product.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.control import batch_max, repeat
from jaxdecomp._jax.platform import on_cpu
from jaxdecomp._kernels.full import cholesky
from jaxdecomp._kernels.products import column_norms, inner, matmul, real_diagonal
from jaxdecomp._kernels.random import fold, random_block
from jaxdecomp._kernels.scaling import column_scales, epsilon, reciprocal

_MAX_PASSES = 16


Project = Callable[[Array], Array]


def orthonormalize(
    block: Array, seed: Array, project: Project | None = None, cleared: Array | None = None
) -> Array:
    """Orthonormal columns that span `block`, less whatever `project` takes out.

    The result always has full rank. Each pass after the first adds noise below the rounding error,
    and where the block has lost rank the next passes magnify that into fresh random directions.
    Columns that are nearly orthonormal take one pass, which keeps their tiny entries accurate.
    If they are `cleared` already, the first pass does not project.
    """
    rows, width = block.shape

    def one_pass(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        block, passes, rough = state
        block = _stirred(block, fold(seed, passes), rough & (passes > 0))
        if project and cleared is not None:
            block = lax.cond(batch_max(~cleared) | (passes > 0), project, lambda x: x, block)
        elif project:
            block = project(block)
        block, rough = _by_cholesky(block, 32 * width + rows**0.5)
        if not on_cpu():  # it spares most blocks a second library call, and a wait for the test
            block, rough = _by_newton(project(block) if project else block)
        return block, passes + 1, rough

    block = block * (1 / column_scales(block))
    block = block * reciprocal(column_norms(block)).astype(block.dtype)
    start = (block, jnp.int32(0), jnp.bool_(True))
    return repeat(lambda state: state[2] & (state[1] < _MAX_PASSES), one_pass, start)[0]


def attempt(block: Array, seed: Array, project: Project, again: Array) -> tuple[Array, Array]:
    """One pass on a block that has been projected, and whether it must be made `again`."""
    block, _ = _by_cholesky(_stirred(block, seed, again), 4 * block.shape[1])
    return _by_newton(project(block))


def orthonormal_in(block: Array, dual: Array) -> Array:
    """Columns with Vᴴ B V = I, from well-conditioned ones and `dual` = B `block`."""

    def one_pass(index: Array, blocks: tuple[Array, Array]) -> tuple[Array, Array]:
        factor = _shifted_factor(inner(*blocks), jnp.where(index == 0, 4 * block.shape[1], 0))
        return matmul(blocks[0], factor), matmul(blocks[1], factor)

    return lax.fori_loop(0, 2, one_pass, (block, dual))[0]


def _stirred(block: Array, seed: Array, needed: Array) -> Array:
    noise = random_block(seed, (len(block), block.shape[1]), block.dtype)
    return jnp.where(needed, block + epsilon(block.dtype) / 8 * noise, block)


def _by_cholesky(block: Array, margin: float) -> tuple[Array, Array]:
    """A pass, and whether the block was rough. If so, it is shifted by `margin` eps."""
    gram, identity = inner(block, block), jnp.eye(block.shape[1], dtype=block.dtype)
    # A pass over nearly orthonormal columns leaves them orthonormal to rounding.
    rough = jnp.sum(jnp.abs(gram - identity) ** 2) > 0.25
    return matmul(block, _shifted_factor(gram, jnp.where(rough, margin, 0))), rough


def _shifted_factor(gram: Array, margin: Array) -> Array:
    """`_inverse_factor`, with the diagonal raised by `margin` eps of itself."""
    unit = reciprocal(jnp.sqrt(real_diagonal(gram))).astype(gram.dtype)
    shift = (margin * epsilon(gram.dtype)).astype(gram.dtype) * jnp.eye(len(gram), dtype=gram.dtype)
    return unit[:, None] * _inverse_factor(gram * unit * unit[:, None] + shift)


def _by_newton(block: Array) -> tuple[Array, Array]:
    """A pass that takes the inverse factor by Newton's method, and whether that was too far off."""
    gram, identity = inner(block, block), jnp.eye(block.shape[1], dtype=block.dtype)
    upper = jnp.triu(jnp.ones_like(gram)) - identity / 2
    factor = identity - upper * (gram - identity)
    factor -= matmul(factor, upper * (inner(factor, matmul(gram, factor)) - identity))
    rough = jnp.sum(jnp.abs(gram - identity) ** 2) > epsilon(block.dtype) ** 0.5
    return matmul(block, jnp.where(rough, identity, factor)), rough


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
