"""The host's threads change no result, and leave BLAS as they found it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
from helpers import gaussian
from threadpoolctl import threadpool_info, threadpool_limits

import jaxdecomp as jd
from jaxdecomp._operators.compressed import Compressed
from jaxdecomp._threads import in_parallel, threads_at_hand


def blas_threads():
    return {x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"}


@pytest.fixture(scope="module")
def uneven():
    """One row holds half of the entries, and many hold none."""
    rng, n = np.random.default_rng(0), 300_000
    rows = np.append(np.zeros(n, int), rng.integers(0, 5000, n) * 2)
    columns = np.append(np.arange(n), rng.integers(0, n, n))
    return scipy.sparse.csr_array((rng.random(2 * n), (rows, columns)), (12_000, n))


@pytest.mark.parametrize("width", [1, 4, 7])
def test_a_product_does_not_depend_on_the_threads(uneven, width):
    x, y, found = gaussian((300_000, width), np.float64), gaussian((12_000, width), np.float64), []
    for count in (1, 3):
        with threadpool_limits(count), threads_at_hand():
            a = Compressed(uneven, threaded=True)
            found.append(np.vstack([a.matmul(x), a.rmatmul(y)]))
    np.testing.assert_array_equal(*found)
    np.testing.assert_allclose(found[0], np.vstack([uneven @ x, uneven.T @ y]), atol=1e-10)


def test_blas_gets_its_threads_back_after_an_error():
    with threadpool_limits(2):
        with pytest.raises(ZeroDivisionError), threads_at_hand():
            assert in_parallel(lambda _: blas_threads(), range(4))[0] != {2}
            in_parallel(lambda x: 1 / x, [1, 0, 2])
        assert blas_threads() == {2}


def test_blas_gets_its_threads_back_after_calls_that_overlap():
    table = gaussian((60_000, 10), np.float32)
    with threadpool_limits(2), ThreadPoolExecutor(4) as pool:
        models = list(pool.map(lambda _: jd.pca(table, 2), range(12)))
        assert blas_threads() == {2}
    for model in models:
        np.testing.assert_allclose(model.components, models[0].components, atol=1e-6)
