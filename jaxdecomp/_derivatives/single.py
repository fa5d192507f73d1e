"""Single pairs from a subspace and its core.

The core is diagonal in value, so the pairs are the basis itself. Their tangents add a rotation
inside the subspace, which is left out between tied values: there it does not exist.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._numerics.products import adjoint, hermitian_part, matmul, real_diagonal
from jaxdecomp._numerics.rules import Along, unchanged, with_tangent
from jaxdecomp._numerics.scaling import reciprocal


def tied(gaps: Array, tie_width: Array) -> Array:
    return jnp.abs(gaps) <= jnp.maximum(tie_width, tie_width[:, None])


def _inverse(gaps: Array, tie_width: Array, like: Array) -> Array:
    return reciprocal(gaps, ~tied(gaps, tie_width)).astype(like.dtype)


def turned(x: Array, turn: Array) -> Array:
    """x · turn, for a unitary `turn` that is the identity in value.

    As the y with y · turnᴴ = x, it costs a product only where `turn` is differentiated.
    """

    def solve(_: object, rhs: Array) -> Array:
        return rhs

    return lax.custom_linear_solve(lambda y: matmul(y, adjoint(turn)), x, solve, solve)


def _turned_rows(turn: Array, x: Array) -> Array:
    """turn · x."""
    return adjoint(turned(adjoint(x), adjoint(turn)))


def _diagonalize_tangent(
    along: Along, output: tuple[Array, Array], core: Array, tie_width: Array
) -> tuple[Array, Array]:
    values, turn = output
    change = _turned_rows(adjoint(turn), turned(unchanged(along), turn))
    spin = change * _inverse(values - values[:, None], tie_width, change)
    return real_diagonal(change), _turned_rows(turn, spin)


@with_tangent(_diagonalize_tangent)
def diagonalize(core: Array, tie_width: Array) -> tuple[Array, Array]:
    """λ and Y with T = Y diag(λ) Yᴴ."""
    return real_diagonal(core), jnp.eye(len(core), dtype=core.dtype)


def _two_sided_tangent(
    along: Along, output: tuple[Array, Array, Array], core: Array, tie_width: Array
) -> tuple[Array, Array, Array]:
    left, values, right = output
    change = _turned_rows(adjoint(left), turned(unchanged(along), right))
    # The Hermitian part of the change turns both sides alike, and the skew part turns them apart.
    alike = hermitian_part(change) * _inverse(values - values[:, None], tie_width, change)
    apart = (change - adjoint(change)) / 2 * _inverse(values + values[:, None], tie_width, change)
    d_left, d_right = _turned_rows(left, alike + apart), _turned_rows(right, alike - apart)
    return d_left, real_diagonal(change), d_right


@with_tangent(_two_sided_tangent)
def diagonalize_two_sided(core: Array, tie_width: Array) -> tuple[Array, Array, Array]:
    """X, σ and Y with S = X diag(σ) Yᴴ."""
    identity = jnp.eye(len(core), dtype=core.dtype)
    return identity, real_diagonal(core), identity
