"""A first look at an operator: its size, its noise, and whether it is fit to decompose."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.control import when
from jaxdecomp._kernels.products import (
    adjoint,
    column_dots,
    column_maxima,
    column_sums,
    inner,
    matmul,
    real_diagonal,
)
from jaxdecomp._kernels.random import fold, random_block
from jaxdecomp._kernels.scaling import epsilon, power_of_two, reciprocal
from jaxdecomp._operators.base import HermitianPart, Operator, Scaled
from jaxdecomp._operators.dense import Dense
from jaxdecomp._status import Status, fault, first_fault

_PROBES = 4
_SKEW_ROUNDS = 64
_MAX_SKEW = 0.01
_MAX_NOISE = 0.05
# Asymmetry below this many eps is rounding error.
_ROUNDED = 16


class Survey(NamedTuple):
    scale: Array  # a power of two; the input over it has entries of moderate size
    noise: Array  # the relative error of a product, where it exceeds rounding
    status: Array
    matvecs: int


def _norm(x: Array) -> Array:
    return jnp.sqrt(column_sums(column_dots(x, x)))


def _relative(part: Array, whole: Array) -> Array:
    return _norm(part) * reciprocal(_norm(whole))


def with_mixture(probes: Array) -> Array:
    """`probes` and a mixture of them, whose image should be that mixture of their images."""
    return jnp.hstack([probes, matmul(probes, _mixture(probes))])


def mixture_error(images: Array) -> Array:
    """By how much it is not, for the images of `with_mixture`."""
    return images[:, -1:] - matmul(images[:, :-1], _mixture(images[:, :-1]))


def _mixture(probes: Array) -> Array:
    turn = 1j if jnp.iscomplexobj(probes) else -1
    shares = [0.7, -0.5, 0.3 * turn, 0.4, *[0] * (probes.shape[1] - 4)]
    return jnp.array(shares, probes.dtype)[:, None]


def _by_entries(matrix: Array) -> tuple[Survey, Array]:
    scale = power_of_two(column_maxima(column_maxima(jnp.abs(matrix))))
    scaled = matrix * (1 / scale).astype(matrix.dtype)
    status = fault(~jnp.isfinite(_norm(scaled)), Status.NOT_FINITE)
    return Survey(scale, jnp.zeros_like(scale), status, 0), scaled


def _by_products(operator: Operator, probes: Array) -> tuple[Survey, Array]:
    """From one product with a few random vectors, which any NaN or Inf entry spoils."""
    raw = operator.matmul(with_mixture(probes) if operator.noisy else probes)
    scale = power_of_two(jnp.max(jnp.abs(raw)))
    images = raw * (1 / scale).astype(raw.dtype)
    noise = jnp.zeros_like(scale)
    if operator.noisy:
        noise = _PROBES**0.5 * _relative(mixture_error(images), images[:, :-1])
    status = first_fault(
        fault(~jnp.all(jnp.isfinite(raw)), Status.NOT_FINITE),
        fault(noise > _MAX_NOISE, Status.NOT_LINEAR),
    )
    return Survey(scale, noise, status, raw.shape[1]), images[:, : probes.shape[1]]


def _unexplained(mismatch: Array, survey: Survey) -> Array:
    """Whether two products of a function disagree by more than its noise accounts for."""
    return ~(mismatch <= jnp.maximum(8 * survey.noise, epsilon(mismatch.dtype) ** 0.5))


def _also(survey: Survey, condition: Array, status: Status) -> Survey:
    return survey._replace(status=first_fault(survey.status, fault(condition, status)))


def survey_general(operator: Operator, seed: Array, by_entries: bool) -> tuple[Survey, Operator]:
    """The survey, and the same map in the form that suits further products."""
    if by_entries and not operator.noisy:
        matrix = operator.entries()
        return _by_entries(matrix)[0], Dense(matrix)
    operator = operator.prepared()
    probes = random_block(seed, (operator.shape[1], _PROBES), operator.dtype)
    survey, images = _by_products(operator, probes)
    if operator.given_adjoint:
        returned = Scaled(operator, 1 / survey.scale).rmatmul(images)
        form = inner(images, images)
        mismatch = _relative(inner(probes, returned) - form, form)
        survey = _also(survey, _unexplained(mismatch, survey), Status.WRONG_ADJOINT)
    return survey, operator


def survey_hermitian(
    operator: Operator, seed: Array, by_entries: bool, shifts: bool
) -> tuple[Survey, Operator, Array]:
    """The survey, the Hermitian part over the scale and less a shift, and that shift."""
    if operator.storage == "function":  # it may have no adjoint to average with
        operator = operator.prepared(adjoint=False)
        probes = random_block(seed, (operator.shape[1], _PROBES), operator.dtype)
        survey, images = _by_products(operator, probes)
        skew = _skew_from_form(probes, images)
        survey = _also(survey, _unexplained(skew, survey), Status.NOT_HERMITIAN)
        survey = survey._replace(noise=jnp.maximum(survey.noise, skew))
        return survey, Scaled(operator, 1 / survey.scale), jnp.zeros_like(survey.scale)
    return (
        _hermitian_entries(operator.entries(), shifts)
        if by_entries
        else _stored(operator, seed, shifts)
    )


def _hermitian_entries(matrix: Array, shifts: bool) -> tuple[Survey, Operator, Array]:
    survey, scaled = _by_entries(matrix)
    skew_part, diagonal = (scaled - adjoint(scaled)) / 2, real_diagonal(scaled)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    survey = _also(survey, _relative(skew_part, scaled) > _MAX_SKEW, Status.NOT_HERMITIAN)
    lone = (scaled != 0) & (scaled.T == 0)
    beyond = _beyond_rounding(scaled, diagonal[:, None], diagonal)
    count = column_sums(column_sums(((scaled != 0) & (identity == 0)).astype(jnp.int32)))
    one_sided = jnp.any(lone & beyond) & (2 * column_sums(column_sums(lone * 1)) > count)
    survey = _also(survey, one_sided, Status.NOT_HERMITIAN)
    shift, hermitian = _candidate_shift(diagonal), scaled - skew_part
    if not shifts:
        return survey, Dense(hermitian), jnp.zeros_like(shift)
    shift = _if_dominant(shift, column_maxima(jnp.abs(hermitian - shift * identity)))
    return survey, Dense(hermitian - shift * identity), shift


def _stored(operator: Operator, seed: Array, shifts: bool) -> tuple[Survey, Operator, Array]:
    length, diagonal = operator.shape[0], operator.diagonal().real
    plain, soft = jnp.split(random_block(seed, (length, 2 * _PROBES), operator.dtype), 2, axis=1)
    # A penalty on some rows would drown the asymmetry of the others, so half the probes avoid them.
    least = jnp.min(jnp.where(diagonal == 0, jnp.inf, jnp.abs(diagonal)))
    softness = jnp.where(diagonal == 0, 1 / epsilon(least.dtype), least / jnp.abs(diagonal))
    soft *= jnp.sqrt(softness / jnp.max(softness))[:, None].astype(soft.dtype)
    survey, images = _by_products(operator, jnp.hstack([plain, soft]))
    images, soft_images = jnp.split(images, 2, axis=1)
    soft_form, skew = inner(soft, soft_images), _skew_from_form(plain, images)
    rounded = _ROUNDED * epsilon(operator.dtype)
    skewed = (skew > rounded) | (_relative(soft_form - adjoint(soft_form), soft_form) > rounded)

    def is_refused() -> Array:
        view = Scaled(operator, 1 / survey.scale)
        measured = when(skew > _MAX_SKEW / 100, lambda: _measure_skew(view, seed), skew)
        return (measured > _MAX_SKEW) | _is_one_sided(operator, diagonal, plain)

    survey = _also(survey, when(skewed, is_refused, skewed), Status.NOT_HERMITIAN)
    shift = _candidate_shift(diagonal) / survey.scale
    rest = jnp.max(jnp.abs(images - shift * plain), axis=1) * length**0.5
    shift = _if_dominant(shift, rest) if shifts else jnp.zeros_like(shift)
    hermitian = HermitianPart(
        operator.shifted(shift * survey.scale) if shifts else operator, skewed
    )
    return survey, Scaled(hermitian.prepared(), 1 / survey.scale), shift


def _candidate_shift(diagonal: Array) -> Array:
    """The largest shift that makes no diagonal entry larger, so that a grading survives it."""
    return jnp.clip(0, -column_maxima(-diagonal), column_maxima(diagonal))


def _if_dominant(shift: Array, rest: Array) -> Array:
    """`shift`, if a tenth of the rows are far smaller without it, and otherwise zero."""
    dominated = column_sums((8 * rest < jnp.abs(shift)).astype(jnp.int32))
    return jnp.where(10 * dominated >= len(rest), shift, 0)


def _skew_from_form(probes: Array, images: Array) -> Array:
    """For unit probes x and y and a skew part S, E|xᴴ S y|² = ‖S‖²/n², and E‖A x‖² = ‖A‖²/n."""
    form = inner(probes, images)
    return _relative(form - adjoint(form), images) * (len(probes) / (_PROBES - 1)) ** 0.5 / 2


def _measure_skew(operator: Operator, seed: Array) -> Array:
    """‖(A − Aᴴ)/2‖ / ‖A‖ to a few percent. The exact figure would take a transposed copy."""

    def add_round(index: Array, sums: Array) -> Array:
        probes = random_block(fold(seed, index), (operator.shape[1], _PROBES), operator.dtype)
        images = operator.matmul(probes)
        return sums + jnp.stack([_norm(images - operator.rmatmul(probes)) / 2, _norm(images)]) ** 2

    sums = lax.fori_loop(0, _SKEW_ROUNDS, add_round, jnp.zeros(2, jnp.finfo(operator.dtype).dtype))
    return jnp.sqrt(sums[0] * reciprocal(sums[1]))


def _beyond_rounding(entries: Array, row_diagonal: Array, column_diagonal: Array) -> Array:
    size = jnp.sqrt(jnp.abs(row_diagonal)) * jnp.sqrt(jnp.abs(column_diagonal))
    return jnp.abs(entries) > _ROUNDED * epsilon(entries.dtype) * size


def _is_one_sided(operator: Operator, diagonal: Array, probes: Array) -> Array:
    """Whether most couplings are stored only once, as in one triangle, and some of them matter.

    For the pattern P of the couplings, ‖P − Pᵀ‖² / ‖P‖² is twice the share of such entries.
    """

    def matters(row: Array, column: Array, entry: Array) -> Array:
        beyond = _beyond_rounding(entry, diagonal[row], diagonal[column])
        return ((row != column) & beyond).astype(entry.dtype)

    pattern = operator.map_entries(lambda i, j, x: ((i != j) & (x != 0)).astype(x.dtype))
    images = pattern.matmul(probes)
    mostly = _relative(images - pattern.rmatmul(probes), images) > 1
    return mostly & jnp.any(operator.map_entries(matters).matmul(probes) != 0)
