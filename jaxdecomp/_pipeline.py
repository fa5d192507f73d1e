"""What `eigh`, `svd` and `pca` share, from a posed problem to a differentiable subspace."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from jaxdecomp._backend import constant, on_host
from jaxdecomp._failure import Info, make_info
from jaxdecomp._jax.rules import deferred
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.outline import Outline
from jaxdecomp._problems.base import Problem
from jaxdecomp._problems.records import Pairs
from jaxdecomp._solvers.deflated import solve_deflated
from jaxdecomp._solvers.plan import Plan
from jaxdecomp._solvers.shift_invert import shift_invert
from jaxdecomp._solvers.shift_tangent import solve_near
from jaxdecomp._solvers.smallest import factor_or_iterate
from jaxdecomp._solvers.solve import solve
from jaxdecomp._subspace.subspace import Subspace

# Up to this many entries, an exact look at a Hermitian array is cheaper than a random one.
_MAX_READ = 2**16


def reads_entries(operator: Operator | Outline, plan: Plan, hermitian: bool = False) -> bool:
    """Whether to validate the entries themselves, instead of a product with random vectors."""
    small = math.prod(operator.shape) <= _MAX_READ and not operator.sharded
    return plan.first == "dense" or (hermitian and small and operator.storage == "array")


def _solver(plan: Plan) -> Callable[[Plan, Any], Pairs]:
    if plan.first == "inverse":
        return shift_invert
    return factor_or_iterate if plan.factors and on_host() else solve


def decompose(problem: Problem, plan: Plan) -> tuple[Subspace, Info]:
    """Solve one batch member, and attach the derivative rule."""
    pairs, validation = deferred(partial(_solver(plan), plan), problem), problem.validation
    residuals, matvecs = constant(problem).residuals(pairs), pairs.matvecs + validation.matvecs
    info = make_info(validation.status, pairs.converged, residuals, matvecs)
    if plan.first == "inverse":
        return problem.subspace(pairs, partial(solve_near, plan)), info
    return problem.subspace(pairs, partial(solve_deflated, plan.fallback == "dense")), info
