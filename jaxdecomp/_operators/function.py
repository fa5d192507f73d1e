"""Operators made from JAX functions on arrays or pytrees."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdecomp._backend import on_host, stored, using_numpy, xp
from jaxdecomp._jax.manual import as_varying, varying_axes
from jaxdecomp._jax.platform import by_platform
from jaxdecomp._jax.program import Program, trace
from jaxdecomp._jax.pytree import pytree, static
from jaxdecomp._jax.transforms import own_settings
from jaxdecomp._operators.public import Operator


class _Space(NamedTuple):
    """A pytree of arrays, seen as one flat vector."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, tree: Any) -> "_Space":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))

    @property
    def size(self) -> int:
        return sum(leaf.size for leaf in self.leaves)

    @property
    def example(self) -> Any:
        return jax.tree.unflatten(self.structure, self.leaves)

    def split(self, block: Array) -> list[Array]:
        """(..., size, b) to leaves of shape (..., *leaf.shape, b)."""
        pieces = xp.split(block, np.cumsum([leaf.size for leaf in self.leaves])[:-1], axis=-2)
        return [
            piece.reshape(*block.shape[:-2], *leaf.shape, block.shape[-1])
            for piece, leaf in zip(pieces, self.leaves, strict=True)
        ]

    def join(self, arrays: list[Array]) -> Array:
        """Leaves of shape (*leaf.shape, b) to (size, b)."""
        return xp.concatenate([x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) for x in arrays])


@pytree
class Function(Operator):
    """A traced function and its adjoint, with all that they close over as leaves."""

    forward: Program
    backward: Program | None
    spaces: tuple[_Space, _Space] = static()  # the range, then the domain
    is_hessian: bool = static(default=False)

    @property
    def shape(self) -> tuple[int, int]:
        return self.spaces[0].size, self.spaces[1].size

    @property
    def dtype(self) -> np.dtype:
        dtypes = {leaf.dtype for space in self.spaces for leaf in space.leaves}
        return np.result_type(*(dtype if dtype.itemsize > 2 else np.float32 for dtype in dtypes))

    @property
    def self_adjoint(self) -> bool:
        return self.is_hessian

    @property
    def given_adjoint(self) -> bool:
        return self.backward is not None

    @property
    def has_costly_products(self) -> bool:
        return self.forward.work > 256 * self.shape[1]

    def matmul(self, block: Array) -> Array:
        if on_host():
            return self._from_host(block, adjoint=False)
        return self._on_columns(self.forward, block, *self.spaces)

    def rmatmul(self, block: Array) -> Array:
        if self.self_adjoint:
            return self.matmul(block)
        if on_host():
            return self._from_host(block, adjoint=True)
        return self._on_columns(self.backward or self._derived_adjoint, block, *self.spaces[::-1])

    def prepared(self, adjoint: bool = True) -> "Function":
        backward = self.backward.hoisted() if self.backward and adjoint else self.backward
        return dataclasses.replace(self, forward=self.forward.hoisted(), backward=backward)

    def _from_host(self, block: Any, adjoint: bool) -> Any:
        """The product is compiled once, for one width, whatever blocks a solver asks for."""
        (length, count), width = block.shape, self._width
        groups = np.zeros((-(-count // width) * width, length), self.dtype)
        groups[:count] = block.T
        with using_numpy(False):
            images = [_product(self, x, adjoint) for x in groups.reshape(-1, width, length)]
        return np.concatenate([np.asarray(x) for x in images])[:count].T

    @functools.cached_property
    def _width(self) -> int:
        return 4 if self.forward.reads_a_matrix else 1

    def _derived_adjoint(self, leaves: list[Array]) -> list[Array]:
        # Unlike `linear_transpose`, `vjp` sees through a `custom_vjp`. It gives Aᵀ, not Aᴴ.
        origin = [jnp.zeros(leaf.shape, leaf.dtype) for leaf in self.spaces[1].leaves]
        (transposed,) = jax.vjp(self.forward, origin)[1]([leaf.conj() for leaf in leaves])
        return [leaf.conj() for leaf in transposed]

    def _on_columns(
        self, apply: Callable[..., list[Array]], block: Array, target: _Space, source: _Space
    ) -> Array:
        pieces = zip(source.split(block), source.leaves, strict=True)
        leaves = [piece.astype(leaf.dtype) for piece, leaf in pieces]

        def together() -> list[Array]:
            return jax.vmap(apply, in_axes=-1, out_axes=-1)(leaves)

        def in_turn() -> list[Array]:
            images = stored(lambda: lax.map(apply, [jnp.moveaxis(x, -1, 0) for x in leaves]))
            return [jnp.moveaxis(x, 0, -1) for x in images]

        with jax.default_matmul_precision("highest"):
            if block.shape[1] == 1:
                images = [y[..., None] for y in stored(lambda: apply([x[..., 0] for x in leaves]))]
            else:
                try:
                    is_large = self.forward.fills_a_cpu
                    images = by_platform(in_turn, together) if is_large else together()
                except NotImplementedError:  # a primitive with no batching rule
                    images = in_turn()
        return target.join([image.astype(self.dtype) for image in images])

    def unflatten(self, block: Array, axis: int) -> Any:
        space = self.spaces[axis]
        return jax.tree.unflatten(space.structure, space.split(block))

    def flatten(self, vectors: Any, axis: int) -> Array:
        return self.spaces[axis].join([xp.asarray(x) for x in jax.tree.leaves(vectors)])


@functools.partial(jax.jit, static_argnums=2)
def _product(a: Function, rows: Array, adjoint: bool) -> Array:
    with own_settings():
        return (a.rmatmul if adjoint else a.matmul)(rows.T).T


def _describe(leaf: Any) -> jax.ShapeDtypeStruct:
    if isinstance(leaf, numbers.Integral):
        return jax.ShapeDtypeStruct((int(leaf),), jnp.result_type(float))
    if not hasattr(leaf, "shape"):
        raise TypeError(
            "like must be a length, an array, a ShapeDtypeStruct or a pytree of them, "
            f"but it holds a {type(leaf).__name__}"
        )
    inexact = jnp.issubdtype(leaf.dtype, jnp.inexact)
    return jax.ShapeDtypeStruct(leaf.shape, jnp.result_type(leaf.dtype if inexact else float))


def operator(
    matvec: Callable[[Any], Any], like: Any, *, rmatvec: Callable[[Any], Any] | None = None
) -> Operator:
    """Turn a linear JAX function into input for `eigh`, `svd` and the rest.

    Gradients reach whatever `matvec` closes over, and new values there do not compile again.

    Args:
        matvec: maps one vector, an array or a pytree, to another. It may be rectangular.
        like: the input vector: a length, an array, a `ShapeDtypeStruct`, or a pytree of them.
        rmatvec: the adjoint (conjugate transpose). By default it is derived from `matvec`.

    Returns:
        An `Operator` of shape `(output size, input size)`.

    >>> field = jnp.arange(1.0, 201.0)
    >>> jd.eigh(jd.operator(lambda v: field * v, 200), 2).eigenvalues.round().tolist()
    [200.0, 199.0]
    """
    if not callable(matvec):
        raise TypeError(f"matvec must be a function, not a {type(matvec).__name__}")
    domain = _Space.of(jax.tree.map(_describe, like))
    if domain.size <= 0:
        raise ValueError("like describes an empty vector; give it at least one entry")
    forward, output = trace(matvec, domain.example)
    image = _Space.of(output)
    if not all(jnp.issubdtype(leaf.dtype, jnp.inexact) for leaf in image.leaves):
        raise TypeError("matvec must return floating-point or complex arrays")

    complex_in = [jnp.issubdtype(leaf.dtype, jnp.complexfloating) for leaf in domain.leaves]
    complex_out = [jnp.issubdtype(leaf.dtype, jnp.complexfloating) for leaf in image.leaves]
    if any(complex_in + complex_out) and not all(complex_in):
        # A complex matrix acts on complex vectors, whatever `like` says.
        def widen(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            return leaf.update(dtype=jnp.promote_types(leaf.dtype, jnp.complex64))

        return operator(matvec, jax.tree.map(widen, domain.example), rmatvec=rmatvec)

    backward = None
    if rmatvec is not None:
        backward, returned = trace(rmatvec, image.example, forward.code.varying)
        shapes = [[leaf.shape for leaf in jax.tree.leaves(x)] for x in (returned, domain.example)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"rmatvec must return shapes {shapes[1]}, but it returns {shapes[0]}")
    return Function(forward, backward, (image, domain))


def hessian_operator(loss: Callable[[Any], Array], params: Any) -> Operator:
    """The Hessian of a scalar `loss` at `params`, as an operator on pytrees like `params`.

    Leaves that are not floating-point (activations, counters) are held fixed, and are `None` in
    the eigenvectors. Gradients reach `params` and whatever `loss` closes over.

    >>> def loss(p):
    ...     return jnp.sum(p["w"] ** 4) + p["b"] ** 2
    >>> hessian = jd.hessian_operator(loss, {"w": jnp.ones(3), "b": jnp.array(0.0)})
    >>> top = jd.eigh(hessian, 1)
    >>> round(float(top.eigenvalues[0]), 3), top.eigenvectors["w"].shape
    (12.0, (3, 1))
    """
    leaves, structure = jax.tree.flatten(params)
    if any(isinstance(x, complex | Array | np.ndarray) and jnp.iscomplexobj(x) for x in leaves):
        raise TypeError("params must be real; split complex ones into real and imaginary parts")
    free = [
        isinstance(x, float) or (hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating))
        for x in leaves
    ]
    if not any(free):
        raise ValueError("params holds no floating-point array")
    point = jax.tree.unflatten(
        structure,
        [jnp.asarray(x) if moves else None for x, moves in zip(leaves, free, strict=True)],
    )

    def loss_of_free(moved: Any) -> Array:
        new = iter(jax.tree.leaves(moved))
        merged = [next(new) if moves else x for x, moves in zip(leaves, free, strict=True)]
        return loss(jax.tree.unflatten(structure, merged))

    space = _Space.of(point)

    def product(v: Any) -> Any:
        at = as_varying(point, varying_axes((point, v)))
        return jax.jvp(jax.grad(loss_of_free), (at,), (v,))[1]

    return Function(
        trace(product, space.example, varying_axes(point))[0], None, (space, space), is_hessian=True
    )
