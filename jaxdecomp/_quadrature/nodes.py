"""The eigenpairs of a run's T, whose size is known only as it runs, and the user's f on them."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.program import Program
from jaxdecomp._jax.pytree import pytree, static
from jaxdecomp._linalg.graded import graded_eigh
from jaxdecomp._linalg.products import matmul
from jaxdecomp._linalg.scaling import epsilon, reciprocal
from jaxdecomp._quadrature.recurrence import Run
from jaxdecomp._rounding import FLOOR, NULL

# T is padded to the next of these sizes. The first two leave a CPU's BLAS threads asleep, and the
# first repays its compile time only for several columns.
_SIZES = (24, 60, 150, 400, 1000, 2048)
# Columns are decomposed together up to this many entries.
_AT_ONCE = 2**21


@pytree
class Heights:
    """The user's f, or its slope, on the values of a scaled and shifted operator."""

    f: Program  # of one value, with shape (1,)
    shift: Array
    scale: Array
    derived: bool = static(default=False)

    def __call__(self, x: Array) -> Array:
        if self.derived:
            return dataclasses.replace(self, derived=False).with_slopes(x)[1]
        points = ((x + self.shift) * self.scale).reshape(-1, 1)
        return jax.vmap(lambda point: self.f([point])[0])(points).reshape(x.shape)

    def with_slopes(self, x: Array) -> tuple[Array, Array]:
        """Where f is finite but has no slope, as √x at 0, it counts as flat."""
        heights, slopes = jax.jvp(self, (x,), (jnp.ones_like(x),))
        return heights, finite(slopes)


def finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


class Nodes(NamedTuple):
    """For one column. Padding repeats the value of most weight, and has vectors of zero."""

    values: Array
    vectors: Array
    last: Array  # their last true row, times the β that follows it
    sizes: Array  # the part of ‖T‖ that each value feels

    @property
    def first(self) -> Array:
        return self.vectors[0]

    def weighted(self, heights: Array) -> Array:
        first = self.first.reshape(-1, *[1] * (heights.ndim - 1))
        return jnp.where(first == 0, 0, first * heights)

    def coefficients(self, heights: Array) -> Array:
        """g(T) e₁ for each column of `heights`, which are those of g."""
        return matmul(self.vectors.astype(heights.dtype), self.weighted(heights))

    def beyond_ends(self) -> Array:
        """Points at which the spectrum may yet lie: within a residual of the extreme values."""
        shares, values = jnp.arange(1, 9, dtype=self.values.dtype) / 8, self.values

        def reach(end: Array) -> Array:
            return jnp.max(jnp.where(values == end, jnp.abs(self.last), 0)) * shares

        return jnp.append(values.min() - reach(values.min()), values.max() + reach(values.max()))

    def leave_domain(self, heights: Array) -> Array:
        """Whether f is not finite at an end. Nodes inside may lie in a gap of the spectrum."""
        used = self.first != 0
        ends = self.values == jnp.max(jnp.where(used, self.values, -jnp.inf))
        ends |= self.values == jnp.min(jnp.where(used, self.values, jnp.inf))
        return jnp.any(used & ends & ~jnp.isfinite(heights))


def _nodes(f: Heights, alpha: Array, beta: Array, count: Array) -> Nodes:
    index = jnp.arange(len(alpha))
    live = (index < count) & jnp.append(True, beta[:-1] > 0)
    inside = jnp.where(index < count - 1, beta, 0)[:-1]
    lengths = jnp.where(live, jnp.abs(alpha) + beta + jnp.append(0, beta[:-1]), 0)
    # Padding lies beyond every value, so that it mixes with none.
    bound = jnp.where(jnp.any(lengths > 0), jnp.max(lengths), 1)
    matrix = (
        jnp.diag(jnp.where(live, alpha, 1.5 * bound)) + jnp.diag(inside, 1) + jnp.diag(inside, -1)
    )
    values, vectors = graded_eigh(matrix)
    idle = values > 1.25 * bound
    vectors = jnp.where(idle, 0, vectors)
    heaviest = jnp.argmax(jnp.abs(vectors[0]))
    values, sizes = (
        jnp.where(idle, values[heaviest], values),
        jnp.sum(lengths[:, None] * vectors**2, axis=0),
    )

    # A value that is rounding error reaches f as zero, as it does in `reconstruct`.
    distance, eps = jnp.abs(values + f.shift), epsilon(values.dtype)
    null = distance <= NULL * eps * sizes
    null |= (distance <= 2 * FLOOR * eps * jnp.max(lengths)) & jnp.isnan(f(values))
    last = vectors[count - 1] * beta[count - 1]
    return Nodes(jnp.where(null, -f.shift, values), vectors, last, sizes)


def on_nodes(run: Run, f: Heights, use: Callable[..., Any], *extras: Array) -> Any:
    """`use(nodes, *extras)` for each column, whose axis comes first in `extras` and the result.

    An array that `use` returns must have a row for each node. It is padded to one for each step.
    """
    steps, columns = run.alpha.shape
    sizes = [*(size for size in _SIZES[columns < 4 :] if 1.2 * size < steps), steps]

    def at_size(size: int) -> Any:
        def padded(x: Array) -> Array:
            return jnp.pad(x, [(0, steps - size), *[(0, 0)] * (x.ndim - 1)]) if x.ndim else x

        def of_column(parts: tuple[Array, ...]) -> Any:
            return jax.tree.map(padded, use(_nodes(f, parts[0], parts[1], run.depth), *parts[2:]))

        parts = run.alpha[:size].T, run.beta[:size].T, *extras
        return (
            jax.vmap(of_column)(parts)
            if columns * size**2 <= _AT_ONCE
            else lax.map(of_column, parts)
        )

    rung = jnp.sum(run.depth > jnp.array(sizes[:-1], jnp.int32))
    return lax.switch(rung, [partial(at_size, size) for size in sizes])


def divided_differences(f: Heights, x: Array, y: Array) -> tuple[Array, Array]:
    """f[xᵢ, yⱼ], and a bound on its rounding error.

    The mean slope replaces the quotient wherever the two agree to the rounding error of the rise.
    """
    eps, points = epsilon(x.dtype), jnp.append(x, y)
    heights, slopes = f.with_slopes(points)
    sizes = jnp.abs(heights) + jnp.abs(slopes * (points + f.shift))
    parts = [(z[: len(x), None], z[len(x) :]) for z in (points, heights, slopes, sizes)]
    gap, rise, bend = (first - second for first, second in parts[:3])
    mean, error = sum(parts[2]) / 2, eps * sum(parts[3])
    smooth = (jnp.abs(rise - mean * gap) <= 2 * error) | (gap == 0)
    noise = jnp.where(gap == 0, 0, error * reciprocal(jnp.abs(gap)))
    noise = jnp.where(smooth, jnp.minimum(noise, jnp.abs(bend)), noise)
    return finite(jnp.where(smooth, mean, rise * reciprocal(gap))), finite(noise)


def remainders(f: Heights, nodes: Nodes, points: Array, eps: Array) -> Array:
    """|h| at the points, less its rounding error, for h(λ) = β eₘᵀ f[λ, T] e₁.

    That is (f − p) / π, where p meets f at the nodes, and π is the next orthonormal polynomial.
    """
    differences, noise = divided_differences(f, points, nodes.values)
    share = nodes.first * nodes.last
    # Each entry of the vectors errs by eps, however small it is.
    blur = eps * (jnp.abs(nodes.first) * jnp.linalg.norm(nodes.last) + jnp.abs(nodes.last))
    noise = jnp.sum(noise * jnp.abs(share) + jnp.abs(differences) * blur / 2, axis=1)
    return jnp.maximum(jnp.abs(jnp.sum(differences * share, axis=1)) - noise, 0)
