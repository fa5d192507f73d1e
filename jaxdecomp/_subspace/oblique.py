"""Single pairs from a core that is not Hermitian. For T Y = Y Λ and C = Y⁻¹ dT Y:

    dλᵢ = Cᵢᵢ        dY = Y F,  with Fᵢⱼ = Cᵢⱼ / (λⱼ − λᵢ)

F is zero between values that are not resolved, whose vectors have no derivative.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._backend import when, xp
from jaxdecomp._jax.rules import Along, of_inverse, unchanged, with_tangent
from jaxdecomp._linalg.general import full_eig, inverse
from jaxdecomp._linalg.products import column_norms, matmul
from jaxdecomp._linalg.random import random_block
from jaxdecomp._linalg.scaling import epsilon, reciprocal
from jaxdecomp._rounding import CROWDED, FLOOR

Eigen = tuple[Array, Array]  # values and vectors


def _is_defective(vectors: Array) -> Array:
    """Whether they are more nearly parallel than rounding would have left them."""
    return ~(xp.max(column_norms(inverse(vectors))) < epsilon(vectors.dtype) ** -0.75)


def _perturbed(core: Array) -> Eigen:
    noise = random_block(xp.uint32(1), (len(core), len(core)), core.dtype)
    size = xp.max(column_norms(core))
    values, vectors = full_eig(core + FLOOR * epsilon(core.dtype) * size * noise)
    return values, vectors


def independent_pairs(core: Array) -> Eigen:
    """The pairs of the core, or if it lacks a full set, those of one within rounding error."""
    values, vectors = full_eig(core, mixed=xp.ones(len(core), bool))
    return when(_is_defective(vectors), lambda: _perturbed(core), (values, vectors))


def _matched(found: Array, wanted: Array) -> Array:
    """For each wanted value in turn, the nearest found one that is still free."""

    def take(taken: Array, value: Array) -> tuple[Array, Array]:
        place = jnp.argmin(jnp.where(taken, jnp.inf, jnp.abs(found - value)))
        return taken.at[place].set(True), place

    return lax.scan(take, jnp.zeros(len(found), bool), wanted)[1]


@with_tangent(of_inverse)
def _inverse(vectors: Array) -> Array:
    return inverse(vectors)


def _tangent(along: Along, output: Eigen, core: Array, known: Eigen, errors: Array) -> Eigen:
    values, vectors = output
    back, d_core = _inverse(vectors), unchanged(along)
    change = matmul(back, matmul(d_core, vectors))
    # The slopes add up to that of the trace. What rounding took from that goes to the worst.
    blame = column_norms(lax.stop_gradient(back).T)
    d_values = jnp.diagonal(change) + (jnp.trace(d_core) - jnp.trace(change)) * blame / jnp.sum(
        blame
    )
    fixed = lax.stop_gradient(values)
    apart = jnp.abs(fixed - fixed[:, None]) > CROWDED * jnp.minimum(errors, errors[:, None])
    return d_values, matmul(vectors, change * reciprocal(values - values[:, None], apart))


@with_tangent(_tangent)
def _moved(core: Array, known: Eigen, errors: Array) -> Eigen:
    """At a defective value, the slopes exist only beside it. Their sums tend to the right ones."""

    def beside() -> Eigen:
        values, vectors = _perturbed(core)
        order = _matched(values, known[0])
        return values[order], vectors[:, order]

    return when(_is_defective(known[1]), beside, known)


@with_tangent(_tangent, differentiated=_moved)
def diagonalized(core: Array, known: Eigen, errors: Array) -> Eigen:
    """The `known` pairs, as a function of the core."""
    return known
