"""Traces of functions of a matrix, and log-determinants, each with its error."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._api.options import check_count, make_settings, square_operator
from jaxdecomp._backend import when
from jaxdecomp._failure import brief
from jaxdecomp._jax.program import Program
from jaxdecomp._jax.rules import Moving, deferred
from jaxdecomp._jax.transforms import compiled, over_batch
from jaxdecomp._linalg.determinant import log_determinant
from jaxdecomp._linalg.scaling import epsilon, power_of_two
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.congruent import congruent
from jaxdecomp._operators.validation import validate_general
from jaxdecomp._problems.base import Settings, Target
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._quadrature.models import Spectrum, by_series
from jaxdecomp._quadrature.nodes import Heights
from jaxdecomp._quadrature.plan import MAX_STEPS, Rule, elementwise, may_fall_back, run
from jaxdecomp._quadrature.recurrence import Memory, Recurrence
from jaxdecomp._quadrature.sampling import (
    Sampled,
    dominant_pairs,
    linear_trace,
    sample,
    signs,
    slope_in_matrix,
    trial_vectors,
)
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
    fallback = may_fall_back(operator) and f is not None and not (exact and is_log)
    program = partial(_trace, probes=None if exact else probes, is_log=is_log)
    return run(program, operator, heights, settings, fallback=fallback, advice=_ADVICE)


@compiled
def _trace(
    operator: Operator,
    f: Program | None,
    settings: Settings,
    *,
    probes: int | None,
    is_log: bool,
    fallback: bool,
) -> tuple[Estimate, Array]:
    def member(operator: Operator) -> tuple[Estimate, Array]:
        if f is None:
            return _of_diagonal(operator, settings, probes)
        zero = jnp.zeros_like(settings.tol)
        heights, units = Heights(f, zero, zero + 1), zero
        if probes is None:
            return _exact(is_log, operator, heights, settings)
        if is_log and operator.storage != "function":
            # det A = det(D A D) / det(D)², and a diagonal near 1 takes out any grading.
            sizes = jnp.abs(lax.stop_gradient(operator).diagonal())
            even = 1 / power_of_two(jnp.sqrt(2 * sizes / jnp.min(sizes)))
            operator, units = congruent(operator, even, operator.dtype), -2 * jnp.sum(jnp.log(even))
        problem = Hermitian.pose(operator, Target(0), settings, None, by_entries=False)
        heights = Heights(f, problem.shift, problem.validation.scale)
        solve = partial(
            _solve, operator.has_costly_products, _most_steps(operator), probes, is_log, fallback
        )
        (value, error), sampled, status, failed = deferred(solve, (problem, heights))
        rule = Rule(_forward, _backward, partial(_dense, is_log), _series)
        value = rule.attached(
            value, _Known(sampled, heights, settings), failed, problem.source, heights
        )
        return Estimate(value + units, error + epsilon(zero.dtype) * units), status

    return over_batch(member, operator.batch_shape)(operator)


def _most_steps(operator: Operator) -> int:
    """Beyond a third of the size, the probes' own eigenproblems cost more than the fallback."""
    return (
        min(max(operator.shape[0] // 3, 150), MAX_STEPS) if may_fall_back(operator) else MAX_STEPS
    )


def _of_diagonal(
    operator: Operator, settings: Settings, probes: int | None
) -> tuple[Estimate, Array]:
    status = validate_general(lax.stop_gradient(operator), settings.seed(0), False)[0].status
    if operator.storage == "function" and probes is not None:
        return Estimate(*linear_trace(operator, settings, probes)), status
    diagonal = (
        jnp.diagonal(operator.entries()) if operator.storage == "function" else operator.diagonal()
    )
    error = epsilon(diagonal.dtype) * jnp.sum(jnp.abs(lax.stop_gradient(diagonal)))
    return Estimate(jnp.sum(diagonal), error), status


def _exact(is_log: bool, a: Operator, f: Heights, settings: Settings) -> tuple[Estimate, Array]:
    if not is_log:
        whole = Spectrum(a, f, settings)
        return Estimate(_as_heights(f, jnp.trace(whole.middle)), whole.error), whole.status
    problem = Hermitian.pose(
        a, Target(a.shape[0]), settings, None, by_entries=a.shape[0] <= _DECOMPOSED, shifts=False
    )
    value, error = log_determinant(a.entries())
    status = first_fault(
        problem.validation.status, fault(~jnp.isfinite(value), Status.OUT_OF_DOMAIN)
    )
    return Estimate(value + a.shape[0] * jnp.log(f.scale), error), status


def _solve(
    costly: bool,
    steps: int,
    count: int,
    is_log: bool,
    fallback: bool,
    point: tuple[Hermitian, Heights],
) -> tuple[Estimate, Sampled, Array, Array | None]:
    problem, f = point
    problem = dataclasses.replace(problem, operator=problem.operator.prepared())
    (n, _), settings = problem.operator.shape, problem.settings
    # The search for dominant pairs may cost about as much as the probes do.
    size = min(max((2**26 if costly else 2**20) // n, 32), 256, n // 3) // 8 * 8
    dominant = dominant_pairs(problem, f, 8 if size > 64 else 2, size)
    # The gradient need not repeat the products whose vectors are kept.
    kept = max(min(2**23 // (n * count), 128) // 2 * 2, 2) if costly else 2
    probes = signs(settings, n, count, problem.operator.dtype)
    found = sample(
        Recurrence.of(problem, Memory(steps, kept, 2, False)),
        dominant,
        probes,
        f,
        settings.tol,
        problem.usable,
    )
    estimate = Estimate(_summed(found, f), found.error)
    status = first_fault(
        problem.validation.status,
        fault(found.undefined, Status.OUT_OF_DOMAIN),
        fault(~found.converged | ~jnp.isfinite(estimate.value), Status.NOT_CONVERGED),
    )
    if not fallback:
        return estimate, found, status, None
    failed = problem.usable & (status != 0)
    estimate, status = when(
        failed, lambda: _exact(is_log, problem.source, f, settings), (estimate, status)
    )
    return estimate, found, status, failed


class _Known(NamedTuple):
    sampled: Sampled
    f: Heights
    settings: Settings


def _summed(sampled: Sampled, f: Heights) -> Array:
    return jnp.sum(sampled.weights * f(sampled.values))


def _linearised(known: _Known, moving: Moving) -> Callable[[Operator, Heights], Array]:
    """A function with the trace's first derivative, tr f′(A) dA + tr df(A)."""
    if not moving.arguments[0]:
        return lambda _, f: _summed(known.sampled, f)
    linear = slope_in_matrix(known.sampled, known.f)
    return lambda a, f: _summed(known.sampled, f) + _as_heights(f, linear(a))


def _as_heights(f: Heights, total: Array) -> Array:
    """The trace of a real f is real, also on complex vectors."""
    return total if jnp.iscomplexobj(f(f.shift)) else total.real


def _forward(known: _Known, moving: Moving, changes: Any) -> Array:
    return moving.push(_linearised(known, moving), changes)


def _backward(known: _Known, moving: Moving, cotangent: Array) -> Any:
    return moving.pull(_linearised(known, moving), cotangent)


def _dense(is_log: bool, known: _Known, a: Operator, f: Heights) -> Array:
    return _exact(is_log, a, f, known.settings)[0].value


def _series(known: _Known, a: Operator, f: Heights) -> Array:
    recurrence, tests = (
        dataclasses.replace(known.sampled.recurrence, locked=None),
        trial_vectors(known.sampled),
    )
    total = jnp.sum(tests.conj() * by_series(recurrence, known.settings, a, f, tests))
    return _as_heights(f, total)
