"""Singular triplets of arrays, on every route."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import plans
import pytest
from helpers import (
    assert_triplets,
    gaussian,
    member,
    on_both_backends,
    signed,
    spectrum,
    with_singular_values,
)
from hypothesis import given
from hypothesis import strategies as st

import jaxdecomp as jd

N, K = 140, 14
SPECTRA = {
    "three copies": spectrum([1, 1, 1], N),
    "twelve copies": spectrum([1] * 12, N),
    "tight cluster": spectrum([1.2, 1 + 2e-7, 1 + 1e-7, 1], N, start=0.99),
    "orthogonal": np.ones(N),
    "zero": np.zeros(N),
    "rank two": np.pad([3.0, 1.0], (0, N - 2)),
    "wide range": 10.0 ** (-5 * np.arange(N) / (K - 1)),
    "one huge value": spectrum([3e3], N),
    "one large value": spectrum([30], N),
    "copies far down": spectrum([1e4] + [1] * 12, N),
}


def check_spectra(shape, dtype, subtests, **options):
    for name, values in SPECTRA.items():
        values = values[: min(shape)]
        diagonal = np.zeros(shape, dtype)
        np.fill_diagonal(diagonal, values)
        for a in (diagonal, with_singular_values(shape, values, dtype)):
            for scale in (1, 1e-25, 1e25):
                with subtests.test(name, scale=scale):
                    assert_triplets(jd.svd(a * scale, K, **options), a * scale)


@on_both_backends
@pytest.mark.parametrize("method", ["lanczos", "dense"])
def test_hard_spectra(dtype, method, subtests):
    check_spectra((N, 170), dtype, subtests, method=method)


def test_a_tie_of_a_tall_matrix_stays_within_its_error_bound(dtype):
    values = np.r_[20, 20, np.arange(62, 0, -1) / 3.5]
    for seed in range(20):
        found = np.asarray(jd.svd(with_singular_values((200, 64), values, dtype, seed)).S)
        assert found[0] - found[1] <= 3 * np.finfo(dtype).eps * 20


def test_refinement_settles_among_copies_that_are_still_coming_in(x64):
    for seed in (0, 5, 9, 10, 14, 42):
        a = with_singular_values((N, 170), SPECTRA["copies far down"], np.complex128, seed)
        assert_triplets(jd.svd(a, K, method="lanczos", max_iter=30), a)


@on_both_backends
@pytest.mark.parametrize("shape", [(4200, N), (60, 4200)])
def test_hard_spectra_through_the_gram_matrix(shape, subtests):
    check_spectra(shape, np.dtype(np.float32), subtests, method=plans.GRAM_OR_DENSE)


@on_both_backends
def test_hard_spectra_with_a_dense_fallback(subtests):
    check_spectra((N, 170), np.dtype(np.float32), subtests, method=plans.FORMED_OR_DENSE)


@on_both_backends
@given(st.floats(0, 3), st.integers(0, 99))
def test_any_decay(exponent, seed):
    a = with_singular_values((N, 170), np.arange(1, N + 1) ** -exponent, np.float32, seed)
    for method in ("lanczos", "randomized"):
        assert_triplets(jd.svd(a, K, method=method, key=jax.random.key(seed)), a)


@pytest.mark.parametrize(
    ("dtype", "shape"), [("float32", (600, 520)), ("complex64", (90, 400))], indirect=["dtype"]
)
def test_flat_spectrum_matches_jnp_linalg(dtype, shape):
    a = gaussian(shape, dtype)
    result = jd.svd(a, 5)
    assert_triplets(result, a)
    expected = signed(jnp.linalg.svd(a, full_matrices=False).Vh[:5].T)
    chex.assert_trees_all_close(result.Vh.T, expected, atol=2e-3)


@pytest.mark.parametrize("method", ["lanczos", "randomized"])
def test_a_named_method_really_runs(method):
    a = gaussian((N, 170), np.float32)
    assert not jd.svd(a, K, method=method, max_iter=1, strict=False).info.converged


@on_both_backends
@pytest.mark.parametrize(
    ("shape", "k"), [((1, 1), 1), ((1, 300), 1), ((300, 1), None), ((5, 3), 3)]
)
def test_edges_of_shape(shape, k):
    a = gaussian(shape, np.float32)
    assert_triplets(jd.svd(a, k, method="lanczos"), a)


@pytest.mark.parametrize("kind", [np.int64, np.uint8, bool, np.float16, jnp.bfloat16])
def test_narrow_types_are_computed_in_float32(kind):
    a = (np.abs(gaussian((5, 3))) * 50 - 20).clip(0).astype(kind)
    for given_as in (a, jnp.asarray(a)):
        result = jd.svd(given_as, 3)
        chex.assert_type(list(result), [jnp.float32] * 3)
        assert_triplets(result, a.astype(np.float64))


def test_large_integers_do_not_wrap():
    assert jd.svd(np.array([[3 * 10**12]])).S[0] == pytest.approx(3e12)


@on_both_backends
def test_warm_start_of_a_wide_matrix():
    values = np.arange(1, N + 1) ** -0.5
    a = with_singular_values((N, 170), values, np.float32)
    cold = jd.svd(a, K, method="lanczos")
    warm = jd.svd(a, K, method="lanczos", max_iter=99, init=-cold.Vh)
    chex.assert_trees_all_close((warm.U, warm.Vh), (-cold.U, -cold.Vh), atol=1e-3)
    values[-1] = 1.01 * values[K - 1]
    overtaken = with_singular_values((N, 170), values, np.float32)
    assert_triplets(jd.svd(overtaken, K, method="lanczos", max_iter=99, init=cold), overtaken)


def test_randomized_svd_runs_to_tolerance_with_any_oversampling():
    a = with_singular_values((N, 170), SPECTRA["twelve copies"], np.float32)
    assert_triplets(jd.randomized_svd(a, K, oversample=0), a)


@on_both_backends
def test_fixed_sketch_reports_its_true_residuals():
    a = gaussian((170, N), np.float32)
    few, more = (jd.randomized_svd(a, 4, n_iter=q) for q in (0, 6))
    assert not few.info.converged and few.info.status == jd.Status.NOT_CONVERGED
    assert np.all(few.S < more.S) and np.all(np.linalg.svdvals(a)[:4] > more.S)
    true = np.linalg.norm(a @ more.Vh.T - more.U * more.S[None], axis=0)
    np.testing.assert_allclose(more.info.residuals, true, rtol=1e-3)
    assert more.info.matvecs - few.info.matvecs == 2 * 6 * 14
    low_rank = with_singular_values(a.shape, [3.0, 1.0], np.float32)
    assert_triplets(jd.randomized_svd(low_rank, 4, n_iter=0), low_rank)


def test_a_wide_gram_matrix_in_panels():
    a = gaussian((4200, 400), np.float32)
    assert_triplets(jax.jit(lambda a: jd.svd(a, 3, method=plans.GRAM_ALONE))(a), a)


def test_iterative_solvers_do_not_copy_the_matrix():
    a = jax.ShapeDtypeStruct((4096, 3000), jnp.float32)
    memory = jax.jit(lambda a: jd.svd(a, 8)).lower(a).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * a.size / 4


def test_hard_spectra_in_a_batch_of_small_gram_matrices():
    a = np.stack([with_singular_values((300, N), s, np.float32) for s in SPECTRA.values()])
    result = jax.jit(lambda a: jd.svd(a, 8))(a)
    for i in range(len(a)):
        assert_triplets(member(result, i), a[i])


@on_both_backends
def test_a_tall_complex_matrix_with_one_dominant_value(x64):
    values = np.append(100, np.random.default_rng(0).random(99))
    a = with_singular_values((300, 100), values, np.complex128)
    assert_triplets(jd.svd(a), a)
