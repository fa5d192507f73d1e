"""PCA against scikit-learn, and a batch of small fits against `jnp.linalg`."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse.linalg

import jaxdecomp as jd
from benchmarks import matrices, peers
from benchmarks.dense import gradient_error, product_seconds
from benchmarks.harness import Compiled, Outcome, Race, installed, value_error


def _race(title: str, x, k: int, exact: np.ndarray, target: float | None) -> Outcome | None:
    if not installed("sklearn"):
        return None
    from sklearn.decomposition import PCA

    error = value_error(exact)
    race = Race(
        f"PCA, {title}, k={k}",
        lambda out: error(getattr(out, "explained_variance", out)),
        1e-4,
        target,
    )

    def fit(x=x, **options):
        return lambda: PCA(k, random_state=0, **options).fit(x).explained_variance_

    ladders = [[("default", fit()), ("float64", fit(x.astype(float)))]]
    if scipy.sparse.issparse(x) or x.shape[0] < x.shape[1]:
        ladders += [[(f"ARPACK, tol={t:g}", fit(svd_solver="arpack", tol=t)) for t in (0.1, 0.01)]]
    race.peer("scikit-learn PCA", *ladders)
    data = x if scipy.sparse.issparse(x) else jnp.asarray(x)
    ladder = (
        (f"tol={tol:g}", lambda tol=tol: jd.pca(data, k, tol=tol)) for tol in peers.TOLERANCES
    )

    def products(model) -> float:
        return product_seconds(data, k, False, int(model.info.matvecs), left_wanted=False)

    return race.finish(lambda: jd.pca(data, k), ladder, None if data is x else products)


def _dense_race(title: str, x: np.ndarray, k: int, target: float | None) -> Outcome | None:
    exact = matrices.singular_values(x - x.mean(axis=0, dtype=float), k) ** 2 / (len(x) - 1)
    return _race(title, x, k, exact, target)


def tall(generated: bool) -> Outcome | None:
    return _dense_race(
        "token embeddings", matrices.transformer_weight("wte.weight", generated), 50, 1
    )


def offset(generated: bool) -> Outcome | None:
    x = matrices.transformer_weight("wte.weight", generated) + np.float32(100)
    return _dense_race("token embeddings + 100", x, 50, None)


def wide(generated: bool) -> Outcome | None:
    return _dense_race("500×20000", matrices.decaying_columns(20_000, 500).T.copy(), 20, None)


def sparse(generated: bool) -> Outcome | None:
    x, k = matrices.word_counts(50_000, 10_000, 60), 20
    exact = x.astype(float)
    mean = exact.mean(axis=0)
    scatter = scipy.sparse.linalg.LinearOperator(
        (x.shape[1],) * 2,
        lambda v: exact.T @ (exact @ v) - x.shape[0] * mean * (mean @ v),
        dtype=float,
    )
    variances = scipy.sparse.linalg.eigsh(scatter, k)[0][::-1] / (x.shape[0] - 1)
    return _race("sparse 50000×10000", x, k, variances, None)


def small_fits(generated: bool) -> Outcome:
    x, k = jnp.asarray(matrices.decaying_columns(256, 128, 32)), 4

    def by_svd(x):
        centred = x - x.mean(axis=1, keepdims=True)
        return jnp.sum(jnp.linalg.svd(centred, full_matrices=False).Vh[:, :k] ** 4)

    def by_covariance(x):
        centred = x - x.mean(axis=1, keepdims=True)
        scatter = jnp.matmul(centred.mT, centred, precision="highest")
        return jnp.sum(jnp.linalg.eigh(scatter).eigenvectors[..., -k:] ** 4)

    with jax.enable_x64():
        exact = np.asarray(jax.grad(by_svd)(x.astype(jnp.float64)))
    race = Race("PCA and gradient, 256 of 128×32, k=4", gradient_error(exact), 1e-3)
    race.peer("jnp.linalg.svd", [("", Compiled(jax.grad(by_svd), x))])
    race.peer("jnp.linalg.eigh", [("covariance", Compiled(jax.grad(by_covariance), x))])
    return race.finish(Compiled(jax.grad(lambda x: jnp.sum(jd.pca(x, k).components ** 4)), x))
