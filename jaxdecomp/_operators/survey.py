"""A first look at an operator: its size, its noise, and whether it is fit to decompose."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._numerics.control import when
from jaxdecomp._numerics.noise import fold, noise
from jaxdecomp._numerics.products import (
    adjoint,
    column_dots,
    column_maxima,
    column_sums,
    inner,
    matmul,
)
from jaxdecomp._numerics.scaling import epsilon, power_of_two, reciprocal
from jaxdecomp._operators.base import HermitianPart, Operator, Scaled
from jaxdecomp._operators.dense import Dense
from jaxdecomp._operators.function import Function
from jaxdecomp._operators.sparse import prepared_forward

_PROBES = 4
_SKEW_ROUNDS = 64
_MAX_SKEW = 0.01
_MAX_NOISE = 0.05


class Status(enum.IntEnum):
    """The outcome for one batch member, as stored in `result.info.status`.

    >>> jd.Status(int(jd.eigh(jnp.eye(3)).info.status)).name
    'CONVERGED'
    """

    CONVERGED = 0
    NOT_CONVERGED = 1
    NOT_FINITE = 2
    NOT_HERMITIAN = 3
    NOT_LINEAR = 4
    WRONG_ADJOINT = 5
    BAD_WEIGHTS = 6


def first_fault(*checks: tuple[Array, Status | Array]) -> Array:
    """The status of the first check whose condition holds, or `CONVERGED`."""
    status = jnp.int32(Status.CONVERGED)
    for failed, fault in reversed(checks):
        status = jnp.where(failed, jnp.asarray(fault, jnp.int32), status)
    return status


class Survey(NamedTuple):
    operator: Scaled  # what a solver works on: tall, with entries of moderate size
    scale: Array  # the input is `scale` times that operator
    noise: Array  # the relative error of a product, where it exceeds rounding
    status: Array
    matvecs: int


def _norm(x: Array) -> Array:
    return jnp.sqrt(column_sums(column_dots(x, x)))


def _relative(part: Array, whole: Array) -> Array:
    return _norm(part) * reciprocal(_norm(whole))


def survey_entries(matrix: Array, hermitian: bool) -> Survey:
    """An exact survey of an array that is small enough to copy."""
    scale = power_of_two(column_maxima(column_maxima(jnp.abs(matrix))))
    scaled = matrix * (1 / scale).astype(matrix.dtype)
    checks = [(~jnp.isfinite(_norm(scaled)), Status.NOT_FINITE)]
    if hermitian:
        skew_part = (scaled - adjoint(scaled)) / 2
        checks.append((_relative(skew_part, scaled) > _MAX_SKEW, Status.NOT_HERMITIAN))
        scaled = scaled - skew_part
    rows, columns = matrix.shape
    operator = Scaled(Dense(scaled), jnp.ones_like(scale), flipped=rows < columns)
    return Survey(operator, scale, jnp.zeros_like(scale), first_fault(*checks), 0)


def survey_products(operator: Operator, hermitian: bool, seed: Array) -> Survey:
    """A survey by one product with a few random vectors, which any NaN or Inf entry spoils."""
    operator = prepared_forward(operator) if hermitian else operator.prepared()
    (rows, columns), dtype = operator.shape, operator.dtype
    probes = noise(fold(seed, 0), (columns, _PROBES), dtype)
    # A further probe is a mixture of the others, so its image should be that mixture of theirs.
    turn = 1j if jnp.issubdtype(dtype, jnp.complexfloating) else -1
    mixture = jnp.array([[0.7], [-0.5], [0.3 * turn], [0.4]], dtype)
    block = jnp.hstack([probes, matmul(probes, mixture)]) if operator.noisy else probes
    raw = operator.matmul(block)
    scale = power_of_two(jnp.max(jnp.abs(raw)))
    images, mixed = jnp.split(raw * (1 / scale).astype(dtype), [_PROBES], axis=1)
    checks = [(~jnp.all(jnp.isfinite(raw)), Status.NOT_FINITE)]
    level = jnp.zeros_like(scale)
    if operator.noisy:
        level = _PROBES**0.5 * _relative(mixed - matmul(images, mixture), images)
        checks.append((level > _MAX_NOISE, Status.NOT_LINEAR))
    allowed = jnp.maximum(8 * level, epsilon(dtype) ** 0.5)

    if hermitian:
        # For unit probes x and y, E|xᴴ S y|² = ‖S‖²/n² and E‖A x‖² = ‖A‖²/n.
        form = inner(probes, images)
        skew = _relative(form - adjoint(form), images) * (rows / (_PROBES - 1)) ** 0.5 / 2
        if isinstance(operator, Function):  # it may have no adjoint to average with
            checks.append((skew > allowed, Status.NOT_HERMITIAN))
            level = jnp.maximum(level, skew)
        else:
            skewed = skew > 16 * epsilon(dtype)
            view = Scaled(operator, 1 / scale)
            skew = when(skew > _MAX_SKEW / 100, lambda: _measure_skew(view, seed), skew)
            checks.append((skew > _MAX_SKEW, Status.NOT_HERMITIAN))
            operator = HermitianPart(operator, skewed)
    elif isinstance(operator, Function) and operator.backward is not None:
        returned = Scaled(operator, 1 / scale).rmatmul(images)
        form = inner(images, images)
        mismatch = _relative(inner(probes, returned) - form, form)
        checks.append((~(mismatch <= allowed), Status.WRONG_ADJOINT))

    working = Scaled(operator, 1 / scale, flipped=rows < columns)
    return Survey(working, scale, level, first_fault(*checks), block.shape[1])


def _measure_skew(operator: Operator, seed: Array) -> Array:
    """‖(A − Aᴴ)/2‖ / ‖A‖ to a few percent. The exact figure would take a transposed copy."""

    def add_round(index: Array, sums: Array) -> Array:
        probes = noise(fold(seed, index + 1), (operator.shape[1], _PROBES), operator.dtype)
        images = operator.matmul(probes)
        return sums + jnp.stack([_norm(images - operator.rmatmul(probes)) / 2, _norm(images)]) ** 2

    sums = lax.fori_loop(0, _SKEW_ROUNDS, add_round, jnp.zeros(2, jnp.finfo(operator.dtype).dtype))
    return jnp.sqrt(sums[0] * reciprocal(sums[1]))
