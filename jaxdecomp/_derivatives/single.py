"""Single pairs from a subspace and its core.

The core is diagonal in value, so the pairs are the basis itself. Their tangents add a rotation
inside the subspace, which is left out between tied values: there it does not exist.
"""

import jax.numpy as jnp
from jax import Array

from jaxdecomp._numerics.products import adjoint, hermitian_part, inner, matmul
from jaxdecomp._numerics.rules import Along, unchanged, vanishing, with_tangent
from jaxdecomp._numerics.scaling import reciprocal


def _inverse(gaps: Array, tie_width: Array, like: Array) -> Array:
    is_open = jnp.abs(gaps) > jnp.maximum(tie_width, tie_width[:, None])
    return reciprocal(gaps, is_open).astype(like.dtype)


def turned(basis: Array, turn: Array) -> Array:
    """basis · turn, where `turn` is the identity in value."""
    return basis + vanishing(matmul(basis, turn - jnp.eye(len(turn), dtype=turn.dtype)))


def _diagonalize_tangent(
    along: Along, output: tuple[Array, Array], core: Array, tie_width: Array
) -> tuple[Array, Array]:
    values, turn = output
    change = inner(turn, matmul(unchanged(along), turn))
    spin = change * _inverse(values - values[:, None], tie_width, change)
    return jnp.diagonal(change).real, matmul(turn, spin)


@with_tangent(_diagonalize_tangent)
def diagonalize(core: Array, tie_width: Array) -> tuple[Array, Array]:
    """λ and Y with T = Y diag(λ) Yᴴ."""
    return jnp.diagonal(core).real, jnp.eye(len(core), dtype=core.dtype)


def _two_sided_tangent(
    along: Along, output: tuple[Array, Array, Array], core: Array, tie_width: Array
) -> tuple[Array, Array, Array]:
    left, values, right = output
    change = inner(left, matmul(unchanged(along), right))
    # The Hermitian part of the change turns both sides alike, and the skew part turns them apart.
    alike = hermitian_part(change) * _inverse(values - values[:, None], tie_width, change)
    apart = (change - adjoint(change)) / 2 * _inverse(values + values[:, None], tie_width, change)
    return matmul(left, alike + apart), jnp.diagonal(change).real, matmul(right, alike - apart)


@with_tangent(_two_sided_tangent)
def diagonalize_two_sided(core: Array, tie_width: Array) -> tuple[Array, Array, Array]:
    """X, σ and Y with S = X diag(σ) Yᴴ."""
    identity = jnp.eye(len(core), dtype=core.dtype)
    return identity, jnp.diagonal(core).real, identity
