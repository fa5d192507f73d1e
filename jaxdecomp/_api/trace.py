"""Traces of functions of a matrix, and log-determinants, each with its error."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdecomp._api.options import check_count, make_settings, square_operator
from jaxdecomp._backend import constant, when, xp
from jaxdecomp._failure import brief
from jaxdecomp._jax.dispatch import dispatched
from jaxdecomp._jax.moving import Moving
from jaxdecomp._jax.program import Program
from jaxdecomp._jax.rules import deferred
from jaxdecomp._jax.transforms import over_batch
from jaxdecomp._linalg.determinant import log_determinant, skew_effect
from jaxdecomp._linalg.products import largest, totals
from jaxdecomp._linalg.random import random_signs
from jaxdecomp._linalg.scaling import epsilon, power_of_two
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.congruent import congruent
from jaxdecomp._operators.dense import Dense
from jaxdecomp._operators.validation import validate_general
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.records import Settings
from jaxdecomp._quadrature.dominant import dominant_pairs
from jaxdecomp._quadrature.heights import Heights, elementwise
from jaxdecomp._quadrature.hutchinson import linear_trace
from jaxdecomp._quadrature.models import Spectrum, by_series
from jaxdecomp._quadrature.plan import MAX_STEPS, Rule, enforced, is_in_doubt, may_fall_back, posed
from jaxdecomp._quadrature.recurrence import Memory, Recurrence
from jaxdecomp._quadrature.sampling import Sampled, linearised, sample, summed
from jaxdecomp._quadrature.skew import moves_trace, skew_fault
from jaxdecomp._status import Status, fault, first_fault

_PROBES, _MAX_PROBES = 32, 4096
# Up to these sizes the exact answer takes no longer: for any input, for the eigenvalues of an
# array, and for its Cholesky factor.
_SMALL, _DECOMPOSED, _FACTORED = 256, 512, 2048
_ADVICE = "the quadrature would take over 2048 steps; use float64, a smoother f or more jitter"


class Estimate(NamedTuple):
    """A number and its uncertainty, each with the input's batch axes.

    Attributes:
        value: the estimate, which is differentiable.
        error: one standard error, with those of quadrature and rounding. About 95% of estimates
            lie within two of them of the truth. It has no derivative.

    >>> value, error = jd.trace(jnp.eye(3))
    >>> float(value), bool(error < 1e-6)
    (3.0, True)
    """

    value: Array
    error: Array

    def __repr__(self) -> str:
        return f"Estimate(value={brief(self.value)}, error={brief(self.error)})"


def trace(
    a: Any,
    f: Callable[[Array], Array] | None = None,
    *,
    probes: int = _PROBES,
    key: Array | None = None,
) -> Estimate:
    """The trace of f(A) for a Hermitian A, or without `f` that of any square A.

    It is exact for a small matrix, and for stored entries without `f`. Otherwise the dominant
    eigenvalues are summed one by one, and random probes estimate the rest.

    Args:
        a: an array or sparse matrix of shape `(..., n, n)`, or an `Operator`.
        f: a JAX function that acts on each eigenvalue alone. It may be complex, and gradients
            reach what it closes over.
        probes: random vectors, at least 2. The error falls as 1 / √probes.
        key: a PRNG key for them. `None` means a fixed one.

    Returns:
        An `Estimate`. Its gradient is an estimate too, from the same probes.

    Raises:
        ValueError: `a` is not finite or not Hermitian, or `f` is not finite at an eigenvalue.
            Traced, that batch member is NaN instead.
        ConvergenceError: the quadrature did not settle. Traced, that batch member is NaN instead.

    >>> ring = jd.operator(lambda v: jnp.roll(v, 1) + jnp.roll(v, -1), 5000)
    >>> value, error = jd.trace(ring, jnp.square)
    >>> bool(abs(value - 10000) < 4 * error < 200)
    True
    """
    return _estimate(a, f, probes, key, is_log=False)


def logdet(a: Any, *, probes: int = _PROBES, key: Array | None = None) -> Estimate:
    """The logarithm of the determinant of a Hermitian, positive definite matrix.

    This is `trace(a, jnp.log)`, with its arguments and errors. But an array up to 2048×2048 has
    the exact answer from its Cholesky factor, and the units of the rows cost nothing.

    >>> round(float(jd.logdet(jnp.diag(jnp.array([1e-8, 1.0, 1e8]))).value), 3) + 0
    0.0
    """
    return _estimate(a, jnp.log, probes, key, is_log=True)


def _estimate(
    a: Any, f: Callable[[Array], Array] | None, probes: int, key: Array | None, is_log: bool
) -> Estimate:
    operator = square_operator(a)
    probes, settings = (
        check_count("probes", probes, 2, _MAX_PROBES),
        make_settings(operator, key=key),
    )
    heights = None if f is None else elementwise(f, operator)
    is_array = operator.storage == "array" and not operator.sharded
    exact = operator.shape[0] <= (_SMALL if not is_array else _FACTORED if is_log else _DECOMPOSED)
    found = _trace(operator, heights, settings, probes=None if exact else probes, is_log=is_log)
    return enforced(*found, _ADVICE)


@dispatched
def _trace(
    operator: Operator, f: Program | None, settings: Settings, *, probes: int | None, is_log: bool
) -> tuple[Estimate, Array]:
    def member(operator: Operator) -> tuple[Estimate, Array]:
        if f is None:
            return _of_diagonal(operator, settings, probes)
        units = xp.zeros_like(settings.tol)
        if is_log and probes and operator.storage != "function":
            # det A = det(D A D) / det(D)², and a diagonal near 1 takes out any grading.
            sizes = xp.abs(constant(operator).diagonal())
            even = 1 / power_of_two(xp.sqrt(2 * sizes / -largest(-sizes)))
            operator, units = (
                congruent(operator, even, operator.dtype),
                -2 * totals(xp.log(even))[0],
            )
        problem = posed(operator, settings)
        heights = Heights.on(problem, f)
        if probes is None:
            return _small(is_log, operator, problem, heights)
        route = _Route(probes, is_log, operator.has_costly_products, may_fall_back(operator))
        (value, error), sampled, status, failed = deferred(route.solve, (problem, heights))
        rule = Rule(_forward, _backward, partial(_dense, is_log), _series)
        known = _Known(sampled, heights, settings)
        value = rule.attached(value, known, failed, problem.source, heights)
        return Estimate(value + units, error + epsilon(units.dtype) * units), status

    return over_batch(member, operator.batch_shape)(operator)


def _of_diagonal(
    operator: Operator, settings: Settings, probes: int | None
) -> tuple[Estimate, Array]:
    status = validate_general(constant(operator), settings.seed(0), False)[0].status
    is_function = operator.storage == "function"
    if is_function and probes is not None:
        return Estimate(*linear_trace(operator, settings, probes)), status
    diagonal = xp.diagonal(operator.entries()) if is_function else operator.diagonal()
    error = epsilon(diagonal.dtype) * xp.sum(xp.abs(constant(diagonal)))
    return Estimate(xp.sum(diagonal), error), status


def _exact(is_log: bool, a: Operator, f: Heights, settings: Settings) -> tuple[Estimate, Array]:
    if not is_log:
        whole = Spectrum(a, f, settings)
        return Estimate(whole.trace, whole.error), whole.status
    value, error = log_determinant(a.entries())
    status = fault(~xp.isfinite(value), Status.OUT_OF_DOMAIN)
    return Estimate(value + a.shape[0] * xp.log(f.scale), error), status


def _skew(problem: Hermitian, f: Heights, rule: tuple[Array, Array], error: Array) -> Array:
    """The fault of a skew part that moves the sum over this `rule` by more than its error."""
    assert problem.validation.skew is not None
    skew, (values, weights) = problem.validation.skew[1], rule
    moved = moves_trace(f, values, weights, skew, problem.dtype.kind == "f")
    return skew_fault(
        skew, moved, error / 2 + problem.settings.tol * totals(weights * xp.abs(f(values)))[0]
    )


def _small(is_log: bool, a: Operator, problem: Hermitian, f: Heights) -> tuple[Estimate, Array]:
    """The exact answer, with the checks that a run would make."""
    validation, settings = problem.validation, problem.settings
    if not is_log:
        whole = Spectrum(problem.source, f, settings)
        skew = _skew(problem, whole.f, (whole.values, xp.ones_like(whole.values)), whole.error)
        overflow = fault(~xp.isfinite(whole.trace), Status.OVERFLOW)
        return Estimate(whole.trace, whole.error), first_fault(
            validation.status, whole.status, skew, overflow
        )
    assert validation.skew is not None
    entries, size = a.entries(), validation.skew[1]
    estimate, status = _exact(
        is_log, Dense(entries), dataclasses.replace(f, scale=xp.ones_like(f.scale)), settings
    )
    moved = when(size > 0, lambda: skew_effect(constant(entries)), xp.zeros_like(size))
    skew = skew_fault(
        size, moved, estimate.error / 2 + settings.tol * xp.abs(constant(estimate.value))
    )
    return estimate, first_fault(validation.status, status, skew)


class _Route(NamedTuple):
    probes: int
    is_log: bool
    costly: bool  # whether the products are
    fallback: bool

    def solve(
        self, point: tuple[Hermitian, Heights]
    ) -> tuple[Estimate, Sampled, Array, Array | None]:
        problem, f = point[0].prepared(), point[1]
        (n,), settings = problem.lengths, problem.settings
        # The search for dominant pairs may cost about as much as the probes do.
        size = min(max((2**26 if self.costly else 2**20) // n, 32), 256, n // 3) // 8 * 8
        dominant = dominant_pairs(problem, f, 8 if size > 64 else 2, size)
        # The gradient need not repeat the products whose vectors are kept.
        kept = max(min(2**23 // (n * self.probes), 128) // 2 * 2, 2) if self.costly else 2
        # Beyond a third of the size, the probes' own eigenproblems cost more than the fallback.
        steps = min(max(n // 3, 150), MAX_STEPS) if self.fallback else MAX_STEPS
        recurrence = Recurrence.of(problem, Memory(steps, kept, 2, False))
        probes = random_signs(settings.seed(9), (n, self.probes), problem.dtype)
        found = sample(recurrence, dominant, probes, f, settings.tol, problem.usable)
        estimate = Estimate(summed(f, *found.rule), found.error)
        status = first_fault(
            problem.validation.status,
            _skew(problem, f, found.rule, found.error),
            found.status,
            fault(xp.isinf(estimate.value), Status.OVERFLOW),
            fault(xp.isnan(estimate.value), Status.NOT_CONVERGED),
        )
        if not self.fallback:
            return estimate, found.sampled, status, None
        failed, exact = (
            is_in_doubt(status),
            partial(_exact, self.is_log, problem.source, f, settings),
        )
        estimate, status = when(failed, exact, (estimate, status))
        return estimate, found.sampled, status, failed


class _Known(NamedTuple):
    sampled: Sampled
    f: Heights
    settings: Settings


def _forward(known: _Known, moving: Moving, changes: Any) -> Array:
    return moving.push(linearised(known.sampled, known.f, moving), changes)


def _backward(known: _Known, moving: Moving, cotangent: Array) -> Any:
    return moving.pull(linearised(known.sampled, known.f, moving), cotangent)


def _dense(is_log: bool, known: _Known, a: Operator, f: Heights) -> Array:
    return _exact(is_log, a, f, known.settings)[0].value


def _series(known: _Known, a: Operator, f: Heights) -> Array:
    recurrence = dataclasses.replace(known.sampled.recurrence, locked=None)
    tests = known.sampled.trial_vectors()
    total = jnp.sum(tests.conj() * by_series(recurrence, known.settings, a, f, tests))
    return total if f.is_complex else total.real
