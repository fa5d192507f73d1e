"""The one way in which this package declares a pytree."""

import contextlib
import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax

Class = TypeVar("Class", bound=type)


def static(**options: Any) -> Any:
    """Marks a field that belongs to the tree's structure instead of its leaves."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def pytree(cls: Class) -> Class:
    """Makes `cls` an immutable dataclass that crosses JAX's transformations."""
    dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
    with contextlib.suppress(ImportError):  # Flax is optional, and has a registry of its own
        _register_with_flax(cls)
    return jax.tree_util.register_dataclass(cls)


def _register_with_flax(cls: Any) -> None:
    from flax import serialization

    names = [field.name for field in dataclasses.fields(cls) if not field.metadata.get("static")]

    def save(tree: Any) -> dict[str, Any]:
        return {name: serialization.to_state_dict(getattr(tree, name)) for name in names}

    def restore(tree: Any, state: dict[str, Any]) -> Any:
        fields = {name: getattr(tree, name) for name in names}
        return dataclasses.replace(tree, **serialization.from_state_dict(fields, state))

    serialization.register_serialization_state(cls, save, restore)
