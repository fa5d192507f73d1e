"""The solve for the derivative of the pairs nearest a shift."""

import dataclasses
from typing import Any

from jax import Array

from jaxdecomp._backend import (
    in_groups,
    xp,
)
from jaxdecomp._linalg.products import (
    largest,
)
from jaxdecomp._linalg.scaling import epsilon
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.records import Pairs
from jaxdecomp._solvers.deflated import least_norm, solve_tolerance, tie_widths
from jaxdecomp._solvers.factored import with_factors
from jaxdecomp._solvers.plan import Plan
from jaxdecomp._solvers.shift_invert import NUDGE, inverse_at
from jaxdecomp._status import Status

_GROUP = 8  # systems that are solved together


def solve_near(plan: Plan, problem: Any, pairs: Pairs, rhs: Array) -> tuple[Array, Array]:
    """A `DeflatedSolve`. Outside the kept vectors, (λB − A) x = b is

        (I − (λ − σ) C) x = −(A − σB)⁻¹ b,

    which is definite in B's inner product, since every other value is further from σ than λ is.
    """

    def solve(problem: Hermitian, pairs: Pairs, rhs: Array) -> Array:
        problem, (kept,), sigma = problem.prepared(), pairs.vectors, problem.sigma
        nudge = 2 * NUDGE * epsilon(rhs.dtype) * problem.system_sizes(pairs)
        widths = tie_widths(problem, pairs) + nudge
        assert sigma is not None
        if problem.inverse is None:  # C is singular if a value at σ was dropped, so step aside
            step = epsilon(sigma.dtype) ** (1 / 3) * largest(problem.system_sizes(pairs))
            is_at_sigma = xp.abs(pairs.next_value - sigma) < 4 * largest(widths)
            sigma = xp.where(is_at_sigma, sigma - xp.maximum(step, 32 * largest(widths)), sigma)
        inverse = inverse_at(problem, pairs.rounding, sigma, plan.factors == "sparse")
        deflated = inverse.outside(kept, problem.weighted(kept)).matmul
        flat = widths / xp.fmax(xp.abs(pairs.next_value - sigma), 8 * widths)

        def of_columns(rhs: Array, offsets: Array, flat: Array) -> Array:
            def term(block: Array) -> Array:
                return deflated(problem.weighted(block)) * offsets

            rhs, tol = -deflated(rhs), solve_tolerance(problem)
            x, tied_part = least_norm(lambda x: x - term(x), rhs, flat, tol, None, problem.weighted)
            # That inner product is blind to the null space of B, which one plain step settles.
            return rhs - tied_part + term(x) if problem.has_mass else x

        # The nearest values take far fewer steps than the last.
        rhs = rhs * problem.system_sizes(pairs)
        return in_groups(_GROUP, of_columns, rhs, pairs.values - sigma, flat)

    problem = dataclasses.replace(
        problem, validation=problem.validation.refusing(~pairs.converged, Status.NOT_CONVERGED)
    )
    return with_factors(plan, solve, xp.full_like(rhs, xp.nan), problem, pairs, rhs), 0 * rhs
