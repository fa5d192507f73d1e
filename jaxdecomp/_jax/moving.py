"""Pushforwards and pullbacks, inside a rule, along just the leaves that carry a tangent."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdecomp._jax.rules import Along, Leaves


class Moving(NamedTuple):
    """Some arguments, and which of their leaves carry a tangent."""

    leaves: Leaves
    tree: Any
    places: tuple[int, ...]

    @classmethod
    def of(
        cls, along: Along, arguments: tuple[Any, ...], skipped: int = 0
    ) -> tuple["Moving", Leaves]:
        """In a rule, and with their tangents. They follow so many `skipped` arguments."""
        leaves, tree = jax.tree.flatten(arguments)

        def those_that_move(*moved: Any) -> dict[int, Array]:
            return {
                i: x for i, x in enumerate(jax.tree.leaves(moved[skipped:])) if x is not leaves[i]
            }

        changes = along(those_that_move)
        return cls(leaves, tree, tuple(sorted(changes))), [changes[i] for i in sorted(changes)]

    def places_in(self, argument: int) -> tuple[int, ...]:
        own = jax.tree.leaves(self.tree.unflatten(range(len(self.leaves)))[argument])
        return tuple(place for place in self.places if place in own)

    @property
    def arguments(self) -> list[bool]:
        """For each, whether it moves."""
        return [bool(self.places_in(i)) for i in range(len(self.tree.children()))]

    def _of_moving(self, f: Callable[..., Any]) -> Callable[..., Any]:
        def moved(*new: Array) -> Any:
            replaced = dict(zip(self.places, new, strict=True))
            return f(*self.tree.unflatten([replaced.get(i, x) for i, x in enumerate(self.leaves)]))

        return moved

    def push(self, f: Callable[..., Any], changes: Leaves) -> Any:
        """The tangent of `f(*arguments)`."""
        return jax.jvp(self._of_moving(f), [self.leaves[i] for i in self.places], list(changes))[1]

    def pull(self, f: Callable[..., Any], cotangent: Any) -> list[Array]:
        """The transpose of `push`. Of a complex cotangent, a real output takes the real part."""
        output, transpose = jax.vjp(self._of_moving(f), *(self.leaves[i] for i in self.places))
        fitted = jax.tree.map(lambda y, c: c if jnp.iscomplexobj(y) else c.real, output, cotangent)
        return list(transpose(fitted))
