"""The solver interface, and the ways in which one solver stands in for another."""

import abc
import dataclasses

import jax
import jax.numpy as jnp

from jaxdecomp._jax.control import when
from jaxdecomp._jax.platform import on_cpu
from jaxdecomp._problems.base import Pairs, Problem


class Solver(abc.ABC):
    """A frozen dataclass, so that it can be compared, printed, and static under `jit`."""

    @abc.abstractmethod
    def solve(self, problem: Problem) -> Pairs:
        """The wanted pairs, or the best effort. It does no work unless `problem.usable`."""

    def without_fallbacks(self) -> "Solver":
        """The part that nearly always suffices. A concrete call compiles the rest on demand."""
        return self

    @property
    def factors(self) -> bool:
        """Whether it starts by factoring a whole matrix."""
        return False

    @property
    def expected(self) -> "Solver":
        """What runs on the default platform."""
        return self

    @property
    def direct(self) -> "Solver | None":
        """The solver at the end of the fallbacks, if that one finds all pairs at once."""
        return None


@dataclasses.dataclass(frozen=True)
class Fallback(Solver):
    """`second` takes over where `first` gives up before it has used all of `max_iter`."""

    first: Solver
    second: Solver

    def solve(self, problem: Problem) -> Pairs:
        tried, settings = self.first.solve(problem), problem.settings
        rest = dataclasses.replace(
            problem,
            start=jnp.where(tried.leading, tried.vectors[0], 0),
            settings=settings._replace(max_iter=settings.max_iter - tried.cycles),
        )
        keeps_dropped = tried.dropped is not None and self.second == self.direct

        def take_over() -> Pairs:
            found = self.second.solve(rest)
            return found._replace(
                matvecs=tried.matvecs + found.matvecs,
                cycles=tried.cycles + found.cycles,
                dropped=found.dropped if keeps_dropped else None,
                gram=None,
            )

        needed = problem.usable & ~tried.converged & (rest.settings.max_iter > 0)
        otherwise = tried._replace(dropped=tried.dropped if keeps_dropped else None, gram=None)
        with jax.named_scope("fallback"):
            return when(needed, take_over, otherwise)._replace(gram=tried.gram)

    def without_fallbacks(self) -> Solver:
        return self.first.without_fallbacks()

    @property
    def factors(self) -> bool:
        return self.first.factors

    @property
    def direct(self) -> Solver | None:
        return self.second.direct


@dataclasses.dataclass(frozen=True)
class ByPlatform(Solver):
    """A CPU's plan and an accelerator's. The platform that the program is lowered for picks one."""

    here: Solver
    elsewhere: Solver
    here_is_cpu: bool

    def solve(self, problem: Problem) -> Pairs:
        if on_cpu() == self.here_is_cpu:
            return self.here.solve(problem)
        # The derivative was traced for the by-products of the expected plan.
        like, found = jax.eval_shape(self.here.solve, problem), self.elsewhere.solve(problem)
        if like.dropped and not found.dropped:
            return self.here.solve(problem)
        unresolved = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like.gram)
        gram = like.gram and (found.gram or unresolved)
        return found._replace(dropped=like.dropped and found.dropped, gram=gram)

    def without_fallbacks(self) -> Solver:
        plans = self.here.without_fallbacks(), self.elsewhere.without_fallbacks()
        return ByPlatform(*plans, self.here_is_cpu)

    @property
    def factors(self) -> bool:
        return self.here.factors

    @property
    def expected(self) -> Solver:
        return self.here

    @property
    def direct(self) -> Solver | None:
        return self.here.direct
