"""A v = λ B v for a Hermitian A and a positive definite B. Vectors have vᴴ B v = 1.

Both are first scaled, exactly, so that B's diagonal is near 1. Units then cost nothing. Rounding is
judged on unit vectors as for A alone, and B adds eps·|λ|·‖B‖ to that.
"""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdecomp._jax.pytree import pytree
from jaxdecomp._jax.rules import deferred
from jaxdecomp._kernels.conjugate_residual import conjugate_residual
from jaxdecomp._kernels.full import inverse_cholesky
from jaxdecomp._kernels.orthonormal import orthonormal_in
from jaxdecomp._kernels.products import column_maxima, column_norms
from jaxdecomp._kernels.random import random_block
from jaxdecomp._kernels.scaling import power_of_two, reciprocal
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.congruent import congruent
from jaxdecomp._problems.base import Extenders, Outside, Pairs, Ritz, Settings, Target
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._rounding import FLOOR, OVERLOOKED, Rounding, Sides
from jaxdecomp._status import Status, fault, first_fault
from jaxdecomp._subspace.subspace import Subspace


@pytree
class Pencil(Hermitian):
    mass: Operator = dataclasses.field(kw_only=True)  # B, as `operator` is A
    mass_source: Operator = dataclasses.field(kw_only=True)
    mass_norm: Array = dataclasses.field(kw_only=True)
    whitener: Array | None = dataclasses.field(kw_only=True)  # W with Wᴴ B W = I, if B was factored
    # (n, 1) and (): the input's vectors and values are these times ours.
    vector_unit: Array = dataclasses.field(kw_only=True)
    value_unit: Array = dataclasses.field(kw_only=True)

    has_mass: ClassVar[bool] = True

    @classmethod
    def of(
        cls,
        operators: tuple[Operator, Operator, Operator | None],
        target: Target,
        settings: Settings,
        start: Array | None,
        by_entries: bool,
        factored: bool,
    ) -> "Pencil":
        """From A, B and the preconditioner. B may be `factored` to test it."""
        (a, b, preconditioner), n = operators, operators[0].shape[0]
        dtype = jnp.promote_types(a.dtype, b.dtype)
        sizes = jnp.ones(n) if b.storage == "function" else jnp.abs(lax.stop_gradient(b).diagonal())
        even = 1 / power_of_two(jnp.sqrt(sizes).astype(jnp.finfo(dtype).dtype))
        stiffness, mass = (
            Hermitian.pose(
                congruent(x, even, dtype), target, settings, None, by_entries, shifts=False
            )
            for x in (a, b)
        )
        norm, whitener, definite = deferred(_examine_entries if factored else _examine, mass)
        refused = (mass.survey.status == Status.NOT_HERMITIAN) | (mass.usable & ~definite)
        status = first_fault(
            stiffness.survey.status, fault(refused, Status.NOT_DEFINITE), mass.survey.status
        )
        noise = jnp.maximum(stiffness.survey.noise, mass.survey.noise)
        problem = dataclasses.replace(
            stiffness,
            survey=stiffness.survey._replace(status=status, noise=noise),
            start=None if start is None else start / even[:, None],
            preconditioner=preconditioner
            and congruent(preconditioner, 1 / even, dtype).prepared(False),
        )
        return cls(
            **vars(problem),
            mass=mass.operator,
            mass_source=mass.source,
            mass_norm=norm,
            whitener=whitener,
            vector_unit=even[:, None] * lax.rsqrt(mass.survey.scale),
            value_unit=stiffness.survey.scale / mass.survey.scale,
        )

    def weighted(self, block: Array) -> Array:
        return self.mass.matmul(block)

    def source_weighted(self, block: Array) -> Array:
        return self.mass_source.matmul(block)

    def extend(self, new_part: Extenders, block: Array, seed: Array) -> tuple[Sides, Sides]:
        block = new_part[0](block, seed)
        vectors = (orthonormal_in(block, self.weighted(block)),)
        return vectors, self.images(vectors)

    def sizes(self, rounding: Rounding, values: Array, vectors: Sides) -> Array:
        units, lengths = _normalised(vectors)
        return lengths**2 * (rounding.sizes(units) + jnp.abs(values) * self.mass_norm)

    def excess(self, rounding: Rounding, ritz: Ritz, tolerances: Array, floor: ArrayLike) -> Array:
        assert ritz.duals is not None
        units, lengths = _normalised(ritz.vectors)
        shrink = reciprocal(lengths)
        allowed = tolerances * column_norms(ritz.duals) * shrink
        allowed += rounding.floor_unit(floor) * jnp.abs(ritz.values) * self.mass_norm
        return rounding.excess((jnp.abs(ritz.residuals[0]) * shrink,), units, allowed, floor)

    def refined(
        self,
        rounding: Rounding,
        values: Array,
        vectors: Sides,
        wanted: Array,
        row_sizes: Callable[[Sides], Sides] | None = None,
    ) -> Rounding:
        units, lengths = _normalised(vectors)
        quotients = values * reciprocal(lengths**2)  # of A alone
        return super().refined(rounding, quotients, units, quotients[: len(wanted)], row_sizes)

    def seeing(self, rounding: Rounding, values: Array, vectors: Sides) -> Rounding:
        units, lengths = _normalised(vectors)
        return rounding.seeing(values * reciprocal(lengths**2), units)

    def stretch(self, pairs: Pairs) -> Array:
        return column_norms(pairs.vectors[0]) ** 2

    def residuals(self, pairs: Pairs) -> Array:
        ritz = self.ritz(pairs.values, pairs.vectors)
        return column_norms(ritz.residuals[0] * (self.value_unit / self.vector_unit))

    def subspace(self, pairs: Pairs, outside: Outside) -> Subspace:
        found = super().subspace(pairs, outside)
        return found._replace(bases=(found.bases[0] * self.vector_unit,), scale=self.value_unit)


def _normalised(vectors: Sides) -> tuple[Sides, Array]:
    lengths = column_norms(vectors[0])
    return (jnp.abs(vectors[0]) * reciprocal(lengths),), lengths


def _probes_and_norm(mass: Hermitian) -> tuple[Array, Array]:
    probes = random_block(mass.settings.seed(7), (mass.lengths[0], 2), mass.operator.dtype)

    def power_step(_: Array, block: Array) -> Array:
        return mass.operator.matmul(block * reciprocal(column_norms(block)))

    return probes, column_maxima(column_norms(lax.fori_loop(0, 4, power_step, probes)))


def _examine_entries(mass: Hermitian) -> tuple[Array, Array | None, Array]:
    """‖B‖, the whitener, and whether B is positive definite by more than rounding error."""
    norm, whitener = _probes_and_norm(mass)[1], inverse_cholesky(mass.operator.entries())
    least = 1 / column_maxima(column_norms(whitener)) ** 2  # at least B's least eigenvalue
    return norm, whitener, least > FLOOR * mass.flat_rounding().eps * norm


def _examine(mass: Hermitian) -> tuple[Array, Array | None, Array]:
    """The same from products: a random system has a solution only if B is definite."""
    probes, norm = _probes_and_norm(mass)
    search = conjugate_residual(
        lambda block: mass.operator.matmul(block) * reciprocal(norm),
        jnp.where(mass.usable, probes, 0),
        OVERLOOKED / len(probes) ** 0.5,
        FLOOR * mass.flat_rounding().eps,
    )
    return norm, None, jnp.all(search.solved)
