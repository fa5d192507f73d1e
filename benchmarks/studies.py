"""Measurements that are not a race against a peer. Each returns a few lines of Markdown."""

import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecomp as jd
from benchmarks import peers
from benchmarks.harness import jitted, say, seconds, timed
from benchmarks.matrices import Draw, label
from jaxdecomp._operators.convert import as_operator


def _seconds(function, *arguments) -> float:
    call = jitted(function, *arguments)
    timed(call)
    return seconds(call)


def _planned_bytes(function, *arguments) -> int:
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def sweep(draw: Draw) -> str:
    """`method="auto"` against the best named method, over shape and k."""
    ratios = {}
    for shape in ((200, 200), (1200, 1200), (400, 2000)):
        shape = draw.sizes(*shape)
        solve = jd.eigh if max(shape) < 2 * min(shape) else jd.svd
        values = draw.spectrum(min(shape))
        a = draw.hermitian(values) if solve is jd.eigh else draw.with_values(shape, values)
        for k in (k for k in draw.sizes(2, 12, 80) if 3 * k <= len(values)):
            methods = ["auto", "dense", "lanczos"]
            times = [_seconds(partial(solve, k=k, method=method), a) for method in methods]
            case = f"`{solve.__name__}` of {label(a.shape, k)}"
            ratios[case] = times[0] / min(times[1:])
            say(f"  {case}: {dict(zip(methods, np.round(times, 4).tolist(), strict=True))}")
    worst = max(ratios, key=ratios.get)
    return (
        f'**Choice of method.** Over {len(ratios)} combinations of shape and k, `"auto"` took a '
        f"median of {np.median(list(ratios.values())):.2f} times as long as the best named method. "
        f"The worst was {ratios[worst]:.2f}, for {worst}."
    )


def warm_start(draw: Draw) -> str:
    a, parts = draw.weight(), []
    change = draw.normal(*a.shape)
    moved = a + np.float32(1e-3 * np.linalg.norm(a) / np.linalg.norm(change)) * change
    for k in (1, 16):
        solve = lambda a, init, k=k: jd.svd(a, k, init=init)  # noqa: E731
        cold, warm = (_seconds(solve, moved, init) for init in (None, jd.svd(a, k)))
        parts.append(f"{cold / warm:.2f}× as fast as a cold one for k={k}")
    return (
        "**Warm start.** After a random change of 0.1% to the transformer weight, `svd` from "
        f"`init` is {', and '.join(parts)}."
    )


def memory(draw: Draw) -> str:
    field, parts = draw.normal(draw.size(1_000_000)), []

    def top(field, k):
        return tuple(jd.eigh(jd.operator(lambda v: field * v, field), k))

    for k in (1, 8):
        parts.append(f"{_planned_bytes(partial(top, k=k), field) / field.nbytes:.0f} for k={k}")
    graphs = [draw.neighbour_laplacian(n) for n in (50_000, 500_000)]
    smallest = partial(jd.eigh, k=10, which="smallest")
    small, large = (_planned_bytes(smallest, as_operator(a)) / a.nnz for a in graphs)
    return (
        f"**Memory,** as XLA plans it. `eigh` of a function takes this many vectors: "
        f"{', and '.join(parts)}. The 10 smallest of a neighbour graph take {small:.0f} bytes per "
        f"stored entry at 50,000 nodes, and {large:.0f} at 500,000."
    )


def optimizer(draw: Draw) -> str:
    shapes = (768, 768), (768, 3072), (3072, 768), (768, 2304), (256, 64), (1000, 256)
    weights = [jax.ShapeDtypeStruct(draw.sizes(*shape), jnp.float32) for shape in shapes]

    def compile_seconds(update) -> float:
        jax.clear_caches()
        start = time.process_time()
        jax.jit(lambda weights: [update(w) for w in weights]).lower(weights).compile()
        return time.process_time() - start

    ours = compile_seconds(jd.polar)
    plain = compile_seconds(lambda w: jnp.matmul(*peers.plain_svd(w)[::2]))
    return (
        f"**An optimizer's step,** with the polar factors of six shapes of weight, takes "
        f"{ours:.1f} s of CPU time to compile, against {plain:.1f} s with `jnp.linalg`."
    )


STUDIES = {"warm-start": warm_start, "memory": memory, "optimizer": optimizer, "sweep": sweep}
