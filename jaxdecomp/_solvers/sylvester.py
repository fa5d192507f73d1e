"""X T − P A X = R outside an invariant subspace, for the derivative of `eig`.

In the eigenvectors of T each column has a system of its own. Those vectors may be ill-conditioned,
so the solution is corrected from its true residual.
"""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
from jax import Array

from jaxdecomp._backend import mapped, repeat, select, when, xp
from jaxdecomp._linalg.bicgstab import bicgstab, step_limit
from jaxdecomp._linalg.general import inverse, solved
from jaxdecomp._linalg.products import adjoint, column_lengths, inner, largest, matmul, project_out
from jaxdecomp._linalg.random import fold, random_block
from jaxdecomp._linalg.scaling import power_of_two
from jaxdecomp._operators.views import widened
from jaxdecomp._problems.general import General
from jaxdecomp._problems.records import Pairs
from jaxdecomp._problems.transformed import Transformed
from jaxdecomp._rounding import CROWDED, MAX_FLOOR, Sides
from jaxdecomp._solvers.factored import with_factors
from jaxdecomp._solvers.plan import Plan
from jaxdecomp._status import Status
from jaxdecomp._subspace.oblique import independent_pairs

_MAX_PASSES = 6
_DOUBTFUL = 1e-3


def solve_bordered(
    plan: Plan, problem: General, pairs: Pairs, core: Array, rhs: Sides, adjoined: bool
) -> Sides:
    """The `Sylvester` solve of `General.invariant`."""
    if plan.factors is None:
        return _bordered(plan, problem, pairs, core, rhs, adjoined)
    problem = dataclasses.replace(
        problem, validation=problem.validation.refusing(~pairs.converged, Status.NOT_CONVERGED)
    )
    failed = tuple(xp.full_like(x, xp.nan) for x in rhs)
    return with_factors(plan, partial(_by_transform, plan, adjoined), failed, problem, pairs, rhs)


def _by_transform(plan: Plan, adjoined: bool, pencil: General, pairs: Pairs, rhs: Sides) -> Sides:
    """With F = (A − pB)⁻¹ and C Q = Q Θ, the system is that of C, for −F R Θ and dΘ = −Θ dT Θ.

    With no shift, F = B⁻¹, and it is that of C for F R.
    """
    problem, basis = Transformed.of(pencil, plan.factors == "sparse"), pairs.vectors[1]
    core, solver = inner(basis, problem.images((basis,))[0]), widened(problem.solver, basis.dtype)
    turn = xp.eye(len(core), dtype=core.dtype)
    if problem.sigma is not None:
        values, following = (
            problem.at_offsets(x - problem.sigma) for x in (pairs.values, pairs.next_value)
        )
        turn, errors = -core, pairs.errors * xp.abs(values) ** 2
        pairs = pairs._replace(values=values, next_value=following, errors=errors)
    norm = largest(column_lengths(core))
    if problem.sigma is None:
        norm = xp.maximum(norm, problem.norms[0] / problem.norms[1])
    pairs, turn = (
        pairs._replace(rounding=problem.flat_rounding(norm)),
        adjoint(turn) if adjoined else turn,
    )

    def untransformed(change: Array) -> Array:
        back = inverse(turn)
        return change if problem.sigma is None else -matmul(back, matmul(change, back))

    if adjoined:
        x, y = _bordered(plan, problem, pairs, core, (rhs[0], untransformed(rhs[1])), True)
        return matmul(solver.rmatmul(x), turn), y
    x, y = _bordered(
        plan, problem, pairs, core, (matmul(solver.matmul(rhs[0]), turn), rhs[1]), False
    )
    return x, untransformed(y)


def _bordered(
    plan: Plan, problem: General, pairs: Pairs, core: Array, rhs: Sides, adjoined: bool
) -> Sides:
    """X and Y with X T − A X + Q Y = R and Qᴴ X = S. With `adjoined`, for Aᴴ and Tᴴ."""
    problem, basis = problem.prepared(), pairs.vectors[1]
    operator, x = widened(problem.operator, basis.dtype), matmul(basis, rhs[1])
    product = operator.rmatmul if adjoined else operator.matmul
    if basis.shape[0] > basis.shape[1]:
        outside = project_out(basis, rhs[0] + product(x) if adjoined else rhs[0])
        x = x + _sylvester(plan, problem, pairs, core, outside, adjoined)
    return x, inner(basis, rhs[0] + product(x) - matmul(x, adjoint(core) if adjoined else core))


def _sylvester(
    plan: Plan, problem: General, pairs: Pairs, core: Array, rhs: Array, adjoined: bool
) -> Array:
    """With `adjoined`, for Aᴴ and Tᴴ. It is NaN where it fails and has no fallback."""
    basis, norm, eps = pairs.vectors[1], problem.norm(pairs), problem.flat_rounding().eps
    operator, unit = (
        widened(problem.operator, rhs.dtype),
        power_of_two(xp.max(xp.abs(rhs))),
    )
    core, rhs = adjoint(core) if adjoined else core, rhs / unit
    may_decompose = "dense" in (plan.first, plan.fallback)
    values, turn = independent_pairs(core)
    back, length = inverse(turn), xp.linalg.norm(rhs)

    def outside(block: Array) -> Array:
        return project_out(basis, operator.rmatmul(block) if adjoined else operator.matmul(block))

    def residual_of(x: Array) -> Array:
        return project_out(basis, rhs - matmul(x, core) + outside(x))

    def correction(by_column: Callable[..., Array], residual: Array, passes: Array | int) -> Array:
        return project_out(basis, matmul(by_column(matmul(residual, turn), passes), back))

    def corrected(by_column: Callable[[Array, Array], Array]) -> tuple[Array, Array]:
        """The solution, and its residual over what that may be."""
        State = tuple[Array, Array, Array, Array, Array]

        def one_pass(state: State) -> State:
            x, residual, excess, _, passes = state
            x = x + correction(by_column, residual, passes)
            residual = residual_of(x)
            allowed = problem.settings.tol * length + eps * norm * xp.linalg.norm(x)
            new = xp.linalg.norm(residual) / xp.maximum(allowed, xp.finfo(eps.dtype).tiny)
            best = select((new < excess) | (passes == 0), (x, residual, new), state[:3])
            return *best, (new > 1) & (new < excess / 2), passes + 1

        start = (
            xp.zeros_like(rhs),
            rhs,
            0 * length + xp.inf,
            problem.usable & pairs.converged,
            xp.int32(0),
        )
        x, _, excess, *_ = repeat(
            lambda state: state[3] & (state[4] < _MAX_PASSES), one_pass, start
        )
        return x, excess

    def by_products(block: Array, passes: Array) -> Array:
        shadow = project_out(
            basis,
            random_block(
                fold(problem.settings.seed(7), passes), (len(block), len(values)), block.dtype
            ),
        )
        steps = 50 + len(block) // 4 if may_decompose else step_limit(len(block))
        tol = xp.maximum(problem.settings.tol / 2, MAX_FLOOR * eps)
        return bicgstab(lambda x: x * values - outside(x), block, shadow, tol, steps).solution

    def decomposed() -> Array:
        identity = xp.eye(len(basis), dtype=basis.dtype)
        matrix = problem.operator.entries().astype(basis.dtype)
        along = matmul(basis, adjoint(basis))
        matrix = project_out(
            basis, matmul(adjoint(matrix) if adjoined else matrix, identity - along)
        )

        def of_column(value: Array, b: Array) -> Array:
            def at(shift: Array) -> Array:
                return solved(
                    (value + shift) * (identity - along) + norm * along - matrix, b[:, None]
                )

            # At a tie across the cut, the mean from both sides has nothing along the tie.
            x, step = at(0 * value), (eps**0.5 * norm).astype(value.dtype)
            gap = xp.minimum(
                *(xp.abs(value - x) for x in (pairs.next_value, pairs.next_value.conj()))
            )
            is_tied = (
                gap
                <= 4
                * CROWDED
                * pairs.errors[
                    xp.argmin(xp.abs(pairs.values - (value.conj() if adjoined else value)))
                ]
            ) | ~xp.all(xp.isfinite(x))
            return when(is_tied, lambda: (at(step) + at(-step)) / 2, x)[:, 0]

        def by_column(block: Array, _: Array) -> Array:
            return mapped(of_column, sequential=True)(values, block.T).T

        # A small residual says little of a solution that is this large. One more correction does.
        x = corrected(by_column)[0]
        is_huge = xp.linalg.norm(x) * eps * norm > _DOUBTFUL * length
        return when(
            is_huge,
            lambda: xp.where(
                xp.linalg.norm(correction(by_column, residual_of(x), 0)) < xp.linalg.norm(x) / 10,
                x,
                xp.nan,
            ),
            x,
        )

    if plan.first == "dense":
        return decomposed() * unit
    x, excess = corrected(by_products)
    failed = ~(excess <= MAX_FLOOR / 4)
    if not may_decompose:
        return xp.where(failed, xp.nan, x) * unit
    with jax.named_scope("fallback"):
        return when(failed & problem.usable & pairs.converged, decomposed, x) * unit
