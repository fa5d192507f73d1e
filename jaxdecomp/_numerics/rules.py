"""Functions with a hand-written JVP, from which JAX derives the VJP and higher orders.

This does the job of `jax.custom_jvp`, which has two faults that would make our derivatives wrong
without an error. JAX 0.10 drops its rule from the second derivative of a `scan`, and under `vmap`
it loses the batch axis of a tangent whose primal is a constant. A primitive has neither.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Function = TypeVar("Function", bound=Callable[..., Any])
# `along(f)` is the tangent of `f(*arguments)`, for the tangents that the arguments carry.
Along = Callable[[Callable[..., Any]], Any]
Leaves = Sequence[Array]

_ruled = Primitive("jaxdecomp_ruled")
_ruled.multiple_results = True


def with_tangent(rule: Callable[..., Any]) -> Callable[[Function], Function]:
    """Give a function of pytrees the tangent `rule(along, output, *arguments)`.

    `output` is itself ruled, so differentiating the rule gives the next order.
    """

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def ruled(*arguments: Any) -> Any:
            inputs: Any
            leaves, inputs = jax.tree.flatten(arguments)
            outputs: Any = None

            def value(*leaves: Array) -> Leaves:
                nonlocal outputs
                flat, outputs = jax.tree.flatten(function(*inputs.unflatten(leaves)))
                return flat

            def tangent(primals: Leaves, moving: dict[int, Array], found: Leaves) -> Leaves:
                def along(f: Callable[..., Any]) -> Any:
                    def moved(new: dict[int, Array]) -> Any:
                        return f(*inputs.unflatten([new.get(i, x) for i, x in enumerate(primals)]))

                    return jax.jvp(moved, ({i: primals[i] for i in moving},), (moving,))[1]

                result = rule(along, outputs.unflatten(found), *inputs.unflatten(primals))
                return jax.tree.leaves(result)

            flat = _ruled.bind(*leaves, value=value, tangent=tangent)
            return outputs.unflatten(flat)

        return ruled  # type: ignore[return-value]

    return decorate


def _evaluate(*leaves: Array, value: Callable[..., Leaves], tangent: Any) -> Leaves:
    return value(*leaves)


def _types(*types: Any, value: Callable[..., Leaves], tangent: Any) -> Any:
    return jax.make_jaxpr(value)(*types).out_avals


def _jvp(primals: Leaves, tangents: Sequence[Any], *, value: Any, tangent: Any) -> Any:
    found = _ruled.bind(*primals, value=value, tangent=tangent)
    moving = {
        index: leaf
        for index, leaf in enumerate(tangents)
        if not isinstance(leaf, ad.Zero) and leaf.dtype != jax.dtypes.float0
    }
    return found, tangent(list(primals), moving, found)


def _batch(leaves: Leaves, axes: Sequence[int | None], *, value: Any, tangent: Any) -> Any:
    def batched_tangent(primals: Leaves, moving: dict[int, Array], found: Leaves) -> Leaves:
        in_axes = (list(axes), {index: axes[index] for index in moving}, 0)
        return jax.vmap(tangent, in_axes)(primals, moving, found)

    found = _ruled.bind(*leaves, value=jax.vmap(value, tuple(axes)), tangent=batched_tangent)
    return found, [0] * len(found)


_ruled.def_impl(_evaluate)
_ruled.def_abstract_eval(_types)
mlir.register_lowering(_ruled, mlir.lower_fun(_evaluate))
ad.primitive_jvps[_ruled] = _jvp
batching.primitive_batchers[_ruled] = _batch


def unchanged(along: Along, *_: Any) -> Any:
    """The rule that passes on the tangent of the first argument."""
    return along(lambda x, *_: x)


@with_tangent(unchanged)
def vanishing(x: Array) -> Array:
    """Zero, with every derivative of `x`: for terms known to be zero, which need no computing."""
    return jnp.zeros_like(x)
