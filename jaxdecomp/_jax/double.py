"""Running part of a single-precision call in double precision, whatever JAX's x64 setting is."""

from collections.abc import Callable
from typing import Any

import jax

from jaxdecomp._jax.platform import platform
from jaxdecomp._jax.program import is_program
from jaxdecomp._jax.rules import deferred
from jaxdecomp._jax.transforms import compiled, is_tracing


def _floats(tree: Any) -> list[Any]:
    leaves = jax.tree.leaves(tree, is_program)
    return [x for x in leaves if not is_program(x) and x.dtype.kind in "fc"]


def has_more_digits(tree: Any) -> bool:
    """Whether it is in single precision, on a device that has double."""
    return platform() != "tpu" and all(jax.numpy.finfo(x.dtype).bits == 32 for x in _floats(tree))


def with_bits(tree: Any, bits: int) -> Any:
    """A user's function keeps the precision that it was traced in."""

    def cast(x: Any) -> Any:
        kinds = {"f": f"float{bits}", "c": f"complex{2 * bits}"}
        return x if is_program(x) or x.dtype.kind not in kinds else x.astype(kinds[x.dtype.kind])

    return jax.tree.map(cast, tree, is_leaf=is_program)


def in_double(function: Callable[[Any], Any], argument: Any) -> Any:
    """`function(argument)` as a constant, with twice the digits inside if the device has them."""
    if not has_more_digits(argument):
        return function(argument)
    return deferred(lambda x: with_bits(function(with_bits(x, 64)), 32), argument, double=True)


def may_call_in_double(arguments: Any) -> bool:
    return has_more_digits(arguments) and not is_tracing(arguments)


@compiled
def _cast(tree: Any, *, bits: int) -> Any:
    return with_bits(tree, bits)


def call_in_double(call: Callable[..., Any], *arguments: Any) -> Any:
    """The same for a whole concrete call, which may raise."""
    with jax.enable_x64():
        return _cast(call(*_cast(arguments, bits=64)), bits=32)
