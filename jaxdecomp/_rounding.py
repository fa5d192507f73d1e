"""What rounding can do to a pair. Every floor, error bound and tie width comes from here.

Real matrices are graded: features differ in units, and some rows carry penalties. Their entries
determine the small pairs far better than eps·‖A‖. So A is written as E Â D, with positive diagonal
E and D (equal, if A is Hermitian) such that all rows and columns of Â have one size. Rounding the
entries of A, or a product with it, then changes

    row i of A v   by about  eps · ‖Â‖ · Eᵢ · ‖D v‖,
    uᴴ A v         by about  eps · ‖Â‖ · ‖E u‖ · ‖D v‖.

A pair whose residual is within the first, row by row, is exact for a matrix that differs from A by
no more than such rounding, and so its value is within the second. So it is if the whole
residual is within the second, and each row may take the larger. With E = D = I both are eps·‖A‖.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxdecomp._jax.control import repeat, select
from jaxdecomp._kernels.products import column_maxima, column_norms
from jaxdecomp._kernels.scaling import epsilon, reciprocal

# One array for each side of a problem: (V,) for eigenpairs, and (V, U) for singular triplets.
Sides = tuple[Array, ...]

# Floors on a residual, in units of its rounding error. An iteration aims at the first, and settles
# for up to the second if it stalls.
FLOOR = 4.0
MAX_FLOOR = 64.0
# A solver that measures its residuals only once cannot go on, and settles for this at once.
ONE_CHECK_FLOOR = 20.0
# Widths, in units of a value's error bound. Within TIED, the order of two values is rounding error.
# Within CROWDED, so is most of f(λ₁) − f(λ₂). Within NULL of zero, a value counts as zero.
TIED = 1.0
CROWDED = 4.0
NULL = 2.0
# A squared singular value within this many of zero may be out of order, whatever its residual.
RESOLVED = 1000
# Below this many eps of its terms, a difference of squares has too few digits left.
CANCELLED = 4096
# As NULL, for a spread of data, which whitening would magnify. Centring adds its own rounding.
NULL_IN_DATA = 8.0
# A column whose deviation is within this many roundings of its mean is constant.
CONSTANT = 2.0

# A random probe's component along a given vector is about 1/√n. It is below this share of that with
# probability 0.8%, so two probes both overlook the vector less than once in 10,000 times.
OVERLOOKED = 0.01

# Each step takes the square root of the rows' imbalance. The last starts from within this factor.
_BALANCED = 32.0
_MAX_STEPS = 8


def default_tol(dtype: DTypeLike) -> float:
    return 1e-5 if np.finfo(dtype).bits == 32 else 1e-10


def rounding_unit(noise: Array) -> Array:
    """The eps of a product whose relative error was measured as `noise`."""
    return jnp.maximum(epsilon(noise.dtype), noise / FLOOR)


def direct_floor(length: int) -> float:
    """The floor for a direct method, whose backward error grows with the size."""
    return FLOOR * (8 + length**0.5)


def is_steep(stiff: Array, soft: Array) -> Array:
    """Whether two sizes are so far apart that a preconditioner pays."""
    return stiff > 256 * soft


def generous_width(values: Array, errors: Array) -> Array:
    """A width for ties, where taking two close values for tied loses nothing."""
    return 2 * default_tol(values.dtype) * jnp.abs(values) + 4 * CROWDED * errors


def widths_at_cut(values: Array, errors: Array, following: Array) -> Array:
    """How close to each kept value a dropped one must be to count as tied with it.

    Once the cut is tied there is no derivative left to lose, so the widths are then generous. That
    keeps the whole of a computed cluster tied, such as the values of an orthogonal matrix.
    """
    generous = generous_width(values, errors)
    cut_is_tied = jnp.abs(values[-1] - following) <= TIED * errors[-1]
    in_that_tie = cut_is_tied & (jnp.abs(values - values[-1]) <= generous)
    return jnp.where(in_that_tie, generous, TIED * errors)


class Rounding(NamedTuple):
    """The model above. It starts flat, since measuring E and D takes products."""

    weights: Sides  # D, or D and E, as columns whose largest entry is 1
    level: Array  # an estimate of ‖Â‖
    norm: Array  # an estimate of ‖A‖
    eps: Array  # of a product, which for a function may exceed that of its dtype
    measured: Array

    @classmethod
    def flat(cls, lengths: tuple[int, ...], noise: Array) -> "Rounding":
        """`noise` is the measured relative error of a product."""
        weights = tuple(jnp.ones((length, 1), noise.dtype) for length in lengths)
        zero = jnp.zeros_like(noise)
        return cls(weights, zero, zero, rounding_unit(noise), jnp.bool_(False))

    def _spans(self, vectors: Sides) -> list[Array]:
        return [column_norms(w * jnp.abs(x)) for w, x in zip(self.weights, vectors, strict=True)]

    def seeing(self, values: Array, vectors: Sides) -> "Rounding":
        """With both norms raised to what these Rayleigh quotients show."""
        spans, sizes = self._spans(vectors), jnp.abs(values)
        level = column_maxima(sizes * reciprocal(spans[0] * spans[-1]))
        norm = jnp.maximum(self.norm, column_maxima(sizes))
        return self._replace(level=jnp.maximum(self.level, level), norm=norm)

    def sizes(self, vectors: Sides) -> Array:
        """The part of ‖A‖ that each pair feels: ‖Â‖ ‖E u‖ ‖D v‖."""
        spans = self._spans(vectors)
        return jnp.minimum(self.level * spans[0] * spans[-1], self.norm)

    def size_outside(self, vectors: Array) -> Array:
        """The largest part of ‖A‖ that a vector at right angles to these can feel."""
        room = 1 - jnp.sum(jnp.abs(vectors) ** 2, axis=1, keepdims=True) - FLOOR * self.eps
        return jnp.minimum(self.level * jnp.max(self.weights[0] ** 2 * room), self.norm)

    def errors(self, values: Array, sizes: Array) -> Array:
        """The bound on what rounding has done to each value."""
        return self.eps * (1.5 * sizes + 1.5 * jnp.abs(values))

    def floor_unit(self, floor: ArrayLike) -> Array:
        """A floor, relative to a pair's size. Noise was measured, so it needs less of a margin."""
        return jnp.maximum(floor * epsilon(self.eps.dtype), (floor * FLOOR) ** 0.5 * self.eps)

    def excess(
        self, residuals: Sides, vectors: Sides, tolerances: Array, floor: ArrayLike
    ) -> Array:
        """Each residual over what it may be: its tolerance, plus `floor` rounding errors."""
        unit = self.floor_unit(floor)
        tiny = jnp.finfo(self.eps.dtype).tiny
        ratios, sizes = [], self.sizes(vectors)
        for residual, weight, span in zip(
            residuals, self.weights, self._spans(vectors)[::-1], strict=False
        ):
            allowed = tolerances + unit * jnp.clip(self.level * weight * span, sizes, self.norm)
            ratios.append(column_norms(jnp.abs(residual) / jnp.maximum(allowed, tiny)))
        return functools.reduce(jnp.maximum, ratios)

    def damping(self, values: Array, sizes: Array) -> Array:
        """For pairs of these values and sizes, diagonals S that even out the rows of λ − A.

        In S (λ − A) S they all have about the pair's size. S is the identity unless the pairs are
        soft enough for that to be worth having.
        """
        rows = self.level * self.weights[0] ** 2 + jnp.abs(values) + self.eps * sizes
        return jnp.where(is_steep(self.norm, jnp.min(sizes)), jnp.sqrt(sizes / rows), 1)

    def is_too_coarse(self, magnitudes: Array) -> Array:
        """Whether the flat floor would decide the accuracy of values of these magnitudes."""
        finest = default_tol(self.eps.dtype) * -column_maxima(-magnitudes)
        return ~self.measured & (FLOOR * epsilon(self.eps.dtype) * self.norm > finest)

    def measure(self, row_sizes: Callable[[Sides], Sides], needed: Array) -> "Rounding":
        """Find the weights by Ruiz's iteration (RAL-TR-2001-034), if they are `needed`.

        `row_sizes(factors)` gives, for each side, the sizes of the rows of A or Aᴴ after its
        columns are multiplied by the factors of the other side.
        """
        State = tuple[Rounding, Array, Array]
        info = jnp.finfo(self.eps.dtype)
        least = float(info.tiny) ** 0.5 / float(info.eps)  # the squares of weights stay in range

        def step(state: State) -> State:
            old, steps, active = state
            found = row_sizes(tuple(1 / weight for weight in old.weights))
            sizes = [size / weight for size, weight in zip(found, old.weights, strict=True)]
            weights, uneven = [], jnp.bool_(False)
            for size, weight in zip(sizes, old.weights, strict=True):
                empty, largest = size == 0, column_maxima(size)
                uneven |= jnp.any(~empty & (_BALANCED * size < largest))
                weight = weight * jnp.sqrt(size * reciprocal(largest))
                # An empty row has no scale of its own. It takes the finest, so true zeros converge.
                finest = -column_maxima(-jnp.where(empty, 1, weight))
                weights.append(jnp.where(empty, finest, weight))
            tops = [column_maxima(weight)[0] for weight in weights]
            largest_row = column_maxima(sizes[0])[0]
            new = old._replace(
                weights=tuple(
                    jnp.maximum(w / top, least) for w, top in zip(weights, tops, strict=True)
                ),
                level=largest_row * tops[0] * tops[-1],
                # The size of a row is at most about three times its norm.
                norm=jnp.maximum(old.norm, jnp.where(steps == 0, largest_row / 3, 0)),
                measured=jnp.bool_(True),
            )
            return select(active, new, old), steps + 1, active & uneven & (steps < _MAX_STEPS)

        return repeat(lambda state: state[2], step, (self, jnp.int32(0), needed))[0]
