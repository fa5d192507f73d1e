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
        return in_double(lambda x: function(*x), point) if plan.double else function(*point)

    def by_scipy(given: tuple[Problem, tuple[Any, ...], Tree]) -> Tree:
        problem, rest, like = given
        return when(problem.usable, lambda: run((problem.compressed(), *rest)), like)

    if plan.factors == "sparse":
        return on_the_host(by_scipy, (problem.unprepared(), rest, like), like)
    return when(problem.usable, lambda: run((problem, *rest)), like)
