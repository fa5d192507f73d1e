"""What one run of Lanczos on C = (A − σB)⁻¹ B must find, in terms of its values θ = 1 / (λ − σ)."""

import dataclasses
from typing import ClassVar

from jax import Array

from jaxdecomp._backend import (
    on_host,
    when,
    xp,
)
from jaxdecomp._linalg.full import full_eigh
from jaxdecomp._linalg.orthonormal import Columns, Weighted
from jaxdecomp._linalg.products import (
    everywhere,
    inner,
    matmul,
)
from jaxdecomp._linalg.scaling import epsilon, reciprocal
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._rounding import (
    FLOOR,
    OVERLOOKED,
    cluster_width,
)
from jaxdecomp._solvers.lanczos import Ends, Goal

# A run leaves to the next the values below this power of eps times its largest.
SWAMPED = 0.4


@dataclasses.dataclass
class Nearest(Goal):
    """The values θ of one run compete with the locked pairs for k places."""

    problem: Hermitian
    metric: Weighted
    sigma: Array
    locked: Array  # their distances from σ, less a margin; Inf for a free place
    tol: Array
    floor: Array  # a residual on A that no solve can beat
    rounded: Array  # and one that rounding the input would cause

    turns: ClassVar[bool] = True

    @property
    def count(self) -> int:
        return min(self.problem.k + 1, self.problem.lengths[0])

    @property
    def weighted(self) -> Weighted:
        return self.metric

    @property
    def has_costly_steps(self) -> bool:
        return on_host() and self.problem.lengths[0] > 100 * self.count

    @property
    def end(self) -> int:
        return 0

    def priority(self, values: Array) -> Array:
        return xp.abs(values) * xp.where(
            values < 0, 1 - self.problem.flat_rounding().default_tol, 1
        )

    def places(self, values: Array) -> tuple[Array, Array]:
        """The k + 1 nearest of the locked pairs and then these, and their distances."""
        distances = xp.append(self.locked, 1 / self.priority(values))
        order = xp.argsort(distances, stable=True)[: self.problem.k + 1]
        return order, distances[order]

    def noise(self, values: Array) -> Array:
        sizes = xp.abs(values)
        return self.floor * sizes**2 + 2 * FLOOR * epsilon(sizes.dtype) * sizes[0]

    def tolerances(self, values: Array) -> Array:
        """One more solve makes a residual r on C one of r / θ² on A. That may be `tol`·|λ|.

        Near λ = 0 it may be what rounding the input causes, but never more than `tol`·|λ − σ|.
        """
        sizes, tiny = xp.abs(values), xp.finfo(values.dtype).tiny
        shares = xp.abs((self.sigma + self.problem.shift) * values + 1)  # |λ| / |λ − σ|
        relative = xp.minimum(self.tol * shares + self.rounded * sizes, self.tol)
        return sizes * relative + self.noise(values) + tiny

    def is_swamped(self, values: Array) -> Array:
        return xp.abs(values) < epsilon(values.dtype) ** SWAMPED * xp.abs(values[0])

    def leading(self, values: Array, last: Array, remainder: Columns) -> Array:
        """Rounding adds copies without end, and they mix into those that have converged.

        All residuals lie in one block, so most sums of many copies have none.
        """
        is_apart = xp.abs(xp.diff(values)) > self.noise(values)[1:]
        labels = xp.cumsum(xp.append(False, is_apart)).astype(values.dtype)

        def least_residuals() -> Array:
            together = labels == labels[:, None]
            gram = xp.where(together, inner(last, matmul(remainder.gram, last)), 0)
            traces = xp.sum(xp.where(together, xp.diagonal(gram).real, 0), axis=1)
            return full_eigh(-xp.diag(labels) - gram * reciprocal(2 * traces))[1][:, : self.count]

        plain = xp.eye(len(values), self.count, dtype=last.dtype)
        return when(~everywhere(is_apart[: self.count]), least_residuals, plain)

    def allowed(self, values: Array, ends: Ends, restarts: Array, block: int) -> Array:
        """The first value left out must be sure too, or a better one could hide at its end."""
        values, index, k = values[: self.count], xp.arange(self.count), self.problem.k
        order, distances = self.places(values)
        taken = xp.sum(order[:k] >= k)
        margins = OVERLOOKED * (1 / distances[k - 1] - xp.abs(values))
        allowed = xp.maximum(self.tolerances(values), xp.where(index == taken, margins, 0))
        return xp.where((index > taken) | self.is_swamped(values), xp.inf, allowed)

    def is_whole(self, values: Array, block: int) -> Array:
        """Whether no value that has a place is swamped, or one of a block full of copies."""
        (order, distances), k = self.places(values), self.problem.k
        widths = cluster_width(block) * self.tolerances(values)
        copies = xp.sum(xp.abs(values - values[:, None]) <= widths, axis=0)
        may_displace = xp.abs(values) - 1 / distances[k - 1] > 2 * self.tolerances(values)
        is_doubtful = self.is_swamped(values) | ((copies >= block) & may_displace)
        return everywhere(~is_doubtful | (xp.arange(len(values)) >= xp.sum(order[:k] >= k)))
