"""Slower forms of f(A) x, which JAX can differentiate twice.

The whole spectrum serves a small matrix, and is the fallback of any that may be made dense. A
Chebyshev series gives the second derivatives of the others.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.fft import dct
from jax.tree_util import Partial

from jaxdecomp._backend import batch_max, constant, xp
from jaxdecomp._linalg.full import finite
from jaxdecomp._linalg.products import inner, matmul
from jaxdecomp._linalg.random import random_block
from jaxdecomp._linalg.scaling import epsilon
from jaxdecomp._operators.base import Operator
from jaxdecomp._pipeline import decompose
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.records import Settings, Target
from jaxdecomp._quadrature.action import converge
from jaxdecomp._quadrature.heights import Heights
from jaxdecomp._quadrature.recurrence import Recurrence
from jaxdecomp._quadrature.remainder import at_most_a_root
from jaxdecomp._solvers.plan import Plan
from jaxdecomp._status import first_fault
from jaxdecomp._subspace.matrix_function import Curve, hermitian_function

# A series has up to the square of this many terms, and its gradient keeps a few times this many.
_STRETCH = 64
_COLUMNS_AT_ONCE = 4


class Spectrum:
    """f(A) = Q F Qᴴ, from all eigenpairs. `a` is scaled as `f` expects, but not shifted."""

    def __init__(self, a: Operator, f: Heights, settings: Settings) -> None:
        problem = Hermitian.pose(a, Target(a.shape[0]), settings, None, by_entries=True)
        subspace, info = decompose(problem, Plan())
        (core, _, errors), f = subspace.unscaled(), dataclasses.replace(f, shift=0 * f.shift)
        curve = Curve.of(Partial(Heights.__call__, f), core, errors)
        # The bound on rounding is a worst case. A small jitter lies within it, and is still there.
        finer, fixed = Curve.of(curve.f, core, errors / 8), constant(curve)
        is_pole = ~xp.isfinite(fixed.heights(fixed.points))
        curve = curve._replace(points=xp.where(is_pole, finer.points, curve.points))
        middle, (basis,) = hermitian_function(curve, core), subspace.bases
        self.middle, self.basis = (x.astype(xp.result_type(middle, basis)) for x in (middle, basis))
        self.f, self.values, errors = constant((f, curve.points * curve.scale, errors))
        heights, beside = self.f(xp.stack([self.values, self.values + errors]))
        self.status = first_fault(info.status, self.f.status(self.values, heights))
        # What rounding may have done to the trace.
        self.size = xp.sum(xp.abs(heights))
        moved = finite(xp.abs(beside - heights))
        moved = at_most_a_root(moved, self.values == 0, xp.max(finite(xp.abs(heights))))
        self.error = xp.linalg.norm(moved) + epsilon(errors.dtype) * self.size

    def times(self, block: Array) -> Array:
        along = inner(self.basis, block.astype(self.basis.dtype))
        return matmul(self.basis, matmul(self.middle, along))

    @property
    def trace(self) -> Array:
        return xp.trace(self.middle) if self.f.is_complex else xp.trace(self.middle).real


def _interval(recurrence: Recurrence, f: Heights, settings: Settings) -> tuple[Array, Array]:
    """The centre and the radius of the spectrum, as far as f needs them."""
    probe = random_block(
        settings.seed(8), (recurrence.operator.shape[0], 1), recurrence.operator.dtype
    )
    nodes = converge(recurrence, probe, f, f.alone, settings.tol, jnp.bool_(True)).nodes
    low, high = nodes.values[-1, 0] + f.shift, nodes.values[0, 0] + f.shift
    # Zero is where f is most often singular, so the margins stop short of it.
    margin = 0.01 * jnp.maximum(high - low, jnp.maximum(jnp.abs(low), jnp.abs(high)))
    low, high = (
        low - jnp.minimum(margin, jnp.abs(low) / 8),
        high + jnp.minimum(margin, jnp.abs(high) / 8),
    )
    return (low + high) / 2, jnp.where(high > low, (high - low) / 2, 1)


def by_series(
    recurrence: Recurrence, settings: Settings, a: Operator, f: Heights, block: Array
) -> Array:
    """NaN unless the series of f converges. `a` is the recurrence's operator, not shifted."""
    centre, radius = _interval(*lax.stop_gradient((recurrence, f, settings)))
    count = _STRETCH**2
    angles = jnp.pi * (jnp.arange(2 * count, dtype=centre.dtype) + 0.5) / (2 * count)
    heights = f(centre + radius * jnp.cos(angles) - f.shift)
    series = dct(heights.real) + (1j * dct(heights.imag) if jnp.iscomplexobj(heights) else 0)
    series = (series / (2 * count)).at[0].multiply(0.5)
    sizes = jnp.abs(lax.stop_gradient(series))
    matters = ~(sizes <= 2 * epsilon(centre.dtype) * jnp.max(jnp.abs(lax.stop_gradient(heights))))
    degree = jnp.max(jnp.where(matters, jnp.arange(2 * count, dtype=jnp.int32), 0))
    # Derivatives weigh the late terms more.
    terms = degree + degree // 8 + 4
    series = jnp.where(jnp.arange(count) < terms, series[:count], 0) * jnp.where(
        degree < count, 1, jnp.nan
    )
    stretches = batch_max(-(-terms // _STRETCH))
    State = tuple[Array, Array, Array]

    def mapped(x: Array) -> Array:
        return (a.matmul(x) - centre * x) / radius

    def step(state: State, coefficient: Array) -> tuple[State, None]:
        total, older, newer = state
        return (total + coefficient * newer, newer, 2 * mapped(newer) - older), None

    @jax.checkpoint
    def stretch(state: State, part: tuple[Array, Array]) -> tuple[State, None]:
        taken = lambda: lax.scan(jax.checkpoint(step), state, part[1])[0]  # noqa: E731
        return lax.cond(part[0] < stretches, taken, lambda: state), None

    @jax.checkpoint
    def of_columns(x: Array) -> Array:
        total = jnp.zeros(x.shape, jnp.promote_types(x.dtype, series.dtype))
        parts = jnp.arange(_STRETCH), series.reshape(_STRETCH, _STRETCH)
        return lax.scan(stretch, (total, mapped(x), x), parts)[0][0]  # T₋₁ = T₁

    (n, columns), width = block.shape, min(block.shape[1], _COLUMNS_AT_ONCE)
    groups = jnp.pad(block, ((0, 0), (0, -columns % width))).reshape(n, -1, width)
    return jnp.swapaxes(lax.map(of_columns, jnp.swapaxes(groups, 0, 1)), 0, 1).reshape(n, -1)[
        :, :columns
    ]
