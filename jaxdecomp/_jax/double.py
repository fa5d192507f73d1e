"""Running part of a single-precision call in double precision, whatever JAX's x64 setting is."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array

from jaxdecomp._backend import on_host
from jaxdecomp._jax.moving import Moving
from jaxdecomp._jax.platform import platform
from jaxdecomp._jax.program import is_program
from jaxdecomp._jax.rules import Along, deferred, with_tangent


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


def differentiable_in_double(function: Callable[[Any], Any], argument: Any) -> Any:
    """The same, with derivatives of any order. Each evaluates the function again."""
    if on_host() or not has_more_digits(argument):
        return in_double(function, argument)
    structure: Any = None
    dtypes: list[Any] = []

    def as_floats(argument: Any) -> list[Array]:
        nonlocal structure, dtypes
        bits = 64 if has_more_digits(argument) else 32  # by now, the platform is known
        leaves, structure = jax.tree.flatten(with_bits(function(with_bits(argument, bits)), 32))
        dtypes = [x.dtype for x in leaves]
        return [x if x.dtype.kind in "fc" else x.astype("float32") for x in leaves]

    leaves = with_tangent(partial(_tangent, as_floats), double=True)(as_floats)(argument)
    return structure.unflatten([x.astype(dtype) for x, dtype in zip(leaves, dtypes, strict=True)])


def _tangent(function: Callable[..., Any], along: Along, _: Any, *arguments: Any) -> Any:
    moving, changes = Moving.of(along, arguments)
    tree, places = moving[1:]
    maps = (
        lambda point, x: Moving(point, tree, places).push(function, x),
        lambda point, x: Moving(point, tree, places).pull(function, x),
    )
    return _linear(maps, moving.leaves, changes)


def _linear(maps: tuple[Callable[..., Any], ...], point: Any, x: Any) -> Any:
    """The first of the `maps`, which is linear in x, and whose transpose is the other."""
    rule = with_tangent(
        partial(_tangent, maps[0]), transpose=partial(_linear, maps[::-1]), double=True
    )
    return rule(maps[0])(point, x)
