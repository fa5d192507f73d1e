"""Working through a batch in chunks. On a CPU, each then stays in the cache."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdecomp._jax.platform import on_cpu

# A chunk has at most the first of these many entries. It has fewer, down to the second, as long as
# that leaves it enough members to fill the vector units.
_MOST_ENTRIES = 2**18
_LEAST_ENTRIES = 2**15
_ENOUGH_MEMBERS = 512


def cached_members(entries: int) -> int:
    """How many members of this size make a chunk."""
    entries = max(entries, 1)
    return max(_LEAST_ENTRIES // entries, min(_MOST_ENTRIES // entries, _ENOUGH_MEMBERS), 1)


def looped(call: Callable[..., Any], chunk: int, *stacks: Array) -> Any:
    """`call(*stacks)`, on at most `chunk` members at a time. The last overlaps the one before."""
    count = len(stacks[0])
    if count <= chunk:
        return call(*stacks)
    steps = math.ceil(count / chunk)
    chunk = math.ceil(count / steps)

    @jax.jit(inline=True)  # one trace serves for the types and for the loop
    def part(first: Array, stacks: tuple[Array, ...]) -> Any:
        return call(*(lax.dynamic_slice_in_dim(x, first, chunk) for x in stacks))

    def step(index: Array, outputs: Any) -> Any:
        first = jnp.minimum(index * chunk, count - chunk)
        found = part(first, stacks)
        return jax.tree.map(
            lambda a, b: lax.dynamic_update_slice_in_dim(a, b, first, 0), outputs, found
        )

    types = jax.eval_shape(part, jnp.int32(0), stacks)
    empty = jax.tree.map(lambda x: lax.empty((count, *x.shape[1:]), x.dtype), types)
    return lax.fori_loop(np.int32(0), np.int32(steps), step, empty)


def vmap_in_cache(function: Callable[..., Any], axes: tuple[int | None, ...]) -> Callable[..., Any]:
    """`jax.vmap`, in chunks. Each also iterates, and falls back, only as far as it needs to."""
    if not on_cpu() or jax.device_count() > 1:  # a loop would gather a sharded batch
        return jax.vmap(function, axes)

    def mapped(*arguments: Array) -> Any:
        places = [i for i, axis in enumerate(axes) if axis is not None]

        def on_chunk(*parts: Array) -> Any:
            own = dict(zip(places, parts, strict=True))
            leading = [None if axis is None else 0 for axis in axes]
            return jax.vmap(function, leading)(*(own.get(i, x) for i, x in enumerate(arguments)))

        stacks = [jnp.moveaxis(arguments[i], axes[i] or 0, 0) for i in places]
        chunk = cached_members(max(math.prod(x.shape[1:]) for x in stacks))
        return looped(on_chunk, chunk, *stacks) if len(stacks[0]) > 2 * chunk else on_chunk(*stacks)

    return mapped
