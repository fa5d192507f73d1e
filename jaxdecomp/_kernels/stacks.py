"""Calls to the device's linear algebra library, on whole batches and without deadlock.

On a CPU, JAX before 0.11.1 splits a costly batch over its thread pool and waits for it, from a
thread of that pool. As many such calls at once as there are threads then wait forever. So no call
is given more matrices than JAX leaves unsplit.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxdecomp._jax.transforms import own_settings

Call = Callable[[Array], Any]

_MAY_DEADLOCK = jax.__version_info__ < (0, 11, 1)
_UNSPLIT_COST = 200_000


def on_whole_batch(call: Call) -> Call:
    """`call`, which takes a stack, for one matrix. Every enclosing `vmap` joins that one stack."""
    on_stack = custom_vmap(call)

    @on_stack.def_vmap
    def grow(size: int, batched: list[bool], stacks: Array) -> tuple[Any, Any]:
        with own_settings():  # a user's `vmap` gets here from outside the compiled call
            found = on_stack(lax.collapse(stacks, 0, 2))
        split = jax.tree.map(lambda x: x.reshape(*stacks.shape[:2], *x.shape[1:]), found)
        return split, jax.tree.map(lambda _: True, found)

    return functools.wraps(call)(lambda a: jax.tree.map(lambda x: x[0], on_stack(a[None])))


def library_call(call: Call, stack: Array, cost: int) -> Any:
    """`call(stack)`, where JAX reckons with `cost` operations for each matrix."""
    if not _MAY_DEADLOCK:
        return call(stack)
    return in_chunks(call, stack, math.ceil(_UNSPLIT_COST / max(cost, 1)))


def in_chunks(call: Call, stack: Array, chunk: int) -> Any:
    """`call(stack)`. A CPU takes at most `chunk` matrices at a time."""
    if len(stack) <= chunk:
        return call(stack)

    def looped(part: Array) -> Any:
        steps = math.ceil(len(part) / chunk)
        return _in_parts(lambda chunks: _joined(lax.map(call, chunks)), part, steps)

    def on_cpu(stack: Array) -> Any:
        mesh = jax.typeof(stack).sharding.mesh
        devices = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
        if devices == 1:
            return looped(stack)
        # A loop over a sharded batch would gather it, so each device loops over its own share.
        shares = jax.NamedSharding(mesh, jax.P(mesh.auto_axes))

        def shared(parts: Array) -> Any:
            parts = lax.with_sharding_constraint(parts, shares)
            found = jax.vmap(looped)(parts)
            return _joined(lax.with_sharding_constraint(found, shares))

        return _in_parts(shared, stack, devices)

    return lax.platform_dependent(stack, cpu=on_cpu, default=call)


def _joined(parts: Any) -> Any:
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2), parts)


def _in_parts(call: Call, stack: Array, count: int) -> Any:
    """`call` on `stack` as `count` equal parts. Copies of its first matrix fill the last."""
    size = math.ceil(len(stack) / count)
    filler = jnp.broadcast_to(stack[:1], (count * size - len(stack), *stack.shape[1:]))
    padded = jnp.concatenate([stack, filler])
    found = call(padded.reshape(count, size, *stack.shape[1:]))
    return jax.tree.map(lambda x: x[: len(stack)], found)
