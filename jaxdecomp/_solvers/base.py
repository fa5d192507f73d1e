"""The solver interface, and the one way in which a solver stands in for another."""

import abc
import dataclasses

import jax
import jax.numpy as jnp

from jaxdecomp._jax.control import when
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
            )

        needed = problem.usable & ~tried.converged & (rest.settings.max_iter > 0)
        otherwise = tried._replace(dropped=tried.dropped if keeps_dropped else None, gram=None)
        with jax.named_scope("fallback"):
            return when(needed, take_over, otherwise)._replace(gram=tried.gram)

    def without_fallbacks(self) -> Solver:
        return self.first.without_fallbacks()

    @property
    def direct(self) -> Solver | None:
        return self.second.direct
