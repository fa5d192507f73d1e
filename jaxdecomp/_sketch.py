"""A randomized SVD with a fixed number of power steps (Halko, Martinsson and Tropp, 2011).

It has not converged, so it is not a `Solver`: its derivative is that of the steps themselves.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._failure import Info, make_info
from jaxdecomp._jax.rules import deferred, vanishing
from jaxdecomp._kernels.products import adjoint, column_norms, inner, matmul
from jaxdecomp._kernels.random import fill_block, fold
from jaxdecomp._kernels.span import span
from jaxdecomp._operators.dense import Dense
from jaxdecomp._problems.singular import Singular
from jaxdecomp._rounding import MAX_FLOOR
from jaxdecomp._solvers.direct import Direct
from jaxdecomp._solvers.outside import solve_outside
from jaxdecomp._subspace.subspace import Subspace


def sketch(problem: Singular, width: int, steps: int) -> tuple[Subspace, Info]:
    """The SVD of Q Qᴴ A, for a basis Q of (A Aᴴ)^steps A Ω."""
    tall, survey, settings = problem.source.prepared(), problem.survey, problem.settings
    rows, columns = tall.shape
    guess = jnp.zeros((columns, 0), tall.dtype) if problem.start is None else problem.start

    def power_step(blocks: tuple[Array, Array], step: Array) -> tuple[tuple[Array, Array], None]:
        seed = fold(settings.seed(5), step)
        basis = span(tall.matmul(span(blocks[1], fold(seed, 0))), fold(seed, 1))
        return (basis, tall.rmatmul(basis)), None

    blocks = (jnp.zeros((rows, width), tall.dtype), fill_block(guess, width, settings.seed(4)))
    (basis, projected), _ = lax.scan(power_step, blocks, jnp.arange(steps + 1))

    # The small problem is Aᴴ Q. Its entries are rounded sums, so its errors are those of A.
    unit = survey._replace(scale=jnp.ones_like(survey.scale))
    small = Singular.pose(Dense(projected), problem.target, settings, None, True, survey=unit)
    pairs = deferred(Direct().solve, small)
    vectors = pairs.vectors[1], matmul(lax.stop_gradient(basis), pairs.vectors[0])
    rounding = problem.refined(problem.flat_rounding(), pairs.values, vectors, pairs.values)
    pairs = pairs._replace(errors=problem.errors(rounding, pairs.values, vectors))
    found = small.subspace(pairs, partial(solve_outside, None))

    # Aᴴ u − σ v is zero by construction.
    residual = problem.operator.matmul(vectors[0]) - vectors[1] * pairs.values.astype(tall.dtype)
    tolerances = problem.tolerances(pairs.values, jnp.inf)
    excess = rounding.excess((0 * vectors[0], residual), vectors, tolerances, MAX_FLOOR)
    matvecs = jnp.int32(survey.matvecs + 2 * width * (steps + 1) + problem.k)
    residuals = column_norms(residual) * survey.scale
    info = make_info(survey.status, jnp.all(excess <= 1), residuals, matvecs)
    right, left, core = found.bases[1], matmul(basis, found.bases[0]), adjoint(found.core)
    spill = None
    if rows > columns == problem.k:
        image = tall.matmul(right)
        core += vanishing(inner(left, image) - core)
        spill = vanishing(image - matmul(left, core))
    subspace = Subspace((right, left), core, found.resolution, survey.scale, spill)
    return problem.in_own_terms(subspace), info
