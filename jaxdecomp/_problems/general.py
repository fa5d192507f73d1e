"""A v = λ v for any square A. Its `Pairs` hold the eigenvectors, then a basis of their span."""

from collections.abc import Callable
from typing import Any

from jax import Array

from jaxdecomp._backend import constant, repeat, xp
from jaxdecomp._jax.pytree import pytree
from jaxdecomp._jax.rules import Along, linear_solve, with_tangent
from jaxdecomp._linalg.products import (
    everywhere,
    inner,
    largest,
    matmul,
    project_out,
    reduce_columns,
)
from jaxdecomp._linalg.scaling import epsilon
from jaxdecomp._operators.base import Operator, Scaled
from jaxdecomp._operators.validation import validate_general
from jaxdecomp._operators.views import widened
from jaxdecomp._problems.base import Pairs, Problem, Settings, Target
from jaxdecomp._rounding import MAX_FLOOR, Sides

# From the problem, its pairs, the core, a right-hand side and whether to transpose, to a solution.
Sylvester = Callable[["General", Pairs, Array, Array, bool], Array]

# Two values are unresolved within this many error bounds. Rounding spreads a Jordan block into a
# ring, whose values lie 2π bounds apart.
_LINKED = 8
# A condition number above this is to blame for a value that has no right digit.
ILL_CONDITIONED = 100


@pytree
class General(Problem):
    operator: Scaled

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
        return (
            xp.abs(values)
            if self.target.which == "magnitude"
            else self.side(values.real) * values.real
        )

    def order(self, values: Array, counts: Array) -> Array:
        """By merit. Ties go by nearness to the positive real axis, and then the upper one first."""
        merit, eps = xp.where(counts, self.priority(values), -xp.inf), self.validation.eps
        by_merit = xp.argsort(-merit, stable=True)
        values, merit, counts = values[by_merit], merit[by_merit], counts[by_merit]
        sizes = xp.abs(values)
        spread = xp.minimum(largest(xp.where(counts, xp.abs(values - values[0]), 0)), sizes)
        width = 2 * MAX_FLOOR * eps * spread + 2 * eps * sizes
        group = xp.cumsum(xp.append(False, ~(merit[:-1] - merit[1:] <= width[1:])))
        if self.target.which == "magnitude":
            away = xp.abs(xp.angle(values)) - xp.sign(values.imag) * MAX_FLOOR * eps
        else:
            away = xp.abs(values.imag) - xp.sign(values.imag) * width
        return by_merit[xp.lexsort((away, group))]

    def invariant(self, pairs: Pairs, sylvester: Sylvester) -> tuple[Array, Array]:
        """Q and T with A Q = Q T, as functions of the input. With P = I − Q Qᴴ:

        dQ T − P A dQ = P dA Q, with dQ = P dQ        dT = Qᴴ dA Q + Qᴴ A dQ
        """
        Point = tuple[General, Pairs, Array, Array]

        def times(problem: General, block: Array) -> Array:
            return widened(problem.source, block.dtype).matmul(block)

        # The last term makes the system invertible along the kept vectors too.
        def apply(point: Point, x: Array) -> Array:
            problem, _, basis, core = point
            outside = project_out(basis, x)
            return (
                matmul(outside, core) - project_out(basis, times(problem, outside)) + (x - outside)
            )

        def solver(transposed: bool) -> Callable[[Point, Array], Array]:
            def solve(point: Point, rhs: Array) -> Array:
                problem, pairs, basis, core = point
                rhs = rhs.conj() if transposed else rhs
                outside = project_out(basis, rhs)
                x = sylvester(problem, pairs, core, outside, transposed) + (rhs - outside)
                return x.conj() if transposed else x

            return solve

        def tangent(along: Along, output: Sides, problem: General, pairs: Pairs) -> Sides:
            basis, core = output
            pushed = along(lambda moved, _: times(moved, basis))
            if basis.shape[0] == basis.shape[1]:
                return xp.zeros_like(basis), inner(basis, pushed)
            point = problem, pairs, basis, core
            d_basis = linear_solve(
                apply, solver(False), solver(True), point, project_out(basis, pushed)
            )
            return d_basis, inner(basis, pushed + times(problem, d_basis))

        @with_tangent(tangent)
        def factors(problem: General, pairs: Pairs) -> Sides:
            basis = pairs.vectors[1]
            return basis, inner(basis, problem.images((basis,))[0])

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
            maxima=[xp.where(linked, state[0][:, None], 0).astype(eps.dtype)], seldom=True
        )
        labels = labels.astype(xp.int32)
        return labels[labels], ~everywhere(labels == state[0])

    labels, _ = repeat(lambda state: state[1], spread, (index, xp.bool_(True)))
    members = xp.ones_like(bounds), bounds, values.real, values.imag
    together = labels == labels[:, None]
    copies, summed, real, imaginary, extent = reduce_columns(
        [xp.where(together, x[:, None], 0) for x in members],
        [xp.where(together, distances, 0)],
        seldom=True,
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
