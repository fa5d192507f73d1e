"""What users stored with earlier releases. Each file was written by the release of its format."""

import pickle
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from helpers import relative_error
from stored_results import X, results

import jaxdecomp as jd

DATA = Path(__file__).parent / "data"
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


@pytest.fixture
def stored():
    return pickle.loads((DATA / "format-1.pickle").read_bytes())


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


@pytest.fixture(scope="module")
def current():
    return results()


def restored(kind, like, folder):
    if kind == "pickle":
        return pickle.loads((DATA / "format-2.pickle").read_bytes())
    if kind == "flax":
        return serialization.from_bytes(like, (DATA / "format-2.flax").read_bytes())
    shutil.unpack_archive(DATA / "format-2.orbax.zip", folder)
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder, like)


@pytest.mark.parametrize("kind", ["pickle", "flax", "orbax"])
def test_format_2_opens_whole(kind, current, tmp_path):
    old = restored(kind, jax.tree.map(jnp.zeros_like, current), tmp_path)
    for name, new in current.items():
        assert jax.tree.structure(old[name]) == jax.tree.structure(new)
    for name in ("eigh", "svd", "full svd", "within"):
        found, expected = (x[name].reconstruct(jnp.sqrt) for x in (old, current))
        assert relative_error(found, expected) < 1e-4 and np.all(old[name].errors > 0)
    for name in ("eig", "lanczos", "logdet"):
        assert relative_error(next(iter(old[name])), next(iter(current[name]))) < 1e-4
    assert relative_error(old["density"].nodes, current["density"].nodes) < 1e-3
    assert relative_error(old["pca"].transform(X), current["pca"].transform(X)) < 1e-4
    assert relative_error(old["moments"].merge(jd.moments(X[8:])).covariance, np.cov(X.T)) < 1e-5
    if kind == "pickle":
        scores = old["estimator"].partial_fit(X[8:]).transform(X)
        assert relative_error(scores, jd.pca(X, 2).transform(X)) < 1e-4
