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
from jax.custom_batching import custom_vmap, sequential_vmap

from jaxdecomp._jax.chunks import looped
from jaxdecomp._jax.platform import runs_on
from jaxdecomp._jax.transforms import own_settings

Call = Callable[[Array], Any]

_MAY_DEADLOCK = jax.__version_info__ < (0, 11, 1)
_UNSPLIT_COST = 200_000


def on_whole_batch(call: Call) -> Call:
    """`call`, which takes a stack, for one matrix. Every enclosing `vmap` joins that one stack.

    A scalar that it returns is common to the batch.
    """
    on_stack = custom_vmap(call)

    @on_stack.def_vmap
    def grow(size: int, batched: list[bool], stacks: Array) -> tuple[Any, Any]:
        with own_settings():  # a user's `vmap` gets here from outside the compiled call
            found = on_stack(lax.collapse(stacks, 0, 2))

        def split(x: Array) -> Array:
            return x.reshape(*stacks.shape[:2], *x.shape[1:]) if x.ndim else x

        return jax.tree.map(split, found), jax.tree.map(lambda x: x.ndim > 0, found)

    def on_one(a: Array) -> Any:
        return jax.tree.map(lambda x: x[0] if x.ndim else x, on_stack(a[None]))

    return functools.wraps(call)(on_one)


def library_call(call: Call, stack: Array, cost: int) -> Any:
    """`call(stack)`, where JAX reckons with `cost` operations for each matrix."""
    if not _MAY_DEADLOCK or runs_on() != "cpu":
        return call(stack)
    with jax.named_scope("library_call"):
        return in_chunks(call, stack, math.ceil(_UNSPLIT_COST / max(cost, 1)))


def member_by_member(call: Callable[..., Any]) -> Callable[..., Any]:
    """For a costly call with several arguments, which is too large to share with other members."""
    if not _MAY_DEADLOCK or runs_on() != "cpu":
        return call
    return sequential_vmap(lambda *arguments: call(*arguments))  # it would trace any defaults


def in_chunks(call: Call, stack: Array, chunk: int) -> Any:
    """`call(stack)`, on at most `chunk` matrices at a time."""
    mesh = jax.typeof(stack).sharding.mesh
    devices = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
    if devices == 1 or len(stack) <= chunk:
        return looped(call, chunk, stack)

    # A loop over a sharded batch would gather it, so each device loops over its own share.
    shares, size = jax.NamedSharding(mesh, jax.P(mesh.auto_axes)), math.ceil(len(stack) / devices)
    filler = jnp.broadcast_to(stack[:1], (devices * size - len(stack), *stack.shape[1:]))
    parts = jnp.concatenate([stack, filler]).reshape(devices, size, *stack.shape[1:])
    found = jax.vmap(functools.partial(looped, call, chunk))(
        lax.with_sharding_constraint(parts, shares)
    )
    found = lax.with_sharding_constraint(found, shares)
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[: len(stack)], found)
