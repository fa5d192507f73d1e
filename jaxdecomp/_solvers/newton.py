"""The smallest singular triplets from products, as accurate as A and not Aᴴ A allows.

An iteration on Aᴴ A finds their span, with a few more for safety. Within it, the triplets come from
A itself. Newton's method, whose equations are those of the derivative, then mends the span.
"""

import dataclasses
from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxdecomp._jax.control import repeat, select
from jaxdecomp._kernels.orthonormal import orthonormalize
from jaxdecomp._kernels.products import column_norms, inner, matmul, project_out
from jaxdecomp._kernels.random import fold, random_block
from jaxdecomp._kernels.scaling import root
from jaxdecomp._operators.base import Normal
from jaxdecomp._problems.base import Pairs, Problem, Ritz
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.least import Least
from jaxdecomp._rounding import MAX_FLOOR, RESOLVED, Rounding, Sides
from jaxdecomp._solvers.base import Solver
from jaxdecomp._solvers.outside import solve_outside

GUARDS = 4
_MAX_STEPS = 8
_SOLVE_TOL = 1e-3
_FLOOR = MAX_FLOOR / 4


@dataclasses.dataclass(frozen=True)
class Newton(Solver):
    inner: Solver  # for the k + GUARDS smallest eigenpairs of Aᴴ A

    def solve(self, problem: Problem) -> Pairs:
        assert isinstance(problem, Least)
        k, operator, seed = problem.k, problem.operator.prepared(), problem.settings.seed(7)
        settings = problem.settings._replace(tol=jnp.full_like(problem.settings.tol, _SOLVE_TOL))
        wider = dataclasses.replace(
            problem, operator=operator, target=problem.target._replace(k=k + GUARDS)
        )
        squared = self.inner.solve(Hermitian.derived(Normal(operator), wider, start=None))

        def within(vectors: Sides, rounding: Rounding) -> tuple[Pairs, Sides]:
            """The triplets of these spans, and their residuals."""
            # The largest go first, since their left vectors are the most accurate.
            vectors = tuple(orthonormalize(x[:, ::-1], seed) for x in vectors)
            images = wider.images(vectors)
            values, turns = wider.decompose(inner(vectors[1], images[1]))
            ritz = Ritz(
                values, tuple(map(matmul, vectors, turns)), tuple(map(matmul, images, turns[::-1]))
            )
            ritz = ritz.take(slice(None, None, -1))
            rounding = wider.refined(rounding, *ritz[:2], ritz.values[:k])
            excess = wider.excess(rounding, ritz, problem.tolerances(ritz.values, jnp.inf), _FLOOR)
            pairs = squared._replace(
                values=ritz.values,
                vectors=ritz.vectors,
                residuals=ritz.residual_norms,
                errors=wider.errors(rounding, *ritz[:2]),
                following=root(squared.following),
                rounding=rounding,
                converged=jnp.all(excess[:k] <= 1),
                dropped=None,
            )
            return pairs, ritz.residuals

        def step(state: tuple[Pairs, Sides, Array]) -> tuple[Pairs, Sides, Array]:
            pairs, residuals, steps = state
            # Over a tiny value, the rounding error in A v − σ u would throw u about.
            matters = column_norms(residuals[1]) > _FLOOR / 3 * pairs.errors
            residuals = residuals[0], jnp.where(matters, residuals[1], 0)
            rough = dataclasses.replace(wider, settings=settings)
            moves = rough.solve_beside(
                pairs, partial(solve_outside, None), *map(project_out, pairs.vectors, residuals)
            )
            moved = (
                x + jnp.where(jnp.isfinite(dx), dx, 0)
                for x, dx in zip(pairs.vectors, moves, strict=True)
            )
            return *select(
                pairs.converged, state[:2], within(tuple(moved), pairs.rounding)
            ), steps + 1

        norm, images = root(squared.rounding.norm), operator.matmul(squared.vectors[0])
        # A null vector's partner lies outside the range of A, which its image may never leave.
        images += (
            squared.rounding.eps
            * norm
            * random_block(fold(seed, 0), (len(images), k + GUARDS), images.dtype)
        )
        first = within(
            (squared.vectors[0], images),
            wider.flat_rounding()._replace(level=norm, norm=norm),
        )
        unfinished = lambda s: squared.converged & ~s[0].converged & (s[2] < _MAX_STEPS)  # noqa: E731
        pairs = repeat(unfinished, step, (*first, jnp.int32(0)))[0]
        # A value that Aᴴ A cannot tell from zero may be missing, unless the span reaches further.
        complete = squared.values[-1] > RESOLVED * squared.errors[-1]
        complete |= pairs.values[k - 1] <= _FLOOR * pairs.errors[k - 1]
        converged = squared.converged & complete & pairs.converged
        return pairs._replace(
            values=pairs.values[:k],
            vectors=tuple(x[:, :k] for x in pairs.vectors),
            residuals=pairs.residuals[:k],
            errors=pairs.errors[:k],
            following=pairs.values[k],
            converged=converged,
            leading=jnp.full(k, converged),
            matvecs=2 * squared.matvecs,
        )
