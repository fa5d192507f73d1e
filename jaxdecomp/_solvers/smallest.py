"""The smallest values of a sparse matrix on the host, by a factorisation where that pays.

It comes first if its fill is modest, and otherwise after an iteration that has stalled.
"""

import contextlib
import dataclasses
from typing import Any

import numpy as np
import scipy.sparse

from jaxdecomp._backend import xp
from jaxdecomp._jax.double import in_double
from jaxdecomp._linalg.products import as_double
from jaxdecomp._linalg.scaling import epsilon
from jaxdecomp._operators.factors import MAX_FILL, Fill, SparseFactors
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.least import Least
from jaxdecomp._problems.records import Pairs
from jaxdecomp._solvers.plan import Plan
from jaxdecomp._solvers.shift_invert import inverse_at, pairs_near
from jaxdecomp._solvers.solve import solve

# An iteration has stalled after this many restarts, and so has one that a factorisation helps.
_PATIENCE = 30


def factor_or_iterate(plan: Plan, problem: Hermitian | Least) -> Pairs:
    matrix = _to_factor(problem) if problem.usable else None
    if matrix is None or not (fill := Fill(matrix)).fits:
        return solve(plan, problem)
    settings = problem.settings._replace(max_iter=xp.minimum(problem.settings.max_iter, _PATIENCE))
    brief = dataclasses.replace(problem, settings=settings)
    if not fill.is_modest:
        tried = solve(plan._replace(fallback=None) if plan.fallback == "dense" else plan, brief)
        if tried.converged:
            return tried
    with contextlib.suppress(MemoryError):
        if isinstance(brief, Least):
            found = _preconditioned(brief, matrix)
        else:
            found = in_double(_from_below, brief.compressed())
        if found.converged:
            return found
    return solve(plan, problem)


def _to_factor(problem: Hermitian | Least) -> Any:
    """A matrix with the pattern of A − σB, or Aᴴ A unless long rows would fill that."""
    a = problem.operator.compressed()
    if isinstance(problem, Least):
        is_sparse = np.sum(np.diff(a.indptr) ** 2.0) <= min(MAX_FILL, 256 * a.nnz)
        return (as_double(a).T.conj() @ as_double(a)).tocsr() if is_sparse else None
    return a if problem.mass_operator is None else abs(a) + abs(problem.mass_operator.compressed())


def _from_below(problem: Hermitian) -> Pairs:
    """The values nearest a shift are the smallest if A − σB is definite."""
    rounding = problem.equilibrated(problem.flat_rounding(), problem.usable)
    a, sizes = problem.operator.compressed(), xp.maximum(rounding.rows, np.finfo(float).tiny ** 0.5)
    diagonal = a.diagonal().real
    bound = np.min(diagonal + abs(diagonal) - abs(a).sum(axis=1))  # Gershgorin's
    # Rounding the entries can take a zero this far down, in the rows that most vectors lie in.
    below = 2 * problem.validation.eps / np.mean(1 / sizes)
    if problem.has_mass:
        sigma, is_certain = -below, bound > -below * np.min(problem.mass_rows) / 4
    elif bound > -below or diagonal.min() + problem.shift < 0:
        sigma, is_certain = bound - below, True
    else:  # the matrix as given may well be semidefinite
        sigma, is_certain = max(-problem.shift, bound) - below, False
    inverse = inverse_at(problem, rounding, sigma, is_sparse=True)
    assert isinstance(inverse.rough, SparseFactors)
    if is_certain or inverse.rough.is_definite:
        return pairs_near(Plan("inverse"), problem, rounding, inverse)
    return problem.no_pairs()


def _preconditioned(problem: Least, gram: Any) -> Pairs:
    """Aᴴ A has lost digits, so its factors only guide Davidson's method, which works on A."""
    diagonal = gram.diagonal().real
    diagonal = np.where(diagonal > 0, diagonal, np.min(diagonal, where=diagonal > 0, initial=1))
    factors = SparseFactors.of(gram + scipy.sparse.diags_array(64 * epsilon(float) * diagonal))
    return solve(
        Plan("davidson", double=True), dataclasses.replace(problem, preconditioner=factors)
    )
