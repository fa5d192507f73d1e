"""What differs between the two back ends: NumPy on the host, and JAX.

The numerics are written once, over the namespace `xp` and the functions here. On the host they run
at once, with Python's own loops. Under JAX they are traced. A batched `cond` would then run both
branches, and a batched `while_loop` copy its state, so predicates are reduced over the batch.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike

from jaxdecomp._jax.platform import on_cpu

Tree = TypeVar("Tree")

_host = ContextVar("host", default=False)
on_host = _host.get


@contextlib.contextmanager
def using_numpy(enabled: bool = True) -> Iterator[None]:
    """NumPy warns where JAX just gives NaN or Inf. Callers test for those themselves."""
    token = _host.set(enabled)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _host.reset(token)


class _Namespace:
    def __getattribute__(self, name: str) -> Any:
        return getattr(np if on_host() else jnp, name)


if TYPE_CHECKING:
    import jax.numpy as xp
else:
    xp = _Namespace()


def constant(tree: Tree) -> Tree:
    """`tree`, with no derivative."""
    return tree if on_host() else lax.stop_gradient(tree)


def barrier(tree: Tree) -> Tree:
    """`tree`, which XLA may not rearrange with what follows."""
    return tree if on_host() else lax.optimization_barrier(tree)


# Control flow.


@custom_vmap
def _batch_max(scalar: Array) -> Array:
    return scalar


@_batch_max.def_vmap
def _reduce_batch(size: int, batched: list[bool], scalars: Array) -> tuple[Array, bool]:
    lowest = False if scalars.dtype == bool else jnp.iinfo(scalars.dtype).min
    return _batch_max(jnp.max(scalars, initial=lowest)), False


def batch_max(scalar: Array) -> Array:
    """The largest value of `scalar` over every enclosing `vmap`; for a boolean, whether any."""
    return scalar if on_host() else _batch_max(scalar)


def select(condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    """One of two trees, for each batch member."""
    if on_host() and not np.ndim(condition):
        return if_true if condition else if_false
    return jax.tree.map(lambda a, b: xp.where(condition, a, b), if_true, if_false)


@custom_vmap
def _unless_batched(condition: Array) -> Array:
    return jnp.ones_like(condition)


_unless_batched.def_vmap(lambda size, batched, conditions: (conditions, True))


def for_members(condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    """`select`, inside a branch or loop that runs only if the condition holds for some member.

    With no batch it is known to hold, and XLA drops the selection.
    """
    return if_true if on_host() else select(_unless_batched(condition), if_true, if_false)


def lazy_select(condition: Array, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """`when`, for work that is too little for a branch under JAX. The host still skips it."""
    return otherwise if on_host() and not condition else select(condition, compute(), otherwise)


def branch(condition: Array, if_any: Callable[[], Tree], if_none: Callable[[], Tree]) -> Tree:
    """One of two computations, for the whole batch."""
    if on_host():
        return if_any() if condition else if_none()
    return lax.cond(_batch_max(condition), if_any, if_none)


def when(condition: Array, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """`compute() if condition else otherwise`; skipped unless some batch member needs it."""
    return branch(
        condition, lambda: for_members(condition, compute(), otherwise), lambda: otherwise
    )


def repeat(needed: Callable[[Tree], Array], step: Callable[[Tree], Tree], state: Tree) -> Tree:
    """`step`, again and again while some batch member needs it. The others take it too."""
    if not on_host():
        return lax.while_loop(lambda state: _batch_max(needed(state)), step, state)
    while needed(state):
        state = step(state)
    return state


def loop(count: Any, step: Callable[[Any, Tree], Tree], state: Tree) -> Tree:
    """`step(index, state)`, `count` times."""
    if not on_host():
        return lax.fori_loop(
            np.int32(0), np.int32(count) if type(count) is int else count, step, state
        )
    for index in range(count):
        state = step(np.int32(index), state)
    return state


def mapped(function: Callable[..., Any], sequential: bool = False) -> Callable[..., Any]:
    """`function` over the leading axis of its arguments. If `sequential`, in one call's memory."""
    if not on_host():
        again = jax.checkpoint(lambda x: function(*x))
        return (lambda *xs: lax.map(again, xs)) if sequential else jax.vmap(function)

    def in_turn(*arguments: Any) -> Any:
        count = len(jax.tree.leaves(arguments)[0])
        found = [function(*jax.tree.map(lambda x, i=i: x[i], arguments)) for i in range(count)]
        return jax.tree.map(lambda *members: np.stack(members), *found)

    return in_turn


def stored(compute: Callable[[], Tree]) -> Tree:
    """`compute()`, written to memory. XLA would fuse it into each use, and repeat it there.

    On a CPU no barrier stops that, but a branch does. Elsewhere a branch would stall the host.
    """
    if on_host() or not on_cpu():
        return compute()
    compute = jax.jit(compute, inline=True)  # one trace serves for both branches

    def never() -> Tree:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(compute))

    return lax.cond(lax.optimization_barrier(jnp.bool_(True)), compute, never)


# Arrays with rows in use, and rows of zeros after them.


def set_rows(rows: Array, start: Any, new: Array, axis: int = 0) -> Array:
    """`rows`, with `new` from row `start` on. The host overwrites them in place."""
    if not on_host():
        return lax.dynamic_update_slice_in_dim(rows, new, start, axis, allow_negative_indices=False)
    firsts = (start * (i == axis) for i in range(new.ndim))
    rows[tuple(slice(i, i + n) for i, n in zip(firsts, new.shape, strict=True))] = new
    return rows


def get_rows(rows: Array, start: Any, count: int, axis: int = 0) -> Array:
    if not on_host():
        return lax.dynamic_slice_in_dim(rows, start, count, axis, allow_negative_indices=False)
    return rows[(slice(None),) * axis + (slice(start, start + count),)]


def in_use(rows: Array, count: ArrayLike) -> Array:
    """The first `count` rows. Only the host can leave the others out."""
    return rows[:count] if on_host() else rows


def for_columns(needed: Array, function: Callable[..., Tree], *arrays: Array) -> Tree:
    """`function(*arrays)`, which works column by column. The host does only those `needed`."""
    if not on_host() or needed.all() or not needed.any():
        return function(*arrays)

    def spread(part: Any) -> Any:
        if np.ndim(part) == 0:
            return part
        whole = np.zeros((*part.shape[:-1], len(needed)), part.dtype)
        whole[..., needed] = part
        return whole

    return jax.tree.map(spread, function(*(np.compress(needed, x, axis=-1) for x in arrays)))


def in_groups(width: int, function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)`, which works column by column. On the host, each group ends alone."""
    if not on_host():
        return function(*arrays)
    firsts = range(0, arrays[0].shape[-1], width)
    return xp.hstack([function(*(x[..., i : i + width].copy() for x in arrays)) for i in firsts])
