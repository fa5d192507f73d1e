"""Jobs that run once, each in a new process, against the tool that is usually taken for them.

The clock starts after the imports and the input, so it holds whatever is compiled.
"""

import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse.linalg
from sklearn import decomposition, linear_model, model_selection, pipeline

import jaxdecomp as jd
from benchmarks.matrices import Draw
from jaxdecomp.sklearn import PCA


def layers(draw: Draw):
    widths = draw.sizes(64, 64, 128, 128, 256, 256, 512, 512)
    shapes = [(n, size * m) for m, n in zip(widths, widths[1:], strict=False) for size in (1, 9)]
    weights = [draw.with_values(shape, draw.spectrum(min(shape))) for shape in shapes]
    return (
        lambda: [jd.svd(w, 12).reconstruct() for w in weights],
        lambda: [np.linalg.svd(w, full_matrices=False) for w in weights],
    )


def growing(draw: Draw):
    sizes = draw.sizes(*range(20, 220, 20))
    matrices = [draw.with_values((2 * n, n), 0.9 ** np.arange(n)) for n in sizes]
    return (
        lambda: [jd.svd(a, error=1e-2) for a in matrices],
        lambda: [np.linalg.svd(a, full_matrices=False) for a in matrices],
    )


def search(draw: Draw):
    x = draw.table(*draw.sizes(1500, 64))

    def best(estimator):
        model = pipeline.make_pipeline(estimator, linear_model.Ridge())
        grid = {"pca__n_components": [2, 5, 10, 20, 40]}
        return model_selection.GridSearchCV(model, grid).fit(x, x[:, 0]).best_score_

    return lambda: best(PCA()), lambda: best(decomposition.PCA())


def modes(draw: Draw):
    a = draw.neighbour_laplacian(draw.size(20_000))
    return (
        lambda: jd.eigh(a, 8, which="smallest"),
        lambda: scipy.sparse.linalg.eigsh(a, 8, which="SA", tol=1e-3),
    )


def new_operator(draw: Draw):
    n = draw.size(24)
    left, right = (draw.hermitian(draw.spectrum(size)) for size in (2 * n, 4 * n))
    flat = scipy.sparse.linalg.LinearOperator(
        (8 * n * n,) * 2, lambda v: (left @ v.reshape(2 * n, -1) @ right).ravel(), dtype="f"
    )
    like = jax.ShapeDtypeStruct((2 * n, 4 * n), jnp.float32)
    return (
        lambda: jd.eigh(jd.operator(lambda v: jnp.einsum("ab,bc,cd", left, v, right), like), 1),
        lambda: scipy.sparse.linalg.eigsh(flat, 1, which="LA", tol=1e-5),
    )


JOBS = {
    "rank-12 factors of 14 layers, against NumPy's SVD": layers,
    "`svd(error=)` of ten growing shapes, against the same": growing,
    "a grid search over `n_components`, against scikit-learn": search,
    "8 modes of a neighbour graph, against ARPACK": modes,
    "the top pair of a new operator, against ARPACK": new_operator,
}


def once(draw: Draw) -> str:
    def seconds(job: str, side: int) -> float:
        command = [sys.executable, "-m", __name__, job, str(side), str(draw.seed)]
        return float(subprocess.run(command, capture_output=True, check=True).stdout)

    parts = [f"{job}, {seconds(job, 0):.2f} s and {seconds(job, 1):.2f} s" for job in JOBS]
    return f"**Jobs that run once,** in a new process, ours first: {'; '.join(parts)}."


STUDIES = {"once": once}

if __name__ == "__main__":
    job, side, seed = sys.argv[1:]
    call = JOBS[job](Draw(int(seed), job, generated=True))[int(side)]
    start = time.perf_counter()
    jax.block_until_ready(call())
    print(time.perf_counter() - start)
