"""Singular triplets of a tall operator from the eigenpairs of Aᴴ A.

That needs no basis on the long side, and forming Aᴴ A is the fastest way to read a very tall
array. But it squares the condition number, so the answer is checked on A itself.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxdecomp._jax.control import when
from jaxdecomp._kernels.products import column_norms
from jaxdecomp._kernels.scaling import reciprocal, root
from jaxdecomp._operators.base import Normal, Operator
from jaxdecomp._operators.dense import Dense
from jaxdecomp._problems.base import Pairs, Problem
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.singular import Singular
from jaxdecomp._rounding import FLOOR
from jaxdecomp._solvers.base import Solver

# The eigenproblem is solved to this share of `tol`. The rest is left for rounding in the check.
_TOL_SHARE = 0.8
# A value within this many rounding errors of zero may be out of order, whatever its residual.
_RESOLVED = 1000


@dataclasses.dataclass(frozen=True)
class ViaGram(Solver):
    inner: Solver  # for the eigenpairs of Aᴴ A
    formed: bool = True  # give it Aᴴ A as an array, instead of two products per step
    stored: bool = False  # hand that array to the derivative
    in_slabs: bool = False
    recheck: bool = True  # read A for the check, even where a bound on the rounding would do

    def solve(self, problem: Problem) -> Pairs:
        assert isinstance(problem, Singular)
        operator, gram = problem.operator, None
        if self.formed or self.stored:
            gram = operator.base.gram(operator.factor, operator.flipped, self.in_slabs)
        square = Dense(gram) if self.formed and gram is not None else Normal(operator.prepared())
        squared = self.inner.solve(_eigenproblem(problem, square))

        values, (right,) = root(squared.values), squared.vectors
        inverse, coarse = reciprocal(values), squared.rounding
        # A dropped direction counts too: its value may be wanted, and only rounded down.
        sizes = coarse.sizes(squared.vectors)
        blurred = _RESOLVED * coarse.eps * jnp.maximum(sizes, coarse.size_outside(right))
        leading = squared.converged & (squared.values > blurred)
        # The columns of A are graded as Aᴴ A is.
        weights = (coarse.weights[0], problem.flat_rounding().weights[1])
        rounding = coarse._replace(
            weights=weights, level=root(coarse.level), norm=root(coarse.norm)
        )
        tolerances = problem.tolerances(values, jnp.inf)

        def left_vectors() -> Array:
            return operator.matmul(right) * inverse.astype(right.dtype)

        def check(left: Array) -> tuple[Array, Array]:
            residual = operator.rmatmul(left) - right * values.astype(right.dtype)
            excess = rounding.excess((residual,), (right, left), tolerances, FLOOR)
            return column_norms(residual), excess <= 1

        left = left_vectors()
        if self.recheck:
            residuals, met = check(left)
        else:
            bound = (squared.residuals + squared.errors) * inverse
            met = bound <= tolerances
            unsettled = jnp.all(leading) & ~jnp.all(met)
            residuals, met = when(unsettled, lambda: check(left_vectors()), (bound, met))
        converged = jnp.all(leading & met)
        products = jnp.int32(len(right)) if self.formed else 2 * squared.matvecs
        return Pairs(
            values,
            (right, left),
            residuals,
            errors=jnp.minimum(
                squared.errors * inverse, residuals + rounding.errors(values, root(sizes))
            ),
            following=root(squared.following),
            rounding=rounding,
            converged=converged,
            leading=leading,
            matvecs=products + problem.k * (1 + self.recheck),
            cycles=squared.cycles,
            dropped=squared.dropped and (root(squared.dropped[0]), squared.dropped[1]),
            gram=None if gram is None else (gram, converged),
        )

    def without_fallbacks(self) -> Solver:
        return dataclasses.replace(self, inner=self.inner.without_fallbacks())


def _eigenproblem(problem: Problem, square: Operator) -> Hermitian:
    settings = problem.settings._replace(tol=_TOL_SHARE * problem.settings.tol)
    return Hermitian(
        square, square, problem.shift, problem.survey, settings, problem.start, problem.target
    )
