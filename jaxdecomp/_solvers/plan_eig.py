"""The solvers of `eig`, in the order in which they are tried."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxdecomp._backend import when
from jaxdecomp._operators.base import Operator
from jaxdecomp._problems.base import Pairs
from jaxdecomp._problems.general import General
from jaxdecomp._solvers.arnoldi import Arnoldi
from jaxdecomp._solvers.direct_eig import DirectEig
from jaxdecomp._solvers.plan import (
    QUIET_SIZE,
    Plan,
    may_decompose,
    refuse_densifying,
    restarts_before_dense,
)

Stages = tuple[Arnoldi | DirectEig, ...]

# Up to this size, a full decomposition of a general matrix takes under a second.
_DENSE_EIG = 1024
# From this many bytes on, an array takes no longer for four vectors than for one.
_STREAMED = 6e6


def _arnoldi(k: int, n: int, block: int) -> Arnoldi | None:
    """None if no useful basis is much smaller than the matrix."""
    # On a disc of values, a smaller basis can settle on the second best.
    keep = block * math.ceil((1.25 * k + 19) / block)
    size = min(keep + block * max(36 // block, 8, keep // block), 2 * n // 3 // block * block)
    if keep + 6 * block <= QUIET_SIZE:
        size = min(size, QUIET_SIZE // block * block)
    return Arnoldi(block, keep, size) if size >= keep + 3 * block else None


def choose_stages(operator: Operator, k: int, method: str) -> Stages:
    """A narrow block is quickest. One of k columns misses no copy, and takes over in doubt."""
    n = operator.shape[0]
    streamed = operator.storage == "array" and n * n * operator.dtype.itemsize > _STREAMED
    narrow, wide = _arnoldi(k, n, 4 if streamed else min(k, 2)), _arnoldi(k, n, k)
    if narrow is None or method == "dense" or (method == "auto" and n <= 96 + 4 * k):
        refuse_densifying(Plan(), operator, k, method)
        return (DirectEig(),)
    runs = (narrow, wide) if wide and narrow.block < k else (narrow,)
    if method != "auto" or not may_decompose(operator):
        return runs
    limited = [dataclasses.replace(run, max_restarts=restarts_before_dense(n)) for run in runs]
    return *limited[: 1 if n <= _DENSE_EIG else None], DirectEig()


def solve_in_stages(stages: Stages, problem: General) -> Pairs:
    """Each takes over where the one before gives up before it has used all of `max_iter`."""
    tried = stages[0].solve(problem)
    if len(stages) == 1:
        return tried
    settings = problem.settings._replace(max_iter=problem.settings.max_iter - tried.restarts)

    def take_over() -> Pairs:
        rest = dataclasses.replace(problem, settings=settings, start=None)
        found = solve_in_stages(stages[1:], rest)
        return found._replace(matvecs=jnp.add(tried.matvecs, found.matvecs))

    with jax.named_scope("fallback"):
        return when(problem.usable & ~tried.converged & (settings.max_iter > 0), take_over, tried)
