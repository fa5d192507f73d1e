"""Which back end runs a call. Concrete input on a CPU takes NumPy, and compiles nothing."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from jaxdecomp._backend import on_host, using_numpy
from jaxdecomp._jax.platform import on_cpu
from jaxdecomp._jax.program import is_program
from jaxdecomp._jax.transforms import compiled, is_tracing
from jaxdecomp._threads import threads_at_hand

Function = TypeVar("Function", bound=Callable[..., Any])

# The host takes a batch member by member. That suits a few members, or large ones.
_FEW_MEMBERS = 16
_LARGE_MEMBER = 2**17


def dispatched(function: Function) -> Function:
    """`function`, on either back end. Its keyword-only arguments are static, as for `compiled`."""
    jitted = compiled(function)

    @functools.wraps(function)
    def call(*arrays: Any, **static: Any) -> Any:
        if on_host():
            return function(*arrays, **static)
        if not suits_host(arrays):
            return jitted(*arrays, **static)
        committed = (x for x in jax.tree.leaves(arrays) if isinstance(x, Array) and x.committed)
        device = next((x.device for x in committed), None)
        return jax.device_put(on_numpy(function, *arrays, **static), device)

    return call  # type: ignore[return-value]


def on_numpy(function: Callable[..., Any], *arrays: Any, **static: Any) -> Any:
    """`function` on the host, from and to NumPy arrays. What user code closes over stays put."""
    with using_numpy(), threads_at_hand(), jax.transfer_guard("allow"):
        given = jax.tree.map(
            lambda x: x if is_program(x) else np.asarray(x), arrays, is_leaf=is_program
        )
        return function(*given, **static)


def suits_host(tree: Any) -> bool:
    if not on_cpu() or is_tracing(tree) or not jax.sharding.get_abstract_mesh().empty:
        return False
    for leaf in jax.tree.leaves(tree):
        # The device of an array on several is its sharding, which has no platform.
        if isinstance(leaf, Array) and (
            isinstance(leaf.sharding, jax.NamedSharding)
            or getattr(leaf.device, "platform", None) != "cpu"
        ):
            return False
    shapes = [np.shape(x) for x in jax.tree.leaves(tree, is_program) if not is_program(x)]
    *batch, rows, columns = (1, 1, *max(shapes, key=lambda x: (len(x), math.prod(x)), default=()))
    count = math.prod(batch)
    return count > 0 and (count <= _FEW_MEMBERS or rows * columns >= _LARGE_MEMBER)
