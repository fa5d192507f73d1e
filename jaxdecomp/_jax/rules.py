"""Functions with a hand-written JVP, from which JAX derives the VJP and higher orders.

This does the job of `jax.custom_jvp`, which has two faults that would make our derivatives wrong
without an error. JAX 0.10 drops its rule from the second derivative of a `scan`, and under `vmap`
it loses the batch axis of a tangent whose primal is a constant. A primitive has neither.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxdecomp._backend import constant, on_host
from jaxdecomp._jax.chunks import vmap_in_cache
from jaxdecomp._jax.platform import Platform, lowering_for, platform, runs_on
from jaxdecomp._jax.transforms import own_settings

Function = TypeVar("Function", bound=Callable[..., Any])
# `along(f)` is the tangent of `f(*arguments)`, for the tangents that the arguments carry.
Along = Callable[[Callable[..., Any]], Any]
Leaves = Sequence[Array]


class _Rule(NamedTuple):
    """A function and its derivatives, all on flat lists of arrays."""

    value: Callable[[Leaves], Leaves]
    # From the arguments, and the tangents of those that move, to the output and its tangent.
    jvp: Callable[[Leaves, dict[int, Array]], tuple[Leaves, Leaves]]
    # From the other arguments and the output's cotangent, to that of the last `linear` ones.
    transpose: Callable[[Leaves, Leaves], Leaves]
    linear: int
    sparse: bool
    types: Callable[..., Sequence[Any]]  # of the output, from those of the arguments
    vmap: Callable[..., Any]  # what maps `value` over a batch
    double: bool


_ruled = core.Primitive("jaxdecomp_ruled")
_ruled.multiple_results = True


def with_tangent(
    tangent: Callable[..., Any],
    *,
    transpose: Callable[..., Any] | None = None,
    sparse: bool = False,
    differentiated: Callable[..., Any] | None = None,
    like: Any = None,
    vmap: Callable[..., Any] = jax.vmap,
    double: bool = False,
) -> Callable[[Function], Function]:
    """Give a function of pytrees the tangent `tangent(along, output, *arguments)`.

    `output` is itself ruled, so differentiating the rule gives the next order.

    Args:
        transpose: for a function that is linear in its last argument, so that other rules can
            apply it to tangents. It takes the output's cotangent in that place.
        sparse: give `transpose` a `None` for each cotangent that is known to be zero.
        differentiated: the function that gives the output while it is being differentiated.
        like: a pytree with the output's types. It spares tracing a function that may never run.
        vmap: a stand-in for `jax.vmap`, for the function itself.
        double: let the function use 64 bits inside, whatever JAX's x64 setting is.
    """
    known, structure = jax.tree.flatten(jax.tree.map(jax.typeof, like))

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def ruled(*arguments: Any) -> Any:
            if on_host():
                return function(*arguments)
            inputs: Any
            leaves, inputs = jax.tree.flatten(arguments)
            outputs: Any = structure

            def flat_function(*leaves: Array) -> Leaves:
                nonlocal outputs
                flat, outputs = jax.tree.flatten(function(*inputs.unflatten(leaves)))
                return flat

            @functools.cache  # one trace serves for types and lowering
            def traced(platforms: tuple[Platform, Platform], *types: Any) -> core.ClosedJaxpr:
                return jax.make_jaxpr(lambda *leaves: flat_function(*leaves))(*types)

            def value(leaves: Leaves) -> Leaves:
                jaxpr = traced((runs_on(), platform()), *map(jax.typeof, leaves))
                return core.jaxpr_as_fun(jaxpr)(*leaves)

            def jvp(primals: Leaves, moving: dict[int, Array]) -> tuple[Leaves, Leaves]:
                nonlocal outputs

                def along(f: Callable[..., Any]) -> Any:
                    def moved(new: dict[int, Array]) -> Any:
                        return f(*inputs.unflatten([new.get(i, x) for i, x in enumerate(primals)]))

                    return jax.jvp(moved, ({i: primals[i] for i in moving},), (moving,))[1]

                arguments = inputs.unflatten(primals)
                output = (differentiated or ruled)(*arguments)
                flat, outputs = jax.tree.flatten(output)
                return flat, jax.tree.leaves(tangent(along, output, *arguments))

            linear = len(jax.tree.leaves(arguments[-1])) if transpose else 0

            def transposed(others: Leaves, cotangents: Leaves) -> Leaves:
                assert transpose is not None
                *arguments, _ = inputs.unflatten([*others, *[None] * linear])
                return jax.tree.leaves(transpose(*arguments, outputs.unflatten(cotangents)))

            def types(*given: Any) -> Sequence[Any]:
                return known or traced((runs_on(), platform()), *given).out_avals

            flat = _ruled.bind(
                *leaves, rule=_Rule(value, jvp, transposed, linear, sparse, types, vmap, double)
            )
            return outputs.unflatten(flat)

        return ruled  # type: ignore[return-value]

    return decorate


def _precision(rule: _Rule) -> AbstractContextManager[Any]:
    return jax.enable_x64() if rule.double and platform() != "tpu" else nullcontext()


def _evaluate(*leaves: Array, rule: _Rule, target: Platform | None = None) -> Leaves:
    with own_settings(), lowering_for(target or runs_on()), _precision(rule):
        return rule.value(leaves)


def _types(*types: Any, rule: _Rule) -> Any:
    with own_settings(), lowering_for(runs_on()), _precision(rule):
        return rule.types(*types)


def _lowering(target: Platform) -> Any:
    def lower(context: Any, *leaves: Any, rule: _Rule) -> Any:
        with lowering_for(target), _precision(rule):
            evaluate = functools.partial(_evaluate, target=target)
            return mlir.lower_fun(evaluate)(context, *leaves, rule=rule)

    return lower


def _jvp(primals: Leaves, tangents: Sequence[Any], *, rule: _Rule) -> Any:
    moving = {
        index: leaf
        for index, leaf in enumerate(tangents)
        if not isinstance(leaf, ad.Zero) and leaf.dtype != jax.dtypes.float0
    }
    with own_settings():
        return rule.jvp(list(primals), moving)


def _transpose(cotangents: Sequence[Any], *leaves: Array, rule: _Rule) -> list[Array | None]:
    if all(isinstance(x, ad.Zero) for x in cotangents):
        return [None] * len(leaves)
    others, linear = leaves[: -rule.linear], leaves[-rule.linear :]
    given: Any = [
        None if rule.sparse and isinstance(x, ad.Zero) else ad.instantiate_zeros(x)
        for x in cotangents
    ]
    with own_settings():
        found = rule.transpose(others, given)
    wanted = (y if ad.is_undefined_primal(x) else None for x, y in zip(linear, found, strict=True))
    return [*[None] * len(others), *wanted]


def _batch(axis: Any, leaves: Leaves, places: Sequence[int | None], *, rule: _Rule) -> Any:
    if all(place is None for place in places):
        found = _ruled.bind(*leaves, rule=rule)
        return found, [None] * len(found)
    leaves, places = list(leaves), list(places)
    split = len(leaves) - rule.linear
    for index in range(split, len(leaves)):
        if places[index] is None:  # each member has its own cotangent
            leaves[index], places[index] = jax.lax.broadcast(leaves[index], (axis.size,)), 0

    def jvp(primals: Leaves, moving: dict[int, Array]) -> tuple[Leaves, Leaves]:
        return jax.vmap(rule.jvp, (places, {i: places[i] for i in moving}))(primals, moving)

    def transpose(others: Leaves, cotangents: Leaves) -> Leaves:
        batched = jax.vmap(rule.transpose, (places[:split], 0), places[split:])
        return batched(list(others), cotangents)

    def value(leaves: Leaves) -> Leaves:
        return rule.vmap(lambda *member: rule.value(member), tuple(places))(*leaves)

    def types(*given: Any) -> Sequence[Any]:
        def on_one(*member: Array) -> list[Array]:
            return [jnp.zeros(t.shape, t.dtype) for t in rule.types(*map(jax.typeof, member))]

        return jax.make_jaxpr(jax.vmap(on_one, places))(*given).out_avals

    found = _ruled.bind(
        *leaves, rule=rule._replace(value=value, jvp=jvp, transpose=transpose, types=types)
    )
    return found, [0] * len(found)


_ruled.def_impl(_evaluate)
_ruled.def_abstract_eval(_types)
mlir.register_lowering(_ruled, _lowering("gpu"))
mlir.register_lowering(_ruled, _lowering("cpu"), "cpu")
mlir.register_lowering(_ruled, _lowering("tpu"), "tpu")
ad.primitive_jvps[_ruled] = _jvp
ad.primitive_transposes[_ruled] = _transpose
batching.fancy_primitive_batchers[_ruled] = _batch


def linear_solve(
    apply: Callable[[Any, Any], Any],
    solve: Callable[[Any, Any], Any],
    solve_transposed: Callable[[Any, Any], Any],
    point: Any,
    rhs: Any,
) -> Any:
    """`solve(point, rhs)`, with the derivatives of the x for which `apply(point, x) = rhs`."""

    def tangent(along: Along, x: Any, point: Any, rhs: Any) -> Any:
        return solved(point, along(lambda p, b: jax.tree.map(jnp.subtract, b, apply(p, x))))

    def apply_transposed(point: Any, x: Any) -> Any:
        return jax.vjp(functools.partial(apply, point), x)[1](x)[0]

    transpose = functools.partial(linear_solve, apply_transposed, solve_transposed, solve)
    solved = with_tangent(tangent, transpose=transpose, like=rhs)(solve)
    return solved(point, rhs)


def deferred(function: Callable[[Any], Any], argument: Any, double: bool = False) -> Any:
    """`function(argument)` as a constant, traced once its platform and its batch are known."""
    if on_host():
        return function(argument)
    return with_tangent(unchanged, vmap=vmap_in_cache, double=double)(function)(constant(argument))


def unchanged(along: Along, *_: Any) -> Any:
    """The rule that passes on the tangent of the first argument."""
    return along(lambda x, *_: x)


def of_inverse(along: Along, inverse: Array, *_: Any) -> Array:
    """The rule for the inverse of the first argument."""
    turned = jnp.matmul(unchanged(along), inverse, precision="highest")
    return -jnp.matmul(inverse, turned, precision="highest")


@with_tangent(of_inverse)
def known_inverse(matrix: Array, inverse: Array) -> Array:
    """`inverse`, as a function of the `matrix`."""
    return inverse
