"""Singular triplets of a tall operator from the eigenpairs of Aᴴ A.

That needs no basis on the long side, and forming Aᴴ A is the fastest way to read a very tall
array. But it squares the condition number, so the answer is checked on A itself.
"""

import dataclasses
from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxdecomp._jax.control import when
from jaxdecomp._kernels.products import adjoint, column_norms, inner, matmul
from jaxdecomp._kernels.scaling import reciprocal, root
from jaxdecomp._operators.base import Normal, Operator
from jaxdecomp._operators.dense import Dense
from jaxdecomp._problems.base import Pairs, Problem
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.singular import Singular
from jaxdecomp._rounding import FLOOR, MAX_FLOOR, ONE_CHECK_FLOOR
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
        is_whole = problem.k == len(right)
        # With every triplet it stands in for the direct solver, whose floor is higher still.
        floor = jnp.where(
            rounding.is_too_coarse(values), 0, MAX_FLOOR if is_whole else ONE_CHECK_FLOOR
        )

        def check(left: Array, lean: Array) -> tuple[Array, Array]:
            drift = lean * values.astype(lean.dtype)  # A V − U S = U drift
            if is_whole:
                residual = matmul(right, adjoint(drift))
            else:
                residual = operator.rmatmul(left) - right * values.astype(right.dtype)
            residuals = residual, column_norms(drift)[None]
            # The rows of the long side all have one weight, so one row of norms stands for them.
            even = rounding._replace(weights=(weights[0], weights[1][:1]))
            excess = even.excess(residuals, (right, jnp.ones_like(residuals[1])), tolerances, floor)
            orthonormal = column_norms(lean) ** 2 <= FLOOR * rounding.eps
            return jnp.maximum(column_norms(residual), residuals[1][0]), (excess <= 1) & orthonormal

        left_vectors = partial(_left_vectors, operator, values, right)
        left, lean = left_vectors()
        if self.recheck:
            residuals, met = check(left, lean)
        else:  # U is then computed only for a derivative, or where a bound does not settle it
            bound = (squared.residuals + squared.errors) * inverse
            met = bound <= tolerances
            unsettled = jnp.all(leading) & ~jnp.all(met)
            residuals, met = when(unsettled, lambda: check(*left_vectors()), (bound, met))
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


def _left_vectors(operator: Operator, values: Array, right: Array) -> tuple[Array, Array]:
    """An orthonormal U, and the small L for which A V / S = U (I + L), to first order.

    The columns of A V / S overlap by L + Lᴴ, which is the error of Aᴴ A over σᵢ σⱼ. Of two, the one
    with the smaller value gives way, since that adds least to the residuals.
    """
    rough = operator.matmul(right * reciprocal(values).astype(right.dtype))
    identity, squares = jnp.eye(len(values), dtype=right.dtype), values[:, None] ** 2
    lean = (inner(rough, rough) - identity) * (squares * reciprocal(squares + squares.T))
    return matmul(rough, identity - lean), lean


def _eigenproblem(problem: Problem, square: Operator) -> Hermitian:
    settings = problem.settings._replace(tol=_TOL_SHARE * problem.settings.tol)
    return Hermitian(
        square, square, problem.shift, problem.survey, settings, problem.start, problem.target
    )
