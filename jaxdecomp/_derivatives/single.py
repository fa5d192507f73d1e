"""Single pairs from a subspace and its core.

The core is diagonal in value, so the pairs are the basis itself. Their tangents add a rotation
inside the subspace, which is left out between tied values: there it does not exist.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdecomp._derivatives.tangents import vanishing
from jaxdecomp._numerics.products import adjoint, hermitian_part, inner, matmul
from jaxdecomp._numerics.scaling import reciprocal


def _inverse(gaps: Array, tie_width: Array, like: Array) -> Array:
    is_open = jnp.abs(gaps) > jnp.maximum(tie_width, tie_width[:, None])
    return reciprocal(gaps, is_open).astype(like.dtype)


def turned(basis: Array, turn: Array) -> Array:
    """basis · turn, where `turn` is the identity in value."""
    return basis + vanishing(matmul(basis, turn - jnp.eye(len(turn), dtype=turn.dtype)))


@jax.custom_jvp
def diagonalize(core: Array, tie_width: Array) -> tuple[Array, Array]:
    """λ and Y with T = Y diag(λ) Yᴴ."""
    return jnp.diagonal(core).real, jnp.eye(len(core), dtype=core.dtype)


@diagonalize.defjvp
def _diagonalize_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    values, turn = diagonalize(*primals)
    change = inner(turn, matmul(tangents[0], turn))
    spin = change * _inverse(values - values[:, None], primals[1], change)
    return (values, turn), (jnp.diagonal(change).real, matmul(turn, spin))


@jax.custom_jvp
def diagonalize_two_sided(core: Array, tie_width: Array) -> tuple[Array, Array, Array]:
    """X, σ and Y with S = X diag(σ) Yᴴ."""
    identity = jnp.eye(len(core), dtype=core.dtype)
    return identity, jnp.diagonal(core).real, identity


@diagonalize_two_sided.defjvp
def _diagonalize_two_sided_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    left, values, right = diagonalize_two_sided(*primals)
    change = inner(left, matmul(tangents[0], right))
    # The Hermitian part of the change turns both sides alike, and the skew part turns them apart.
    alike = hermitian_part(change) * _inverse(values - values[:, None], primals[1], change)
    apart = (change - adjoint(change)) / 2 * _inverse(values + values[:, None], primals[1], change)
    d_left, d_right = matmul(left, alike + apart), matmul(right, alike - apart)
    return (left, values, right), (d_left, jnp.diagonal(change).real, d_right)
