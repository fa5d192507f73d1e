"""The solvers of `eig`: one fast path, and one fallback in double precision."""

import dataclasses
import math
from functools import partial

from jaxdecomp._jax.double import has_more_digits, in_double
from jaxdecomp._operators.base import Scaled
from jaxdecomp._operators.outline import Outline
from jaxdecomp._operators.public import Transposed
from jaxdecomp._problems.general import General
from jaxdecomp._problems.records import Pairs
from jaxdecomp._problems.transformed import Transformed
from jaxdecomp._solvers.arnoldi import arnoldi
from jaxdecomp._solvers.conditions import conditioned
from jaxdecomp._solvers.direct_eig import direct_eig
from jaxdecomp._solvers.factored import with_factors
from jaxdecomp._solvers.plan import (
    QUIET_SIZE,
    Factors,
    Plan,
    Sizes,
    may_decompose,
    refuse_densifying,
    restarts_before_dense,
)
from jaxdecomp._solvers.solve import with_fallback
from jaxdecomp._status import Status

# Up to this size any input may be decomposed in full, which takes seconds.
_DENSE_EIG = 2048
# From this many bytes on, an array takes no longer for four vectors than for one.
_STREAMED = 6e6
# The most restarts of a first run that has no dense fallback, and of the run behind it.
_PATIENCE, _MAX_RESTARTS = 400, 4096
# That run's residuals fall this much further, since its values may be ill-conditioned.
_FINER = 1e-4


def _sizes(k: int, n: int, block: int, room: int = 1) -> Sizes | None:
    """None if no useful basis is much smaller than the matrix."""
    keep = block * math.ceil((1.25 * k + 19 * room) / block)
    size = min(
        keep + block * max(36 * room // block, 8, keep // block), 2 * n // 3 // block * block
    )
    if keep + 6 * block <= QUIET_SIZE and room == 1:
        size = min(size, QUIET_SIZE // block * block)
    return Sizes(block, keep, size) if size >= keep + 3 * block else None


def choose_for_eig(
    outline: Outline, k: int, method: str, factors: Factors | None, has_mass: bool
) -> Plan:
    """With `factors`, the solvers run on a `Transformed` problem."""
    n, is_array = outline.shape[0], outline.storage == "array"
    block = 4 if factors or (is_array and n * n * outline.dtype.itemsize > _STREAMED) else 2
    plan = Plan(double=factors not in (None, "given"), factors=factors)
    if method == "dense" or _sizes(k, n, block) is None or (method == "auto" and n <= 96 + 4 * k):
        return refuse_densifying(plan if has_mass else Plan(), outline, k, method)
    is_at_hand = method == "auto" and (n <= _DENSE_EIG or may_decompose(outline))
    return plan._replace(
        first="arnoldi", fallback="dense" if is_at_hand else "arnoldi", block=block
    )


def solve_eig(plan: Plan, problem: General) -> Pairs:
    if plan.factors is None:
        return _solve(plan, problem)

    def transformed(problem: General) -> Pairs:
        return _solve(plan, Transformed.of(problem, plan.factors == "sparse"))

    return with_factors(plan, transformed, problem.no_pairs(), problem)


def _solve(plan: Plan, problem: General) -> Pairs:
    k, (n,) = problem.k, problem.lengths
    if plan.first == "dense":
        return in_double(direct_eig, problem)
    narrow = _sizes(k, n, plan.block or 2)
    assert narrow is not None

    def careful(rest: General) -> Pairs:
        rest = dataclasses.replace(rest, start=None)
        if plan.fallback == "dense":
            return in_double(direct_eig, rest)
        # A block of k columns misses no copy.
        wide = partial(_two_sided, _sizes(k, n, max(k, 2), 2) or _sizes(k, n, max(k, 2)) or narrow)
        if problem.storage == "function" or not has_more_digits(rest):
            return wide(rest)
        settings = rest.settings._replace(tol=_FINER * rest.settings.tol)
        return in_double(wide, dataclasses.replace(rest, settings=settings))

    ready = problem.prepared()
    found = arnoldi(
        ready, narrow, restarts_before_dense(n) if plan.fallback == "dense" else _PATIENCE
    )
    return with_fallback(problem, conditioned(ready, found, None), careful)


def _two_sided(sizes: Sizes, problem: General) -> Pairs:
    problem = problem.prepared()
    right = arnoldi(problem, sizes, _MAX_RESTARTS)
    transposed = dataclasses.replace(
        problem,
        operator=Scaled(Transposed(problem.operator.base, True, False), problem.operator.factor),
        validation=problem.validation.refusing(~right.converged, Status.NOT_CONVERGED),
    )
    return conditioned(problem, right, arnoldi(transposed, sizes, _MAX_RESTARTS))
