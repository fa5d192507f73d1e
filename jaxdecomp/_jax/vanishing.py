"""Terms whose value is known to be zero, and which are there for their derivatives."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdecomp._backend import xp
from jaxdecomp._jax.moving import Moving
from jaxdecomp._jax.rules import Along, Leaves, unchanged, with_tangent


@with_tangent(unchanged)
def vanishing(x: Array) -> Array:
    """Zero, with every derivative of `x`: for terms known to be zero, which need no computing."""
    return xp.zeros_like(x)


@with_tangent(lambda along, _, x, factor: unchanged(along) * factor)
def vanishing_times(x: Array, factor: Array) -> Array:
    """`vanishing(x) * factor`, which is zero in value even where the constant `factor` is NaN."""
    return xp.zeros_like(x)


def _curved_tangent(along: Along, zero: Array, x: Array, factor: Array) -> Array:
    return unchanged(along) * vanishing_times(x, factor)


@with_tangent(_curved_tangent)
def curved(x: Array, factor: Array) -> Array:
    """factor · x² / 2 at x = 0. A `factor` of NaN shows in the second derivative alone."""
    return xp.zeros_like(x)


def second_order(f: Callable[..., Array], like: Array, *arguments: Any) -> Array:
    """`f(*arguments)`, shaped `like`, where its value and first derivative are known to be zero.

    Neither is computed: `f` is traced only for a second derivative.
    """
    tree: Any
    leaves, tree = jax.tree.flatten(arguments)
    inexact = tuple(i for i, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.inexact))

    def slope(leaves: Leaves, changes: Leaves) -> Array:
        return Moving(leaves, tree, inexact).push(f, changes)

    def tangent(along: Along, zero: Array, leaves: Leaves) -> Array:
        changes = along(lambda leaves: [leaves[i] for i in inexact])
        return latent(slope, leaves, zero, changes)

    output = _shapes(like)
    return with_tangent(tangent)(lambda _: _zeros(output))(leaves)


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def _zeros(shapes: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)


def latent(f: Callable[[Any, Any], Any], point: Any, output: Any, change: Any) -> Any:
    """`f(point, change)`, shaped like `output`: linear in `change`, and zero at this `point`."""
    inputs, output = _shapes(change), _shapes(output)

    def transposed(point: Any, cotangent: Any) -> Any:
        return jax.vjp(functools.partial(f, point), _zeros(inputs))[1](cotangent)[0]

    rule = with_tangent(
        lambda along, *_: along(f),
        transpose=lambda point, cotangent: latent(transposed, point, inputs, cotangent),
    )
    return rule(lambda *_: _zeros(output))(point, change)


def first_order(
    forward: Callable[[Any, Moving, Leaves], Array],
    backward: Callable[[Any, Moving, Array], Leaves],
    like: Array,
    known: Any,
    *arguments: Any,
) -> Array:
    """Zero, shaped `like`, with a first derivative in the arguments and no higher one.

    That is `forward(known, moving, changes)`, whose transpose is `backward`. Either may loop.
    """
    output = _shapes(like)

    def tangent(along: Along, zero: Array, known: Any, arguments: Any) -> Array:
        (leaves, tree, places), given = Moving.of(along, arguments, skipped=1)

        def linear(maps: Any, likes: Any, point: Any, x: Any) -> Any:
            ruled = with_tangent(
                lambda along, _, point, x: linear(maps, likes, point, along(lambda _, x: x)),
                transpose=functools.partial(linear, maps[::-1], likes[::-1]),
                like=likes[0],
            )
            return ruled(lambda point, x: maps[0](point[0], Moving(point[1], tree, places), x))(
                point, x
            )

        return linear(
            (forward, backward),
            (output, _shapes(given)),
            jax.lax.stop_gradient((known, leaves)),
            given,
        )

    return with_tangent(tangent)(lambda *_: _zeros(output))(jax.lax.stop_gradient(known), arguments)
