"""Counting what stalls an accelerator, by running its plans on any device.

Run `python -m benchmarks.counts`.

These are counts, not times. The host waits at each test of a loop whose length is not fixed, and at
each branch. Launches are estimated from the traced program: one for each operation that cannot
fuse, and one for each elementwise result that such an operation, or a loop, has to read.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

import jaxdecomp as jd
from benchmarks.matrices import Draw
from jaxdecomp._jax.platform import lowering_for, pretending, runs_on
from jaxdecomp._operators.convert import as_operator

SYNC, LIBRARY, LAUNCH = np.eye(3, dtype=np.int32)
_LIBRARY = ("eigh", "svd", "cholesky", "triangular_solve", "geqrf", "qr")
_UNFUSED = ("dot_general", "reduce", "arg", "cum", "sort", "top_k", "scatter", "dynamic_update")


class Counts(NamedTuple):
    syncs: int
    library_calls: int
    launches: int


def _body(eqn: Any) -> Any:
    """The program that a call stands for, or None."""
    if eqn.primitive.name == "jaxdecomp_ruled":
        with lowering_for(runs_on()):
            return jax.make_jaxpr(eqn.params["rule"].value)([x.aval for x in eqn.invars])
    if eqn.primitive.name in ("while", "cond", "scan") or eqn.primitive.name.startswith(_UNFUSED):
        return None
    return next((eqn.params[x] for x in ("jaxpr", "call_jaxpr", "call") if x in eqn.params), None)


def _run(closed: Any, arguments: list, fused: list[bool]) -> tuple[list, list[bool], Any]:
    """The outputs, whether each is still waiting to be fused into its reader, and the counts."""
    jaxpr, counts = closed.jaxpr, 0 * SYNC
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))
    waiting = {id(x) for x, waits in zip(jaxpr.invars, fused, strict=True) if waits}

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        inputs, name = list(map(read, eqn.invars)), eqn.primitive.name
        waits = [id(x) in waiting for x in eqn.invars]
        # On some CPUs, one batched call is made in chunks.
        chunked = name == "scan" and "library_call" in str(eqn.source_info.name_stack)
        is_double = name == "jaxdecomp_ruled" and eqn.params["rule"].double
        with jax.enable_x64(is_double or jax.config.jax_enable_x64):
            body = _body(eqn)
            inside = body and _run(body, inputs, waits)
        if inside:
            outputs, waits, spent = inside
        elif name in _CONTROL and not chunked:
            outputs, spent = _CONTROL[name](*inputs, **eqn.params)
            spent, waits = spent + LAUNCH * sum(waits), [False] * len(outputs)
        else:
            outputs = eqn.primitive.bind(*inputs, **eqn.params)
            outputs = outputs if eqn.primitive.multiple_results else [outputs]
            library = chunked or name in _LIBRARY
            alone, reads = library or name.startswith(_UNFUSED), library or name == "dot_general"
            spent = LIBRARY * library + LAUNCH * (alone + reads * sum(waits))
            waits = [not alone] * len(outputs)
        if name in _CONTROL or name == "dot_general":
            waiting -= set(map(id, eqn.invars))
        waiting |= {id(x) for x, wait in zip(eqn.outvars, waits, strict=True) if wait}
        values.update(zip(eqn.outvars, outputs, strict=True))
        counts = counts + spent
    return list(map(read, jaxpr.outvars)), [id(x) in waiting for x in jaxpr.outvars], counts


def _stored(closed: Any, arguments: Any) -> tuple[list, Any]:
    outputs, waits, counts = _run(closed, list(arguments), [False] * len(arguments))
    return list(map(jnp.asarray, outputs)), jnp.int32(counts + LAUNCH * sum(waits))


def _while(*inputs, cond_jaxpr, body_jaxpr, cond_nconsts, body_nconsts):
    split = cond_nconsts + body_nconsts

    def test(state):
        (going,), spent = _stored(cond_jaxpr, [*inputs[:cond_nconsts], *state])
        return going, state, spent + SYNC

    def step(carry):
        state, spent = _stored(body_jaxpr, [*inputs[cond_nconsts:split], *carry[1]])
        going, state, tested = test(state)
        return going, state, carry[2] + spent + tested

    return lax.while_loop(lambda carry: carry[0], step, test(list(inputs[split:])))[1:]


def _cond(index, *inputs, branches, **_):
    outputs, spent = lax.switch(index, [lambda b=b: _stored(b, inputs) for b in branches])
    return outputs, spent + SYNC


def _scan(*inputs, jaxpr, length, reverse, num_consts=0, num_carry=0, ft_in=None, **_):
    if ft_in is not None:  # newer versions of JAX
        num_consts, num_carry, _ = (len(list(part)) for part in ft_in.unpack())
    split = num_consts + num_carry

    def step(state, slices):
        outputs, spent = _stored(jaxpr, [*inputs[:num_consts], *state, *slices])
        return outputs[:num_carry], (outputs[num_carry:], spent)

    state = list(inputs[num_consts:split])
    state, (stacked, spent) = lax.scan(step, state, inputs[split:], length, reverse)
    return [*state, *stacked], spent.sum(axis=0, dtype=jnp.int32)


_CONTROL = {"while": _while, "cond": _cond, "scan": _scan}


def count(function: Any, argument: Any) -> tuple[Any, Counts]:
    """`function(argument)` under an accelerator's plans, and what it took."""
    with pretending("gpu"), lowering_for(runs_on()):
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(argument)
        outputs, counts = jax.jit(lambda x: _stored(closed, x))(jax.tree.leaves(argument))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs), Counts(*counts.tolist())


def cases(draw: Draw):
    yield "`eigh`, 4096×4096, k=16", lambda a: jd.eigh(a, 16), draw.hermitian(draw.spectrum(4096))
    yield "`svd`, a weight's spectrum, 768×3072, k=16", lambda a: jd.svd(a, 16), draw.weight()
    yield "`svd`, 256 of 256×128, k=8", lambda a: jd.svd(a, 8), draw.table(256, 256, 128)
    graph = as_operator(draw.neighbour_laplacian(50_000))
    yield (
        "`eigh`, smallest of a graph of 50,000 nodes, k=10",
        lambda a: jd.eigh(a, 10, which="smallest"),
        graph,
    )


def table(draw: Draw) -> str:
    """The counts of four calls, as Markdown."""
    lines = ["| Call | Host syncs | Library calls | Launches, estimated |", "| --- " * 4 + "|"]
    for title, call, a in cases(draw):
        result, counts = count(call, a)
        if not result.info.converged.all():
            raise AssertionError(f"{title} did not converge")
        lines.append(f"| {title} | {' | '.join(f'{x:,}' for x in counts)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table(Draw(0, "counts", generated=True)))
