"""A trace as the mean of zᴴ A z over random signs z (Hutchinson, 1989), with its error."""

import scipy.special
from jax import Array

from jaxdecomp._backend import constant, loop, xp
from jaxdecomp._linalg.orthonormal import orthonormalize
from jaxdecomp._linalg.products import (
    column_squares,
    column_sums,
    project_out,
    totals,
)
from jaxdecomp._linalg.random import random_signs
from jaxdecomp._linalg.scaling import epsilon, reciprocal, scaled_lengths
from jaxdecomp._operators.base import Operator
from jaxdecomp._problems.records import Settings

# So many dominant directions are summed exactly.
_LINEAR_RANK = 16


def scaled_norm(x: Array) -> Array:
    return scaled_lengths(x[:, None])[0]


def pooled(means: Array, shares: Array) -> tuple[Array, Array]:
    """The mean of the probes' Rayleigh quotients, and its standard error.

    That is widened by Student's factor, so that two of them cover 95% with few probes too.
    """
    count, mean = len(means), xp.sum(shares * means)
    factor = float(scipy.special.stdtrit(count - 1, 0.977) / 2 * (count / (count - 1)) ** 0.5)
    return mean, factor * scaled_norm(shares * (means - mean))


def shares_of(probes: Array) -> Array:
    squares = column_squares(probes)
    return squares * reciprocal(totals(squares)[0])


def linear_trace(a: Operator, settings: Settings, count: int) -> tuple[Array, Array]:
    """The trace of any square A, and its error. Whatever the basis Q is, it has no bias:

    tr A = tr Qᴴ A Q + E zᴴ P A P z, with P = I − Q Qᴴ
    """
    n, fixed = a.shape[0], constant(a)
    signs = random_signs(settings.seed(9), (n, count + _LINEAR_RANK), a.dtype)
    probes, basis = xp.split(signs, [count], axis=1)
    basis = loop(2, lambda _, x: orthonormalize(fixed.matmul(x), settings.seed(4)), basis)
    block = xp.hstack([basis, project_out(basis, probes)])
    sums = column_sums(block.conj() * a.matmul(block))
    exact, means = xp.split(sums / column_squares(block), [_LINEAR_RANK])
    mean, error = pooled(constant(means), shares := shares_of(block[:, _LINEAR_RANK:]))
    rest = n - _LINEAR_RANK
    rounding = 2 * epsilon(a.dtype) * (xp.sum(xp.abs(exact)) + rest * xp.abs(mean))
    return xp.sum(exact) + rest * xp.sum(shares * means), constant(rest * error + rounding)
