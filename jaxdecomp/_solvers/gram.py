"""Singular triplets of a tall operator from the eigenpairs of Aᴴ A.

That needs no basis on the long side, and forming Aᴴ A is the fastest way to read a very tall
array. But it squares the condition number, so the answer is checked on A itself.
"""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.control import when
from jaxdecomp._kernels.full import full_eigh
from jaxdecomp._kernels.products import (
    adjoint,
    column_norms,
    inner,
    matmul,
    real_diagonal,
    tensor_gram,
    uses_tensor_cores,
)
from jaxdecomp._kernels.scaling import reciprocal, root
from jaxdecomp._operators.base import Normal
from jaxdecomp._operators.dense import Dense
from jaxdecomp._problems.base import Pairs, Problem
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.singular import Singular
from jaxdecomp._rounding import FLOOR, MAX_FLOOR, ONE_CHECK_FLOOR, RESOLVED, Rounding, direct_floor
from jaxdecomp._solvers.base import Solver

# Values this many times below the largest take a second pass, if the first falls short.
_SECOND_PASS = 16


class _Triplets(NamedTuple):
    """Values and V, with the overlaps of the columns of A V / S, which are nearly U."""

    values: Array
    right: Array
    overlap: Array

    @property
    def lean(self) -> Array:
        """The small L for which A V / S = U (I + L) with an orthonormal U, to first order.

        The columns overlap by L + Lᴴ, which is the error of Aᴴ A over σᵢ σⱼ. Of two, the one with
        the smaller value gives way, since that adds least to the residuals.
        """
        identity, squares = (
            jnp.eye(len(self.values), dtype=self.overlap.dtype),
            self.values[:, None] ** 2,
        )
        return (self.overlap - identity) * (squares * reciprocal(squares + squares.T))

    def again(self) -> tuple["_Triplets", Array]:
        """With the small triplets found again, and the matrix from the old A V / S to the new.

        Their own Gram matrix is right entry by entry, and is decomposed at its own scale.
        """
        k, unit = len(self.values), self.values[0] / _SECOND_PASS
        small, old = self.values < unit, (self.values / unit).astype(self.right.dtype)[:, None]
        in_place = jnp.diag(jnp.linspace(3, 2, k, dtype=unit.dtype))  # the others stay as they are
        _, turn = full_eigh(jnp.where(small & small[:, None], self.overlap * old * old.T, in_place))
        mix = old * turn
        overlap = inner(mix, matmul(self.overlap, mix))
        values = lax.cummin(root(real_diagonal(overlap)))  # the columns' lengths, over `unit`
        shrink = reciprocal(values).astype(turn.dtype)
        overlap *= shrink * shrink[:, None]
        return _Triplets(unit * values, matmul(self.right, turn), overlap), mix * shrink


@dataclasses.dataclass(frozen=True)
class ViaGram(Solver):
    inner: Solver  # for the eigenpairs of Aᴴ A
    formed: bool = True  # give it Aᴴ A as an array, instead of two products per step
    stored: bool = False  # hand that array to the derivative
    recheck: bool = True  # read A for the check, even where a bound on the rounding would do

    def solve(self, problem: Problem) -> Pairs:
        assert isinstance(problem, Singular)
        operator, gram = problem.operator, None
        # Tensor cores may truncate their sums, so what comes of them is always checked on A.
        on_tensor_cores = self.formed and uses_tensor_cores(operator.shape, operator.dtype)
        if on_tensor_cores:
            gram = tensor_gram(operator.entries())
        elif self.formed or self.stored:
            gram = operator.base.gram(operator.factor, operator.flipped)
        square = Dense(gram) if self.formed and gram is not None else Normal(operator.prepared())
        squared = self.inner.solve(Hermitian.derived(square, problem, problem.start))
        values, (right,), coarse = root(squared.values), squared.vectors, squared.rounding

        # A dropped direction counts too: its value may be wanted, and only rounded down.
        sizes = coarse.sizes(squared.vectors)
        blurred = RESOLVED * coarse.eps * jnp.maximum(sizes, coarse.size_outside(right))
        leading = squared.converged & (squared.values > blurred)
        # The columns of A are graded as Aᴴ A is.
        weights = (coarse.weights[0], problem.flat_rounding().weights[1])
        rounding = coarse._replace(
            weights=weights, level=root(coarse.level), norm=root(coarse.norm)
        )

        bound = (squared.residuals + squared.errors) * reciprocal(values)
        settled = leading & (bound <= problem.tolerances(values, jnp.inf))
        checked = partial(_checked, problem, rounding, values, right, leading)
        found, left, residuals, met = checked()
        is_whole = problem.k == len(right)
        if not (self.recheck or is_whole or on_tensor_cores):  # U is then computed only on demand
            unsettled = jnp.all(leading) & ~jnp.all(settled)
            residuals, met = when(unsettled, lambda: checked()[2:], (bound, settled))

        # With all triplets, none can be out of place without A showing it.
        converged = jnp.all(met & (leading | is_whole))
        errors = residuals + rounding.errors(found.values, root(sizes))
        products = jnp.int32(len(right)) if self.formed else 2 * squared.matvecs
        return Pairs(
            found.values,
            (found.right, left),
            residuals,
            errors=jnp.where(
                leading, jnp.minimum(squared.errors * reciprocal(values), errors), errors
            ),
            following=root(squared.following),
            width=values[0] - root(squared.values[0] - squared.width),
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


def _checked(
    problem: Problem, rounding: Rounding, values: Array, right: Array, resolved: Array
) -> tuple[_Triplets, Array, Array, Array]:
    """The triplets, U, the residuals on A, and whether each is small enough."""
    operator, is_whole = problem.operator, problem.k == len(right)
    rough = operator.matmul(right * reciprocal(values).astype(right.dtype))
    found, identity = (
        _Triplets(values, right, inner(rough, rough)),
        jnp.eye(problem.k, dtype=right.dtype),
    )
    turn = identity - found.lean
    if not is_whole:
        left = matmul(rough, turn)
        pulled = operator.rmatmul(left) - right * values.astype(right.dtype)
        return found, left, *_judged(problem, rounding, found, ONE_CHECK_FLOOR, pulled)

    def second_pass() -> tuple[_Triplets, Array, Array, Array]:
        (better, mix), floor = found.again(), direct_floor(len(rough))  # it is a direct method
        return (
            better,
            matmul(mix, identity - better.lean),
            *_judged(problem, rounding, better, floor),
        )

    first = found, turn, *_judged(problem, rounding, found, MAX_FLOOR)
    found, turn, residuals, met = when(
        ~jnp.all(first[-1] & resolved) & (values[-1] > 0), second_pass, first
    )
    return found, matmul(rough, turn), residuals, met


def _judged(
    problem: Problem,
    rounding: Rounding,
    found: _Triplets,
    floor: float,
    pulled: Array | None = None,
) -> tuple[Array, Array]:
    """`pulled` is Aᴴ U − V S. With all triplets, it follows from the overlaps."""
    (values, right, _), lean = found, found.lean
    drift = lean * values.astype(lean.dtype)  # A V − U S = U drift
    pulled = matmul(right, adjoint(drift)) if pulled is None else pulled
    pushed = column_norms(drift)[None]
    # The rows of the long side all have one weight, so one row of norms stands for them.
    even = rounding._replace(weights=(rounding.weights[0], rounding.weights[1][:1]))
    excess = even.excess(
        (pulled, pushed),
        (right, jnp.ones_like(pushed)),
        problem.tolerances(values, jnp.inf),
        jnp.where(rounding.is_too_coarse(values), 0, floor),
    )
    orthonormal = (column_norms(lean) ** 2 <= FLOOR * rounding.eps) & (values > 0)
    return jnp.maximum(column_norms(pulled), pushed[0]), (excess <= 1) & orthonormal
