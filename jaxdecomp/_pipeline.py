"""The steps that `eigh`, `svd` and `pca` share, from a posed problem to a checked result."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

from jax import Array, lax
from jax.core import Tracer

from jaxdecomp._failure import Info, enforce, make_info, worst_status
from jaxdecomp._jax.rules import deferred
from jaxdecomp._jax.transforms import is_traced
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.outline import Outline
from jaxdecomp._problems.base import Problem
from jaxdecomp._solvers.base import Solver
from jaxdecomp._solvers.direct import Direct
from jaxdecomp._solvers.outside import solve_outside
from jaxdecomp._status import Status
from jaxdecomp._subspace.subspace import Subspace

Result = TypeVar("Result")

# Up to this many entries, an exact look at a Hermitian array is cheaper than a random one.
_MAX_SURVEYED = 2**18


def reads_entries(operator: Operator | Outline, solver: Solver, hermitian: bool = False) -> bool:
    """Whether to survey the entries themselves, instead of a product with random vectors."""
    small = math.prod(operator.shape) <= _MAX_SURVEYED and not operator.sharded
    return isinstance(solver.expected, Direct) or (
        hermitian and small and operator.storage == "array"
    )


def decompose(problem: Problem, solver: Solver) -> tuple[Subspace, Info]:
    """Solve one batch member, and attach the derivative rule."""
    pairs, survey = deferred(solver.solve, problem), problem.survey
    residuals, matvecs = lax.stop_gradient(problem).residuals(pairs), pairs.matvecs + survey.matvecs
    info = make_info(survey.status, pairs.converged, residuals, matvecs)
    return problem.subspace(pairs, functools.partial(solve_outside, solver.direct)), info


@functools.lru_cache(1024)
def _first_stage(solver: Solver) -> Solver:
    return solver.without_fallbacks()


def run(
    program: Callable[..., Result], *arguments: object, solver: Solver, strict: bool | Array
) -> Result:
    """`program(*arguments, solver=solver)`, under the failure policy.

    On concrete values the fallbacks are compiled only if they turn out to be needed.
    """
    quick = solver if is_traced(arguments) else _first_stage(solver)
    result: Any = program(*arguments, solver=quick)
    outcome = (
        None if isinstance(result.info.status, Tracer) else worst_status(result.info.status)[0]
    )
    if outcome == Status.CONVERGED:
        return result
    if quick != solver and outcome in (None, Status.NOT_CONVERGED):
        result = program(*arguments, solver=solver)
    return enforce(result, strict)
