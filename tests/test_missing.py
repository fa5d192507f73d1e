"""PCA of tables with holes, and the likelihood of a row."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
import scipy.stats
from helpers import central_difference, gaussian, member, pairing, relative_error
from sklearn import datasets, decomposition

import jaxdecomp as jd


def table(n=60, d=6, dtype=float, seed=0):
    signal = gaussian((n, 2), dtype, seed) @ gaussian((2, d), dtype, seed + 1)
    return 2 * signal + 0.5 * gaussian((n, d), dtype, seed + 2) + 3


def punched(x, share=0.2, seed=0):
    return np.where(np.random.default_rng(seed).random(x.shape) < share, np.nan, x)


def covariance(model):
    axes, noise = np.asarray(model.components), float(model.noise_variance)
    along = axes.conj().T * (np.asarray(model.explained_variance) - noise)
    return (along @ axes + noise * np.eye(axes.shape[1])) * np.outer(model.scale, model.scale)


def log_densities(x, mean, c):
    seen = ~np.isnan(x)
    return np.array(
        [
            scipy.stats.multivariate_normal.logpdf(r[s], mean[s], c[s][:, s])
            for r, s in zip(x, seen, strict=True)
        ]
    )


def test_it_is_the_most_likely_model_of_weighted_rows(x64):
    x, weights = punched(table(40, 4)), np.linspace(0.5, 2, 40)
    x = x[~np.isnan(x).all(axis=1)]
    model = jd.pca(x, 1, weights=weights, missing="fit")

    def gaussian_of(p):
        return p[:4], np.outer(p[4:8], p[4:8]) + p[8] ** 2 * np.eye(4)

    best = scipy.optimize.minimize(
        lambda p: -weights @ log_densities(x, *gaussian_of(p)), np.r_[np.nanmean(x, 0), np.ones(5)]
    )
    mean, expected = gaussian_of(best.x)
    assert relative_error(model.mean, mean) < 1e-4
    assert (
        relative_error(covariance(model) * (1 - weights @ weights / weights.sum() ** 2), expected)
        < 1e-4
    )


@pytest.mark.parametrize("k", [2, 6])
def test_rows_with_holes_follow_the_conditional_gaussian(k, x64):
    x = punched(table() * np.arange(1, 7))
    model = jd.pca(x, k, missing="fit", standardize=True)
    mean, c, filled = np.asarray(model.mean), covariance(model), x.copy()
    for row, seen in zip(filled, ~np.isnan(x), strict=True):
        row[~seen] = mean[~seen] + c[~seen][:, seen] @ np.linalg.solve(
            c[seen][:, seen], (row - mean)[seen]
        )
    np.testing.assert_allclose(model.scale, np.nanstd(x, axis=0, ddof=1))
    np.testing.assert_allclose(model.impute(x), filled)
    np.testing.assert_allclose(model.transform(x), model.transform(filled), atol=1e-10)
    np.testing.assert_allclose(model.score_samples(x), log_densities(x, mean, c))
    np.testing.assert_allclose(model.score_samples(filled), log_densities(filled, mean, c))
    np.testing.assert_allclose(model.impute(np.full(6, np.nan)), mean)


def test_with_nothing_missing_it_is_the_ordinary_fit(dtype):
    x, weights = table(dtype=dtype), np.linspace(1, 2, 60)
    options = {"weights": weights, "standardize": True, "whiten": True}
    ordinary = jd.pca(x, 3, **options)
    # Rows that are empty, or have no weight, do not count.
    options["weights"] = np.append(weights, [1, 0])
    padded = np.vstack([x, np.full(6, np.nan), [np.inf, np.nan, 0, 1e30, 0, 0]]).astype(dtype)
    model = jax.jit(lambda x: jd.pca(x, 3, missing="fit", **options))(padded)
    tol = 1e-4 if dtype == np.float32 else 1e-8
    for name in (
        "components",
        "explained_variance_ratio",
        "singular_values",
        "mean",
        "scale",
        "noise_variance",
    ):
        assert relative_error(getattr(model, name), getattr(ordinary, name)) < tol, name
    assert relative_error(model.transform(x), ordinary.transform(x)) < tol


def test_hard_tables_in_one_batch():
    x, units = table(200, 12), np.where(np.arange(12) == 3, 1e4, 1)
    exact = gaussian((200, 2)) @ gaussian((2, 12), seed=1)
    constant = np.where(np.arange(12) == 0, 7.0, x)
    tables = np.stack([x, x + 1e9, x * 1e-15, x * 1e15, x * units, exact, constant, 0 * x])
    holes = np.isnan(punched(x))
    model = jd.pca(np.where(holes, np.nan, tables), 4, missing="fit")
    variances = np.asarray(model.explained_variance, float)
    for index, factor in [(1, 1), (2, 1e-30), (3, 1e30)]:
        np.testing.assert_allclose(variances[index], factor * variances[0], rtol=1e-3)
    with jax.enable_x64():
        graded = jd.pca(np.where(holes, np.nan, x * units), 4, missing="fit").explained_variance
    np.testing.assert_allclose(variances[4], graded, rtol=1e-3)
    assert relative_error(member(model, 5).impute(np.where(holes, np.nan, exact)), exact) < 1e-5
    assert np.abs(model.components[6, :, 0]).max() < 1e-5 and not variances[7].any()


@pytest.mark.slow
def test_columns_in_raw_units_neither_trap_the_fit_nor_drown_its_noise():
    cells = datasets.load_breast_cancer().data.astype(np.float32)
    x = punched(cells).astype(np.float32)
    whole, model = jd.pca(cells, 5), jd.pca(x, 5, missing="fit")
    assert model.score_samples(x).sum() > whole.score_samples(x).sum()

    even = (cells - cells.mean(axis=0)) / cells.std(axis=0)
    stamps = [punched(np.c_[gaussian(len(x)) * unit, even[:, 1:]]) for unit in (1e3, 1e8)]
    modest, huge = (jd.pca(x, 5, missing="fit").noise_variance for x in stamps)
    assert huge == pytest.approx(float(modest), rel=1e-2) and huge.dtype == np.float32


def test_sparse_rows_in_raw_units_score_as_dense_ones():
    x = datasets.load_breast_cancer().data.astype(np.float32)
    model = jd.pca(x, 10)
    np.testing.assert_allclose(
        model.score_samples(scipy.sparse.csr_array(x)), model.score_samples(x), atol=0.1
    )


@pytest.mark.slow
def test_imputing_has_a_second_derivative_at_tied_variances(x64):
    x = gaussian((40, 5))
    x = np.linalg.qr(x - x.mean(axis=0))[0] * np.array([3, 3, 1, 0.5, 0.2])
    change, rows = gaussian(x.shape, seed=1), punched(gaussian((9, 5), seed=2))

    def loss(t):
        model = jd.pca(x + t * change, 2)
        return jnp.sum(jnp.sin(model.impute(rows))) + jnp.sum(model.score_samples(x))

    expected = central_difference(jax.jit(jax.grad(loss)), 0.0, 1)
    assert jax.jit(jax.hessian(loss))(0.0) == pytest.approx(float(expected), rel=1e-5)


def test_a_fifth_of_the_digits():
    x = datasets.load_digits().data
    holed = punched(x)
    filled = jd.pca(holed, 20, missing="fit").impute(holed)
    means = np.where(np.isnan(holed), np.nanmean(holed, axis=0), holed)
    assert np.linalg.norm(filled - x) < 0.72 * np.linalg.norm(means - x)


@pytest.mark.parametrize("kind", [float, pytest.param(complex, marks=pytest.mark.slow)])
def test_implicit_derivatives(kind, x64):
    x, change = punched(table(dtype=kind)), gaussian((60, 6), kind, 5)

    def loss(x, weights):
        model = jd.pca(x, 2, weights=weights, missing="fit", standardize=True, tol=1e-13)
        total = jnp.sum(jnp.sin(model.impute(x)).real) + model.score_samples(x)[0]
        return total + jnp.sum(jnp.abs(model.components) ** 3)

    both, weights, shift = (
        jax.jit(jax.value_and_grad(loss, (0, 1))),
        np.linspace(1, 2, 60),
        gaussian(60, seed=6),
    )
    gradient = both(x, weights)[1]
    slope = central_difference(lambda t: float(both(x + t * change, weights + t * shift)[0]), 0, 1)
    assert pairing(gradient[0], change) + pairing(gradient[1], shift) == pytest.approx(
        slope, rel=1e-6
    )


@pytest.mark.slow
def test_forward_and_second_derivatives(x64):
    x, change = punched(table()), gaussian((60, 6), seed=5)
    noise = jax.jit(lambda t: jd.pca(x + t * change, 2, missing="fit", tol=1e-13).noise_variance)
    slope = jax.jit(jax.jacfwd(noise))
    assert slope(0.0) == pytest.approx(float(central_difference(noise, 0.0, 1)), rel=1e-6)
    assert jax.jit(jax.hessian(noise))(0.0) == pytest.approx(
        float(central_difference(slope, 0.0, 1)), rel=1e-5
    )


def test_every_kind_of_hole_is_fitted_or_named():
    x = np.round(10 * table())
    x[3, 1] = x[7, 4] = np.nan
    frame, expected = pd.DataFrame(x, columns=list("abcdef")), jd.pca(x, 2, missing="fit")
    masked = np.ma.array(np.nan_to_num(x, nan=-9999).astype(int), mask=np.isnan(x))
    nullable = frame.astype("Int64")
    for holed in (masked, frame, nullable, nullable.astype(object), np.where(np.isnan(x), None, x)):
        model = jd.pca(holed, 2, missing="fit")
        np.testing.assert_allclose(model.impute(holed), expected.impute(x), rtol=1e-5)
        named = r"\['b', 'e'\]" if hasattr(holed, "columns") else r"\[1, 4\]"
        with pytest.raises(ValueError, match=f'{named}.*missing="fit"'):
            jd.pca(holed, 2)
    with pytest.raises(TypeError, match=r"\['city'\]"):
        jd.pca(nullable.astype(object).assign(city="Oslo"), 2, missing="fit")
    with pytest.raises(ValueError, match=r"\['f'\] have no cell"):
        jd.pca(frame.assign(f=np.nan), 2, missing="fit")
    with pytest.raises(ValueError, match="NaN or Inf"):
        jd.pca(frame.assign(f=np.inf), 2, missing="fit")
    with pytest.raises(jd.ConvergenceError, match="Lower k"):
        jd.pca(x, 2, missing="fit", max_iter=1)
    for call in (
        lambda: jd.pca(x, 0.9, missing="fit"),
        lambda: jd.pca(scipy.sparse.eye(5), 2, missing="fit"),
    ):
        with pytest.raises(ValueError, match="integer k|a dense"):
            call()


def test_noise_and_scores_match_scikit_learn():
    x = table(200, 30)
    theirs = decomposition.PCA(3).fit(x)
    for form in (x, jnp.asarray(x), scipy.sparse.csr_array(x), jd.moments(x)):
        model = jd.pca(form, 3)
        assert model.noise_variance == pytest.approx(theirs.noise_variance_, rel=1e-4)
    for rows in (x, scipy.sparse.csr_array(x)):
        np.testing.assert_allclose(model.score_samples(rows), theirs.score_samples(x), rtol=1e-4)
    assert repr(model).splitlines()[2].split()[::2] == [
        "1",
        f"{theirs.explained_variance_ratio_[0]:.1%}",
    ]
    assert len(repr(jd.pca(x)).splitlines()) == 12


def test_a_faint_noise_is_not_lost_beside_the_signal():
    signal, noise = gaussian((200, 2)) @ gaussian((2, 30), seed=1), gaussian((200, 30), seed=2)
    graded = (signal + noise) * np.where(np.arange(30) == 0, 1e5, 1)
    for x, hold in [
        (signal + 1e-4 * noise, jnp.asarray),
        (graded, jnp.asarray),
        (graded, jd.moments),
    ]:
        expected = np.linalg.svdvals(x - x.mean(axis=0))[3:] ** 2 / 199
        assert jd.pca(hold(x), 3).noise_variance == pytest.approx(expected.mean(), rel=1e-3)


def test_uneven_columns_few_cells_and_sentinels(backend):
    signal, noise = gaussian((170, 3)) @ gaussian((3, 10), seed=1), gaussian((170, 10), seed=2)
    usual = signal + 0.3 * noise
    cases = [
        (usual * np.r_[1e6, np.ones(9)], 0.1, 4, 0.3),
        (signal + 1e-3 * noise, 0.65, 3, 1e-3),
        *((np.vstack([usual[1:], np.full(10, flag)]), 0.1, 4, 0.3) for flag in (-9999, 99999)),
    ]
    for x, share, k, deviation in cases:
        model = jd.pca(punched(x, share, 1).astype(np.float32), k, missing="fit")
        assert model.noise_variance**0.5 == pytest.approx(deviation, rel=0.3)


@pytest.mark.parametrize("seed", range(4))
def test_the_size_of_a_marker_does_not_change_the_rest(seed):
    x = gaussian((170, 3), seed=seed) @ gaussian((3, 10), seed=1) + 0.3 * gaussian(
        (170, 10), seed=9
    )

    def fit(marker):
        marked = np.vstack([x[1:], np.full(10, marker)])
        holed = punched(marked, 0.15, seed).astype(np.float32)
        return float(jd.pca(holed, 4, missing="fit").noise_variance)

    for marker in (-1e6, 1e9):
        assert fit(marker) == pytest.approx(fit(1e4), rel=1e-3)
    with pytest.raises(jd.ConvergenceError):
        fit(1e30)


def test_most_columns_are_constant():
    x = np.c_[gaussian((200, 2)), np.ones((200, 6))]
    model = jd.pca(punched(x, 0.15), 3, missing="fit")
    np.testing.assert_allclose(model.explained_variance, [1, 1, 0], atol=0.25)
