"""One batch member of a call: its geometry, its measure of accuracy and its derivative."""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar, Self, TypeVar

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._backend import on_host, xp
from jaxdecomp._jax.pytree import pytree, static
from jaxdecomp._jax.rules import deferred, linear_solve
from jaxdecomp._linalg.dense import Decomposition
from jaxdecomp._linalg.products import reduce_columns
from jaxdecomp._linalg.random import random_block
from jaxdecomp._linalg.scaling import epsilon
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.compressed import Compressed
from jaxdecomp._operators.inverse import is_inverse
from jaxdecomp._operators.validation import Validation, mixture_error, with_mixture
from jaxdecomp._problems.records import Deflated, Pairs, Ritz, Settings, Target
from jaxdecomp._rounding import FLOOR, MAX_FLOOR, NULL, Residuals, Rounding, Sides
from jaxdecomp._status import Status
from jaxdecomp._subspace.clusters import Resolution
from jaxdecomp._subspace.subspace import Subspace

Point = TypeVar("Point")
_SIZE_PROBES = 7


# From a right-hand side for each kept pair to the least-norm solution of its `Deflated` system,
# and the part of the right-hand side that lies along ties.
DeflatedSolve = Callable[["Problem", Pairs, Array], tuple[Array, Array]]


@pytree
class Problem(abc.ABC):
    """One batch member. Only `source` is differentiable.

    `General` has solvers and a rule of its own, and lacks the methods that assume real values.
    """

    operator: Operator  # what solvers work on: the input over its scale, less `shift`, never wide
    source: Operator  # the same, but not shifted
    shift: Array
    validation: Validation
    settings: Settings
    start: Array | None  # guesses at V; zero columns are ignored
    target: Target = static()
    storage: str = static()  # of the input
    # In the terms of `operator`: the user's shift, and the user's (A − σB)⁻¹.
    sigma: Array | None = dataclasses.field(default=None, kw_only=True)
    inverse: Operator | None = dataclasses.field(default=None, kw_only=True)

    has_mass: ClassVar[bool] = False  # whether there is a B

    @property
    def k(self) -> int:
        return self.target.k

    @property
    def usable(self) -> Array:
        """False for refused input, on which no work should be spent."""
        return self.validation.status == 0

    @property
    def dtype(self) -> jax.numpy.dtype:
        """Of the vectors. In double precision, that of a user's function may be narrower."""
        return xp.promote_types(self.operator.dtype, self.shift.dtype)

    def prepared(self) -> Self:
        return dataclasses.replace(self, operator=self.operator.prepared())

    def widened(self) -> Self:
        """Once its arrays have more digits, without what was computed from them in fewer."""
        return dataclasses.replace(self, operator=self.operator.recentred())

    def unprepared(self) -> Self:
        """With no layout that only JAX can multiply by. It must have no `shift`."""
        return self if on_host() else dataclasses.replace(self, operator=self.source)

    def compressed(self) -> Self:
        """On the host, with each sparse matrix as one of SciPy's."""
        return dataclasses.replace(self, operator=Compressed(self.operator.compressed()))

    def with_solve(self, solve: Operator | None, a: Operator, b: Operator | None) -> Self:
        """With the user's `solve`, which is refused unless it inverts a − σ b."""
        if solve is None:
            return self
        sigma = xp.zeros_like(self.shift) if self.sigma is None else self.sigma
        is_right = deferred(is_inverse, (solve, a, b, sigma, self.settings.seed(3)))
        validation = self.validation.refusing(~is_right, Status.WRONG_SOLVE)
        return dataclasses.replace(self, validation=validation, inverse=solve)

    def no_pairs(self) -> Pairs:
        """Zeros that have not converged."""
        zeros, none = xp.zeros(self.k, self.shift.dtype), xp.int32(0)
        vectors = tuple(xp.zeros((n, self.k), self.dtype) for n in self.lengths)
        rounding, failed = self.flat_rounding(), xp.bool_(False)
        return Pairs(
            zeros,
            vectors,
            zeros,
            zeros,
            zeros[0],
            zeros[0],
            rounding,
            failed,
            none,
            none,
            slack=zeros,
        )

    # Geometry.

    @property
    @abc.abstractmethod
    def lengths(self) -> tuple[int, ...]:
        """The length of a vector on each side."""

    @abc.abstractmethod
    def images(self, vectors: Sides) -> Sides:
        """The products that `Ritz` holds."""

    def rough_images(self, vectors: Sides) -> Sides:
        """The same, where only their sizes matter."""
        return self.images(vectors)

    def weighted(self, block: Array) -> Array:
        """B block, for the B in which the vectors V are orthonormal."""
        return block

    def ritz(self, values: Array, vectors: Sides) -> Ritz:
        duals = self.weighted(vectors[0]) if self.has_mass else None
        return Ritz(values, vectors, self.images(vectors), duals)

    def hermitian_form(self, block: Array) -> Array:
        """The product that Lanczos runs on: A, Aᴴ A, or L⁻¹ A L⁻ᴴ for B = L Lᴴ."""
        return self.operator.matmul(block)

    def from_hermitian_form(self, values: Array, vectors: Array) -> Ritz:
        return self.ritz(values, (vectors,))

    def decompose(self, refined: bool = True) -> tuple[Decomposition, Ritz]:
        """All pairs, from the entries."""
        raise NotImplementedError

    def rayleigh_ritz(self, kept: Ritz, new: Array, seed: Array) -> Ritz:
        """As many pairs as were `kept`, the best in the span of their vectors and `new`."""
        raise NotImplementedError

    def side(self, values: Array) -> Array:
        """+1 for each value that is wanted for being high, and −1 for being low."""
        if self.target.which == "magnitude":
            return xp.where(values + self.shift < 0, -1, 1).astype(values.dtype)
        return xp.full_like(values, -1 if self.target.which == "smallest" else 1)

    def priority(self, values: Array, errors: ArrayLike = 0.0) -> Array:
        """Higher for a value that is wanted more. Of +λ and −λ, the positive one is."""
        if self.sigma is not None:
            distances = xp.abs(values - self.sigma)
            handicap = self.flat_rounding().default_tol * distances + 2 * errors
            return -distances - xp.where(values < self.sigma, handicap, 0)
        if self.target.which != "magnitude":
            return values if self.target.which == "largest" else -values
        handicap = self.flat_rounding().default_tol * xp.abs(values + self.shift) + 2 * errors
        # All are less by |shift|, which keeps the digits of values near the shift.
        low = -values - (self.shift + xp.abs(self.shift)) - handicap
        return xp.where(self.side(values) > 0, values + (self.shift - xp.abs(self.shift)), low)

    def best_first(self, values: Array, errors: ArrayLike = 0.0) -> Array:
        return xp.argsort(-self.priority(values, errors), stable=True)

    # Accuracy.

    def tolerances(self, values: Array, width: ArrayLike) -> Array:
        """The residual that `tol` allows each value, in a spectrum of this width.

        It is relative to the width where that is less than the value, so that A + cI converges as
        A does, but it never asks for much more than the value's own last digit.
        """
        tol, size = self.settings.tol, xp.abs(values + self.shift)
        relevant = xp.minimum(xp.minimum(size, xp.abs(values)), width)
        allowed = xp.maximum(tol * relevant, xp.minimum(tol, self.validation.eps / 8) * size)
        if self.sigma is None:
            return allowed
        return allowed + MAX_FLOOR * epsilon(tol.dtype) * xp.abs(self.sigma)  # A − σB is rounded

    def resolving(self, tolerances: Array, wanted: Array) -> Array:
        """These `tolerances`, lowered toward `wanted` but not below those of the default `tol`."""
        share = self.flat_rounding().default_tol / self.settings.tol
        return xp.minimum(tolerances, xp.fmax(share * tolerances, wanted))

    def sizes(self, rounding: Rounding, values: Array, vectors: Sides) -> Array:
        return rounding.sizes(vectors)

    def seeing(self, rounding: Rounding, values: Array, vectors: Sides) -> Rounding:
        return rounding.seeing(values, vectors)

    def judge(
        self, rounding: Rounding, ritz: Ritz, tolerances: Array, floor: ArrayLike
    ) -> Residuals:
        return rounding.judge(ritz.residuals, ritz.vectors, tolerances, floor)

    def squared_lengths(self, vectors: Array) -> Array:
        return xp.ones(vectors.shape[1], self.shift.dtype)

    def residuals(self, pairs: Pairs) -> Array:
        """Their norms, in the input's own terms."""
        return pairs.residuals * self.validation.scale

    def errors(self, values: Array, sizes: Array) -> Array:
        """The bound on what rounding the entries does to each value."""
        return self.flat_rounding().errors(values + self.shift, sizes + xp.abs(self.shift))

    def norm(self, pairs: Pairs) -> Array:
        """A positive estimate of ‖A‖."""
        norm = pairs.rounding.norm + xp.abs(self.shift)
        return xp.where(norm > 0, norm, 1)

    def resolution(self, pairs: Pairs) -> Resolution:
        # Long sums of equal terms round in one direction.
        sizes = xp.abs(pairs.values + self.shift)
        slack = max(self.lengths) ** 0.5 * self.validation.eps * xp.abs(pairs.values)
        slack += 0 if pairs.slack is None else pairs.slack
        if self.target.which == "smallest":  # one that is not given as zero has two right digits
            slack = xp.where(
                sizes > 0, xp.minimum(slack, 0.99 * sizes / NULL - pairs.errors), slack
            )
        return Resolution(pairs.errors, self.side(pairs.values), pairs.width, slack=slack)

    def flat_rounding(self, norm: Array | None = None) -> Rounding:
        return Rounding.flat(self.lengths, self.validation.eps, self.validation.noise, norm)

    def equilibrated(self, rounding: Rounding, needed: Array) -> Rounding:
        return rounding.equilibrated(self.lengths, self.row_sizes, needed & self.usable)

    def softest_row(self, needed: Array) -> Array:
        """The part of ‖A‖ that the smallest row holds, if that is `needed`, and otherwise zero."""
        return xp.min(self.equilibrated(self.flat_rounding(), needed).rows)

    def row_sizes(self, factors: Sides) -> Sides:
        """Estimated by products. A row that is mostly noise has the size that would cause it."""
        is_noisy = self.source.noisy

        def probes(factor: Array, length: int) -> Array:
            block = random_block(self.settings.seed(2), (length, _SIZE_PROBES), self.dtype)
            block *= factor * length**0.5
            return with_mixture(block) if is_noisy else block

        def sizes(images: Array) -> Array:
            size = reduce_columns(maxima=[xp.abs(images.T)])[0][:, None]
            if not is_noisy:
                return size
            return xp.maximum(
                size, xp.abs(mixture_error(images)) / (FLOOR * self.flat_rounding().eps)
            )

        return tuple(map(sizes, self.rough_images(tuple(map(probes, factors, self.lengths)))))

    # Beyond the kept pairs.

    def deflated(self, pairs: Pairs, shifts: Array, nearest: Array | slice) -> Deflated:
        """The systems for `shifts`. `nearest` picks the kept pair that each belongs to."""
        raise NotImplementedError

    def subspace(self, pairs: Pairs, solve: DeflatedSolve) -> Subspace:
        """The pairs in the input's own terms, as a differentiable function of it."""
        raise NotImplementedError


def hermitian_solve(
    apply: Callable[[Point, Sides], Sides],
    solve: Callable[[Point, Sides], Sides],
    point: Point,
    rhs: Sides,
) -> Sides:
    """`linear_solve`, for an `apply` that is Hermitian at this `point`, though not beside it."""

    def solve_transposed(point: Point, b: Sides) -> Sides:
        return jax.tree.map(xp.conj, solve(point, jax.tree.map(xp.conj, b)))

    return linear_solve(apply, solve, solve_transposed, point, rhs)
