"""PCA of dense, sparse and streamed data."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import gaussian, member, on_both_backends, relative_error, with_singular_values
from jax.experimental.sparse import BCOO
from sklearn import datasets, decomposition

import jaxdecomp as jd

N, D, K = 200, 8, 6
X = (gaussian((N, D)) * np.arange(D, 0, -1) / 2).astype(np.float32)


def streamed(x):
    return functools.reduce(jd.Moments.merge, map(jd.moments, np.split(x, 4)))


FORMS = {"dense": lambda x: x, "sparse": scipy.sparse.csr_array, "streamed": streamed}
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def variances(x, **options):
    return np.linalg.eigvalsh(np.cov(np.asarray(x, np.float64).T, **options))[::-1][:K]


@pytest.mark.parametrize("load", [datasets.load_digits, datasets.load_wine])
def test_matches_scikit_learn(load):
    x = load().data
    reference = decomposition.PCA(10, svd_solver="full").fit(x)
    for offset in (0, 1e4) if load is datasets.load_digits else (0,):
        data = (x + offset).astype(np.float32)
        model = jd.pca(data, 10)
        for name in ("explained_variance", "explained_variance_ratio", "singular_values"):
            np.testing.assert_allclose(getattr(model, name), getattr(reference, f"{name}_"), 1e-4)
        np.testing.assert_allclose(model.components, reference.components_, atol=1e-3)
        assert relative_error(model.transform(data), reference.transform(x)) < 1e-4


@on_both_backends
@every_form
def test_large_mean_and_extreme_scale(form):
    shifted = X + np.float32(1e4)
    np.testing.assert_allclose(
        jd.pca(form(shifted), K).explained_variance, variances(shifted), 1e-5
    )
    plain = jd.pca(form(X), K)
    for scale in (1e-25, 1e25):
        model = jd.pca(form(X * np.float32(scale)), K)
        np.testing.assert_allclose(model.singular_values / scale, plain.singular_values, 1e-5)
        np.testing.assert_allclose(
            model.explained_variance_ratio, plain.explained_variance_ratio, 1e-5
        )


@every_form
def test_timestamps_are_shifted_before_narrowing(form):
    counts = np.round(10 * X).astype(np.int64)
    expected = jd.pca(counts.astype(np.float32), K).transform(counts.astype(np.float32))
    for stamps in (counts + 1_700_000_001, counts + 1_700_000_001.5):
        model = jd.pca(form(stamps), K)
        np.testing.assert_allclose(model.explained_variance, variances(counts), 1e-5)
        assert relative_error(model.transform(stamps), expected) < 1e-4


def test_int32_on_the_device_keeps_its_digits():
    counts = np.round(10 * X).astype(np.int32)
    model = jd.pca(jnp.asarray(counts + 1_700_000_001), K)
    np.testing.assert_allclose(model.explained_variance, variances(counts), 1e-5)


@on_both_backends
@every_form
def test_constant_columns(form):
    x = X.copy()
    x[:, 3:] = 123456.789
    model = jd.pca(form(x), K)
    np.testing.assert_allclose(model.explained_variance, variances(x), rtol=1e-5, atol=1e-10)
    standardized = jd.pca(form(x), K, standardize=True)
    expected = np.pad(np.linalg.eigvalsh(np.corrcoef(X[:, :3].T))[::-1], (0, 3))
    np.testing.assert_allclose(standardized.explained_variance, expected, atol=1e-5)
    np.testing.assert_allclose(standardized.scale, [*X[:, :3].std(0, ddof=1), *[1] * 5], 1e-5)
    for options in ({}, {"standardize": True}):
        constant = jd.pca(form(np.full_like(X, 0.1)), K, **options)
        assert not constant.explained_variance.any() and not constant.explained_variance_ratio.any()


@on_both_backends
@every_form
def test_whitening_gives_null_directions_zero_scores(form):
    for offset in (0, 1e3):
        x = (with_singular_values((N, D), [30.0, 20.0, 10.0]) + offset).astype(np.float32)
        model = jd.pca(form(x), K, whiten=True)
        scores = np.asarray(model.transform(x + 1e-6 * gaussian(x.shape, np.float32)))
        np.testing.assert_allclose(np.cov(scores[:, :3].T), np.eye(3), atol=1e-4)
        assert not scores[:, 3:].any()
        np.testing.assert_allclose(model.inverse_transform(scores), x, atol=1e-3)


@every_form
def test_without_centring(form):
    model = jd.pca(form(X + 1), K, center=False)
    np.testing.assert_allclose(model.singular_values, np.linalg.svdvals(X + 1)[:K], 1e-5)
    assert not model.mean.any()


def test_tied_loadings_keep_one_sign():
    rng = np.random.default_rng(0)
    x = X[:, :2] @ np.array([[1, -1], [0, 1]], np.float32)
    fits = jd.pca(np.stack([rng.permutation(x) for _ in range(100)]), standardize=True)
    assert np.all(fits.components[:, :, 0] > 0)


def test_weights_masks_and_padding():
    weights = np.random.default_rng(0).random(N).astype(np.float32)
    mask, padded = np.arange(N) >= 50, X.copy()
    padded[:50] = np.array([np.nan, np.inf, 1e30, 0] * 2)
    batch = np.stack([X, X, padded, padded, padded])
    all_weights = np.stack([weights, 1e-20 * weights, mask, 0 * mask, np.eye(N)[-1]])

    def loss(batch):
        models = jd.pca(batch, K, weights=all_weights)
        return models.explained_variance.sum() + models.components.sum(), models

    gradient, models = jax.jit(jax.grad(loss, has_aux=True))(batch)
    expected = [variances(X, aweights=weights)] * 2 + [variances(X[50:])] + [np.zeros(K)] * 2
    # Exact zeros rise a little while they are differentiated.
    np.testing.assert_allclose(models.explained_variance, expected, 1e-5, atol=1e-36)
    chex.assert_tree_all_finite((gradient, models))
    assert not gradient[2, :50].any()
    chex.assert_trees_all_close(models.singular_values[2], np.sqrt(149 * expected[2]), rtol=1e-5)
    assert models.transform(batch).shape == (5, N, K) == models.transform(X).shape
    error = member(models, 2).reconstruction_error(padded, weights=mask)
    assert error == pytest.approx(float(member(models, 2).reconstruction_error(X[50:])), rel=1e-5)
    sparse = jd.pca(scipy.sparse.csr_array(padded), K, weights=mask)
    np.testing.assert_allclose(sparse.explained_variance, expected[2], 1e-5)


@pytest.mark.parametrize("shape", [(N, D), (D, N)])
def test_reconstruction_error_is_the_sum_of_dropped_eigenvalues(shape):
    x = gaussian(shape, np.complex64)
    centred = x - x.mean(axis=0)
    dropped = np.linalg.eigvalsh(centred.conj().T @ centred)[:-3].sum()
    model = jd.pca(x, 3)
    for rows in (x, scipy.sparse.csr_array(x)):
        assert model.reconstruction_error(rows) == pytest.approx(dropped, rel=1e-4)
    returned = model.inverse_transform(model.transform(x))
    assert np.linalg.norm(returned - x) ** 2 == pytest.approx(dropped, rel=1e-4)


@on_both_backends
def test_large_sparse_data_with_duplicates_is_centred_implicitly():
    rng = np.random.default_rng(0)
    indices = (rng.random((6000, 2)) ** [1, 3] * [500, 300]).astype(np.int32)
    x = BCOO((rng.random(6000, np.float32), indices), shape=(500, 300))
    dense = np.asarray(x.todense())
    model, reference = jd.pca(x, K), decomposition.PCA(K, svd_solver="full").fit(dense)
    np.testing.assert_allclose(
        model.explained_variance_ratio, reference.explained_variance_ratio_, 1e-4
    )
    assert relative_error(model.transform(x), reference.transform(dense)) < 1e-3
    np.testing.assert_allclose(jd.moments(x).covariance, np.cov(dense.T), atol=1e-5)


def test_operator_input():
    model = jd.pca(jd.operator(lambda v: (X + 3) @ v, D), K, standardize=True)
    np.testing.assert_allclose(model.explained_variance, variances(X / X.std(0, ddof=1)), 1e-4)


def test_share_of_variance():
    for share in (0.3, 0.95):
        expected = decomposition.PCA(share).fit(X).n_components_
        assert jd.pca(X, share).components.shape == (expected, D)
    with pytest.raises(TypeError, match="shape depend on the data"):
        jax.eval_shape(lambda x: jd.pca(x, 0.9), X)


def test_moments_merge_in_any_order_and_inside_scan():
    x = X + np.float32(1e4)
    weights = np.random.default_rng(0).random(N).astype(np.float32) * (np.arange(N) >= 10)

    @jax.jit
    def accumulate(x, weights):
        def step(total, batch):
            return total.merge(jd.moments(batch[0], weights=batch[1])), None

        batches = x.reshape(-1, 2, D), weights.reshape(-1, 2)
        return jax.lax.scan(step, jd.moments(x[:0]), batches)[0]

    for order in (np.arange(N), np.argsort(x[:, 0])):
        total = accumulate(x[order], weights[order])
        assert relative_error(total.covariance, np.cov(x.T, aweights=weights)) < 1e-5
        np.testing.assert_allclose(total.mean, np.average(x.astype(float), 0, weights), 1e-7)
    model, expected = jd.pca(total, K), jd.pca(x, K, weights=weights)
    chex.assert_trees_all_close(model.components, expected.components, atol=1e-4)
    chex.assert_trees_all_close(model.singular_values, expected.singular_values, rtol=1e-5)


def test_signs_are_stable_through_scan():
    x = gaussian((100, N, D), np.float32) * np.arange(D, 0, -1, dtype=np.float32) ** 2
    x = x @ scipy.linalg.hadamard(D).astype(np.float32)  # all loadings tie in size

    def step(previous, batch):
        model = jd.pca(batch, 2, init=previous)
        return model, jnp.sum(previous.components * model.components, axis=1)

    assert jax.lax.scan(step, jd.pca(x[0], 2), x)[1].min() > 0.5


def test_data_frames():
    frame = pd.DataFrame(X.astype(np.float64)).assign(flag=X[:, 0] > 0)
    np.testing.assert_allclose(jd.pca(frame, K).explained_variance, variances(frame), 1e-5)
    with pytest.raises(TypeError, match="species"):
        jd.pca(frame.assign(species="setosa"))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: jd.pca(X[:1]), "two rows"),
        (lambda: jd.pca(X, 1.5), "share"),
        (lambda: jd.pca(X, K, weights=np.ones(3)), "one per row"),
        (lambda: jd.pca(X, K, weights=-np.ones(N)), "negative"),
        (lambda: jd.pca(X, K).transform(X[:, :3]), "8 features"),
        (lambda: jd.pca(X, K).inverse_transform(X), "6 scores"),
        (lambda: jd.pca(jd.moments(X), weights=np.ones(N)), "moments"),
        (lambda: jd.moments(X * np.nan), "NaN"),
        (lambda: jd.moments(X).merge(jd.moments(X[:, :2])), "cannot merge"),
    ],
)
def test_misuse(call, words):
    with pytest.raises(ValueError, match=words):
        call()


@on_both_backends
def test_a_constant_column_beside_an_outlier():
    for seed in range(12):
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((300, 3)) * 10 ** rng.uniform(-3, 3, 3) + 1e4
        x[0] *= 1e4
        x[:, 0] = 0.1
        x = x.astype(np.float32)
        expected = np.linalg.eigvalsh(np.cov(x.T))[-1]
        np.testing.assert_allclose(jd.pca(x, 1).explained_variance, expected, rtol=1e-5)


@pytest.mark.parametrize("faint", [1e-1, 1e-6, 1e-8, 1e-22])
def test_a_row_with_nearly_all_the_weight(faint, backend):
    """Two rows have the covariance (x − y)ᴴ (x − y) / 2, whatever their weights."""
    x = np.float32([[1, 3], [2, 1]])
    for weights in np.float32([[1, faint], [faint, 1]]):
        first, second = (jd.moments(x[[i]], weights=weights[[i]]) for i in range(2))
        models = [jd.pca(rows, 1, weights=weights) for rows in (x, scipy.sparse.csr_array(x))]
        for model in (*models, jd.pca(first.merge(second), 1)):
            assert model.explained_variance[0] == pytest.approx(2.5, rel=1e-5)


def test_a_column_that_varies_only_in_a_faint_row(backend):
    x = np.float32([[1, 0], [0, 1], [0, 2], [0, 4]])
    model = jd.pca(x, 1, weights=np.float32([1e-25, 1, 1, 1]))
    assert model.explained_variance[0] == pytest.approx(7 / 3, rel=1e-5)


def test_the_gradient_in_softmax_weights_with_one_far_ahead():
    def variance(logits):
        return jd.pca(X[:20], 2, weights=jax.nn.softmax(logits)).explained_variance.sum()

    gradient = jax.jit(jax.grad(variance))
    near, far = (gradient(lead * np.eye(20, dtype=np.float32)[0]) for lead in (20, 70))
    assert relative_error(far, near) < 1e-3
