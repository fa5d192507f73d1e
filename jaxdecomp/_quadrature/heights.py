"""The user's f, as a function of the values of a scaled and shifted operator."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdecomp._backend import on_host, using_numpy, xp
from jaxdecomp._jax.manual import varying_axes
from jaxdecomp._jax.moving import Moving
from jaxdecomp._jax.program import Program, trace
from jaxdecomp._jax.pytree import pytree
from jaxdecomp._jax.transforms import own_settings
from jaxdecomp._linalg.full import finite
from jaxdecomp._linalg.random import random_block
from jaxdecomp._linalg.scaling import epsilon, reciprocal
from jaxdecomp._operators.base import Operator
from jaxdecomp._problems.base import Problem
from jaxdecomp._status import Status, fault, first_fault

# Several functions at once: from points to their heights, along a new last axis.
Family = Callable[[Array], Array]

# A length that no f has by chance, to see what f does to the axis of the values.
_MARK = 7919
# The host gives f this many points at a time, so that it is compiled once.
_POINTS = 4096
# The arrays that f closes over are moved in up to this many groups, each at its own scale.
_GROUPS = 4


def elementwise(f: Callable[[Array], Array], operator: Operator) -> Program:
    """`f` on one value, as a pytree whose leaves are all that it closes over."""
    if not callable(f):
        raise TypeError(f"f must be a function of the eigenvalues, not a {type(f).__name__}")
    real = jnp.finfo(operator.dtype).dtype

    def heights(x: Array) -> Array:
        y = jnp.asarray(f(x))
        if y.shape not in (x.shape, ()):
            raise ValueError(
                f"f must act on each value alone, but it maps shape {x.shape} to {y.shape}"
            )
        dtype = jnp.promote_types(real, jnp.complex64) if jnp.iscomplexobj(y) else real
        return jnp.broadcast_to(y.astype(dtype), x.shape)

    axes = varying_axes(operator)
    if trace(heights, jax.ShapeDtypeStruct((_MARK,), real), axes)[0].mixes_along(_MARK):
        raise ValueError(
            "f must act on each value alone, since the values are never all known; "
            "for an f that reads the whole spectrum, use eigh(a).reconstruct(f)"
        )
    return trace(heights, jax.ShapeDtypeStruct((1,), real), axes)[0]


def _on_points(f: Program, points: Array) -> Array:
    with own_settings():
        return jax.vmap(lambda point: f([point])[0])(points.reshape(-1, 1))


_compiled_on_points = jax.jit(_on_points)


def _random_like(leaf: Array, seed: int) -> Array:
    noise = random_block(jnp.uint32(seed), (leaf.size + 1, 1), leaf.dtype)
    return noise[1:].reshape(leaf.shape)


@pytree
class Heights:
    """x ↦ f((x + shift) · scale)."""

    f: Program  # of one value, with shape (1,)
    shift: Array
    scale: Array
    felt: Array  # the part of ‖A‖ whose rounding blurs every x

    @classmethod
    def on(cls, problem: Problem, f: Program) -> "Heights":
        assert problem.validation.felt is not None
        return cls(f, problem.shift, problem.validation.scale, problem.validation.felt)

    def __call__(self, x: Array) -> Array:
        points = ((x + self.shift) * self.scale).astype(self.scale.dtype)
        if not on_host():
            return _on_points(self.f, points).reshape(x.shape)
        rows = np.resize(points, (-(-x.size // _POINTS), _POINTS))
        with using_numpy(False):
            heights = [_compiled_on_points(self.f, row) for row in rows]
        return np.concatenate(heights)[: x.size].reshape(x.shape)  # type: ignore[return-value]

    @property
    def is_complex(self) -> bool:
        return self.f.code.jaxpr.outvars[0].aval.dtype.kind == "c"  # type: ignore[attr-defined]

    def alone(self, x: Array) -> Array:
        """As a `Family`."""
        return self(x)[..., None]

    def with_slopes(self, x: Array) -> tuple[Array, Array]:
        """Where f is finite but has no slope, as √x at 0, it counts as flat."""
        heights, slopes = jax.jvp(self, (x,), (jnp.ones_like(x),))
        return heights, finite(slopes)

    def derived(self, moving: Moving, x: Array) -> list[Array]:
        """What a derivative in (A, f, ...) must resolve: f′, and random slopes in the closure."""
        found = [self.with_slopes(x)[1]] if moving.arguments[0] else []
        places = moving.places_in(1)
        for first in range(min(len(places), _GROUPS)):
            group = moving._replace(places=places[first::_GROUPS])
            changes = [_random_like(group.leaves[place], place) for place in group.places]
            found.append(finite(group.push(lambda _, f, *__: f(x), changes)))
        return found

    def status(self, values: Array, heights: Array, counted: Array | bool = True) -> Array:
        """Whether f is not finite at a `counted` value. Inf at zero is a pole, and no overflow."""
        is_bad = counted & ~xp.isfinite(heights)
        overflows = xp.isinf(heights) & (values + self.shift != 0)
        return first_fault(
            fault(xp.any(is_bad & ~overflows), Status.OUT_OF_DOMAIN),
            fault(xp.any(is_bad), Status.OVERFLOW),
        )

    def divided_differences(self, x: Array, y: Array) -> Array:
        """f[xᵢ, yⱼ], over any leading axes.

        The mean slope replaces the quotient wherever they agree to the rounding error of the rise.
        """
        points, count = jnp.concatenate([x, y], axis=-1), x.shape[-1]
        heights, slopes = self.with_slopes(points)
        sizes = jnp.abs(heights) + jnp.abs(slopes * (points + self.shift))
        parts = [
            (z[..., :count, None], z[..., None, count:]) for z in (points, heights, slopes, sizes)
        ]
        gap, rise = (first - second for first, second in parts[:2])
        mean, error = sum(parts[2]) / 2, epsilon(x.dtype) * sum(parts[3])
        smooth = (jnp.abs(rise - mean * gap) <= 2 * error) | (gap == 0)
        return finite(jnp.where(smooth, mean, rise * reciprocal(gap)))
