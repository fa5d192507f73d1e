"""What a solver is asked to do, and what it answers."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._jax.pytree import pytree, static
from jaxdecomp._jax.rules import linear_solve
from jaxdecomp._kernels.conjugate_residual import Descent
from jaxdecomp._kernels.products import column_dots, column_norms
from jaxdecomp._kernels.random import fold, random_block, seed_from
from jaxdecomp._kernels.scaling import epsilon
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.survey import Survey, mixture_error, with_mixture
from jaxdecomp._rounding import FLOOR, Rounding, Sides, default_tol
from jaxdecomp._subspace.clusters import Resolution
from jaxdecomp._subspace.subspace import Subspace

Which = Literal["largest", "smallest", "magnitude"]
# For each side, a function from a block and a seed to orthonormal columns that are new to a basis.
Extenders = Sequence[Callable[[Array, Array], Array]]
Point = TypeVar("Point")
_SIZE_PROBES = 7


class Target(NamedTuple):
    """Which pairs are wanted."""

    k: int
    which: Which = "largest"


class Settings(NamedTuple):
    """The options that stay dynamic, so that a new value does not compile again."""

    tol: Array
    max_iter: Array
    key_words: Array

    def seed(self, stream: int) -> Array:
        return fold(seed_from(self.key_words), stream)


class Ritz(NamedTuple):
    """Approximate pairs, with the products that show how good they are."""

    values: Array
    vectors: Sides
    images: Sides  # A V, or Aᴴ U and A V: each lies on the same side as its `vectors`
    duals: Array | None = None  # B V, for A v = λ B v

    @property
    def residuals(self) -> Sides:
        values = self.values.astype(self.vectors[0].dtype)
        along = self.vectors if self.duals is None else (self.duals,)
        return tuple(y - x * values for x, y in zip(along, self.images, strict=True))

    @property
    def residual_norms(self) -> Array:
        norms = [column_norms(residual) for residual in self.residuals]
        return jnp.maximum(norms[0], norms[-1])

    def sharpened(self) -> "Ritz":
        """With Rayleigh quotients for values. As a small correction, they round only once."""
        shifts = [column_dots(x, r) for x, r in zip(self.vectors, self.residuals, strict=True)]
        return self._replace(values=self.values + sum(shifts) / len(shifts))

    def take(self, columns: Array | slice) -> "Ritz":
        return jax.tree.map(lambda x: x[..., columns], self)


class Pairs(NamedTuple):
    """A solver's answer: k pairs of the problem's operator, with the wanted end first."""

    values: Array
    vectors: Sides
    residuals: Array
    errors: Array  # what rounding may have done to each value
    following: Array  # the best estimate of value k + 1; NaN if there is none
    width: Array  # of the spectrum, as far as it has been seen
    rounding: Rounding
    converged: Array
    leading: Array  # for each pair, whether it is known to be a rough form of a wanted one
    matvecs: Array
    cycles: Array
    # By-products that make the derivative cheaper.
    dropped: tuple[Array, Array] | None = None  # all other values, and their vectors V
    gram: tuple[Array, Array] | None = None  # Aᴴ A, and whether it resolves these pairs
    conditions: Array | None = None  # of the values, where they may exceed 1


class Gap(NamedTuple):
    """For each of some bars, a Hermitian G that is positive definite if no value lies beyond it.

    G acts on the side of V, and leaves the kept vectors out of account. The derivative solves with
    it, the audit tests whether it is definite, and Jacobi–Davidson grows its basis by it.
    """

    apply: Callable[[Array], Array]  # S G S, column by column, with a norm near 1
    damping: Array  # S, a diagonal preconditioner
    at: Callable[[Array], Array]  # from values of A to those of G
    # A solve by the user's preconditioner, given the right-hand side, `tol` and a least curvature.
    guided: Callable[[Array, ArrayLike, ArrayLike], Descent] | None = None


# From a right-hand side for each kept pair to the least-norm solution of its `Gap`, and the part of
# the right-hand side that lies along ties.
Outside = Callable[["Problem", Pairs, Array], tuple[Array, Array]]


@pytree
class Problem(abc.ABC):
    """One batch member. Only `source` is differentiable.

    `General` has solvers and a rule of its own, and lacks the methods that assume real values.
    """

    operator: Operator  # what solvers work on: the input over its scale, less `shift`, never wide
    source: Operator  # the same, but not shifted
    shift: Array
    survey: Survey
    settings: Settings
    start: Array | None  # guesses at V; zero columns are ignored
    target: Target = static()
    known: Any = dataclasses.field(default=None, kw_only=True)  # what an earlier run has found

    has_mass: ClassVar[bool] = False  # whether there is a B

    @property
    def k(self) -> int:
        return self.target.k

    @property
    def usable(self) -> Array:
        """False for refused input, on which no work should be spent."""
        return self.survey.status == 0

    # Geometry.

    @property
    @abc.abstractmethod
    def lengths(self) -> tuple[int, ...]:
        """The length of a vector on each side."""

    @abc.abstractmethod
    def images(self, vectors: Sides) -> Sides:
        """The products that `Ritz` holds."""

    def weighted(self, block: Array) -> Array:
        """B block, for the B in which the vectors V are orthonormal."""
        return block

    def duals(self, vectors: Sides) -> Array | None:
        return self.weighted(vectors[0]) if self.has_mass else None

    def ritz(self, values: Array, vectors: Sides) -> Ritz:
        return Ritz(values, vectors, self.images(vectors), self.duals(vectors))

    def extend(self, new_part: Extenders, block: Array, seed: Array) -> tuple[Sides, Sides]:
        """The vectors that `block` adds to a basis, and their images: a step of block Lanczos."""
        vectors = (new_part[0](block, seed),)
        return vectors, self.images(vectors)

    def decompose(self, matrix: Array) -> tuple[Array, Sides]:
        """All pairs of an array, the largest value first."""
        raise NotImplementedError

    def rotate(self, square: Array) -> Sides:
        """All vectors of a nearly diagonal array, slowly, but with no library's errors."""
        raise NotImplementedError

    def side(self, values: Array) -> Array:
        """+1 for each value that is wanted for being high, and −1 for being low."""
        if self.target.which == "magnitude":
            return jnp.where(values + self.shift < 0, -1, 1).astype(values.dtype)
        return jnp.full_like(values, 1 if self.target.which == "largest" else -1)

    def merit(self, values: Array, errors: ArrayLike = 0.0) -> Array:
        """Higher for a value that is wanted more. Of +λ and −λ, the positive one is."""
        if self.target.which != "magnitude":
            return self.side(values) * values
        handicap = default_tol(values.dtype) * jnp.abs(values + self.shift) + 2 * errors
        # All merits are less by |shift|, which keeps the digits of values near the shift.
        low = -values - (self.shift + jnp.abs(self.shift)) - handicap
        return jnp.where(self.side(values) > 0, values + (self.shift - jnp.abs(self.shift)), low)

    # Accuracy.

    def tolerances(self, values: Array, width: ArrayLike) -> Array:
        """The residual that `tol` allows each value, in a spectrum of this width.

        It is relative to the width where that is less than the value, so that A + cI converges as
        A does, but it never asks for much more than the value's own last digit.
        """
        tol, size = self.settings.tol, jnp.abs(values + self.shift)
        relevant = jnp.minimum(jnp.minimum(size, jnp.abs(values)), width)
        return jnp.maximum(tol * relevant, jnp.minimum(tol, epsilon(tol.dtype) / 8) * size)

    def sizes(self, rounding: Rounding, values: Array, vectors: Sides) -> Array:
        return rounding.sizes(vectors)

    def seeing(self, rounding: Rounding, values: Array, vectors: Sides) -> Rounding:
        return rounding.seeing(values, vectors)

    def excess(self, rounding: Rounding, ritz: Ritz, tolerances: Array, floor: ArrayLike) -> Array:
        return rounding.excess(ritz.residuals, ritz.vectors, tolerances, floor)

    def stretch(self, pairs: Pairs) -> Array:
        """Each vector's squared length."""
        return jnp.ones_like(pairs.values)

    def residuals(self, pairs: Pairs) -> Array:
        """Their norms, in the input's own terms."""
        return pairs.residuals * self.survey.scale

    def errors(self, rounding: Rounding, values: Array, vectors: Sides) -> Array:
        return rounding.errors(
            values + self.shift, self.sizes(rounding, values, vectors) + jnp.abs(self.shift)
        )

    def norm(self, pairs: Pairs) -> Array:
        """A positive estimate of ‖A‖."""
        norm = pairs.rounding.norm + jnp.abs(self.shift)
        return jnp.where(norm > 0, norm, 1)

    def resolution(self, pairs: Pairs) -> Resolution:
        return Resolution(pairs.errors, self.side(pairs.values), pairs.width)

    def flat_rounding(self) -> Rounding:
        return Rounding.flat(self.lengths, self.survey.noise)

    def refined(
        self,
        rounding: Rounding,
        values: Array,
        vectors: Sides,
        wanted: Array,
        row_sizes: Callable[[Sides], Sides] | None = None,
    ) -> Rounding:
        """`rounding` after seeing these pairs; measured, if the `wanted` values are too small."""
        rounding = rounding.seeing(values, vectors)
        needed = self.usable & rounding.is_too_coarse(jnp.abs(wanted + self.shift))
        return rounding.measure(row_sizes or self._row_sizes, needed).seeing(values, vectors)

    def softest_row(self, needed: Array) -> Array:
        """The part of ‖A‖ that the smallest row holds, if that is `needed`, and otherwise zero."""
        rounding = self.flat_rounding().measure(self._row_sizes, needed)
        return rounding.level * jnp.min(rounding.weights[0]) ** 2

    def _row_sizes(self, factors: Sides) -> Sides:
        """Estimated by products. A row that is mostly noise has the size that would cause it."""
        dtype, eps = self.operator.dtype, self.flat_rounding().eps

        def probes(factor: Array) -> Array:
            block = random_block(self.settings.seed(2), (len(factor), _SIZE_PROBES), dtype)
            return with_mixture(block * (factor * len(factor) ** 0.5).astype(dtype))

        def sizes(images: Array) -> Array:
            size = jnp.max(jnp.abs(images), axis=1, keepdims=True)
            return jnp.maximum(size, jnp.abs(mixture_error(images)) / (FLOOR * eps))

        return tuple(map(sizes, self.images(tuple(map(probes, factors)))))

    # Beyond the kept pairs.

    def gap(self, pairs: Pairs, bars: Array, nearest: Array | slice) -> Gap:
        """The systems for `bars`. `nearest` picks the kept pair that each bar belongs to."""
        raise NotImplementedError

    def subspace(self, pairs: Pairs, outside: Outside) -> Subspace:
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
        return jax.tree.map(jnp.conj, solve(point, jax.tree.map(jnp.conj, b)))

    return linear_solve(apply, solve, solve_transposed, point, rhs)
