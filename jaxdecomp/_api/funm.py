"""A function of a Hermitian matrix, applied to vectors."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._api.options import check_count, make_settings, square_operator
from jaxdecomp._backend import when
from jaxdecomp._jax.program import Program
from jaxdecomp._jax.rules import deferred
from jaxdecomp._jax.transforms import compiled, over_batch
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.vectors import as_block
from jaxdecomp._operators.views import widened
from jaxdecomp._problems.base import Settings, Target
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._quadrature import slope
from jaxdecomp._quadrature.action import applied, converge
from jaxdecomp._quadrature.models import Spectrum, by_series
from jaxdecomp._quadrature.nodes import Heights
from jaxdecomp._quadrature.plan import MAX_STEPS, Rule, elementwise, may_fall_back, memory_for, run
from jaxdecomp._quadrature.recurrence import Memory, Recurrence, Run
from jaxdecomp._rounding import is_steep
from jaxdecomp._status import Status, fault, first_fault

_MOST_STEPS = 8192
# Rounding may cost a graded matrix this many `tol`: with a fallback, and without.
_GRADED_SLACK = 4, 100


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
        ValueError: `a` is not Hermitian, `a` or `x` is not finite, or `f` is not finite at an
            eigenvalue. Traced, that batch member is NaN instead.
        ConvergenceError: `tol` was not reached. Traced, that batch member is NaN instead.

    >>> a = jnp.diag(jnp.linspace(1, 4, 500))
    >>> round(float(jd.funm(a, jax.lax.rsqrt, jnp.ones(500))[-1]), 3)
    0.5
    """
    operator = square_operator(a)
    block, restore = as_block(operator, x)
    heights, settings = elementwise(f, operator), make_settings(operator, tol)
    steps = MAX_STEPS if max_iter is None else check_count("max_iter", max_iter, 1, _MOST_STEPS)
    n, columns = block.shape[-2:]
    # A `max_iter` that is lowered caps the work, and so rules out a dense decomposition.
    dense = may_fall_back(operator) and steps >= min(n, MAX_STEPS)
    is_small = dense and n <= 128 + 8 * columns
    memory = None if is_small or not columns else memory_for(operator, columns, steps)
    advice = (
        "raise max_iter, loosen tol, use float64 if the rows of the matrix differ greatly in "
        "size, or apply f in parts, as in shorter steps of time"
    )

    def program(*arguments: Any, fallback: bool) -> tuple[Any, Array]:
        slack = _GRADED_SLACK[not dense]
        images, status = _funm(*arguments, memory=memory, slack=slack, fallback=fallback)
        return restore(images), status

    return run(program, operator, heights, block, settings, fallback=dense, advice=advice)


@compiled
def _funm(
    operator: Operator,
    f: Program,
    block: Array,
    settings: Settings,
    *,
    memory: Memory | None,
    slack: int,
    fallback: bool,
) -> tuple[Array, Array]:
    def member(operator: Operator, block: Array) -> tuple[Array, Array]:
        zero = jnp.zeros_like(settings.tol)
        heights, bad = (
            Heights(f, zero, zero + 1),
            fault(~jnp.all(jnp.isfinite(block)), Status.NOT_FINITE),
        )
        is_complex = jnp.iscomplexobj(block) or jnp.iscomplexobj(heights(zero))
        block = block.astype(
            jnp.promote_types(operator.dtype, jnp.complex64 if is_complex else jnp.float32)
        )
        if memory is None:
            whole = Spectrum(operator, heights, settings)
            return whole.times(block), first_fault(bad, whole.status)
        problem = Hermitian.pose(operator, Target(0), settings, None, by_entries=False)
        status = first_fault(problem.validation.status, bad)
        problem = dataclasses.replace(
            problem, validation=problem.validation._replace(status=status)
        )
        heights = Heights(f, problem.shift, problem.validation.scale)
        recurrence = Recurrence(
            widened(problem.operator.prepared(), block.dtype), problem.flat_rounding().eps, memory
        )
        point = problem, recurrence, heights, block
        value, run, status, failed = deferred(partial(_solve, slack, fallback), point)
        known = slope.Solved(recurrence, run, heights, settings.tol), settings
        return _RULE.attached(value, known, failed, problem.source, heights, block), status

    if not operator.batch_shape:
        return over_batch(partial(member, operator), block.shape[:-2])(block)
    block = jnp.broadcast_to(block, (*operator.batch_shape, *block.shape[-2:]))
    return over_batch(member, operator.batch_shape)(operator, block)


def _solve(
    slack: int, fallback: bool, point: tuple[Hermitian, Recurrence, Heights, Array]
) -> tuple[Array, Run, Array, Array | None]:
    problem, recurrence, f, block = point
    tol = problem.settings.tol
    run, found = converge(recurrence, recurrence.begin(block), f, tol, problem.usable)
    value = applied(recurrence, run, found.coefficients[..., None])[..., 0]
    # The recurrence mixes large rows with small ones, whose values the entries may fix far better.
    coarse = found.rounding > slack * jnp.maximum(tol, 100 * recurrence.eps)
    softest = problem.softest_row(problem.usable & jnp.any(coarse))
    unmet = (found.excess > 1) | (coarse & is_steep(found.felt, softest))
    status = first_fault(
        problem.validation.status,
        fault(jnp.any(found.undefined), Status.OUT_OF_DOMAIN),
        fault(jnp.any(unmet & (run.lengths > 0)) | jnp.any(jnp.isnan(value)), Status.NOT_CONVERGED),
    )
    if not fallback:
        return value, run, status, None

    def decomposed() -> tuple[Array, Array]:
        whole = Spectrum(problem.source, f, problem.settings)
        return whole.times(block), whole.status

    failed = problem.usable & (status != 0)
    value, status = when(failed, decomposed, (value, status))
    return value, run, status, failed


_RULE = Rule(
    forward=lambda known, *rest: slope.forward(known[0], *rest),
    backward=lambda known, *rest: slope.backward(known[0], *rest),
    dense=lambda known, a, f, x: Spectrum(a, f, known[1]).times(x),
    series=lambda known, a, f, x: by_series(
        known[0].recurrence, known[1], widened(a, x.dtype), f, x
    ),
)
