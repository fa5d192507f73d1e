"""The single-vector Lanczos process."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxdecomp._jax.control import batch_max, when
from jaxdecomp._jax.transforms import own_settings
from jaxdecomp._kernels.products import column_dots, column_norms, outside_rows
from jaxdecomp._kernels.random import fold, random_block
from jaxdecomp._kernels.scaling import reciprocal
from jaxdecomp._operators.base import Operator
from jaxdecomp._problems.base import Problem
from jaxdecomp._rounding import FLOOR


@custom_vmap
def _product(operator: Operator, block: Array) -> Array:
    """Under `vmap`, the vectors of all the probes make one block."""
    return operator.matmul(block)


@_product.def_vmap
def _joined(size: int, batched: Any, operator: Operator, blocks: Array) -> tuple[Array, bool]:
    with own_settings():
        if any(jax.tree.leaves(batched[0])):
            axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, batched)
            return jax.vmap(lambda a, x: a.matmul(x), tuple(axes))(operator, blocks), True
        images = _product(operator, jnp.moveaxis(blocks, 0, 1).reshape(blocks.shape[1], -1))
        return jnp.moveaxis(images.reshape(blocks.shape[1], size, -1), 1, 0), True


def tridiagonalize(problem: Problem, start: Array, steps: int) -> tuple[Array, Array, Array]:
    """The diagonal and off-diagonal of Qᴴ A Q, and Q, from a unit `start` of shape (n, 1)."""
    operator, seed = problem.operator.prepared(), problem.settings.seed(5)
    eps = problem.flat_rounding().eps

    def new_part(basis: Array, vector: Array) -> tuple[Array, Array]:
        once = outside_rows(basis, vector)  # unfilled rows are zero
        cancelled = batch_max(2 * column_norms(once)[0] < column_norms(vector)[0])
        vector = lax.cond(cancelled, lambda: outside_rows(basis, once), lambda: once)
        length = column_norms(vector)[0]
        return vector * reciprocal(length).astype(vector.dtype), length

    # The basis, the next vector, and the last one times their coupling.
    State = tuple[Array, Array, Array]

    def step(state: State, index: Array) -> tuple[State, tuple[Array, Array]]:
        basis, vector, behind = state
        basis = lax.dynamic_update_slice_in_dim(basis, vector.T, index, 0)
        image = _product(operator, vector)
        alpha = column_dots(vector, image)[0]
        following, beta = new_part(basis, image - alpha * vector - behind)

        def afresh() -> Array:
            return new_part(basis, random_block(fold(seed, index), (len(start), 1), start.dtype))[0]

        # Only a step that cancels in full is a breakdown. One that is small beside ‖A‖ still
        # tells of the small values, which a logarithm or an inverse depends on.
        broke = beta <= FLOOR * eps * column_norms(image)[0]
        beta = jnp.where(broke, 0, beta)
        return (basis, when(broke, afresh, following), beta * vector), (alpha, beta)

    state = jnp.zeros((steps, len(start)), start.dtype), start, jnp.zeros_like(start)
    (basis, _, _), (alpha, beta) = lax.scan(step, state, jnp.arange(steps))
    return alpha + problem.shift, beta[:-1], basis.T
