"""The eigenvalues that stand out from the bulk, which a trace sums one by one."""

from typing import NamedTuple

from jax import Array

from jaxdecomp._backend import xp
from jaxdecomp._jax.double import in_double
from jaxdecomp._linalg.full import full_eigh
from jaxdecomp._linalg.products import column_squares, from_rows, largest, reduce_columns, totals
from jaxdecomp._linalg.scaling import reciprocal
from jaxdecomp._problems.base import Problem
from jaxdecomp._quadrature.heights import Heights
from jaxdecomp._solvers.lanczos import krylov_space, residual_norms

# A pair is taken out if its residual is this share of its distance from the bulk, both in value and
# in height. The bias is the square of that.
_LOCKED = 3e-3


class Dominant(NamedTuple):
    values: Array
    rows: Array  # the vectors; those that are not taken out are zero
    taken: Array
    bias: Array


def dominant_pairs(problem: Problem, f: Heights, block: int, size: int) -> Dominant:
    """The pairs that converge in one block Krylov space of this `size`."""
    krylov = krylov_space(problem, block, size)
    values, turns = in_double(full_eigh, krylov.hermitian)
    residuals = residual_norms(krylov.remainder, turns[-block:])
    # The start vectors are random, so their weights on the values show where the bulk is.
    (mass,) = reduce_columns([xp.tri(size, dtype=bool).T * column_squares(turns[:block])[:, None]])
    bulk = largest(xp.where(mass >= block / 2, values, -xp.inf))
    points = values, values + residuals, values - residuals, xp.full_like(values, bulk)
    heights, *beside, usual = f(xp.stack(points))
    rise = xp.maximum(*(xp.abs(x - heights) for x in beside))
    distance, lead = xp.abs(values - bulk), xp.abs(heights - usual)
    taken = (residuals < _LOCKED * distance) & (rise <= _LOCKED * lead) & xp.isfinite(heights)
    (bias,) = totals(xp.where(taken, rise * residuals * reciprocal(distance), 0))
    rows = from_rows(krylov.basis, xp.where(taken, turns, 0)).T
    return Dominant(xp.where(taken, values, bulk), rows, taken, bias)
