"""Which kind of device the code that is being traced will run on.

JAX settles that only when it lowers a program: an array may lie on a device other than the default,
and an export names its own. So solvers are traced inside a primitive of `rules.py`, which traces
them again if it is lowered for a platform other than the one that was expected.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal, TypeVar, cast

import jax
from jax import lax

Platform = Literal["cpu", "gpu", "tpu"]
Tree = TypeVar("Tree")

# Both are part of the key of every cache of traces.
_lowering: Any = jax.make_user_context(None)
_pretended: Any = jax.make_user_context(None)


def lowering_for(platform: Platform) -> AbstractContextManager[Any]:
    return _lowering(platform)


def pretending(platform: Platform | None) -> AbstractContextManager[Any]:
    """Take that platform's plans and kernels on any device, so as to test and count them."""
    return _pretended(platform)


def runs_on() -> Platform:
    """Certain inside a function that has a rule, and elsewhere only expected."""
    return cast(Platform, _lowering.value or jax.default_backend())


def platform() -> Platform:
    """The platform to plan for."""
    return _pretended.value or runs_on()


def on_cpu() -> bool:
    return platform() == "cpu"


def by_platform(cpu: Callable[[], Tree], accelerator: Callable[[], Tree]) -> Tree:
    """One of two ways to the same result, anywhere. Only the one that applies is compiled."""
    if _pretended.value or _lowering.value:
        return cpu() if on_cpu() else accelerator()
    return lax.platform_dependent(cpu=cpu, default=accelerator)


def may_run_on_cpu() -> bool:
    """For what a CPU needs in order to be right, and others can do without."""
    return _lowering.value in (None, "cpu")
