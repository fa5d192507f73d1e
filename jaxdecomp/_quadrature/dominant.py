"""The eigenvalues that stand out from the bulk, which a trace sums one by one."""

from typing import NamedTuple

from jax import Array

from jaxdecomp._backend import xp
from jaxdecomp._jax.double import in_double
from jaxdecomp._linalg.full import finite, full_eigh
from jaxdecomp._linalg.products import column_squares, from_rows, largest, reduce_columns, totals
from jaxdecomp._linalg.scaling import power_of_two, reciprocal
from jaxdecomp._problems.base import Problem
from jaxdecomp._quadrature.heights import Heights
from jaxdecomp._rounding import NULL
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
    # As at any node, a value that is rounding error reaches f as zero.
    rounding = problem.flat_rounding().eps * largest(xp.abs(values))
    is_null = xp.abs(values + f.shift) <= NULL * rounding
    values, reach = xp.where(is_null, -f.shift, values), xp.where(is_null, 0, rounding)
    steps = 0, residuals, -residuals, reach
    heights, *beside, moved, usual = f(
        xp.stack([*(values + x for x in steps), xp.full_like(values, bulk)])
    )
    rise = xp.maximum(*(xp.abs(x - heights) for x in beside))
    distance, lead = xp.abs(values - bulk), xp.abs(heights - usual)
    taken = (residuals < _LOCKED * distance) & (rise <= _LOCKED * lead) & xp.isfinite(heights)
    terms = rise * residuals * reciprocal(distance), finite(xp.abs(moved - heights))
    unit = power_of_two(largest(xp.where(taken, terms[1], 0)))
    bias, squares = totals(*(xp.where(taken, x, 0) for x in (terms[0], (terms[1] / unit) ** 2)))
    bias += unit * xp.sqrt(squares) / 2
    rows = from_rows(krylov.basis, xp.where(taken, turns, 0)).T
    return Dominant(xp.where(taken, values, bulk), rows, taken, bias)
