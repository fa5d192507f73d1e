"""The direct solver for a matrix that is not Hermitian."""

import dataclasses
from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxdecomp._backend import when
from jaxdecomp._linalg.dense import direct_floor
from jaxdecomp._linalg.general import full_eig, invariant_basis, inverse, untied
from jaxdecomp._linalg.products import (
    adjoint,
    column_dots,
    column_norms,
    column_sums,
    inner,
    matmul,
)
from jaxdecomp._linalg.scaling import reciprocal
from jaxdecomp._operators.views import in_parts
from jaxdecomp._problems.base import Pairs
from jaxdecomp._problems.general import General, value_errors
from jaxdecomp._rounding import FLOOR


@dataclasses.dataclass(frozen=True)
class DirectEig:
    """One library call. Its bounds go entry by entry, so that units cost nothing."""

    def solve(self, problem: General) -> Pairs:
        matrix, k, eps = problem.operator.entries(), problem.k, problem.flat_rounding().eps
        norm, every = jnp.max(column_norms(matrix)), jnp.ones(len(matrix), bool)
        floor = direct_floor(len(matrix)) * eps * norm

        def residuals_of(values: Array, vectors: Array) -> Array:
            return in_parts(partial(matmul, matrix), matrix.dtype, vectors) - vectors * values

        def is_accurate(values: Array, residuals: Array) -> Array:
            return column_norms(residuals) <= problem.tolerances(values, jnp.inf) + 4 * floor

        def decomposed(mixed: Array | None) -> tuple[Array, ...]:
            values, left, right = full_eig(matrix, True, mixed)
            order = problem.order(values, every)
            return values[order], left[:, order], right[:, order]

        values, left, right = found = decomposed(None)
        spoiled = problem.usable & ~jnp.all(
            is_accurate(values[:k], residuals_of(values[:k], right[:, :k]))
        )
        values, left, right = when(spoiled, lambda: decomposed(every), found)
        apart, tied = untied(
            matrix,
            values[:k],
            right[:, :k],
            FLOOR * FLOOR * eps * (jnp.abs(values[:k]) + _felt(matrix, right[:, :k])),
        )

        def paired() -> Array:
            """The left vectors that belong to the new right ones."""
            partners = matmul(
                left[:, :k],
                adjoint(
                    inverse(
                        jnp.where(tied, inner(left[:, :k], apart), 0)
                        + jnp.diag(jnp.sum(tied, axis=0) == 1)
                    )
                ),
            )
            partners /= column_norms(partners)
            return jnp.where(jnp.all(jnp.isfinite(partners), axis=0), partners, left[:, :k])

        left = left.at[:, :k].set(when(jnp.sum(tied) > k, paired, left[:, :k]))
        right = right.at[:, :k].set(apart)
        residuals, overlaps = residuals_of(values, right), column_sums(left.conj() * right)
        felt = column_dots(jnp.abs(left), matmul(jnp.abs(matrix), jnp.abs(right)))
        # A first-order bound holds only if each vector is right where the other is large.
        pulled = in_parts(partial(inner, matrix), matrix.dtype, left) - left * values.conj()
        moved = (
            eps * felt
            + column_dots(jnp.abs(left), jnp.abs(residuals))
            + column_dots(jnp.abs(right), jnp.abs(pulled))
        )
        bounds, felt = (
            jnp.nan_to_num(x / jnp.abs(overlaps), nan=jnp.inf, posinf=jnp.inf)
            for x in (moved, felt)
        )
        # The library reads these off the triangular part of the matrix.
        bounds = jnp.where(
            jnp.any(values[:, None] == jnp.diagonal(matrix), axis=1),
            jnp.minimum(bounds, eps * jnp.abs(values)),
            bounds,
        )
        errors, has_digit = value_errors(values, bounds, felt * reciprocal(norm), norm)
        accurate = is_accurate(values, residuals)
        # The library errs by eps·‖A‖. A Rayleigh quotient mends the small values.
        gaps = jnp.min(
            jnp.where(jnp.eye(len(values), dtype=bool), jnp.inf, jnp.abs(values - values[:, None])),
            axis=1,
        )
        values += jnp.where(
            (16 * bounds < gaps) & (bounds > eps * jnp.abs(values)),
            column_sums(left.conj() * residuals) * reciprocal(overlaps),
            0,
        )

        order = problem.order(values, every)
        values, right, kept = values[order], right[:, order], order[:k]
        converged = problem.usable & jnp.all((has_digit & accurate)[kept])
        basis = jnp.eye(k, dtype=right.dtype)
        if k < len(values):
            units = jnp.where(converged, direct_floor(len(values)), jnp.inf)
            basis = invariant_basis(
                matrix.astype(right.dtype), every, problem.order, (values, right), k, units
            )
        return Pairs(
            values[:k],
            (right[:, :k], basis),
            column_norms(residuals)[kept],
            errors[kept],
            next_value=jnp.append(values, jnp.nan)[k],
            width=norm,
            rounding=problem.flat_rounding(norm),
            converged=converged,
            matvecs=jnp.int32(len(values)),
            restarts=jnp.int32(0),
            conditions=1 / jnp.abs(overlaps[kept]),
        )


def _felt(matrix: Array, vectors: Array) -> Array:
    """The part of ‖A‖ that each vector feels."""
    return column_norms(matmul(jnp.abs(matrix), jnp.abs(vectors)))
