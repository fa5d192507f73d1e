"""A user's function as a pytree: its code is the structure, and its closure the leaves.

`jit` compares structures to find compiled code. Each trace makes a new jaxpr, so the code is
compared by content, and a function that is built again around new values does not compile again.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.extend.core import primitives

from jaxdecomp._backend import on_host, using_numpy
from jaxdecomp._jax.manual import axes_of, conceal, retyped, reveal, varying_axes
from jaxdecomp._jax.pytree import pytree, static

# Custom derivative rules are Python closures, which cannot be compared. So they are traced, and
# then the rules that they call, to this order. No call here has a derivative that goes further.
_RULE_DEPTH = 4


@dataclasses.dataclass(frozen=True)
class _Code:
    fingerprint: Hashable
    jaxpr: core.Jaxpr = dataclasses.field(compare=False, repr=False)
    varying: frozenset[Any]  # the `shard_map` axes along which its output differs


class _Same:
    """Equal only for one object, which it keeps alive so that its id is not used again."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.item is self.item


@pytree
class Program:
    closure: list[Array]
    code: _Code = static()

    def __call__(self, leaves: list[Array]) -> list[Array]:
        if on_host():
            with using_numpy(False):
                return jax.device_get(_jitted_call(self, leaves))
        run = core.jaxpr_as_fun(core.ClosedJaxpr(self.code.jaxpr, ()))
        hidden = zip(self.closure, self.code.jaxpr.invars, strict=False)
        return run(*(retyped(x, axes_of(variable.aval)) for x, variable in hidden), *leaves)

    def hoisted(self) -> "Program":
        """The same function, with what depends on the closure alone computed now, and once.

        That is a Hessian's forward pass, or a kernel matrix. XLA would repeat it in every product.
        An array larger than any that the function multiplies is left for XLA to fuse away.
        """
        jaxpr, count = self.code.jaxpr, len(self.closure)
        moving, _ = _split(jaxpr, count, math.inf)
        products = (
            eqn for eqn in moving if eqn.primitive.name.startswith(("dot_general", "conv_g"))
        )
        largest = max(
            (_size(x) for eqn in products for x in (*eqn.invars, *eqn.outvars)), default=0
        )
        moving, early = _split(jaxpr, count, largest)
        if not early or jaxpr.effects or self.code.varying:
            return self
        known = [*jaxpr.invars[:count], *(x for eqn in early for x in eqn.outvars)]
        read = {id(x) for xs in (jaxpr.outvars, *(eqn.invars for eqn in moving)) for x in xs}
        needed, names = [x for x in known if id(x) in read], jaxpr.debug_info.with_unknown_names()
        first = core.Jaxpr([], jaxpr.invars[:count], needed, early, jaxpr.effects, names)
        rest = core.Jaxpr(
            [], [*needed, *jaxpr.invars[count:]], jaxpr.outvars, moving, jaxpr.effects, names
        )
        early_code = _Code((self.code.fingerprint, "closure"), first, frozenset())
        with using_numpy(False):
            closure = _jitted_call(Program(self.closure, early_code), [])
        return Program(closure, _Code((self.code.fingerprint, "hoisted"), rest, frozenset()))

    def _equations(self) -> Iterator[tuple[core.JaxprEqn, list[int], list[int]]]:
        """At any depth, each with the sizes of what it reads and of what it makes."""
        pending = [self.code.jaxpr]
        for jaxpr in pending:
            for eqn in jaxpr.eqns:
                yield eqn, list(map(_size, eqn.invars)), list(map(_size, eqn.outvars))
                pending += core.jaxprs_in_params(eqn.params)

    @property
    def reads_a_matrix(self) -> bool:
        """Whether one call on several vectors takes about as long as on one."""
        return any(
            eqn.primitive.name.startswith(("bc", "tri"))
            or (eqn.primitive.name == "dot_general" and max(read) > 32 * max(*made, min(read)))
            for eqn, read, made in self._equations()
        )

    @property
    def fills_a_cpu(self) -> bool:
        """Whether batching gains nothing: it multiplies large arrays, and reads no matrix."""
        products = (
            max(made)
            for eqn, _, made in self._equations()
            if eqn.primitive.name.startswith(("dot_general", "conv_g"))
        )
        return max(products, default=0) >= 2**14 and not self.reads_a_matrix

    @property
    def work(self) -> int:
        """Roughly, the numbers that one call reads."""
        return sum(max(read, default=0) for _, read, _ in self._equations())

    def mixes_along(self, length: int) -> bool:
        """Whether an entry along an axis of this length may affect another, as in a sum."""

        def has_axis(atoms: Any) -> bool:
            return any(length in getattr(x.aval, "shape", ()) for x in atoms)

        return any(
            has_axis(eqn.invars)
            and (not has_axis(eqn.outvars) or eqn.primitive.name.startswith(("cum", "sort", "rev")))
            for eqn, *_ in self._equations()
            if eqn.outvars and eqn.primitive.name != "reduce_or"  # the test of a batched loop
        )


_jitted_call = jax.jit(Program.__call__)


def is_program(node: Any) -> bool:
    return isinstance(node, Program)


def _size(atom: Any) -> int:
    return getattr(atom.aval, "size", 0)


def _split(jaxpr: core.Jaxpr, fixed: int, largest: float) -> tuple[list[Any], list[Any]]:
    """The equations that must wait for the arguments after the first `fixed`, and the others."""
    waiting, late, early = set(map(id, jaxpr.invars[fixed:])), [], []
    for eqn in jaxpr.eqns:
        if (
            waiting.isdisjoint(map(id, eqn.invars))
            and max(map(_size, eqn.outvars), default=0) <= largest
        ):
            early.append(eqn)
        else:
            late.append(eqn)
            waiting.update(map(id, eqn.outvars))
    return late, early


def trace(
    function: Callable[[Any], Any], example: Any, varying: frozenset[Any] = frozenset()
) -> tuple[Program, Any]:
    """`function` on the leaves of `example`, and the shapes of what it returns.

    Inside `shard_map`, its input differs along the `varying` axes, and those that its output does.
    """
    found: set[Any] = set()

    # A new function each time, since JAX would reuse an old trace, closure and all.
    def on_one_device(x: Any) -> Any:
        y = function(reveal(x, varying))
        found.update(varying_axes(y))
        return conceal(y, varying)

    with jax.default_matmul_precision("highest"):
        closed, output = jax.make_jaxpr(on_one_device, return_shape=True)(example)
    if not found <= varying:
        return trace(function, example, varying | found)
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
    values = [x if isinstance(x, Array) else jax.device_put(x) for x in closure.values()]
    values = [retyped(x, frozenset()) for x in values]
    return Program(values, _Code(_fingerprint(jaxpr, _RULE_DEPTH), jaxpr, varying)), output


def _fingerprint(item: Any, depth: int) -> Hashable:
    """A value that is equal for two jaxprs, or parameters in them, only if they act alike."""
    if hasattr(item, "eqns"):  # a jaxpr, with or without constants
        constants = _fingerprint(list(getattr(item, "consts", ())), depth)
        return _jaxpr_fingerprint(getattr(item, "jaxpr", item), depth), constants
    if isinstance(item, tuple | list):
        return tuple(_fingerprint(part, depth) for part in item)
    if hasattr(item, "__array__") and not isinstance(item, Array | type):  # it may be overwritten
        return item.dtype, item.shape, np.asarray(item).tobytes()
    return (type(item), item) if isinstance(item, Hashable) else _Same(item)


def _jaxpr_fingerprint(jaxpr: core.Jaxpr, depth: int) -> Hashable:
    numbering: dict[core.Var, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return np.asarray(atom.val).tobytes(), atom.aval
        return numbering.setdefault(atom, len(numbering)), atom.aval

    def describe(eqn: core.JaxprEqn) -> Hashable:
        params = dict(eqn.params)
        if eqn.primitive in (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p):
            params = {"value": params["call_jaxpr"], "rule": depth and _traced_rule(eqn, jaxpr)}
        inner = {key: _fingerprint(p, depth - (key == "rule")) for key, p in params.items()}
        return eqn.primitive, *map(name, eqn.invars), *inner.items(), *map(name, eqn.outvars)

    inputs = tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))
    return inputs, tuple(map(describe, jaxpr.eqns)), tuple(map(name, jaxpr.outvars))


def _traced_rule(eqn: core.JaxprEqn, around: core.Jaxpr) -> Any:
    """The jaxpr of a custom rule's value and transpose; or if it has none, a unique object."""
    inputs = [core.Var(atom.aval) for atom in eqn.invars]
    outputs = [core.Var(atom.aval) for atom in eqn.outvars]
    names = around.debug_info.with_unknown_names()
    alone = core.Jaxpr(
        [], inputs, outputs, [eqn.replace(invars=[*inputs], outvars=outputs)], eqn.effects, names
    )
    call, fixed = core.jaxpr_as_fun(core.ClosedJaxpr(alone, ())), eqn.params["num_consts"]

    def is_inexact(x: Any) -> bool:
        return jnp.issubdtype(x.dtype, jnp.inexact)

    def pulled_back(arguments: list[Any], cotangents: list[Array]) -> Any:
        def moving(*free: Array) -> list[Array]:
            return list(filter(is_inexact, call(*arguments[:fixed], *free)))

        values, transpose = jax.vjp(moving, *arguments[fixed:])
        return values, list(filter(is_inexact, transpose(cotangents)))

    types = [x.aval for x in inputs], [x.aval for x in outputs if is_inexact(x.aval)]
    try:
        return jax.make_jaxpr(pulled_back)(*types)
    except Exception:  # the user's rule may raise anything, and need never be called
        return object()
