"""Running a concrete call in double precision, whatever JAX's x64 setting is."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxdecomp._jax.platform import platform
from jaxdecomp._jax.transforms import compiled, is_traced


def may_double(arguments: Any) -> bool:
    """Whether they are in single precision, and nothing stands in the way. A trace would."""
    dtypes = [x.dtype for x in jax.tree.leaves(arguments) if jnp.issubdtype(x.dtype, jnp.inexact)]
    is_single = all(jnp.finfo(dtype).bits == 32 for dtype in dtypes)
    # Under `jit`, even a call on concrete arguments is traced.
    return is_single and platform() != "tpu" and not is_traced((arguments, _constant()))


@jax.jit
def _constant() -> jax.Array:
    return jnp.int32(0)


@compiled
def with_bits(tree: Any, *, bits: int) -> Any:
    def cast(x: jax.Array) -> jax.Array:
        kind = {"f": f"float{bits}", "c": f"complex{2 * bits}"}.get(x.dtype.kind)
        return x.astype(kind) if kind else x

    return jax.tree.map(cast, tree)


def in_double(call: Callable[..., Any], *arguments: Any) -> Any:
    with jax.enable_x64():
        return with_bits(call(*with_bits(arguments, bits=64)), bits=32)
