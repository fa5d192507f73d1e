"""Many rows of repeated values in float32, where rounding errors all have one sign."""

import numpy as np
import pytest
import scipy.sparse.csgraph
from helpers import assert_triplets, gaussian, on_both_backends

import jaxdecomp as jd

N = 100_000
PRESENT = np.random.default_rng(0).random((N, 3)) < [0.9, 0.5, 0.3]


@on_both_backends
@pytest.mark.parametrize("method", ["auto", "dense"])
def test_svd_of_a_few_long_columns(method):
    for a in (PRESENT, PRESENT[:, [0, 1, 1]], np.full((N, 3), 0.1)):
        a = a.astype(np.float32)
        assert_triplets(jd.svd(a, method=method), a)
        assert_triplets(jd.svd(a.T, method=method), a.T)


@on_both_backends
def test_pca_with_one_outlier():
    x = gaussian((N, 3), np.float32)
    x[5, 2] = 1e4
    expected = np.linalg.eigvalsh(np.cov(x.T))[::-1]
    np.testing.assert_allclose(jd.pca(x).explained_variance, expected, rtol=1e-5)


@on_both_backends
def test_sparse_statistics_of_a_nearly_full_column():
    x = (PRESENT * [0.1, 0.7, 1.3]).astype(np.float32)
    x[:, 2] = 1e4 + gaussian(N)
    x[5, 2] = 0
    weights = np.where(PRESENT[:, 2], 0.1, 0.3)
    model = jd.pca(scipy.sparse.csr_array(x), 1, weights=weights, standardize=True)
    np.testing.assert_allclose(model.mean, np.average(x, 0, weights), rtol=1e-5)
    deviations = np.sqrt(np.diag(np.cov(x.T, aweights=weights)))
    np.testing.assert_allclose(model.scale, deviations, rtol=1e-5)


@on_both_backends
@pytest.mark.parametrize("n", [1100, 20_000])
def test_the_hub_of_a_star(n):
    edges = scipy.sparse.coo_array(
        (np.ones(n - 1, "f"), (np.arange(1, n), np.zeros(n - 1, int))), shape=(n, n)
    )
    laplacian = scipy.sparse.csgraph.laplacian(edges + edges.T)
    np.testing.assert_allclose(jd.eigh(laplacian, 1).eigenvalues, n, rtol=1e-5)
    np.testing.assert_allclose(jd.svd(laplacian, 1).S, n, rtol=1e-5)


@pytest.mark.parametrize(("n", "k"), [(5000, 2), (200_000, 1)])
def test_a_star(n, k):
    """No scaling evens out its rows, and a first short run can miss both of its ends."""
    spokes = scipy.sparse.coo_array(
        (np.ones(n - 1, "f"), (np.zeros(n - 1, int), np.arange(1, n))), (n, n)
    )
    result = jd.eigh(spokes + spokes.T, k)
    np.testing.assert_allclose(result.eigenvalues, [(n - 1) ** 0.5, 0][:k], rtol=1e-6, atol=1e-5)
    assert result.errors.max() < 0.1


@on_both_backends
def test_errors_cover_a_matrix_of_ones():
    result = jd.eigh(np.ones((600, 600), np.float32), 1)
    assert abs(result.eigenvalues[0] - 600) <= result.errors[0] < 0.01
