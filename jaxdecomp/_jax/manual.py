"""Running inside `shard_map`, whose types record the axes along which a value differs.

Every loop and branch would have to keep those types in step. But nothing here communicates between
devices, so a call hides the axes from its arguments, and puts them back on its result.
"""

from typing import Any, TypeVar

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Tree = TypeVar("Tree")
Axes = frozenset[Any]


def axes_of(aval: Any) -> Axes:
    return aval.manual_axis_type.varying


def varying_axes(tree: Any) -> Axes:
    tracers = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer))
    return frozenset().union(*(axes_of(jax.typeof(x)) for x in tracers))


def as_varying(tree: Tree, axes: Axes) -> Tree:
    """Each leaf as one value per device along `axes`, so that its gradients add up over them."""

    def cast(x: Array) -> Array:
        lacking = tuple(axes - varying_axes(x))
        return lax.pcast(x, lacking, to="varying") if lacking else x

    return jax.tree.map(cast, tree)


def retyped(x: Array, axes: Axes) -> Array:
    """`x`, said to vary along just these axes."""
    return x if axes == varying_axes(x) else _retype.bind(x, axes=axes)


def conceal(tree: Tree, axes: Axes) -> Tree:
    return jax.tree.map(lambda x: retyped(x, varying_axes(x) - axes), as_varying(tree, axes))


def reveal(tree: Tree, axes: Axes) -> Tree:
    return jax.tree.map(lambda x: retyped(x, varying_axes(x) | axes), tree)


def _new_type(aval: Any, *, axes: Axes) -> Any:
    sharding = aval.sharding.update(mesh=jax.sharding.get_abstract_mesh())
    return aval.update(
        sharding=sharding, manual_axis_type=aval.manual_axis_type.update(varying=axes)
    )


def _batch(_: Any, xs: list[Array], places: list[int | None], *, axes: Axes) -> Any:
    return _retype.bind(*xs, axes=axes), places[0]


# The identity, to another type. Unlike that of `pcast`, its transpose sums nothing.
_retype = Primitive("jaxdecomp_retype")
_retype.def_impl(lambda x, axes: x)
_retype.def_abstract_eval(_new_type)
mlir.register_lowering(_retype, lambda _, x, axes: [x])
ad.deflinear2(_retype, lambda cotangent, x, axes: [_retype.bind(cotangent, axes=axes_of(x.aval))])
batching.fancy_primitive_batchers[_retype] = _batch
