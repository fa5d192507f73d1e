"""A v = λ B v for arrays, as the ordinary problem of Wᴴ A W, where Wᴴ B W = I.

Where B is ill-conditioned that loses digits, so the answer is checked on A and B themselves.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxdecomp._jax.pytree import pytree
from jaxdecomp._kernels.full import inverse_cholesky
from jaxdecomp._kernels.orthonormal import orthonormal_in
from jaxdecomp._kernels.products import hermitian_part, inner, matmul
from jaxdecomp._operators.base import Normal, Operator
from jaxdecomp._operators.dense import Dense
from jaxdecomp._problems.base import Pairs, Problem
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.pencil import Pencil
from jaxdecomp._rounding import Sides, direct_floor
from jaxdecomp._solvers.base import Solver
from jaxdecomp._solvers.direct import Direct
from jaxdecomp._solvers.polish import polish, quotients


def _whitener(problem: Problem) -> Array:
    assert isinstance(problem, Pencil)
    known = problem.whitener
    return inverse_cholesky(problem.mass.entries()) if known is None else known


def _projected(matrix: Array, basis: Array) -> Array:
    return hermitian_part(inner(basis, matmul(matrix, basis)))


@dataclasses.dataclass(frozen=True)
class Reduced(Direct):
    """All pairs. A polish takes their own vectors for W, which rounds each pair at its own size."""

    def _decompose(self, problem: Problem, matrix: Array) -> tuple[Array, Sides]:
        whitener = _whitener(problem)
        values, (vectors,) = super()._decompose(problem, _projected(matrix, whitener))
        return values, (matmul(whitener, vectors),)

    def _polished(self, problem: Problem, matrix: Array, vectors: Sides) -> Sides:
        # The smallest first, so that nothing large is added to a small one.
        basis = vectors[0][:, jnp.argsort(jnp.abs(quotients(matrix, vectors)))]
        basis = orthonormal_in(basis, problem.weighted(basis))
        (turns,) = polish(
            problem, _projected(matrix, basis), (jnp.eye(len(basis), dtype=basis.dtype),)
        )
        return (matmul(basis, turns),)


@pytree
class _Whitened(Normal):
    """Wᴴ A W, where W is the `base`."""

    middle: Operator

    def matmul(self, block: Array) -> Array:
        return self.base.rmatmul(self.middle.matmul(self.base.matmul(block)))

    rmatmul = matmul


@dataclasses.dataclass(frozen=True)
class Whitened(Solver):
    """A few pairs, by an iteration on Wᴴ A W."""

    inner: Solver

    def solve(self, problem: Problem) -> Pairs:
        whitener = _whitener(problem)
        square = _Whitened(Dense(whitener), problem.operator.prepared())
        found = self.inner.solve(Hermitian.derived(square, problem, start=None))
        ritz = problem.ritz(found.values, (matmul(whitener, found.vectors[0]),))
        rounding = problem.refined(problem.flat_rounding(), *ritz[:2], ritz.values)
        tolerances = problem.tolerances(ritz.values, found.rounding.norm)
        excess = problem.excess(rounding, ritz, tolerances, direct_floor(len(whitener)))
        converged = found.converged & jnp.all(excess <= 1)
        return found._replace(
            vectors=ritz.vectors,
            residuals=ritz.residual_norms,
            errors=problem.errors(rounding, *ritz[:2]),
            rounding=rounding,
            converged=converged,
            leading=found.leading & converged,
        )

    @property
    def factors(self) -> bool:
        return True
