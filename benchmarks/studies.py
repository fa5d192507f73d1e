"""Measurements of jaxdecomp against itself. Each returns a few lines of Markdown."""

import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecomp as jd
from benchmarks import matrices, sparse
from benchmarks.harness import Compiled, say, seconds
from jaxdecomp._operators.convert import as_operator

SWEEP = {
    jd.svd: [(64, 64), (400, 400), (500, 2000), (16000, 400)],
    jd.eigh: [(160, 160), (1200, 1200)],
}


def _timed(call: Compiled, budget: float = 0.3) -> float:
    call()
    return seconds(call, budget)


def sweep() -> str:
    """`method="auto"` against the best named method, over shape and k."""
    ratios = {}
    for solve, shapes in SWEEP.items():
        for shape in shapes:
            values = matrices.slow_decay(min(shape))
            hermitian = solve is jd.eigh
            a = jnp.asarray(
                matrices.with_eigenvalues(values)
                if hermitian
                else matrices.with_singular_values(shape, values)
            )
            for k in (k for k in (4, 24, 100) if 3 * k <= min(shape)):
                methods = ["auto", "dense", "lanczos"] + ([] if hermitian else ["randomized"])
                times = {
                    m: _timed(Compiled(lambda a, m=m, k=k, f=solve: f(a, k, method=m), a))
                    for m in methods
                }
                case = f"`{solve.__name__}` of {shape[0]}×{shape[1]} with k={k}"
                ratios[case] = times["auto"] / min(times[m] for m in methods[1:])
                say(f"  {case}: " + ", ".join(f"{m} {1e3 * t:.2f} ms" for m, t in times.items()))
    worst = max(ratios, key=ratios.get)
    return (
        f"**Choice of method.** Over {len(ratios)} combinations of shape and k, "
        '`method="auto"` took a median of '
        f"{np.median(list(ratios.values())):.2f} times as long as the best named method, and "
        "was within 1.3 times in "
        f"{sum(ratio <= 1.3 for ratio in ratios.values())}. The worst was "
        f"{ratios[worst]:.2f}, for {worst}."
    )


def warm_start() -> str:
    a = matrices.with_eigenvalues(matrices.slow_decay(4096))
    change = np.random.default_rng(0).standard_normal(a.shape, np.float32)
    change += change.T
    moved = jnp.asarray(a + 1e-3 * np.linalg.norm(a) / np.linalg.norm(change) * change)
    cold = Compiled(lambda a: jd.eigh(a, 16), moved)
    warm = Compiled(lambda a, init: jd.eigh(a, 16, init=init), moved, jd.eigh(a, 16))
    cold_cost, warm_cost = (
        f"{int(c().info.matvecs)} products ({1e3 * _timed(c, 2):.0f} ms)" for c in (cold, warm)
    )
    return (
        "**Warm start.** After a random change of 0.1% to the 4096² matrix, `eigh` with k=16 "
        f"takes {warm_cost} from "
        f"`init`, against {cold_cost} cold. That includes the search for a value that has "
        "overtaken the old ones."
    )


def backward_memory() -> str:
    def megabytes(max_iter: int) -> float:
        gradient = jax.grad(lambda a: jnp.sum(jd.svd(a, 16, max_iter=max_iter).reconstruct() ** 3))
        call = Compiled(gradient, jnp.asarray(matrices.decaying_columns(768, 3072)))
        call()
        return call.megabytes

    return (
        f"**Backward memory.** XLA plans {megabytes(10):.1f} MB for the gradient of a rank-16 "
        "fit of a 768×3072 matrix "
        f"with `max_iter=10`, and {megabytes(10_000):.1f} MB with `max_iter=10000`."
    )


def sparse_scaling() -> str:
    parts = []
    for name, build in (
        ("neighbour", matrices.neighbour_laplacian),
        ("power-law", matrices.power_law_laplacian),
    ):
        costs = []
        for n in (50_000, 500_000):
            laplacian = build(n)
            solve = jax.jit(lambda a: jd.eigh(a, 10, which="smallest")).lower(
                as_operator(laplacian)
            )
            memory = solve.compile().memory_analysis().temp_size_in_bytes
            nanoseconds = 1e9 * sparse.product_seconds(laplacian) / laplacian.nnz
            costs.append(
                f"{nanoseconds:.1f} ns and {memory / laplacian.nnz:.0f} bytes at {n:,} nodes"
            )
        parts.append(f"on the {name} graph, {', and '.join(costs)}")
    return (
        "**Sparse scaling.** Per stored entry, the time of a product with 16 vectors and the "
        "memory of a solve for "
        f"k=10 are: {'; '.join(parts)}."
    )


def compile_times() -> str:
    def compile_seconds(function, shape) -> float:
        jax.clear_caches()
        start = time.perf_counter()
        jax.jit(function).lower(jax.ShapeDtypeStruct(shape, jnp.float32)).compile()
        return time.perf_counter() - start

    calls = {
        "`eigh`": (lambda a: jd.eigh(a, 16), (2048, 2048)),
        "`eigh` with k=128": (lambda a: jd.eigh(a, 128), (2048, 2048)),
        "`eigh` with `max_iter=10**6`": (lambda a: jd.eigh(a, 16, max_iter=10**6), (2048, 2048)),
        "`eigh` of a batch of 64": (lambda a: jd.eigh(a, 16), (64, 2048, 2048)),
        "`svd`": (lambda a: jd.svd(a, 16), (2048, 2048)),
        "`svd` of a tall matrix": (lambda a: jd.svd(a, 16), (50_000, 512)),
        "`svd` of a small one": (lambda a: jd.svd(a, 16), (64, 64)),
        "`randomized_svd` with `n_iter=2`": (
            lambda a: jd.randomized_svd(a, 16, n_iter=2),
            (2048, 2048),
        ),
        "`pca` of 64 features": (lambda a: jd.pca(a, 16), (50_000, 64)),
        "`whiten`": (jd.whiten, (50_000, 64)),
        "`spectral_density`": (jd.spectral_density, (2048, 2048)),
    }
    parts = []
    for name, (call, shape) in calls.items():

        def loss(a, call=call):
            return sum(jnp.sum(leaf**3) for leaf in jax.tree.leaves(call(a))[:2])

        parts.append(
            f"{name} {compile_seconds(call, shape):.1f} and "
            f"{compile_seconds(jax.grad(loss), shape):.1f}"
        )
        say(f"  {parts[-1]}")
    return (
        "**Compile time,** in seconds with tracing, for a call and for its gradient: "
        f"{'; '.join(parts)}."
    )


def batch_sizes() -> str:
    """CUDA's batched solvers stop at 32×32, which makes a cliff in `jnp.linalg`."""
    times = [
        _timed(
            Compiled(lambda a: jd.svd(a, 4), jnp.asarray(matrices.decaying_columns(1024, n, n))),
            1.5,
        )
        for n in (32, 33)
    ]
    return (
        f"**Batched sizes.** `svd` with k=4 of 1024 matrices takes {1e3 * times[0]:.0f} ms at "
        f"32×32 and {1e3 * times[1]:.0f} ms at 33×33."
    )
