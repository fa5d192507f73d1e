"""A v = λ B v for a Hermitian A and a positive definite B. Vectors have vᴴ B v = 1.

With a shift, B may be singular.

Both are first scaled, exactly, so that B's diagonal is near 1. Units then cost nothing. Rounding is
judged on unit vectors as for A alone, and B adds eps·|λ|·‖B‖ to that.
"""

import dataclasses
from typing import ClassVar, Self

import scipy.sparse
from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._backend import constant, loop, on_host, xp
from jaxdecomp._jax.pytree import pytree
from jaxdecomp._jax.rules import deferred
from jaxdecomp._linalg.conjugate_residual import conjugate_residual
from jaxdecomp._linalg.full import finite, inverse_cholesky
from jaxdecomp._linalg.orthonormal import Weighted
from jaxdecomp._linalg.products import (
    column_lengths,
    column_squares,
    inner,
    largest,
    matmul,
    totals,
)
from jaxdecomp._linalg.random import random_block
from jaxdecomp._linalg.scaling import epsilon, inverse_root, power_of_two, reciprocal
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.compressed import Compressed
from jaxdecomp._operators.congruent import congruent
from jaxdecomp._problems.base import DeflatedSolve
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.records import Pairs, Ritz, Settings, Target
from jaxdecomp._rounding import FLOOR, OVERLOOKED, Residuals, Rounding, Sides
from jaxdecomp._status import Status, fault, first_fault
from jaxdecomp._subspace.subspace import Subspace

# A singular B is made definite by so many roundings of its entries, or if more, of a product.
_RIDGE, _WORKING_RIDGE = 8, 64
# The steps in which a B that may be singular must show that it is indefinite.
_SINGULAR_STEPS = 200


@pytree
class Pencil(Hermitian):
    mass: Operator = dataclasses.field(kw_only=True)  # B, as `operator` is A
    mass_source: Operator = dataclasses.field(kw_only=True)
    mass_norm: Array = dataclasses.field(kw_only=True)
    masses: Array = dataclasses.field(kw_only=True)  # (n, 1), B's diagonal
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
        dtype = xp.promote_types(a.dtype, b.dtype)
        stiff, sizes = (
            (xp.ones(n) if x.storage == "function" else xp.abs(constant(x).diagonal())).astype(
                xp.finfo(dtype).dtype
            )
            for x in (a, b)
        )
        units = sizes
        if target.which == "nearest":  # A shows the units of an unknown that has no mass
            has_both = (sizes > 0) & (stiff > 0)
            logs, count = totals(
                xp.where(has_both, xp.log(sizes / stiff), 0), has_both.astype(sizes.dtype)
            )
            units = xp.where(sizes > 0, sizes, finite(xp.exp(logs / count) * stiff))
        even = 1 / power_of_two(xp.sqrt(xp.where(units > 0, units, largest(sizes))))
        stiffness, mass = (
            Hermitian.pose(
                congruent(x, even, dtype), target, settings, None, by_entries, shifts=False
            )
            for x in (a, b)
        )
        norm, whitener, definite = deferred(_examine_entries if factored else _examine, mass)
        refused = (mass.validation.status == Status.NOT_HERMITIAN) | (mass.usable & ~definite)
        status = first_fault(
            stiffness.validation.status, fault(refused, Status.NOT_DEFINITE), mass.validation.status
        )
        noise = xp.maximum(stiffness.validation.noise, mass.validation.noise)
        problem = dataclasses.replace(
            stiffness,
            validation=stiffness.validation._replace(status=status, noise=noise),
            storage=b.storage if a.storage == "array" else a.storage,
            start=None if start is None else start / even[:, None],
            preconditioner=preconditioner
            and congruent(preconditioner, 1 / even, dtype).prepared(False),
        )
        return cls(
            **vars(problem),
            mass=mass.operator,
            mass_source=mass.source,
            mass_norm=norm,
            masses=(sizes * even * even)[:, None] / mass.validation.scale,
            whitener=whitener,
            vector_unit=even[:, None] * mass.validation.scale**-0.5,
            value_unit=stiffness.validation.scale / mass.validation.scale,
        )

    def near(self, sigma: Array, solve: Operator | None) -> Hermitian:
        units = 1 / (self.vector_unit[:, 0] * xp.sqrt(self.validation.scale / self.value_unit))
        return self._near(sigma / self.value_unit, solve, units)

    def unprepared(self) -> Self:
        problem = super().unprepared()
        return problem if on_host() else dataclasses.replace(problem, mass=self.mass_source)

    def compressed(self) -> Self:
        return dataclasses.replace(super().compressed(), mass=Compressed(self.mass.compressed()))

    @property
    def mass_operator(self) -> Operator:
        return self.mass

    @property
    def mass_rows(self) -> Array:
        return self.masses

    def metric(self) -> Weighted:
        """A row of zeros is exact, and needs far less."""
        eps = self.validation.eps
        ridge = xp.maximum(_RIDGE * eps, _WORKING_RIDGE * epsilon(eps.dtype) * self.mass_norm)
        ridge = ridge * (self.masses + eps**2)
        if isinstance(self.mass, Compressed):
            return Compressed(self.mass.matrix + scipy.sparse.diags_array(ridge[:, 0])).matmul
        return lambda block: self.weighted(block) + ridge * block

    def weighted(self, block: Array) -> Array:
        return self.mass.matmul(block)

    def source_weighted(self, block: Array) -> Array:
        return self.mass_source.matmul(block)

    def hermitian_form(self, block: Array) -> Array:
        assert self.whitener is not None
        return inner(self.whitener, self.operator.matmul(matmul(self.whitener, block)))

    def from_hermitian_form(self, values: Array, vectors: Array) -> Ritz:
        assert self.whitener is not None
        return self.ritz(values, (matmul(self.whitener, vectors),))

    def mass_entries(self) -> tuple[Array, Array | None]:
        return self.mass.entries().astype(self.dtype), self.whitener

    def widened(self) -> Self:
        return dataclasses.replace(self, whitener=None)

    def sizes(self, rounding: Rounding, values: Array, vectors: Sides) -> Array:
        units, lengths = _normalised(vectors)
        return lengths**2 * (rounding.sizes(units) + xp.abs(values) * self.mass_norm)

    def judge(
        self, rounding: Rounding, ritz: Ritz, tolerances: Array, floor: ArrayLike
    ) -> Residuals:
        assert ritz.duals is not None
        units, lengths = _normalised(ritz.vectors)
        shrink = reciprocal(lengths)
        allowed = tolerances * column_lengths(ritz.duals) * shrink
        allowed += rounding.floor_unit(floor) * xp.abs(ritz.values) * self.mass_norm
        found = rounding.judge((ritz.residuals[0] * shrink,), units, allowed, floor)
        return Residuals(found.ratios, found.norms * lengths, found.bounds * lengths**2)

    def seeing(self, rounding: Rounding, values: Array, vectors: Sides) -> Rounding:
        units, lengths = _normalised(vectors)
        return rounding.seeing(values * reciprocal(lengths**2), units)

    def squared_lengths(self, vectors: Array) -> Array:
        return column_squares(vectors)

    def residuals(self, pairs: Pairs) -> Array:
        ritz = self.ritz(pairs.values, pairs.vectors)
        return column_lengths(ritz.residuals[0] * (self.value_unit / self.vector_unit))

    def subspace(self, pairs: Pairs, solver: DeflatedSolve) -> Subspace:
        found = super().subspace(pairs, solver)
        return found._replace(bases=(found.bases[0] * self.vector_unit,), scale=self.value_unit)


def _normalised(vectors: Sides) -> tuple[Sides, Array]:
    lengths = column_lengths(vectors[0])
    return (xp.abs(vectors[0]) * reciprocal(lengths),), lengths


def _probes_and_norm(mass: Hermitian, count: int) -> tuple[Array, Array]:
    probes = random_block(mass.settings.seed(7), (mass.lengths[0], count), mass.operator.dtype)

    def power_step(_: Array, block: Array) -> Array:
        return mass.operator.matmul(block * inverse_root(column_squares(block))[None])

    return probes, xp.sqrt(largest(column_squares(loop(4, power_step, probes))))


def _examine_entries(mass: Hermitian) -> tuple[Array, Array | None, Array]:
    """‖B‖, the whitener, and whether B is positive definite by more than rounding error."""
    norm, whitener = _probes_and_norm(mass, 4)[1], inverse_cholesky(mass.operator.entries())
    least = 1 / largest(column_squares(whitener))  # at least B's least eigenvalue
    return norm, whitener, least > FLOOR * mass.flat_rounding().eps * norm


def _examine(mass: Hermitian) -> tuple[Array, Array | None, Array]:
    """The same from products: a random system has a solution only if B is definite."""
    probes, norm = _probes_and_norm(mass, 1)
    probes, tol = xp.where(mass.usable, probes, 0), OVERLOOKED**2 / len(probes) ** 0.5
    least = FLOOR * mass.flat_rounding().eps

    def product(block: Array) -> Array:
        return mass.operator.matmul(block) * reciprocal(norm)

    if mass.target.which != "nearest":
        return norm, None, xp.all(conjugate_residual(product, probes, tol, least).solved)
    # A right-hand side in the range of B does not show its null space.
    search = conjugate_residual(product, product(probes), tol, -least, _SINGULAR_STEPS)
    return norm, None, ~xp.any(search.flat) & (norm > 0)
