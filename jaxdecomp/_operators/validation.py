"""A first look at an operator: its size, its noise, and whether it is fit to decompose."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxdecomp._backend import loop, on_host, when, xp
from jaxdecomp._linalg.products import (
    adjoint,
    column_maxima,
    hermitian_part,
    inner,
    largest,
    matmul,
    real_diagonal,
    reduce_columns,
    squared,
    totals,
)
from jaxdecomp._linalg.random import fold, random_block
from jaxdecomp._linalg.scaling import epsilon, power_of_two, reciprocal
from jaxdecomp._operators.base import HermitianPart, Operator, Scaled
from jaxdecomp._operators.dense import Dense
from jaxdecomp._status import Status, fault, first_fault

_PROBES = 4
# A huge entry is scaled down only to this size, so that ordinary ones beside it do not underflow.
_HEADROOM = 2.0**21
_SKEW_ROUNDS = 64
_MAX_SKEW = 0.01
_MAX_NOISE = 0.05
# Asymmetry below this many eps is rounding error.
_ROUNDED = 16
# A multiple of the identity is dominant if it makes up this share of the images' squares.
_DOMINANT = 0.98


class Validation(NamedTuple):
    scale: Array  # a power of two; the input over it has entries of moderate size
    eps: Array  # of the input's dtype, whatever precision a solver works in
    noise: Array  # the relative error of a product, where it exceeds rounding
    status: Array
    matvecs: Any
    # Of a skew part that exceeds rounding: the norm of its largest row, and of a usual one.
    skew: tuple[Array, Array] | None = None
    # The harmonic mean of its rows' norms. Every value feels that much of ‖A‖.
    felt: Array | None = None
    # Of a function, a dominant multiple of the identity, which can come off only after a product.
    offset: Array | None = None

    @classmethod
    def of(cls, scale: Array, status: Array, matvecs: int = 0) -> "Validation":
        eps = xp.asarray(epsilon(scale.dtype), scale.dtype)
        return cls(scale, eps, 0 * eps, status, np.int32(matvecs))

    def refusing(self, condition: Array, status: Status) -> "Validation":
        return self._replace(status=first_fault(self.status, fault(condition, status)))

    def is_unexplained(self, mismatch: Array) -> Array:
        """Whether two products of a function disagree by more than its noise accounts for."""
        return ~(mismatch <= xp.maximum(8 * self.noise, xp.sqrt(self.eps)))


def _relative(part: Array, whole: Array) -> Array:
    """The ratio of their root-mean-square entries."""
    parts, wholes = totals(*xp.broadcast_arrays(squared(part), squared(whole)))
    return xp.sqrt(parts * reciprocal(wholes))


def _harmonic_row(sums: Array) -> Array:
    """From the sums of the sizes of each row's images. A probe's entries are near 1 / √n."""
    count, inverses = totals(xp.sign(sums), reciprocal(sums))
    return count * reciprocal(inverses) * (len(sums) ** 0.5 / (0.6 * _PROBES))


def with_mixture(probes: Array) -> Array:
    """`probes` and a mixture of them, whose image should be that mixture of their images."""
    return xp.hstack([probes, matmul(probes, _mixture(probes))])


def mixture_error(images: Array) -> Array:
    """By how much it is not, for the images of `with_mixture`."""
    return matmul(images, xp.vstack([-_mixture(images[:, :-1]), np.ones((1, 1), images.dtype)]))


def _mixture(probes: Array) -> Any:
    turn = 1j if xp.iscomplexobj(probes) else -1
    shares = [0.7, -0.5, 0.3 * turn, 0.4, *[0] * (probes.shape[1] - 4)]
    return np.array(shares, probes.dtype)[:, None]


def _by_entries(matrix: Array, matvecs: int = 0) -> Validation:
    sizes = xp.abs(matrix)
    # XLA's maximum over a large array can pass over a NaN.
    sizes = sizes if on_host() else xp.where(xp.isnan(sizes), xp.inf, sizes)
    size = largest(reduce_columns(maxima=[sizes])[0])
    huge = float(xp.finfo(size.dtype).max) ** 0.625  # 2⁸⁰ in float32, far above any usual entry
    scale = power_of_two(xp.maximum(xp.minimum(size, huge), size / _HEADROOM))
    return Validation.of(scale, fault(~xp.isfinite(size), Status.NOT_FINITE), matvecs)


def _by_products(operator: Operator, seed: Array) -> tuple[Validation, Array, Array]:
    """With the probes and their scaled images, which any NaN or Inf entry spoils."""
    probes = random_block(seed, (operator.shape[1], _PROBES), operator.dtype)
    images = operator.matmul(with_mixture(probes) if operator.noisy else probes)
    found = _by_entries(images, images.shape[1])
    images = images * (1 / found.scale)
    if operator.noisy:
        noise = _relative(mixture_error(images), images[:, :-1])
        found = found._replace(noise=noise).refusing(noise > _MAX_NOISE, Status.NOT_LINEAR)
    return found, probes, images[:, :_PROBES]


def validate_general(
    operator: Operator, seed: Array, by_entries: bool
) -> tuple[Validation, Operator]:
    """The findings, and the same map in the form that suits further products."""
    if by_entries and not operator.noisy:
        matrix = operator.entries()
        return _by_entries(matrix), Dense(matrix, spread=operator.sharded)
    operator = operator.prepared()
    found, probes, images = _by_products(operator, seed)
    if operator.given_adjoint:
        returned, form = Scaled(operator, 1 / found.scale).rmatmul(images), inner(images, images)
        mismatch = _relative(inner(probes, returned) - form, form)
        found = found.refusing(found.is_unexplained(mismatch), Status.WRONG_ADJOINT)
    return found, operator


def validate_hermitian(
    operator: Operator, seed: Array, by_entries: bool, shifts: bool
) -> tuple[Validation, Operator, Array]:
    """The findings, the Hermitian part over the scale and less a shift, and that shift."""
    if operator.storage == "function":
        return _hermitian_function(operator.prepared(adjoint=False), seed)
    if not by_entries:
        return _hermitian_products(operator, seed, shifts)
    matrix = operator.entries()
    found = _by_entries(matrix)
    matrix = matrix * (1 / found.scale)
    diagonal = real_diagonal(matrix)
    found = found.refusing(_has_skew_entries(matrix, diagonal), Status.NOT_HERMITIAN)
    hermitian, shift = Dense(hermitian_part(matrix)), xp.zeros_like(found.scale)
    if shifts:
        shift = _candidate_shift(diagonal)
        shift = _if_dominant(shift, column_maxima(xp.abs(hermitian.shifted(shift).matrix)))
    return found, hermitian.shifted(shift), shift


def _hermitian_function(operator: Operator, seed: Array) -> tuple[Validation, Operator, Array]:
    """It may have no adjoint to compare or average with.

    For unit probes x and y and a skew part S, E|xᴴ S y|² = ‖S‖²/n², and E‖A x‖² = ‖A‖²/n.
    """
    found, probes, images = _by_products(operator, seed)
    terms = (probes.conj() * images).real, squared(probes), squared(images)
    along, lengths, squares = totals(*terms)
    form = inner(probes, images)
    skew = totals(squared(form - adjoint(form)))[0] * reciprocal(squares)
    skew = xp.sqrt(skew * (len(probes) / (_PROBES - 1))) / 2
    found = found.refusing(found.is_unexplained(skew), Status.NOT_HERMITIAN)
    is_skewed = (skew > 8 * found.noise + _ROUNDED * found.eps) & (not operator.self_adjoint)
    size = xp.where(is_skewed, skew * xp.sqrt(squares / _PROBES), 0)
    found = found._replace(noise=xp.maximum(found.noise, skew), skew=(size, size))
    found = found._replace(felt=_harmonic_row(reduce_columns([xp.abs(images.T)])[0]))
    is_dominant = along**2 > _DOMINANT * lengths * squares
    found = found._replace(offset=xp.where(is_dominant, along / lengths, 0))
    return found, Scaled(operator, 1 / found.scale), xp.zeros_like(found.scale)


def _hermitian_products(
    operator: Operator, seed: Array, shifts: bool
) -> tuple[Validation, Operator, Array]:
    """For stored entries that are too many to compare with their mirror images, unless in doubt."""
    (found, probes, images), n = _by_products(operator, seed), operator.shape[0]
    view, diagonal = Scaled(operator, 1 / found.scale), operator.diagonal().real / found.scale
    shift = _candidate_shift(diagonal) if shifts else xp.zeros_like(found.scale)
    # Row by row, since a penalty on some rows would drown the asymmetry of the others.
    parts = images - view.rmatmul(probes), images, images - shift * probes
    mismatch, size, rest = reduce_columns([xp.abs(x.T) for x in parts])
    (squares,) = totals(xp.where(mismatch > 0, xp.minimum(mismatch / size, 1), 0) ** 2)
    is_array = operator.storage == "array"
    skewed = squares > n * (found.eps * (_ROUNDED + is_array * n**0.5 / 2)) ** 2

    def is_refused() -> Array:
        if is_array:
            return _has_skew_entries(view.entries(), diagonal)
        return _has_skew_products(operator, found.scale, diagonal, seed)

    found = found.refusing(when(skewed, is_refused, xp.bool_(False)), Status.NOT_HERMITIAN)
    # A probe's entries are near 1 / √n, and a mismatch is twice the skew part's image.
    rows = xp.where(skewed, mismatch * (n**0.5 / (1.6 * _PROBES)), 0)
    found = found._replace(skew=(largest(rows), xp.sqrt(totals(rows**2)[0] / n)))
    shift = _if_dominant(shift, rest * (n**0.5 / 2))
    found = found._replace(felt=_harmonic_row(xp.where(shift == 0, size, rest)))
    if is_array:
        hermitian = HermitianPart(operator, skewed | (shift != 0), shift * found.scale)
    else:
        hermitian = HermitianPart(
            operator.shifted(shift * found.scale) if shifts else operator, skewed
        )
    return (
        found._replace(matvecs=2 * found.matvecs),
        Scaled(hermitian.prepared(), 1 / found.scale),
        shift,
    )


def _candidate_shift(diagonal: Array) -> Array:
    """The largest shift that makes no diagonal entry larger, so that a grading survives it."""
    highest, lowest = reduce_columns(maxima=(diagonal[:, None], -diagonal[:, None]))
    return xp.minimum(xp.maximum(-lowest[0], 0), highest[0])


def _if_dominant(shift: Array, rest: Array) -> Array:
    """`shift`, if a tenth of the rows are far smaller without it, and otherwise zero."""
    (dominated,) = totals((8 * rest < xp.abs(shift)).astype(shift.dtype))
    return xp.where(10 * dominated >= len(rest), shift, 0)


def _matters(entries: Array, row_diagonal: Array, column_diagonal: Array) -> Array:
    size = xp.sqrt(xp.abs(row_diagonal)) * xp.sqrt(xp.abs(column_diagonal))
    return xp.abs(entries) > _ROUNDED * epsilon(entries.dtype) * size


def _has_skew_entries(matrix: Array, diagonal: Array) -> Array:
    """Whether the skew part is large, or most couplings are stored only once and some matter."""
    if on_host() and (matrix == adjoint(matrix)).all():
        return xp.bool_(False)
    coupled = (matrix != 0) & ~xp.eye(len(matrix), dtype=bool)
    lone = coupled & (matrix.T == 0)
    matters = lone & _matters(matrix, diagonal[:, None], diagonal)
    terms = squared(matrix - adjoint(matrix)), squared(matrix), coupled, lone, matters
    skew, whole, couplings, lones, telling = totals(*reduce_columns(terms, joint=True))
    return (skew > 4 * _MAX_SKEW**2 * whole) | ((telling > 0) & (2 * lones > couplings))


def _has_skew_products(operator: Operator, scale: Array, diagonal: Array, seed: Array) -> Array:
    """The same to a few percent, from ‖(M − Mᴴ) X‖ and ‖M X‖ for random X.

    The first two rounds take for M the pattern of the couplings, and of those that matter. For a
    pattern P, ‖P − Pᵀ‖² / ‖P‖² is twice the share of the entries that are stored only once.
    """

    def add_round(index: Array, sums: Array) -> Array:
        def entries(i: Array, j: Array, entry: Array) -> Array:
            counts = xp.where(
                index == 0, entry != 0, _matters(entry / scale, diagonal[i], diagonal[j])
            )
            return xp.where(index < 2, (i != j) & counts, entry / scale)

        matrix = operator.map_entries(entries)
        probes = random_block(fold(seed, index), (operator.shape[1], _PROBES), operator.dtype)
        images = matrix.matmul(probes)
        found = xp.stack(totals(squared(images - matrix.rmatmul(probes)), squared(images)))
        return sums + (xp.arange(3)[:, None] == xp.minimum(index, 2)) * found

    pattern, telling, values = loop(2 + _SKEW_ROUNDS, add_round, xp.zeros((3, 2), scale.dtype))
    is_one_sided = (pattern[0] > pattern[1]) & (telling[1] > 0)
    return is_one_sided | (values[0] > 4 * _MAX_SKEW**2 * values[1])
