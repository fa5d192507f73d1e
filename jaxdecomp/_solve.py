"""The steps that `eigh`, `svd` and `pca` share: describe the task, survey, and solve."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._derivatives.complement import Solved
from jaxdecomp._failure import Info, make_info
from jaxdecomp._numerics.noise import fold
from jaxdecomp._numerics.pairs import side
from jaxdecomp._numerics.scaling import rounding_floor
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.dense import Dense
from jaxdecomp._operators.sparse import Sparse
from jaxdecomp._operators.survey import Status, Survey, survey_entries, survey_products
from jaxdecomp._options import Settings, seed_from
from jaxdecomp._solvers.problem import Problem
from jaxdecomp._solvers.routes import Route, Task, solve
from jaxdecomp._transforms import may_be_sharded

# Up to this many entries, an exact look at a Hermitian array is cheaper than a random one.
_MAX_SURVEYED = 2**18


def describe(operator: Operator, k: int, hermitian: bool, **details: Any) -> Task:
    storage: Literal["array", "sparse", "function"] = "function"
    sharded = False
    if isinstance(operator, Dense):
        storage, sharded = "array", may_be_sharded(operator.matrix)
    elif isinstance(operator, Sparse):
        storage = "sparse"
    return Task(operator.shape, k, hermitian, storage, sharded=sharded, **details)


def may_fall_back(task: Task, route: Route, method: str, max_iter: Any) -> bool:
    """Whether a concrete call that fails to converge should be repeated on the dense route."""
    by_default = method == "auto" and max_iter is None
    return by_default and task.storage == "array" and not (task.sharded or route.dense)


def take_survey(operator: Operator, task: Task, route: Route, settings: Settings) -> Survey:
    operator = lax.stop_gradient(operator)
    small = task.hermitian and math.prod(task.shape) <= _MAX_SURVEYED and not task.sharded
    if not operator.noisy and (route.dense or (small and task.storage == "array")):
        return survey_entries(operator.entries(), task.hermitian)
    return survey_products(operator, task.hermitian, fold(seed_from(settings.key_words), 0))


def solve_surveyed(
    survey: Survey, task: Task, route: Route, settings: Settings, start: Array | None
) -> tuple[Solved, Info]:
    """The pairs of the surveyed operator, and their report in the units of the input."""
    settings = jax.tree.map(lax.stop_gradient, settings)
    if start is not None and survey.operator.flipped:  # the solver starts from the short side
        start = survey.operator.rmatmul(start)
    problem = Problem(
        operator=survey.operator,
        tol=settings.tol,
        max_iter=settings.max_iter,
        seed=fold(seed_from(settings.key_words), 1),
        noise=survey.noise,
        usable=survey.status == Status.CONVERGED,
        start=start,
        k=task.k,
        which=task.which,
        hermitian=task.hermitian,
    )
    pairs = solve(problem, route, settings.uncapped)
    floor = jnp.maximum(rounding_floor(pairs.norm), survey.noise * pairs.norm)
    solved = Solved(survey.operator, pairs, side(pairs.values, task.which), floor, settings.tol)
    residuals, matvecs = pairs.residuals * survey.scale, pairs.matvecs + survey.matvecs
    return solved, make_info(survey.status, pairs.converged, residuals, matvecs)
