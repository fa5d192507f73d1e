"""The XLA kernels that each call compiles under `jit` on a CPU. Counts do not depend on load."""

import time

import jax
import jax.numpy as jnp
from jax.experimental.sparse import BCSR

import jaxdecomp as jd


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, "float32")


def _sparse(call, shape: tuple[int, int], stored: int) -> tuple:
    indices = [jax.ShapeDtypeStruct((n,), "int32") for n in (stored, shape[0] + 1)]
    return lambda *arrays: call(BCSR(arrays, shape=shape)), _floats(stored), *indices


def _gradient(call, *shape: int) -> tuple:
    return jax.value_and_grad(lambda a: jnp.sum(jnp.sin(call(a)))), _floats(*shape)


def _pairs(solve, k=None, **options):
    return lambda a: tuple(solve(a, k, **options))


def _ring(field):
    return jd.operator(lambda v: field * v - jnp.roll(v, 1) - jnp.roll(v, -1), field)


def _scores(x):
    return jd.pca(x, 10).transform(x)


def _root_by_hand(a):
    values, vectors = jd.eigh(a, 8)
    return (vectors * jnp.sqrt(values)[None]) @ vectors.T


CALLS = {  # the function, then its arguments
    "`eigh`": (_pairs(jd.eigh), _floats(200, 200)),
    "`svd`": (_pairs(jd.svd), _floats(300, 200)),
    "`polar`": (jd.polar, _floats(512, 128)),
    "`pca`": (_scores, _floats(2000, 100)),
    "`eigh` of 3×3 matrices": (_pairs(jd.eigh), _floats(50_000, 3, 3)),
    "`eigh`, k=8": (_pairs(jd.eigh, 8), _floats(2000, 2000)),
    "`svd`, k=16": (_pairs(jd.svd, 16), _floats(3072, 768)),
    "`svd` of 6000×4000, k=32": (_pairs(jd.svd, 32), _floats(6000, 4000)),
    "`svd` of a batch, k=8": (_pairs(jd.svd, 8), _floats(200, 300, 120)),
    "`eigh` with `b`": (lambda a, b: tuple(jd.eigh(a, 6, b=b)), *[_floats(1200, 1200)] * 2),
    "`eigh` of an operator": (lambda field: tuple(jd.eigh(_ring(field), 4)), _floats(20_000)),
    "sparse `eigh`": _sparse(_pairs(jd.eigh, 10, which="smallest"), (40_000, 40_000), 400_000),
    "sparse `svd`": _sparse(_pairs(jd.svd, 32), (40_000, 20_000), 2_000_000),
    "inverse root, with gradient": _gradient(
        lambda a: jd.eigh(a).reconstruct(jax.lax.rsqrt), 200, 200
    ),
    "`polar`, with gradient": _gradient(jd.polar, 512, 128),
    "`whiten`, with gradient": _gradient(jd.whiten, 1024, 128),
    "best fit, with gradient": _gradient(lambda a: jd.svd(a, 16).reconstruct(), 3072, 768),
    "spectral norm, with gradient": _gradient(lambda a: jd.svd(a, 1).S, 1000, 500),
    "`pca`, with gradient": _gradient(_scores, 2000, 100),
    "unpacked pairs, with gradient": _gradient(_root_by_hand, 2000, 2000),
    "`eig`, k=4": (_pairs(jd.eig, 4), _floats(1500, 1500)),
    "`logdet`, with gradient": _gradient(lambda a: jd.logdet(a).value, 3000, 3000),
    "`funm`, with gradient": _gradient(lambda x: jd.funm(_ring(x), jax.lax.rsqrt, x), 20_000),
}


def count(name: str) -> int:
    function, *arguments = CALLS[name]
    return jax.jit(function).lower(*arguments).compile().as_text().count(" fusion(")


def kernels(_) -> str:
    parts = []
    for name in CALLS:
        jax.clear_caches()
        start = time.process_time()
        parts.append(f"{name} {count(name)} ({time.process_time() - start:.1f} s)")
    return (
        f"**Kernels** under `jit`, with the CPU time to trace and compile them: {'; '.join(parts)}."
    )


STUDIES = {"kernels": kernels}
