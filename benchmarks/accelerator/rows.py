"""The workloads that are timed on an accelerator."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import scipy.sparse.linalg

import jaxdecomp as jd
from benchmarks import errors, layers
from benchmarks.accelerator import peers
from benchmarks.harness import Row, jitted
from benchmarks.matrices import Draw, label, singular_values
from jaxdecomp._operators.convert import as_operator


class DeviceDraw(Draw):
    """Large factors are made on the device. A `small` draw is for a rehearsal."""

    def __init__(self, workload: str, small: bool) -> None:
        super().__init__(0, workload, generated=True)
        self.small = small

    def size(self, usual: int) -> int:
        return min(usual, round(32 * (usual / 32) ** 0.4)) if self.small else usual

    def _orthonormal(self, rows: int, columns: int, dtype) -> np.ndarray:
        if columns < 2048:
            return super()._orthonormal(rows, columns, dtype)
        return np.asarray(jnp.linalg.qr(self.normal(rows, columns, dtype=dtype))[0])


def svd(draw: Draw, shape: tuple[int, ...], k: int | None = None) -> Row:
    shape = draw.sizes(*shape[:-2]) + (draw.sizes(*shape[-2:]) if shape[-1] > 33 else shape[-2:])
    if len(shape) > 2:
        a = draw.table(*shape)
        values = singular_values(a, k)
    else:
        a, values = draw.with_values(shape, values := draw.spectrum(min(shape))), values[:k]
    ours = jitted(lambda a: tuple(jd.svd(a, k)), a)
    return Row(
        f"`svd`, {label(shape, k)}",
        ours,
        peers.for_svd(a, values, k),
        errors.of_triplets(a, values),
    )


def eigh(draw: Draw, k: int = 16) -> Row:
    values = draw.spectrum(draw.size(4096))
    a = draw.hermitian(values)
    return Row(
        f"`eigh`, {label(a.shape, k)}",
        jitted(lambda a: tuple(jd.eigh(a, k)), a),
        peers.for_eigh(a, values[:k], draw.normal(len(a), k)),
        errors.of_eigenpairs(errors.wide(a), values[:k], 1, np.float32),
    )


def graph(draw: Draw, k: int = 10) -> Row:
    a = draw.neighbour_laplacian(draw.size(50_000))
    exact = scipy.sparse.linalg.eigsh(a.astype(float), k, which="SA", ncv=60, tol=1e-6)[0]
    return Row(
        f"`eigh`, smallest of a neighbour graph {label(a.shape, k)}",
        jitted(lambda a: tuple(jd.eigh(a, k, which="smallest")), as_operator(a)),
        peers.for_laplacian(a, k),
        errors.of_eigenpairs(a.astype(float), exact, 2, np.float32),
    )


def pca(draw: Draw, k: int = 32) -> Row:
    x = draw.table(*draw.sizes(200_000, 512))
    score = errors.of_arrays(singular_values(errors.wide(x) - errors.wide(x).mean(axis=0), k), 1e-5)

    def fit(x):
        model = jd.pca(x, k)
        return model.mean, model.singular_values, model.components

    ours = jitted(fit, x)
    return Row(
        f"`pca`, {label(x.shape, k)}", ours, peers.for_pca(x, k), lambda found: score(found[1])
    )


# The most telling come first, since time may run out.
WORKLOADS = {
    "eigh": eigh,
    "weight": partial(svd, shape=(768, 3072), k=16),
    "batch": partial(svd, shape=(1024, 128, 128), k=8),
    "graph": graph,
    "large": partial(svd, shape=(8192, 8192), k=32),
    "pca": pca,
    "batch-32": partial(svd, shape=(1024, 32, 32)),
    "batch-33": partial(svd, shape=(1024, 33, 33)),
    "full": partial(svd, shape=(400, 400)),
    "rotations": layers.rotations,
}
