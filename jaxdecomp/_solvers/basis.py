"""A block Krylov basis in fixed buffers, and the Ritz pairs that it holds.

The products are stored beside the basis, so residuals are measured and not inferred from a
recurrence, and any block may come next: a warm start, a filtered block or a missed direction.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.control import batch_max
from jaxdecomp._kernels.orthonormal import orthonormalize
from jaxdecomp._kernels.products import column_norms, inner, matmul
from jaxdecomp._problems.base import Problem, Ritz
from jaxdecomp._rounding import Sides
from jaxdecomp._solvers.polish import is_accurate, polish, quotients


class Basis(NamedTuple):
    vectors: Sides
    images: Sides
    # (1, size): the size of the products that each column's image was summed from. It is only as
    # accurate as those, however small it has become.
    ancestry: Array
    duals: Array | None

    @classmethod
    def empty(cls, problem: Problem, size: int) -> "Basis":
        zeros = tuple(jnp.zeros((n, size), problem.operator.dtype) for n in problem.lengths)
        return cls(
            zeros,
            zeros,
            jnp.zeros((1, size), problem.shift.dtype),
            zeros[0] if problem.has_mass else None,
        )

    def extension(self, problem: Problem, filled: Array, block: Array, seed: Array) -> "Basis":
        """The part of `block` that is new to the first `filled` columns, with its products."""
        in_use = jnp.arange(self.ancestry.size)[:, None] < filled

        def outside(basis: Array, x: Array) -> Array:
            return x - matmul(
                basis, jnp.where(in_use, inner(basis if self.duals is None else self.duals, x), 0)
            )

        replaces = block.shape[1] == self.ancestry.size
        projectors = [None if replaces else partial(outside, basis) for basis in self.vectors]
        vectors, images = problem.extend(
            [partial(orthonormalize, project=p) for p in projectors], block, seed
        )
        sizes = column_norms(images[0]) * (column_norms(vectors[0]) if problem.has_mass else 1)
        return Basis(vectors, images, sizes[None], problem.duals(vectors))

    def store(self, columns: "Basis", position: Array | int) -> "Basis":
        return jax.tree.map(
            lambda old, new: lax.dynamic_update_slice_in_dim(old, new, position, 1), self, columns
        )

    def ritz(
        self, problem: Problem, filled: Array, count: int, polishes: Array
    ) -> tuple[Ritz, Array, Array]:
        """The `count` most wanted Ritz pairs of the first `filled` columns, then the least wanted.

        Also their ancestry, and the width of the spectrum that all the Ritz values span.
        """
        core = inner(self.images[0], self.vectors[0])
        values, turns, width = small_pairs(problem, core, filled, count, polishes)
        vectors = tuple(map(matmul, self.vectors, turns))
        images = tuple(map(matmul, self.images, turns[::-1]))
        ancestry = column_norms(self.ancestry.T * jnp.abs(turns[-1]))
        duals = None if self.duals is None else matmul(self.duals, turns[0])
        return Ritz(values, vectors, images, duals).sharpened(), ancestry, width


def small_pairs(
    problem: Problem, core: Array, filled: Array, count: int, polishes: Array | None = None
) -> tuple[Array, Sides, Array]:
    """Of the `filled` part of a projected matrix: the `count` most wanted pairs and the least
    wanted one, and the width of its spectrum.
    """
    in_use = jnp.arange(len(core)) < filled
    core = jnp.where(in_use & in_use[:, None], core, 0)
    # Idle columns get a value of their own, so that they mix with no other. It is of the core's
    # size, to cost no digits, and not a round multiple of it, to tie with nothing.
    spacer = 1.37 * jnp.max(column_norms(core))
    core += jnp.diag(jnp.where(in_use, 0, jnp.where(spacer > 0, spacer, 1))).astype(core.dtype)

    def polished(_: Array, pairs: tuple[Array, Sides]) -> tuple[Array, Sides]:
        turns = polish(problem, core, pairs[1])
        return quotients(core, turns), turns

    values, turns = problem.decompose(core)
    if polishes is not None:
        polishes = jnp.maximum(polishes, jnp.where(is_accurate(core, values, turns), 0, 2))
        values, turns = lax.fori_loop(0, batch_max(polishes), polished, (values, turns))
    idle = column_norms(jnp.where(in_use[:, None], 0, turns[0])) > 0.5
    order = jnp.argsort(jnp.where(idle, jnp.inf, -problem.merit(values)))
    chosen = jnp.append(order[:count], order[filled - 1])
    turns = tuple(jnp.where(in_use[:, None], turn[:, chosen], 0) for turn in turns)
    return values[chosen], turns, jnp.ptp(jnp.where(idle, values[order[0]], values))
