"""A user's function as a pytree: its code is the structure, and its closure the leaves.

`jit` compares structures to find compiled code. Each trace makes a new jaxpr, so the code is
compared by content, and a function that is built again around new values does not compile again.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core, linear_util

from jaxdecomp._jax.pytree import pytree, static


@dataclasses.dataclass(frozen=True)
class _Code:
    fingerprint: Hashable
    # It also keeps alive every object that the fingerprint knows only by its id.
    jaxpr: core.Jaxpr = dataclasses.field(compare=False, repr=False)


@pytree
class Program:
    closure: list[Array]
    code: _Code = static()

    def __call__(self, leaves: list[Array]) -> list[Array]:
        run = core.jaxpr_as_fun(core.ClosedJaxpr(self.code.jaxpr, ()))
        return run(*self.closure, *leaves)


def trace(function: Callable[[Any], Any], example: Any) -> tuple[Program, Any]:
    """`function` on the leaves of `example`, and the shapes of what it returns."""
    with jax.default_matmul_precision("highest"):
        # A new lambda, since JAX would reuse an old trace of `function`, closure and all.
        closed, output = jax.make_jaxpr(lambda x: function(x), return_shape=True)(example)
    jaxpr = closed.jaxpr
    closure = dict(zip(jaxpr.constvars, closed.consts, strict=True))

    def hoist(atom: Any) -> Any:
        """Python floats are traced as literals, but they are parameters like any array."""
        is_literal: bool = isinstance(atom, core.Literal)
        if not is_literal or not jnp.issubdtype(atom.aval.dtype, jnp.inexact):
            return atom
        variable = core.Var(atom.aval)
        closure[variable] = atom.val
        return variable

    equations = [eqn.replace(invars=[hoist(atom) for atom in eqn.invars]) for eqn in jaxpr.eqns]
    arguments = [variable for variable in jaxpr.invars if variable not in closure]
    jaxpr = core.Jaxpr(
        [],
        [*closure, *arguments],
        jaxpr.outvars,
        equations,
        jaxpr.effects,
        jaxpr.debug_info.with_unknown_names(),
    )
    values = [jnp.asarray(value) for value in closure.values()]
    return Program(values, _Code(_fingerprint(jaxpr), jaxpr)), output


def _fingerprint(item: Any) -> Hashable:
    """A value that is equal for two jaxprs, or parameters in them, only if they act alike."""
    if hasattr(item, "eqns"):  # a jaxpr, with or without constants
        constants = tuple(id(constant) for constant in getattr(item, "consts", ()))
        return _jaxpr_fingerprint(getattr(item, "jaxpr", item)), constants
    if isinstance(item, tuple | list):
        return tuple(_fingerprint(part) for part in item)
    if isinstance(item, linear_util.WrappedFun):
        # A custom derivative rule, wrapped anew at each trace: known by where it was written.
        return item.debug_info.func_src_info
    return item if isinstance(item, Hashable) else id(item)


def _jaxpr_fingerprint(jaxpr: core.Jaxpr) -> Hashable:
    numbering: dict[core.Var, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return np.asarray(atom.val).tobytes(), atom.aval
        return numbering.setdefault(atom, len(numbering)), atom.aval

    def describe(eqn: core.JaxprEqn) -> Hashable:
        # `out_trees` is a closure that only reports a custom rule's output structure.
        params = [(key, _fingerprint(p)) for key, p in eqn.params.items() if key != "out_trees"]
        return eqn.primitive, *map(name, eqn.invars), *params, *map(name, eqn.outvars)

    inputs = tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))
    return inputs, tuple(map(describe, jaxpr.eqns)), tuple(map(name, jaxpr.outvars))
