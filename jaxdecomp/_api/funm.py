"""A function of a Hermitian matrix, applied to vectors."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._api.options import check_count, make_settings, square_operator
from jaxdecomp._backend import constant, on_host, when, xp
from jaxdecomp._jax.dispatch import dispatched
from jaxdecomp._jax.program import Program
from jaxdecomp._jax.rules import deferred
from jaxdecomp._jax.transforms import over_batch
from jaxdecomp._linalg.products import everywhere, largest
from jaxdecomp._linalg.scaling import scaled_lengths
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.vectors import Form, as_vectors
from jaxdecomp._operators.views import widened
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.records import Settings
from jaxdecomp._quadrature import slope
from jaxdecomp._quadrature.action import converge
from jaxdecomp._quadrature.heights import Heights, elementwise
from jaxdecomp._quadrature.models import Spectrum, by_series
from jaxdecomp._quadrature.plan import (
    MAX_STEPS,
    Rule,
    enforced,
    is_in_doubt,
    may_fall_back,
    memory_for,
    posed,
)
from jaxdecomp._quadrature.recurrence import Memory, Recurrence
from jaxdecomp._quadrature.skew import moves_vector, skew_fault
from jaxdecomp._rounding import is_steep
from jaxdecomp._status import Status, fault, first_fault

_MOST_STEPS = 8192
# Rounding may cost a graded matrix this many `tol`: with a fallback, and without.
_GRADED_SLACK = 4, 100
_ADVICE = (
    "raise max_iter, loosen tol, use float64 if the rows of the matrix differ greatly in size, or "
    "apply f in parts, as in shorter steps of time"
)


def funm(
    a: Any,
    f: Callable[[Array], Array],
    x: Any,
    *,
    tol: ArrayLike | None = None,
    max_iter: int | None = None,
) -> Any:
    """f(A) x for a Hermitian A, by Lanczos, without forming f(A).

    Args:
        a: a Hermitian array or sparse matrix of shape `(..., n, n)`, or an `Operator`.
        f: a JAX function that acts on each eigenvalue alone. It may be complex, and gradients
            reach what it closes over.
        x: `(n,)` or `(n, b)`, with or without the batch axes. For an operator on pytrees, such a
            pytree, with or without a last axis of b.
        tol: the error to reach, relative to each column of the result. By default 1e-5 in single
            and 1e-10 in double precision.
        max_iter: the most Lanczos steps; 2048 by default. It is static under `jit`.

    Returns:
        f(A) x, shaped as `x` is.

    Raises:
        ValueError: `a` is not Hermitian to within `tol` of the result, `a` or `x` is not finite,
            `f` is not finite at an eigenvalue, or the result overflows. Traced, that batch member
            is NaN instead.
        ConvergenceError: `tol` was not reached. Traced, that batch member is NaN instead.

    >>> a = jnp.diag(jnp.linspace(1, 4, 500))
    >>> round(float(jd.funm(a, jax.lax.rsqrt, jnp.ones(500))[-1]), 3)
    0.5
    """
    operator = square_operator(a)
    x, form = as_vectors(operator, x)
    heights, settings = elementwise(f, operator), make_settings(operator, tol)
    steps = MAX_STEPS if max_iter is None else check_count("max_iter", max_iter, 1, _MOST_STEPS)
    n, columns = operator.shape[0], 1 if form.columns is None else form.columns
    # A `max_iter` that is lowered caps the work, and so rules out a dense decomposition.
    dense = may_fall_back(operator) and steps >= min(n, MAX_STEPS)
    is_small = dense and n <= 128 + 8 * columns
    memory = None if is_small or not columns else memory_for(operator, columns, steps)
    found = _funm(operator, heights, x, settings, form=form, memory=memory, fallback=dense)
    return enforced(*found, _ADVICE)


@dispatched
def _funm(
    operator: Operator,
    f: Program,
    x: Any,
    settings: Settings,
    *,
    form: Form,
    memory: Memory | None,
    fallback: bool,
) -> tuple[Any, Array]:
    def member(operator: Operator, block: Array) -> tuple[Array, Array]:
        problem = posed(operator, settings)
        validation = problem.validation.refusing(~xp.all(xp.isfinite(block)), Status.NOT_FINITE)
        problem = dataclasses.replace(problem, validation=validation)
        heights = Heights.on(problem, f)
        is_complex = xp.iscomplexobj(block) or heights.is_complex
        block = block.astype(
            xp.promote_types(operator.dtype, "complex64" if is_complex else "float32")
        )
        if memory is None:
            return _by_spectrum(problem, heights, block)
        a = widened(problem.operator.prepared(), block.dtype)
        known = slope.Solved(
            Recurrence(a, problem.flat_rounding().eps, memory), block, heights, settings.tol
        )
        value, status, failed = deferred(partial(_by_lanczos, fallback), (problem, known))
        value = _RULE.attached(value, (known, settings), failed, problem.source, heights, block)
        return value, status

    block = form.block(operator, x)
    if operator.batch_shape:
        block = xp.broadcast_to(block, (*operator.batch_shape, *block.shape[-2:]))
        images, status = over_batch(member, operator.batch_shape)(operator, block)
    else:
        images, status = over_batch(partial(member, operator), block.shape[:-2])(block)
    return form.restored(operator, images), status


def _status(problem: Hermitian, f: Heights, values: Array, length: Array, *faults: Array) -> Array:
    """`length` is the least of the images of unit vectors."""
    assert problem.validation.skew is not None
    skew = problem.validation.skew[0]
    matters = skew_fault(skew, moves_vector(f, values, skew), problem.settings.tol * length)
    return first_fault(problem.validation.status, matters, *faults)


def _by_spectrum(problem: Hermitian, f: Heights, block: Array) -> tuple[Array, Array]:
    whole = Spectrum(problem.source, f, problem.settings)
    value = whole.times(block)
    if not block.size:
        return value, first_fault(problem.validation.status, whole.status)
    image, given = map(scaled_lengths, constant((value, block)))
    length = xp.min(xp.where(given > 0, image / given, xp.inf))
    overflow = fault(~xp.all(xp.isfinite(value)), Status.OVERFLOW)
    return value, _status(problem, whole.f, whole.values, length, whole.status, overflow)


def _by_lanczos(
    fallback: bool, point: tuple[Hermitian, slope.Solved]
) -> tuple[Array, Array, Array | None]:
    problem, (recurrence, block, f, tol) = point
    if on_host() and not problem.usable:
        return block, problem.validation.status, problem.usable
    found = converge(recurrence, block, f, f.alone, tol, problem.usable)
    value = found.images(recurrence, f.alone(found.nodes.values))[..., 0]
    # The recurrence mixes large rows with small ones, whose values the entries may fix far better.
    coarse = found.rounding > _GRADED_SLACK[not fallback] * xp.maximum(tol, 100 * recurrence.eps)
    softest = problem.softest_row(~everywhere(~coarse))
    unmet = (found.excess > 1) | (coarse & is_steep(found.felt, softest))
    status = _status(
        problem,
        f,
        found.nodes.values.T,
        -largest(xp.where(found.run.lengths > 0, -found.length, -xp.inf)),
        found.status,
        fault(~everywhere(~unmet), Status.NOT_CONVERGED),
        fault(xp.any(xp.isinf(value)), Status.OVERFLOW),
        fault(xp.any(xp.isnan(value)), Status.NOT_CONVERGED),
    )
    if not fallback:
        return value, status, None
    failed = is_in_doubt(status)
    return *when(failed, partial(_by_spectrum, problem, f, block), (value, status)), failed


_RULE = Rule(
    forward=lambda known, *rest: slope.forward(known[0], *rest),
    backward=lambda known, *rest: slope.backward(known[0], *rest),
    dense=lambda known, a, f, x: Spectrum(a, f, known[1]).times(x),
    series=lambda known, a, f, x: by_series(
        known[0].recurrence, known[1], widened(a, x.dtype), f, x
    ),
)
