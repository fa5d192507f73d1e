"""X T − P A X = R outside an invariant subspace, for the derivative of `eig`.

In the eigenvectors of T each column has a system of its own. Those vectors may be ill-conditioned,
so the solution is corrected from its true residual.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._backend import repeat, select, when
from jaxdecomp._linalg.bicgstab import bicgstab, step_limit
from jaxdecomp._linalg.general import inverse, solved
from jaxdecomp._linalg.products import adjoint, matmul, project_out
from jaxdecomp._linalg.random import fold, random_block
from jaxdecomp._linalg.scaling import power_of_two
from jaxdecomp._operators.views import widened
from jaxdecomp._problems.base import Pairs
from jaxdecomp._problems.general import General
from jaxdecomp._rounding import CROWDED, MAX_FLOOR
from jaxdecomp._solvers.plan import Plan
from jaxdecomp._subspace.oblique import independent_pairs

_MAX_PASSES = 6
_DOUBTFUL = 1e-3


def solve_sylvester(
    plan: Plan, problem: General, pairs: Pairs, core: Array, rhs: Array, adjoined: bool
) -> Array:
    """With `adjoined`, for Aᴴ and Tᴴ. It is NaN where it fails and has no fallback."""
    basis, norm, eps = pairs.vectors[1], problem.norm(pairs), problem.flat_rounding().eps
    operator, unit = (
        widened(problem.operator.prepared(), rhs.dtype),
        power_of_two(jnp.max(jnp.abs(rhs))),
    )
    core, rhs = adjoint(core) if adjoined else core, rhs / unit
    may_decompose = "dense" in (plan.first, plan.fallback)
    values, turn = independent_pairs(core)
    back, length = inverse(turn), jnp.linalg.norm(rhs)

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
            allowed = problem.settings.tol * length + eps * norm * jnp.linalg.norm(x)
            new = jnp.linalg.norm(residual) / jnp.maximum(allowed, jnp.finfo(eps.dtype).tiny)
            best = select((new < excess) | (passes == 0), (x, residual, new), state[:3])
            return *best, (new > 1) & (new < excess / 2), passes + 1

        start = (
            jnp.zeros_like(rhs),
            rhs,
            0 * length + jnp.inf,
            problem.usable & pairs.converged,
            jnp.int32(0),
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
        tol = jnp.maximum(problem.settings.tol / 2, MAX_FLOOR * eps)
        return bicgstab(lambda x: x * values - outside(x), block, shadow, tol, steps).solution

    def decomposed() -> Array:
        identity = jnp.eye(len(basis), dtype=basis.dtype)
        matrix = problem.operator.entries().astype(basis.dtype)
        along = matmul(basis, adjoint(basis))
        matrix = project_out(
            basis, matmul(adjoint(matrix) if adjoined else matrix, identity - along)
        )

        def of_column(parts: tuple[Array, Array]) -> Array:
            value, b = parts[0], parts[1][:, None]

            def at(shift: Array) -> Array:
                return solved((value + shift) * (identity - along) + norm * along - matrix, b)

            # At a tie across the cut, the mean from both sides has nothing along the tie.
            x, step = at(0 * value), (eps**0.5 * norm).astype(value.dtype)
            gap = jnp.minimum(
                *(jnp.abs(value - x) for x in (pairs.next_value, pairs.next_value.conj()))
            )
            is_tied = (
                gap
                <= 4
                * CROWDED
                * pairs.errors[
                    jnp.argmin(jnp.abs(pairs.values - (value.conj() if adjoined else value)))
                ]
            ) | ~jnp.all(jnp.isfinite(x))
            return when(is_tied, lambda: (at(step) + at(-step)) / 2, x)[:, 0]

        def by_column(block: Array, _: Array) -> Array:
            return lax.map(of_column, (values, block.T)).T

        # A small residual says little of a solution that is this large. One more correction does.
        x = corrected(by_column)[0]
        is_huge = jnp.linalg.norm(x) * eps * norm > _DOUBTFUL * length
        return when(
            is_huge,
            lambda: jnp.where(
                jnp.linalg.norm(correction(by_column, residual_of(x), 0)) < jnp.linalg.norm(x) / 10,
                x,
                jnp.nan,
            ),
            x,
        )

    if plan.first == "dense":
        return decomposed() * unit
    x, excess = corrected(by_products)
    failed = ~(excess <= MAX_FLOOR / 4)
    if not may_decompose:
        return jnp.where(failed, jnp.nan, x) * unit
    with jax.named_scope("fallback"):
        return when(failed & problem.usable & pairs.converged, decomposed, x) * unit
