"""Where, and in which precision, a solver that factors a matrix runs."""

from collections.abc import Callable
from typing import Any, TypeVar

from jaxdecomp._backend import when
from jaxdecomp._jax.callback import on_the_host
from jaxdecomp._jax.double import in_double
from jaxdecomp._problems.base import Problem
from jaxdecomp._solvers.plan import Plan

Tree = TypeVar("Tree")


def with_factors(
    plan: Plan, function: Callable[..., Tree], like: Tree, problem: Problem, *rest: Any
) -> Tree:
    """`function(problem, *rest)`, or `like` for input that was refused."""

    def run(point: tuple[Any, ...]) -> Tree:
        if plan.factors == "sparse":
            point = point[0].compressed(), *point[1:]
        return in_double(lambda x: function(*x), point) if plan.double else function(*point)

    def anywhere() -> Tree:
        if plan.factors == "sparse":
            return on_the_host(run, (problem.unprepared(), *rest), like)
        return run((problem, *rest))

    return when(problem.usable, anywhere, like)
