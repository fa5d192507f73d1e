"""How a computation on one matrix is compiled, batched and spread over devices."""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxdecomp._backend import mapped
from jaxdecomp._jax.manual import Axes, conceal, reveal, varying_axes
from jaxdecomp._jax.program import Program, is_program

Function = TypeVar("Function", bound=Callable[..., Any])

_ZERO = np.zeros((), np.int32)


def own_settings() -> AbstractContextManager[Any]:
    """JAX's settings as this package's code assumes them, whatever the user's own code wants."""
    return jax.numpy_rank_promotion("allow")


def over_batch(function: Function, batch_shape: tuple[int, ...]) -> Function:
    """`function`, mapped over the leading axes of all its arguments."""
    for _ in batch_shape:
        function = mapped(function)  # type: ignore[assignment]
    return function


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_tracing(tree: Any = ()) -> bool:
    """Whether a call on `tree` would be traced. Under `jit`, even one on concrete values is."""
    return is_traced(tree) or isinstance(jax.device_put(_ZERO), jax.core.Tracer)


def beside(tree: Any, value: Any, dtype: DTypeLike) -> Array:
    """`value` where the arrays of `tree` are, by no transfer that `transfer_guard` would refuse."""
    return place_of(tree)(value, dtype)


def place_of(tree: Any) -> Callable[[Any, DTypeLike], Array]:
    """`beside`, for several values."""
    first, near = next(iter(jax.tree.leaves(tree)), None), None
    if (
        isinstance(first, Array)
        and not isinstance(first, jax.core.Tracer)
        and first.is_fully_addressable
    ):
        near = first.committed and first.sharding

    def place(value: Any, dtype: Any) -> Any:
        if isinstance(first, np.ndarray) and not isinstance(value, Array):
            return np.asarray(value, dtype)
        if near is not None and type(value) in (int, float, bool, tuple):
            return _placed(value, dtype, near)
        return value.astype(dtype) if isinstance(value, Array) else _put(value, dtype, near)

    return place


def _put(value: Any, dtype: DTypeLike, near: Any) -> Array:
    where = near.update(spec=PartitionSpec()) if isinstance(near, NamedSharding) else near
    return jax.device_put(np.asarray(value, dtype), where or None)


@functools.lru_cache(256)
def _placed(value: Any, dtype: Any, near: Any) -> Array:
    with jax.ensure_compile_time_eval():
        return _put(value, dtype, near)


def may_be_sharded(matrix: Array) -> bool:
    """Whether one member of `matrix` may lie on several devices, so that it must not be copied."""
    if not isinstance(matrix, jax.core.Tracer):
        return (
            isinstance(matrix, Array)
            and matrix.sharding.num_devices > 1
            and matrix.sharding.shard_shape(matrix.shape)[-2:] != matrix.shape[-2:]
        )
    sharding = jax.typeof(matrix).sharding
    if any(axis is not None for axis in sharding.spec[-2:]):
        return True
    # Other layouts are unknown until compile time, so a small matrix is taken to be whole.
    mesh, entries = sharding.mesh, math.prod(matrix.shape[-2:])
    if mesh.empty:  # `in_shardings` leaves no mark on a traced array
        return jax.device_count() > 1 and entries >= 2**16
    spread = math.prod(mesh.shape[axis] for axis in mesh.auto_axes) > 1
    return spread and (matrix.ndim == 2 or entries >= 2**16)


def compiled(function: Function) -> Function:
    """`jit`, with the keyword-only arguments static, for arrays on any kind of mesh.

    On explicit mesh axes every product would have to name its output's sharding. So the function
    runs on automatic axes, and its outputs take the sharding of the input axes that they match.
    """

    @functools.wraps(function)
    def on_any_mesh(*arrays: Any, **static: Any) -> Any:
        def run(*arrays: Any) -> Any:
            arrays, axes = _on_one_device(arrays)
            with own_settings():
                return reveal(function(*arrays, **static), axes)

        types = [jax.typeof(leaf) for leaf in jax.tree.leaves(arrays)]
        explicit = [t for t in types if t.sharding.mesh.explicit_axes]
        if not explicit:
            return run(*arrays)
        mesh = explicit[0].sharding.mesh
        split = [t for t in explicit if any(axis is not None for axis in t.sharding.spec)]
        model = max(split or explicit, key=lambda t: t.size)
        with jax.sharding.use_abstract_mesh(mesh):
            plain = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)
            shardings = jax.tree.map(
                lambda out: NamedSharding(mesh, _matching_spec(out.shape, model)),
                jax.eval_shape(run, *plain),
            )
            return jax.sharding.auto_axes(run, out_sharding=shardings)(*arrays)

    code = function.__code__
    names = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    return jax.jit(on_any_mesh, static_argnames=names)  # type: ignore[return-value]


def _on_one_device(tree: Any) -> tuple[Any, Axes]:
    """`tree` with its `shard_map` axes hidden, and those axes. A program hides its own."""
    parts, structure = jax.tree.flatten(tree, is_program)
    own = [x.code.varying if isinstance(x, Program) else frozenset() for x in parts]
    axes = varying_axes([x for x in parts if not isinstance(x, Program)]).union(*own)
    hidden = [conceal(x, axes - done) for x, done in zip(parts, own, strict=True)]
    return jax.tree.unflatten(structure, hidden), axes


def _matching_spec(shape: tuple[int, ...], model: Any) -> PartitionSpec:
    """Each sharded axis of `model` goes to the first later axis of `shape` with its length."""
    spec: list[Any] = [None] * len(shape)
    batch = model.ndim - 2
    for position, (length, axis) in enumerate(zip(model.shape, model.sharding.spec, strict=False)):
        places = range(max(min(position, batch), 0), len(shape))
        free = [i for i in places if shape[i] == length and spec[i] is None]
        if axis is not None and free:
            spec[position if position in free else free[0]] = axis
    return PartitionSpec(*spec)
