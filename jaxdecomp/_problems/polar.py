"""The derivative of Q in A = Q H, for an A that is not wide. With C = Qᴴ dA,

    dQ = Q X + (dA − Q C) H⁺        H X + X H = C − Cᴴ

In the eigenvectors of H, both solves only divide by sums of its values.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdecomp._backend import when
from jaxdecomp._jax.rules import Along, of_inverse, unchanged, with_tangent
from jaxdecomp._linalg.products import (
    adjoint,
    fused_matmul,
    hermitian_part,
    inner,
    matmul,
    project_out,
)
from jaxdecomp._linalg.scaling import reciprocal
from jaxdecomp._problems.base import hermitian_solve
from jaxdecomp._rounding import CROWDED, Sides


class Factors(NamedTuple):
    orthonormal: Array  # Q
    left: Array  # Q V
    vectors: Array  # V, of H
    values: Array  # of H; zero along null directions. For a rotation the last may be negative.
    errors: Array


@with_tangent(of_inverse)
def _inverse(stretch: Array, factors: Factors) -> Array:
    return fused_matmul(factors.vectors * reciprocal(factors.values), adjoint(factors.vectors))


def _apply(point: tuple[Array, Factors], x: Sides) -> Sides:
    return (matmul(point[0], x[0]) + matmul(x[0], point[0]),)


def _over_sums(factors: Factors) -> Array:
    *_, values, errors = factors
    sums = values + values[:, None]
    # Where a sum is zero, the nearest factor is not unique.
    width = jnp.where(values * values[:, None] < 0, CROWDED * (errors + errors[:, None]), 0)
    return reciprocal(sums, jnp.abs(sums) > width)


def _solve(point: tuple[Array, Factors], rhs: Sides) -> Sides:
    vectors = point[1].vectors
    core = inner(vectors, matmul(rhs[0], vectors)) * _over_sums(point[1])
    return (matmul(matmul(vectors, core), adjoint(vectors)),)


Point = tuple[Array, Array, Factors]  # Q and A first


def _formula(point: Point, change: Array) -> Array:
    """In a form that can be differentiated again."""
    q, matrix, factors = point
    stretch, inside = hermitian_part(inner(q, matrix)), inner(q, change)
    (turn,) = hermitian_solve(_apply, _solve, (stretch, factors), (inside - adjoint(inside),))
    outside = matmul(change - matmul(q, inside), _inverse(stretch, factors))
    return matmul(q, turn) + jnp.where(_has_outside(factors), outside, 0)


def _has_outside(factors: Factors) -> Array:
    """A square Q leaves nothing outside, except at a lower rank. H⁺ would magnify the rounding."""
    rows, columns = factors.left.shape
    return (rows > columns) | jnp.any(jnp.all(factors.left == 0, axis=0))


def _in_singular_vectors(point: Point, change: Array) -> Array:
    """The same. In those, a row or a column in other units keeps its own precision."""
    factors = point[-1]
    left, moved = factors.left, fused_matmul(change, factors.vectors)
    inside = fused_matmul(adjoint(left), moved)
    turned = fused_matmul(left, (inside - adjoint(inside)) * _over_sums(factors))

    def outside() -> Array:  # a large row lies almost in the span, so one projection cancels
        return project_out(left, moved - matmul(left, inside)) * reciprocal(factors.values)

    is_tall = left.shape[0] > left.shape[1]
    turned += outside() if is_tall else when(_has_outside(factors), outside, jnp.zeros_like(moved))
    return fused_matmul(turned, adjoint(factors.vectors))


def differentiable(matrix: Array, factors: Factors) -> Array:
    """`factors.orthonormal`, as a function of the `matrix`.

    Q is the gradient of Σ σ, so its derivative is a Hessian, and is its own adjoint.
    """
    slope: Callable[[Point, Array], Array] = with_tangent(
        lambda along, *_: along(_formula),
        transpose=lambda point, cotangent: slope(point, cotangent.conj()).conj(),
    )(_in_singular_vectors)

    def tangent(along: Along, q: Array, matrix: Array, factors: Factors) -> Array:
        return slope((q, matrix, factors), unchanged(along))

    return with_tangent(tangent)(lambda _, factors: factors.orthonormal)(matrix, factors)
