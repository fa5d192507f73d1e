"""Eigenpairs of arrays. Cases share a shape, so that each method compiles once."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from helpers import (
    assert_eigenpairs,
    gaussian,
    hermitian,
    on_both_backends,
    path_laplacian,
    signed,
    spectrum,
    with_eigenvalues,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

import jaxdecomp as jd
from jaxdecomp._jax.platform import on_cpu

N, K = 100, 14
SPECTRA = {
    "three copies": spectrum([1, 1, 1], N),
    "twelve copies": spectrum([1] * 12, N),
    "copies past the cut": spectrum([2] + [1] * 30, N),
    "tight cluster": spectrum([1.2, 1 + 2e-7, 1 + 1e-7, 1], N, start=0.99),
    "cluster wider than the block": spectrum(1 + 1e-7 * np.arange(9), N, start=0.99),
    "identity": np.ones(N),
    "zero": np.zeros(N),
    "rank two": np.pad([3.0, 1.0], (0, N - 2)),
    "wide range": np.logspace(0, -38, N),
    "negative": -np.linspace(1, 2, N),
}


@on_both_backends
@pytest.mark.parametrize("method", ["lanczos", "dense"])
def test_hard_spectra(dtype, method, subtests):
    for name, values in SPECTRA.items():
        for a in (np.diag(values).astype(dtype), with_eigenvalues(values, dtype)):
            for scale in (1, 1e-25, 1e25):
                with subtests.test(name, scale=scale):
                    assert_eigenpairs(jd.eigh(a * scale, K, method=method), a * scale)


@on_both_backends
@pytest.mark.parametrize("seed", range(20))
def test_no_start_drops_a_copy(seed):
    a = np.diag(SPECTRA["twelve copies"]).astype(np.float32)
    assert_eigenpairs(jd.eigh(a, K, method="lanczos", key=jax.random.key(seed)), a)


@on_both_backends
@given(
    st.lists(st.tuples(st.integers(-50, 50), st.integers(1, 20)), max_size=8), st.integers(0, 99)
)
def test_any_multiplicities(clusters, seed):
    repeated = [value / 10 for value, copies in clusters for _ in range(copies)]
    values = np.concatenate([repeated, gaussian(N, seed=seed)])[:N]
    a = with_eigenvalues(values, np.float32, seed)
    assert_eigenpairs(jd.eigh(a, K, method="lanczos"), a)


@on_both_backends
@pytest.mark.parametrize("method", ["lanczos", "dense"])
@pytest.mark.parametrize("which", ["smallest", "magnitude"])
def test_each_end(which, method):
    alternating = 10 * (-0.9) ** np.arange(1, N + 1)
    paths = scipy.linalg.block_diag(*[path_laplacian(N // 4).toarray()] * 4)
    copies = with_eigenvalues(spectrum([-2] * 9, N))
    for a in (with_eigenvalues(alternating), paths, copies):
        a = a.astype(np.float32)
        assert_eigenpairs(jd.eigh(a, K, which=which, method=method), a, which)


@pytest.mark.parametrize("dtype", ["float64", "complex64"], indirect=True)
def test_matches_jnp_linalg(dtype):
    a = hermitian(gaussian((300, 300), dtype))
    values, vectors = jnp.linalg.eigh(a)
    result = jd.eigh(a, 3)
    assert_eigenpairs(result, a)
    assert result.info.matvecs < 2 * len(a) or not on_cpu()  # wide steps take more
    chex.assert_type([result.eigenvalues, result.eigenvectors], [values.dtype, dtype])
    chex.assert_trees_all_close(result.eigenvectors, signed(vectors[:, :-4:-1]), atol=1e-3)


def test_defaults_converge_where_krylov_cannot(x64):
    a = with_eigenvalues(np.logspace(0, -12, 300))
    assert_eigenpairs(jax.jit(lambda a: jd.eigh(a, 3, which="smallest"))(a), a, "smallest")


@on_both_backends
@pytest.mark.parametrize(("n", "k"), [(1, 1), (3, None), (7, 7), (7, 1)])
def test_edges_of_shape(n, k):
    a = hermitian(gaussian((n, n), np.float32))
    assert_eigenpairs(jd.eigh(a, k, method="lanczos"), a)


@on_both_backends
@pytest.mark.parametrize("n", [N, 600])
def test_nearly_hermitian_stands_for_its_hermitian_part(n):
    a = hermitian(gaussian((n, n), np.float32))
    skew = gaussian((n, n), np.float32, seed=1)
    skew = (skew - skew.T) * np.linalg.norm(a) / np.linalg.norm(skew - skew.T)
    assert_eigenpairs(jd.eigh(a + 0.009 * skew, K, method="lanczos"), a)
    for refused in (a + 0.011 * skew, np.triu(a)):
        with pytest.raises(ValueError, match="not Hermitian"):
            jd.eigh(refused, K, method="lanczos")


@on_both_backends
@pytest.mark.parametrize(("n", "form"), [(201, np.asarray), (601, np.asarray), (601, csr_array)])
def test_one_stored_triangle_is_refused_but_rounding_is_not(n, form):
    lower = (np.diag(np.arange(n) ** 2.0 + 20) - 10 * np.eye(n, k=-3)).astype(np.float32)
    for triangle in (lower, lower.T):
        with pytest.raises(ValueError, match="only one triangle"):
            jd.eigh(form(triangle), 4)
    rough = hermitian(lower) * (1 + 2.0**-8 * np.sign(gaussian((n, n), np.float32)))
    assert_eigenpairs(jd.eigh(form(rough), 4), rough)


def test_signs_ignore_key_and_method():
    a = path_laplacian(N).toarray().astype(np.float32) + np.eye(N, dtype=np.float32)
    a = np.linalg.inv(a) ** 3 + np.linalg.inv(a - 0.99 * np.eye(N, dtype=np.float32))
    expected = jd.eigh(
        a, K, method="dense"
    ).eigenvectors  # mirror symmetry ties the largest entries
    for seed in range(5):
        found = jd.eigh(a, K, method="lanczos", key=jax.random.key(seed)).eigenvectors
        chex.assert_trees_all_close(found, expected, atol=2e-3)


@on_both_backends
class TestWarmStart:
    a = with_eigenvalues(np.arange(1, 401) ** -0.5, np.float32)

    def solve(self, a, **options):
        return jd.eigh(a, 8, method="lanczos", **({"max_iter": 100} | options))

    def test_after_a_small_change_one_cycle_gets_further(self):
        a, change = (hermitian(gaussian((400, 400), np.float32, seed)) for seed in (0, 1))
        moved, start = a + 1e-3 * change, self.solve(a)
        assert_eigenpairs(self.solve(moved, init=start), moved)
        cold, warm = (self.solve(moved, init=x, max_iter=1, strict=False) for x in (None, start))
        assert warm.info.matvecs <= cold.info.matvecs
        assert warm.info.residuals.max() < 0.01 * cold.info.residuals.max()

    @pytest.mark.parametrize("margin", [1.001, 1.05, 10])
    @pytest.mark.parametrize("count", [1, 8])
    def test_overtaken_exact_eigenvectors(self, margin, count):
        values = np.arange(1, 401, dtype=np.float32) ** -0.5
        stale = self.solve(np.diag(values))
        values[-count:] = margin * values[7]
        assert_eigenpairs(self.solve(np.diag(values), init=stale), np.diag(values))

    @pytest.mark.parametrize("fill", [np.nan, 0.0, 1.0, 1e30])
    def test_unusable_vectors(self, fill):
        assert_eigenpairs(self.solve(self.a, init=jnp.full((400, 8), fill)), self.a)

    def test_signs_follow_init(self):
        flipped = self.solve(self.a).eigenvectors * jnp.array([[1.0, -1.0] * 4])
        found = self.solve(self.a, init=flipped).eigenvectors
        chex.assert_trees_all_close(found, flipped, atol=1e-3)
