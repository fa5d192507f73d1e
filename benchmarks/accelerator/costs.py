"""Measuring the row of the cost table, in `jaxdecomp/_solvers/costs.py`, for this device."""

import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import lax

from benchmarks.harness import jitted, seconds, timed
from benchmarks.matrices import Draw
from jaxdecomp._kernels.full import full_eigh
from jaxdecomp._kernels.orthonormal import attempt
from jaxdecomp._kernels.products import inner, matmul, outside_rows, tensor_gram, uses_tensor_cores
from jaxdecomp._kernels.svd import full_svd

_REPEATS = 20


def _microseconds(function, *arguments) -> float:
    call = jitted(function, *arguments)
    timed(call)
    return 1e6 * seconds(call, 0.1)


def _in_a_loop(step, a, block) -> float:
    def loop(a, block):
        return lax.fori_loop(0, _REPEATS, lambda _, block: step(a, block), block)

    return _microseconds(loop, a, block) / _REPEATS


def measure(draw: Draw) -> dict[str, float]:
    def reading(n: int) -> float:
        return (
            4 * n**2 / _in_a_loop(matmul, draw.normal(n, n) / np.float32(n**0.5), draw.normal(n, 4))
        )

    def lanczos_step(rows, block):
        rest = outside_rows(rows, block)
        return attempt(rest, jnp.uint32(0), lambda x: outside_rows(rows, x), jnp.bool_(False))[0]

    n = draw.size(4096)
    a, sizes = draw.normal(n, n), np.array(draw.sizes(64, 160, 512, 1024, 4096))
    product = _microseconds(matmul, a, a)
    gram = tensor_gram if uses_tensor_cores(a.shape, a.dtype) else lambda a: inner(a, a)
    times = np.array([_microseconds(full_eigh, a[:size, :size]) for size in sizes])
    terms = sizes[:, None].astype(float) ** [1, 2, 3]
    linear, square, cube = scipy.optimize.nnls(terms / times[:, None], np.ones(len(sizes)))[0]
    return {
        "operations": 2 * n**3 / product,
        "cached_bytes": reading(draw.size(2500)),
        "streamed_bytes": reading(draw.size(8192)),
        "gram": _microseconds(gram, a) / product,
        "step": _in_a_loop(lanczos_step, np.eye(n // 12, n, dtype=a.dtype), a[:, :32]),
        "eigh_linear": linear,
        "eigh_square": square,
        "eigh_cube": cube,
        "svd": _microseconds(full_svd, a[: sizes[2], : sizes[2]]) / times[2],
    }
