"""PCA of tables with holes, and a search over folds and k."""

import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer

import jaxdecomp as jd
from benchmarks.harness import Row, installed, timed
from benchmarks.matrices import Draw

K = 20
SEARCH = """
import sys, time
start = time.perf_counter()
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from jaxdecomp.sklearn import PCA
x = load_digits().data
x[np.random.default_rng(0).random(x.shape) < float(sys.argv[1])] = np.nan
GridSearchCV(PCA(missing="fit"), {"n_components": [5, 10, 20, 30, 40]}, cv=5).fit(x)
print(time.perf_counter() - start)
"""


def _holed_digits(draw: Draw):
    """The table, and the error of a filled one over that of the column means."""
    whole = load_digits().data
    holed = np.where(draw.rng.random(whole.shape) < 0.2, np.nan, whole)
    of_means = np.linalg.norm(np.where(np.isnan(holed), np.nanmean(holed, axis=0), holed) - whole)
    return holed, lambda filled: np.linalg.norm(np.asarray(filled) - whole) / of_means


def _by_statsmodels(holed):
    from statsmodels.multivariate.pca import PCA

    with warnings.catch_warnings(action="ignore"):
        return PCA(holed, K, standardize=False, normalize=False, missing="fill-em")


def digits(draw: Draw) -> Row:
    holed, error = _holed_digits(draw)

    def by_imputer():
        filled = IterativeImputer(random_state=0).fit_transform(holed)
        return PCA(K).fit(filled) and filled

    peers = {"`IterativeImputer`, then PCA": by_imputer}
    if installed("statsmodels"):
        peers["statsmodels, EM fill"] = lambda: _by_statsmodels(holed).projection
    return Row(
        f"`pca`, eager, the digits with a fifth of their cells missing, k={K}",
        lambda: jd.pca(holed, K, missing="fit").impute(holed),
        peers,
        lambda filled: error(filled) / 0.72,
    )


def holes(draw: Draw) -> str:
    holed, error = _holed_digits(draw)
    model = jd.pca(holed, K, missing="fit")
    text = (
        f"**Missing cells.** On those digits, `impute` has {error(model.impute(holed)):.2f} of the "
        "error of the column means."
    )
    if installed("statsmodels"):
        theirs = _by_statsmodels(holed)
        cosines = np.linalg.svdvals(np.asarray(model.components) @ theirs.loadings)
        filled = np.where(np.isnan(holed), theirs.projection, holed)
        text += (
            f" statsmodels has {error(filled):.2f}, and the cosines of the angles between its "
            f"subspace and ours have a median of {np.median(cosines):.3f} and a least of "
            f"{cosines.min():.2f}."
        )
    figures = []
    for rows in (25_000, 100_000):
        x = draw.normal(rows, 10) @ draw.normal(10, 500) + draw.normal(rows, 500)
        x = jnp.asarray(np.where(draw.rng.random(x.shape, np.float32) < 0.2, np.nan, x))
        fit = jax.jit(lambda x: jd.pca(x, 10, missing="fit").components).lower(x).compile()
        memory = fit.memory_analysis().temp_size_in_bytes / x.nbytes
        seconds = timed(lambda fit=fit, x=x: fit(x))[0]
        figures.append(f"{seconds:.1f} s and {memory:.1f} times the table's memory at {rows:,}×500")
    return f"{text} With k=10, a fit takes {', and '.join(figures)}."


def search(draw: Draw) -> str:
    whole, holed = (
        float(
            subprocess.run(
                [sys.executable, "-c", SEARCH, share], capture_output=True, check=True
            ).stdout
        )
        for share in ("0", "0.2")
    )
    return (
        "**A search** over five folds of the digits and five values of k takes the estimator "
        f"{whole:.1f} s in a new process, with its imports, and {holed:.1f} s with a fifth of the "
        "cells missing."
    )


WORKLOADS = {"missing": digits}
STUDIES = {"holes": holes, "search": search}
