"""A randomized SVD with a fixed number of power steps (Halko, Martinsson and Tropp, 2011).

It has not converged, so its derivative is that of the steps themselves.
"""

from functools import partial

from jax import Array

from jaxdecomp._backend import constant, loop, xp
from jaxdecomp._failure import Info, make_info
from jaxdecomp._jax.rules import Along, deferred, known_inverse, with_tangent
from jaxdecomp._jax.vanishing import vanishing
from jaxdecomp._linalg.orthonormal import orthonormalize
from jaxdecomp._linalg.products import adjoint, inner, matmul, project_out
from jaxdecomp._linalg.random import fill_block, fold
from jaxdecomp._linalg.scaling import reciprocal
from jaxdecomp._linalg.span import pseudo_inverse, span
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.dense import Dense
from jaxdecomp._problems.records import Target
from jaxdecomp._problems.singular import Singular
from jaxdecomp._rounding import MAX_FLOOR, NULL, Sides
from jaxdecomp._solvers.deflated import solve_deflated
from jaxdecomp._solvers.plan import Plan
from jaxdecomp._solvers.solve import solve
from jaxdecomp._subspace.subspace import Subspace


def _ritz_tangent(along: Along, output: Sides, a: Operator, right: Array, *known: Array) -> Sides:
    """For A W = U R:  dU = (I − U Uᴴ) d(A W) R⁺,  and Aᴴ dU lies outside the span of W.

    R has values down to rounding error. What it divides is as small, if Aᴴ dU is projected so.
    """
    left, _ = output
    inverse = known_inverse(inner(left, a.matmul(right)), known[-1])
    d_left = matmul(project_out(left, along(lambda a, right, *_: a.matmul(right))), inverse)
    return d_left, along(lambda a, *_: a.rmatmul(left)) + project_out(right, a.rmatmul(d_left))


@with_tangent(_ritz_tangent)
def _ritz_basis(a: Operator, right: Array, left: Array, projected: Array, inverse: Array) -> Sides:
    """U and Aᴴ U, as functions of A and of the last block W."""
    return left, projected


def sketch(problem: Singular, width: int, steps: int) -> tuple[Subspace, Info]:
    """The SVD of Q Qᴴ A, for a basis Q of (A Aᴴ)^steps A Ω."""
    tall, validation, settings = problem.source.prepared(), problem.validation, problem.settings
    (rows, columns), k = tall.shape, problem.k
    guess = xp.zeros((columns, 0), tall.dtype) if problem.start is None else problem.start

    def power_step(step: Array, block: Array) -> Array:
        seed = fold(settings.seed(5), step)
        return span(tall.rmatmul(span(tall.matmul(block), fold(seed, 0))), fold(seed, 1))

    block = orthonormalize(fill_block(guess, width, settings.seed(4)), settings.seed(6))
    block = loop(steps, power_step, block)
    fixed, last = constant((tall, block))
    basis = orthonormalize(fixed.matmul(last), settings.seed(7))

    # The small problem is Aᴴ Q. Its entries are rounded sums, so its errors are those of A.
    unit = validation._replace(scale=xp.ones_like(validation.scale))
    pose = partial(Singular.pose, settings=settings, start=None, by_entries=True, validation=unit)
    every = deferred(partial(solve, Plan()), pose(Dense(fixed.rmatmul(basis)), Target(width)))
    values, vectors = every.values, (every.vectors[1], matmul(basis, every.vectors[0]))
    rounding = problem.flat_rounding(values[0])
    rounding = problem.equilibrated(rounding, rounding.is_too_coarse(values[:k])).seeing(
        values, vectors
    )
    errors = problem.errors(values, rounding.sizes(vectors))

    # In the Ritz basis R = S Vᴴ W, so each value divides only its own column.
    resolved, identity = values > NULL * errors, xp.eye(width, dtype=tall.dtype)
    inverse = pseudo_inverse(inner(vectors[0] * resolved, last)) * reciprocal(values, resolved)
    basis, projected = _ritz_basis(problem.source, block, vectors[1], vectors[0] * values, inverse)
    vectors = vectors[0][:, :k], vectors[1][:, :k]
    pairs = every._replace(
        values=values[:k],
        vectors=(identity[:, :k], vectors[0]),
        errors=errors[:k],
        slack=None,
        next_value=xp.pad(values, (0, 1), constant_values=xp.nan)[k],
        dropped=(values[k:], identity[:, k:]),
    )
    found = pose(Dense(projected), problem.target).subspace(pairs, partial(solve_deflated, False))

    # Aᴴ u − σ v is zero by construction.
    residual = problem.operator.matmul(vectors[0]) - vectors[1] * pairs.values.astype(tall.dtype)
    tolerances = problem.tolerances(pairs.values, xp.inf)
    ratios, residuals, _ = rounding.judge(
        (0 * vectors[0], residual), vectors, tolerances, MAX_FLOOR
    )
    matvecs = xp.int32(validation.matvecs + 2 * width * (steps + 1) + problem.k)
    info = make_info(validation.status, xp.all(ratios <= 1), residuals * validation.scale, matvecs)
    right, left, core = found.bases[1], matmul(basis, found.bases[0]), adjoint(found.core)
    spill = None
    if rows > columns == problem.k:
        image = tall.matmul(right)
        core = core + vanishing(inner(left, image) - core)
        spill = vanishing(image - matmul(left, core))
    subspace = Subspace((right, left), core, found.resolution, validation.scale, spill)
    return problem.in_own_terms(subspace), info
