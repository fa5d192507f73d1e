"""How a Krylov basis grows: the part that the restart loop is given."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdecomp._problems.base import Pairs, Problem, Ritz


class Progress(NamedTuple):
    """What a restart has found."""

    kept: Ritz  # the pairs that stay in the basis, the most wanted first
    farthest: Ritz  # the one least wanted pair
    best: Pairs
    excess: Array  # for each wanted pair, its residual over what it may be
    worse: Array  # whether the largest of those rose in this cycle
    active: Array


@dataclasses.dataclass(frozen=True)
class Residuals:
    """Plain Lanczos: each block comes from the products of the last. Others refine this."""

    reaches_soft_pairs: ClassVar[bool] = False  # beside far stiffer ones that are not wanted

    @property
    def may_hide_values(self) -> bool:
        """Whether a wide, random start may yet miss one."""
        return False

    def begin(self, problem: Problem, first: Progress) -> Any:
        """The memory that is carried between cycles, before anything is known."""
        return ()

    def propose(
        self, problem: Problem, memory: Any, block: Array, image: Array, needed: Array
    ) -> tuple[Array, Array]:
        """The next block, and the products that it took per column.

        `image` is A `block`. The answer is ignored unless it is `needed`.
        """
        return image, jnp.int32(0)

    def review(self, problem: Problem, memory: Any, progress: Progress) -> tuple[Any, Array]:
        """The memory for the next cycle, and whether small residuals may be taken at their word."""
        return memory, jnp.bool_(True)
