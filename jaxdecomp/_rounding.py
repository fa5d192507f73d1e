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

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxdecomp._backend import on_host, repeat, select, xp
from jaxdecomp._linalg.products import column_lengths, largest, reduce_columns
from jaxdecomp._linalg.scaling import epsilon, reciprocal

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


def default_tol(dtype: DTypeLike) -> float:
    return 1e-5 if np.finfo(dtype).bits == 32 else 1e-10


def cluster_width(block: int) -> float:
    """In residuals, the width of a cluster in which a random block may overlook a member.

    The chance of that falls as width^-block.
    """
    return max(1e6 ** (1 / block), 2.0)


def is_steep(stiff: Array, soft: Array) -> Array:
    """Whether two sizes are so far apart that a preconditioner pays."""
    return stiff > 256 * soft


def generous_width(values: Array, errors: Array) -> Array:
    """A width for ties, where taking two close values for tied loses nothing."""
    return 2 * default_tol(values.dtype) * xp.abs(values) + 4 * CROWDED * errors


def widths_at_cut(values: Array, errors: Array, next_value: Array) -> Array:
    """How close to each kept value a dropped one must be to count as tied with it.

    Once the cut is tied there is no derivative left to lose, so the widths are then generous. That
    keeps the whole of a computed cluster tied, such as the values of an orthogonal matrix.
    """
    generous = generous_width(values, errors)
    cut_is_tied = xp.abs(values[-1] - next_value) <= TIED * errors[-1]
    in_that_tie = cut_is_tied & (xp.abs(values - values[-1]) <= generous)
    return xp.where(in_that_tie, generous, TIED * errors)


class Residuals(NamedTuple):
    """For each pair."""

    ratios: Array  # over what it may be
    norms: Array
    bounds: Array  # on the error of the value. Stiff rows count less, as they move it less.


class Rounding(NamedTuple):
    """The model above. It starts flat, since measuring E and D takes products."""

    weights: Sides  # D, or D and E, as columns; if flat, all 1, or on the host a single 1
    level: Array  # an estimate of ‖Â‖
    norm: Array  # an estimate of ‖A‖
    unit: Array  # the eps of the input's dtype
    eps: Array  # of a product, which for a function may be more

    @classmethod
    def flat(
        cls, lengths: tuple[int, ...], unit: Array, noise: Array, norm: Array | None
    ) -> "Rounding":
        """`noise` is the measured relative error of a product."""
        # The host needs no fixed shapes, and one weight for all rows spares it many passes.
        weights = tuple(xp.ones((1 if on_host() else n, 1), unit.dtype) for n in lengths)
        norm = xp.zeros_like(unit) if norm is None else norm
        return cls(weights, norm, norm, unit, xp.maximum(unit, noise / FLOOR))

    @property
    def default_tol(self) -> Array:
        is_single = self.unit > epsilon(np.float64)
        return xp.where(is_single, default_tol(np.float32), default_tol(np.float64)).astype(
            self.unit.dtype
        )

    @property
    def rows(self) -> Array:
        """As a column, the part of ‖A‖ that each row of a square matrix holds."""
        return self.level * self.weights[0] ** 2

    def _spans(self, vectors: Sides) -> list[Array]:
        # Times this power of two, the squares of the least weights stay in range. It comes last,
        # so that XLA computes the spans only once in a loop.
        lift = 2.0 ** round(0.3 * xp.finfo(self.eps.dtype).maxexp)
        return [
            column_lengths(x) if len(w) == 1 else column_lengths(w * x * lift, joint=True) / lift
            for w, x in zip(self.weights, vectors, strict=True)
        ]

    def seeing(self, values: Array, vectors: Sides) -> "Rounding":
        """With both norms raised to what these Rayleigh quotients show, unless those are NaN."""
        spans, sizes = self._spans(vectors), xp.abs(values)[:, None]
        level, norm = reduce_columns(
            maxima=(sizes * reciprocal(spans[0] * spans[-1])[:, None], sizes)
        )
        return self._replace(level=xp.fmax(self.level, level[0]), norm=xp.fmax(self.norm, norm[0]))

    def sizes(self, vectors: Sides) -> Array:
        """The part of ‖A‖ that each pair feels: ‖Â‖ ‖E u‖ ‖D v‖."""
        spans = self._spans(vectors)
        return xp.minimum(self.level * spans[0] * spans[-1], self.norm)

    def errors(self, values: Array, sizes: Array) -> Array:
        """The bound on what rounding has done to each value."""
        return self.eps * (1.5 * sizes + 1.5 * xp.abs(values))

    def floor_unit(self, floor: ArrayLike) -> Array:
        """A floor, relative to a pair's size. Noise was measured, so it needs less of a margin."""
        return xp.maximum(floor * self.unit, (floor * FLOOR) ** 0.5 * self.eps)

    def judge(
        self, residuals: Sides, vectors: Sides, tolerances: Array, floor: ArrayLike
    ) -> Residuals:
        """Each residual may be its tolerance, plus `floor` rounding errors."""
        spans, tiny, sides = self._spans(vectors), xp.finfo(self.eps.dtype).tiny, []
        sizes = xp.maximum(xp.minimum(self.level * spans[0] * spans[-1], self.norm), tiny)
        for residual, weight, span in zip(residuals, self.weights, spans[::-1], strict=True):
            rows = xp.maximum(xp.minimum(self.level * span * weight, self.norm), sizes)
            allowed = xp.maximum(tolerances + self.floor_unit(floor) * rows, tiny)
            size = column_lengths(residual)[None] if len(weight) == 1 else xp.abs(residual)
            sides.append(reduce_columns([(size / x) ** 2 for x in (allowed, 1, rows)], joint=True))
        ratios, norms, bounds = (
            xp.sqrt(xp.maximum(*x)) for x in zip(sides[0], sides[-1], strict=True)
        )
        return Residuals(ratios, norms, xp.fmin(bounds * sizes, norms))

    def is_too_coarse(self, magnitudes: Array) -> Array:
        """Whether a flat floor would decide the accuracy of values of these magnitudes."""
        return FLOOR * self.unit * self.norm > -self.default_tol * largest(-magnitudes)

    def equilibrated(
        self, lengths: tuple[int, ...], row_sizes: Callable[[Sides], Sides], needed: Array
    ) -> "Rounding":
        """A flat model, with weights from Ruiz's iteration (RAL-TR-2001-034) if they are `needed`.

        `row_sizes(factors)` gives, for each side, the sizes of the rows of A or Aᴴ after its
        columns are multiplied by the factors of the other side.
        """
        info = xp.finfo(self.eps.dtype)
        least = float(info.tiny) ** 0.7  # `_spans` can still square this

        def apart(columns: Array) -> Sides:
            return tuple(columns[:n, i : i + 1] for i, n in enumerate(lengths))

        def step(state: _Balancing) -> _Balancing:
            factors = 1 / state.weights
            rows = xp.hstack(
                [xp.pad(x, ((0, max(lengths) - len(x)), (0, 0))) for x in row_sizes(apart(factors))]
            )
            size, empty = rows * factors, rows == 0
            weights = state.weights * xp.sqrt(size)
            lows = (xp.where(empty, -xp.inf, -x) for x in (size, weights))
            most, fewest, finest = reduce_columns(maxima=(size, *lows))
            imbalance = xp.max(xp.minimum(most / -fewest, info.max / 4))
            # An empty row has no scale of its own. It takes the finest, so true zeros converge.
            weights = xp.where(most > 0, xp.maximum(xp.where(empty, -finest, weights), least), 1)
            # No scaling evens out a hub and its leaves, and the weights would drift apart.
            helps = state.again & (imbalance <= state.imbalance / 2)
            return _Balancing(
                select(helps, weights, state.weights),
                imbalance,
                xp.where(state.again & xp.isinf(state.imbalance), most[0], state.largest),
                helps & (imbalance > _BALANCED),
            )

        if on_host() and not needed:
            return self
        zero, ones = xp.zeros_like(self.eps), xp.ones((max(lengths), len(lengths)), info.dtype)
        first = _Balancing(ones, zero + xp.inf, zero, needed)
        weights, _, most, _ = repeat(lambda state: state.again, step, first)
        # The weights now hold the whole scale. The size of a row is at most about 3 times its norm.
        level = xp.where(needed, xp.sign(most), self.level)
        return self._replace(
            weights=apart(weights), level=level, norm=xp.maximum(self.norm, most / 3)
        )


class _Balancing(NamedTuple):
    weights: Array  # a column for each side; the shorter is padded
    imbalance: Array  # the largest row over the smallest
    largest: Array  # of the rows of A itself
    again: Array  # whether the last step helped, and left the rows uneven
