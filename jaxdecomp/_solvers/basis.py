"""A block Krylov basis in fixed buffers: how it grows, and the Ritz pairs that it holds.

For eigenpairs this is block Lanczos, and for singular triplets block Golub–Kahan–Lanczos, both
with full reorthogonalisation. The products are stored beside the basis, so residuals are measured
and not inferred from a recurrence, and any block may come next: a warm start, a filtered block
or a missed direction.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._numerics.full import full_eigh, full_svd
from jaxdecomp._numerics.noise import fold
from jaxdecomp._numerics.orthonormal import orthonormalize
from jaxdecomp._numerics.pairs import side
from jaxdecomp._numerics.products import column_norms, inner, matmul
from jaxdecomp._solvers.problem import Problem


class Basis(NamedTuple):
    """For a Hermitian operator U is V, so `left` and `image` are None."""

    right: Array  # V
    returned: Array  # Aᴴ U
    left: Array | None  # U
    image: Array | None  # A V


def empty_basis(problem: Problem, size: int) -> Basis:
    (rows, columns), dtype = problem.operator.shape, problem.operator.dtype
    short = jnp.zeros((columns, size), dtype)
    long = None if problem.hermitian else jnp.zeros((rows, size), dtype)
    return Basis(short, short, long, long)


def next_columns(problem: Problem, basis: Basis, filled: Array, block: Array, seed: Array) -> Basis:
    """The part of `block` that is new to the first `filled` columns, with its products."""
    right = orthonormalize(block, fold(seed, 0), basis.right, filled)
    image = problem.operator.matmul(right)
    if problem.hermitian:
        return Basis(right, image, None, None)
    left = orthonormalize(image, fold(seed, 1), basis.left, filled)
    return Basis(right, problem.operator.rmatmul(left), left, image)


def store(basis: Basis, columns: Basis, position: Array | int) -> Basis:
    return jax.tree.map(
        lambda old, new: lax.dynamic_update_slice_in_dim(old, new, position, 1), basis, columns
    )


def ritz_pairs(problem: Problem, basis: Basis, filled: Array, count: int) -> tuple[Array, Basis]:
    """The `count` most wanted Ritz pairs of the first `filled` columns, then the least wanted."""
    in_use = jnp.arange(basis.right.shape[1]) < filled
    core = jnp.where(in_use & in_use[:, None], inner(basis.returned, basis.right), 0)
    # Idle columns get a value of their own, of the core's size, so that they mix with no other.
    spacer = 1.37 * jnp.max(column_norms(core))
    core += jnp.diag(jnp.where(in_use, 0, jnp.where(spacer > 0, spacer, 1))).astype(core.dtype)
    if problem.hermitian:
        values, right = full_eigh(core)
        left = right
    else:
        left, values, right = full_svd(core)
    idle = column_norms(jnp.where(in_use[:, None], 0, right)) > 0.5
    order = jnp.argsort(jnp.where(idle, jnp.inf, -side(values, problem.which) * values))
    chosen = jnp.append(order[:count], order[filled - 1])
    left, right = (jnp.where(in_use[:, None], turn[:, chosen], 0) for turn in (left, right))
    turns = (right, left, left, right)
    turned = (None if x is None else matmul(x, turn) for x, turn in zip(basis, turns, strict=True))
    return values[chosen], Basis(*turned)  # type: ignore[arg-type]


def residual_norms(values: Array, vectors: Basis) -> Array:
    """‖A v − λ v‖, or the larger of ‖A v − σ u‖ and ‖Aᴴ u − σ v‖."""
    values = values.astype(vectors.right.dtype)
    norms = column_norms(vectors.returned - vectors.right * values)
    if vectors.left is None or vectors.image is None:
        return norms
    return jnp.maximum(norms, column_norms(vectors.image - vectors.left * values))
