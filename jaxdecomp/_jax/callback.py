"""Running NumPy code from a traced program. Only a sparse factorisation does: JAX has none."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.interpreters import batching, mlir

from jaxdecomp._backend import on_host
from jaxdecomp._jax.dispatch import on_numpy
from jaxdecomp._jax.platform import lowering_for, pretending

Tree = TypeVar("Tree")


def _refuse_export(context: Any, x: Any) -> list[Any]:
    if context.module_context.lowering_parameters.for_export:
        raise ValueError(
            "a sparse matrix with sigma, or with b in eig, is factored by SciPy on the host, which "
            "jax.export cannot hold; pass arrays, or a JAX function as solve"
        )
    return [x]


_unexported = core.Primitive("jaxdecomp_unexported")
_unexported.def_impl(lambda x: x)
_unexported.def_abstract_eval(lambda x: x)
batching.defvectorized(_unexported)
mlir.register_lowering(_unexported, _refuse_export)


def _is_double(x: Any) -> bool:
    return x.dtype.kind in "fc" and np.finfo(x.dtype).bits == 64


def _as_words(x: Array) -> Array:
    """The callback's thread does not see `jax.enable_x64()`, and would round doubles to single."""
    if not _is_double(x):
        return x
    parts = jnp.stack([x.real, x.imag], axis=-1) if x.dtype.kind == "c" else x[..., None]
    return lax.bitcast_convert_type(parts, np.uint32).ravel()


def _from_words(words: Array, like: Any) -> Array:
    if not _is_double(like):
        return words
    parts = lax.bitcast_convert_type(words.reshape(*like.shape, -1, 2), np.float64)
    return lax.complex(parts[..., 0], parts[..., 1]) if like.dtype.kind == "c" else parts[..., 0]


def on_the_host(function: Callable[[Any], Tree], argument: Any, like: Tree) -> Tree:
    """`function(argument)` on NumPy, as a constant with the types of `like`. It may call no JAX."""
    if on_host():
        return function(argument)
    flat: Any = map(jax.tree.flatten, (argument, like))
    (leaves, inputs), (blanks, outputs) = flat
    given, wanted = (
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in xs] for xs in (leaves, blanks)
    )

    def run(*words: Any) -> list[Any]:
        arrays = (
            np.asarray(x).view(t.dtype).reshape(t.shape) if _is_double(t) else x
            for x, t in zip(words, given, strict=True)
        )
        with lowering_for("cpu"), pretending(None):
            found = outputs.flatten_up_to(on_numpy(function, inputs.unflatten(arrays)))
        found = [np.full(t.shape, x, t.dtype) for x, t in zip(found, wanted, strict=True)]
        return [x.ravel().view(np.uint32) if _is_double(x) else x for x in found]

    types = [jax.eval_shape(_as_words, x) for x in wanted]
    first, *rest = map(_as_words, leaves)
    words = jax.pure_callback(run, types, _unexported.bind(first), *rest, vmap_method="sequential")
    return outputs.unflatten(map(_from_words, words, wanted))
