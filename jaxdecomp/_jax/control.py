"""Control flow that stays cheap under `vmap`.

A batched `cond` runs both branches, and a batched `while_loop` copies its whole state at every
step. Reducing the predicate over the batch avoids both.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxdecomp._jax.platform import on_cpu

Tree = TypeVar("Tree")


@custom_vmap
def batch_max(scalar: Array) -> Array:
    """The largest value of `scalar` over every enclosing `vmap`; for a boolean, whether any."""
    return scalar


@batch_max.def_vmap
def _reduce_batch(size: int, batched: list[bool], scalars: Array) -> tuple[Array, bool]:
    lowest = False if scalars.dtype == bool else jnp.iinfo(scalars.dtype).min
    return batch_max(jnp.max(scalars, initial=lowest)), False


def select(condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def when(condition: Array, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """`compute() if condition else otherwise`; skipped unless some batch member needs it."""
    # `otherwise` stays out of the branch, so that XLA can still drop the parts that go unused.
    skipped = lambda: jax.tree.map(jnp.zeros_like, otherwise)  # noqa: E731
    return select(condition, lax.cond(batch_max(condition), compute, skipped), otherwise)


def repeat(needed: Callable[[Tree], Array], step: Callable[[Tree], Tree], state: Tree) -> Tree:
    """`step`, again and again while some batch member needs it. The others take it too."""
    return lax.while_loop(lambda state: batch_max(needed(state)), step, state)


def in_strides(count: Array, stride: int, step: Callable[[Tree], Tree], state: Tree) -> Tree:
    """`step`, `count` times. An accelerator's host waits for the count only once per `stride`."""

    def times(count: Array | int, step: Callable[[Tree], Tree], state: Tree) -> Tree:
        return lax.fori_loop(0, count, lambda _, state: step(state), state)

    if stride > 1:
        state = times(count // stride, lambda state: times(stride, step, state), state)
    return times(count % stride if stride > 1 else count, step, state)


def stored(compute: Callable[[], Tree]) -> Tree:
    """`compute()`, written to memory. XLA would fuse it into each use, and repeat it there.

    On a CPU no barrier stops that, but a branch does. Elsewhere a branch would stall the host.
    """
    if not on_cpu():
        return compute()
    compute = jax.jit(compute, inline=True)  # one trace serves for both branches

    def never() -> Tree:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(compute))

    return lax.cond(lax.optimization_barrier(jnp.bool_(True)), compute, never)
