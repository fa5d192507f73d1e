"""What users pickled with earlier releases. Each file was written by the release of its format."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import relative_error

import jaxdecomp as jd

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


@pytest.fixture
def stored():
    return pickle.loads((Path(__file__).parent / "data" / "format-1.pickle").read_bytes())


def test_results_reconstruct_and_serve_as_starts(stored):
    x = stored["x"]
    for name, solve, a, k in [
        ("svd", jd.svd, x, 2),
        ("full svd", jd.svd, x, 4),
        ("eigh", jd.eigh, x.T @ x, 2),
    ]:
        old, new = stored[name], solve(a, k, init=stored[name])
        assert jax.tree.structure(old) == jax.tree.structure(new)
        assert relative_error(old.reconstruct(jnp.sqrt), new.reconstruct(jnp.sqrt)) < 1e-4
        assert all(relative_error(*pair) < 1e-4 for pair in zip(old, new, strict=True))
    assert stored["status"] is jd.Status.NOT_FINITE
    assert stored["density"].smooth(np.zeros(3)).shape == (3,)
    assert stored["lanczos"].basis.shape == (4, 3)


def test_pca_and_moments_go_on(stored):
    x, old = stored["x"], stored["pca"]
    new = jd.pca(x, 2, whiten=True, init=old)
    assert jax.tree.structure(old) == jax.tree.structure(new)
    assert relative_error(old.transform(x), new.transform(x)) < 1e-5
    assert relative_error(old.score_samples(x), new.score_samples(x)) < 1e-4
    merged = stored["moments"].merge(jd.moments(x[8:]))
    assert relative_error(merged.covariance, np.cov(x.T)) < 1e-5


def test_the_estimator_goes_on(stored):
    x, estimator = stored["x"], stored["estimator"]
    assert relative_error(estimator.transform(x), stored["scores"]) < 1e-5
    whole = jd.pca(x, 2, whiten=True, standardize=True)
    assert estimator.get_params()["svd_solver"] == "auto" and np.isfinite(estimator.score(x))
    assert relative_error(estimator.partial_fit(x[8:]).transform(x), whole.transform(x)) < 1e-4
