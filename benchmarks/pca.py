"""PCA and moments of tables, against scikit-learn and NumPy."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import scipy.sparse.linalg
from sklearn.decomposition import PCA

import jaxdecomp as jd
from benchmarks import errors, peers
from benchmarks.harness import Row, jitted
from benchmarks.matrices import Draw, label


def _row(x, k: int, what: str = "") -> Row:
    sparse, exact, n = scipy.sparse.issparse(x), x.astype(float), x.shape[0]
    mean = exact.mean(axis=0)
    exact, mean = (exact, mean) if sparse else (exact - mean, 0 * mean)

    def product(v):
        return (exact.T @ (exact @ v) - n * np.multiply.outer(mean, mean @ v)) / (n - 1)

    covariance = scipy.sparse.linalg.LinearOperator(
        x.shape[1:] * 2, product, matmat=product, dtype=float
    )
    if sparse or n < x.shape[1]:
        variances = scipy.sparse.linalg.eigsh(covariance, k, tol=1e-9)[0]
    else:
        variances = np.linalg.eigvalsh(exact.T @ exact / (n - 1))[-k:]
    score = errors.of_eigenpairs(covariance, variances, variances.max(), np.float32)

    def fitted(x, **options):
        model = PCA(k, random_state=0, **options).fit(x)
        return model.explained_variance_, model.components_

    def plain(x):
        _, s, vh = peers.gram_svd(x - x.mean(axis=0), k)
        return s**2 / (n - 1), vh

    def ours(x=x if sparse else jnp.asarray(x)):  # noqa: B008
        model = jd.pca(x, k)
        return model.explained_variance, model.components

    rivals = {"scikit-learn": partial(fitted, x)}
    if sparse or n < x.shape[1]:
        rivals["scikit-learn ARPACK"] = peers.ladder(partial(fitted, x, svd_solver="arpack"))
    if not sparse:
        rivals["plain, by AᴴA"] = jitted(plain, x)
    # A singular value's residual is half that of its square, relative to each.
    title = f"`pca`, eager, {what}{label(x.shape, k)}"
    return Row(title, ours, rivals, lambda found: score((found[0], found[1].T)) / 2)


def table(draw: Draw, shape, k: int, offset: float = 0) -> Row:
    x = draw.table(*draw.sizes(*shape)) + np.float32(offset)
    return _row(x, draw.size(k), f"mean {offset:g}, " * bool(offset))


def embeddings(draw: Draw) -> Row:
    return _row(draw.weight(embeddings=True), draw.size(50), "embeddings ")


def documents(draw: Draw, shape, k: int) -> Row:
    x = draw.word_counts(*draw.sizes(*shape))
    return _row(x, draw.size(k), f"{x.nnz / 1e6:.1f}M entries of ")


def moments(draw: Draw) -> Row:
    x = draw.table(*draw.sizes(50_000, 200))
    return Row(
        f"`moments`, {label(x.shape)}",
        jitted(lambda x: jd.moments(x).covariance, x),
        {"plain": jitted(lambda x: jnp.cov(x.T), x), "NumPy": partial(np.cov, x.T, dtype=x.dtype)},
        errors.of_arrays(np.cov(x.T), 1e-5),
    )


WORKLOADS = {
    "pca-small": partial(table, shape=(1797, 64), k=10),
    "pca-tall": partial(table, shape=(20_000, 784), k=50),
    "pca-offset": partial(table, shape=(100_000, 100), k=8, offset=100),
    "pca-wide": partial(table, shape=(500, 20_000), k=20),
    "pca-embeddings": embeddings,
    "pca-sparse": partial(documents, shape=(80_000, 20_000, 100), k=50),
    "moments": moments,
}
