"""A v = λ B v for any square A. Its `Pairs` hold the eigenvectors, then a basis of their span."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from jax import Array

from jaxdecomp._backend import constant, repeat, xp
from jaxdecomp._jax.pytree import pytree
from jaxdecomp._jax.rules import Along, linear_solve, with_tangent
from jaxdecomp._linalg.general import inverse
from jaxdecomp._linalg.orthonormal import orthonormalize
from jaxdecomp._linalg.products import (
    everywhere,
    inner,
    largest,
    matmul,
    reduce_columns,
    running_count,
)
from jaxdecomp._linalg.scaling import epsilon
from jaxdecomp._operators.base import Operator, Scaled
from jaxdecomp._operators.compressed import Compressed
from jaxdecomp._operators.validation import validate_general
from jaxdecomp._operators.views import widened
from jaxdecomp._problems.base import Problem
from jaxdecomp._problems.records import Pairs, Settings, Target
from jaxdecomp._rounding import MAX_FLOOR, Sides
from jaxdecomp._status import Status, first_fault

# From the problem, its pairs, the core, the right-hand sides of `General.invariant` and whether to
# take the adjoint system, to a solution.
Sylvester = Callable[["General", Pairs, Array, Sides, bool], Sides]

# Two values are unresolved within this many error bounds. Rounding spreads a Jordan block into a
# ring, whose values lie 2π bounds apart.
_LINKED = 8
# A condition number above this is to blame for a value that has no right digit.
ILL_CONDITIONED = 100


class Found(NamedTuple):
    """Pairs that have yet to be verified."""

    values: Array  # more than k; if there is no more, the last is Inf
    vectors: Array
    basis: Array  # Q
    norm: Array
    converged: Array
    matvecs: Array
    restarts: Array
    mass_norm: Array | float = 1.0


@pytree
class General(Problem):
    operator: Scaled
    mass: "General | None" = dataclasses.field(default=None, kw_only=True)  # B, posed as A is

    @classmethod
    def pose(
        cls,
        operator: Operator,
        target: Target,
        settings: Settings,
        start: Array | None,
        by_entries: bool,
    ) -> "General":
        frozen, settings = constant((operator, settings))
        validation, ready = validate_general(frozen, settings.seed(0), by_entries)
        working, source = (Scaled(a, 1 / validation.scale) for a in (ready, operator))
        return cls(
            working,
            source,
            xp.zeros_like(validation.scale),
            validation,
            settings,
            start,
            target,
            operator.storage,
        )

    def completed(
        self, mass: "General | None", sigma: Array | None, solve: Operator | None
    ) -> "General":
        """With B, and with the user's shift and solve, which are in the input's terms."""
        problem, validation = dataclasses.replace(self, mass=mass), self.validation
        if mass is not None:
            status = first_fault(validation.status, mass.validation.status)
            validation = validation._replace(
                status=status, noise=xp.maximum(validation.noise, mass.validation.noise)
            )
        if sigma is not None:
            sigma = sigma / problem.value_unit
            validation = validation.refusing(~xp.isfinite(sigma), Status.NOT_FINITE)
        problem = dataclasses.replace(problem, validation=validation, sigma=sigma)
        a, b = (mass, None) if sigma is None and mass else (self, mass)
        solve = solve and Scaled(solve, a.validation.scale).prepared()
        return problem.with_solve(solve, a.operator, b.operator if b else None)

    def unprepared(self) -> Self:
        return dataclasses.replace(super().unprepared(), mass=self.mass and self.mass.unprepared())

    def compressed(self) -> Self:
        operator = Scaled(Compressed(self.operator.base.compressed()), self.operator.factor)
        return dataclasses.replace(
            self, operator=operator, mass=self.mass and self.mass.compressed()
        )

    def no_pairs(self) -> Pairs:
        blank, wide = super().no_pairs(), xp.promote_types(self.dtype, xp.complex64)
        values, vectors = blank.values.astype(wide), (blank.vectors[0].astype(wide),) * 2
        return blank._replace(
            values=values,
            vectors=vectors,
            next_value=values[0],
            slack=None,
            conditions=blank.errors,
        )

    @property
    def value_unit(self) -> Array:
        """The input's values are this times ours."""
        return self.validation.scale / (self.mass.validation.scale if self.mass else 1)

    def weighted(self, block: Array) -> Array:
        return self.mass.images((block,))[0] if self.mass else block

    def untransformed(self, right: Found, left: Array) -> tuple["General", Found, Array]:
        """The user's problem, with these pairs and left vectors in its terms."""
        return self, right, left

    def from_sigma(self, values: Array) -> Array:
        """λ − σ."""
        assert self.sigma is not None
        return values - self.sigma

    def at_offsets(self, offsets: Array) -> Array:
        """The inverse of `from_sigma`."""
        assert self.sigma is not None
        return offsets + self.sigma

    @property
    def lengths(self) -> tuple[int, ...]:
        return self.operator.shape[:1]

    @property
    def working_eps(self) -> Array:
        """Of a product, which in double precision is finer than the input's."""
        return self.flat_rounding().eps * (epsilon(self.shift.dtype) / self.validation.eps)

    def allowed(self, values: Array, norm: Array) -> Array:
        """The residual at which a pair counts as converged: `tol`, and a product's rounding."""
        return self.tolerances(values, norm) + MAX_FLOOR * self.working_eps * norm

    def images(self, vectors: Sides) -> Sides:
        return (widened(self.operator, vectors[0].dtype).matmul(vectors[0]),)

    def priority(self, values: Array, errors: Any = 0.0) -> Array:
        if self.sigma is not None:
            return -xp.abs(self.from_sigma(values))
        return (
            xp.abs(values)
            if self.target.which == "magnitude"
            else self.side(values.real) * values.real
        )

    def order(self, values: Array, counts: Array) -> Array:
        """By merit. Ties go by nearness to the positive real axis, and then the upper one first."""
        merit, eps = xp.where(counts, self.priority(values), -xp.inf), self.validation.eps
        by_merit = xp.argsort(-merit, stable=True)
        values = values if self.sigma is None else self.from_sigma(values)
        values, merit, counts = values[by_merit], merit[by_merit], counts[by_merit]
        sizes = xp.abs(values)
        spread = xp.minimum(largest(xp.where(counts, xp.abs(values - values[0]), 0)), sizes)
        width = 2 * MAX_FLOOR * eps * spread + 2 * eps * sizes
        group = running_count(xp.append(False, ~(merit[:-1] - merit[1:] <= width[1:])))
        if self.target.which in ("magnitude", "nearest"):
            away = xp.abs(xp.angle(values)) - xp.sign(values.imag) * MAX_FLOOR * eps
        else:
            away = xp.abs(values.imag) - xp.sign(values.imag) * width
        return by_merit[xp.lexsort((away, group))]

    def invariant(self, pairs: Pairs, sylvester: Sylvester) -> tuple[Array, Array]:
        """Q and T with A Q = B Q T, as functions of the input:

        B dQ T − A dQ + B Q dT = dA Q − dB Q T,    Qᴴ dQ = 0
        """
        Point = tuple[General, Pairs, Array, Array]

        def times(problem: General | None, block: Array) -> Array:
            return block if problem is None else widened(problem.source, block.dtype).matmul(block)

        def apply(point: Point, unknowns: Sides) -> Sides:
            (problem, _, basis, core), (x, y) = point, unknowns
            inside = matmul(x, core) + matmul(basis, y)
            return times(problem.mass, inside) - times(problem, x), inner(basis, x)

        def solve(point: Point, rhs: Sides) -> Sides:
            return sylvester(*point[:2], point[3], rhs, False)

        def solve_transposed(point: Point, rhs: Sides) -> Sides:
            found = sylvester(*point[:2], point[3], tuple(map(xp.conj, rhs)), True)
            return tuple(map(xp.conj, found))

        def tangent(along: Along, output: Sides, problem: General, pairs: Pairs) -> Sides:
            basis, core = output
            pushed = along(lambda moved, _: times(moved, basis))
            if problem.mass is not None:
                pushed -= along(lambda moved, _: times(moved.mass, matmul(basis, core)))
            elif basis.shape[0] == basis.shape[1]:
                return xp.zeros_like(basis), inner(basis, pushed)
            point, rhs = (problem, pairs, basis, core), (pushed, 0 * inner(basis, pushed))
            return linear_solve(apply, solve, solve_transposed, point, rhs)

        @with_tangent(tangent)
        def factors(problem: General, pairs: Pairs) -> Sides:
            basis = pairs.vectors[1]
            (images,), duals = problem.images((basis,)), problem.weighted(basis)
            if problem.mass is None:
                return basis, inner(basis, images)
            tests = orthonormalize(duals, problem.settings.seed(1))
            return basis, matmul(inverse(inner(tests, duals)), inner(tests, images))

        basis, core = factors(self, pairs)
        return basis, core


def value_errors(
    values: Array, bounds: Array, conditions: Array, norm: Array, eps: Array
) -> tuple[Array, Array]:
    """How far each value may be off, given its first-order bound, and whether a digit is right.

    Values within each other's bounds are one cluster, in which first order means nothing. The true
    ones lie about as far from each of them as the others do, and by Bauer and Fike's theorem no
    further than the sum of their bounds. `conditions` assign the blame.
    """
    distances, index = xp.abs(values - values[:, None]), xp.arange(len(values), dtype=xp.int32)
    reach = xp.minimum(bounds, bounds[:, None])
    # A copy that happens to be exact still belongs to the others.
    reach = xp.maximum(reach, xp.minimum(xp.maximum(bounds, bounds[:, None]), eps**0.5 * norm / 2))
    linked = (distances <= _LINKED * reach) | (index == index[:, None])

    def spread(state: tuple[Array, Array]) -> tuple[Array, Array]:
        (labels,) = reduce_columns(
            maxima=[xp.where(linked, state[0][:, None], 0).astype(eps.dtype)], joint=True
        )
        labels = labels.astype(xp.int32)
        return labels[labels], ~everywhere(labels == state[0])

    labels, _ = repeat(lambda state: state[1], spread, (index, xp.bool_(True)))
    members = xp.ones_like(bounds), bounds, values.real, values.imag
    together = labels == labels[:, None]
    copies, summed, real, imaginary, extent = reduce_columns(
        [xp.where(together, x[:, None], 0) for x in members],
        [xp.where(together, distances, 0)],
        joint=True,
    )
    is_alone = copies == 1
    extent += xp.minimum(bounds, ILL_CONDITIONED * eps * norm)
    errors = xp.where(is_alone, bounds, xp.minimum(extent, 2 * summed)) + eps * xp.abs(values)
    # Zero has no digits. A double one that is defective comes out near √eps.
    is_zero = (errors <= 4 * eps**0.5 * norm) & (~is_alone | (conditions < ILL_CONDITIONED))
    # A longer Jordan block at zero shows itself by the mean of its ring.
    is_zero |= (
        ~is_alone & (copies <= _LINKED) & (xp.hypot(real, imaginary) <= MAX_FLOOR * eps * norm)
    )
    return errors, (errors <= xp.abs(values) / 10) | is_zero
