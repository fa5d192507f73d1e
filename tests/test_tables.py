"""Data frames, holes and labels."""

import pickle

import jax
import matplotlib.figure
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import gaussian
from jax.experimental.sparse import BCOO

import jaxdecomp as jd
from jaxdecomp import plot
from jaxdecomp.sklearn import PCA

X = gaussian((200, 6), np.float32) * np.float32([9, 5, 3, 2, 1, 1]) + np.arange(6, dtype="f")
FRAME = pd.DataFrame(X, columns=list("abcdef"))


@pytest.mark.parametrize("frame", [FRAME, pd.DataFrame(X)], ids=["named", "numbered"])
def test_columns_are_found_by_name(frame):
    model, turned = jd.pca(frame, 2), frame.iloc[:, ::-1]
    assert pickle.loads(pickle.dumps(model)).feature_names == tuple(frame.columns)
    expected = model.transform(X)
    for rows in (turned, turned.assign(label="text")):
        np.testing.assert_allclose(
            jax.jit(lambda m, rows=rows: m.transform(rows))(model), expected, atol=1e-5
        )
    np.testing.assert_allclose(model.transform(turned.iloc[3]), expected[3], atol=1e-5)
    assert model.reconstruction_error(turned) == model.reconstruction_error(X)
    streamed = jd.pca(
        jd.moments(X[:0]).merge(jd.moments(frame[:90])).merge(jd.moments(turned[90:])), 2
    )
    np.testing.assert_allclose(streamed.transform(turned), expected, atol=1e-3)
    flipped = jax.tree.map(lambda x: -x if x.shape == (2, 6) else x, model)
    np.testing.assert_allclose(
        jd.pca(turned, 2, init=flipped).transform(frame), -expected, atol=1e-3
    )


def test_the_estimator_finds_columns_whose_labels_are_not_text():
    frame = pd.DataFrame(X, columns=range(2020, 2026))
    estimator = PCA(2).fit(frame)
    np.testing.assert_array_equal(estimator.transform(frame.iloc[:, ::-1]), estimator.transform(X))


def test_a_missing_or_repeated_column_is_named():
    model, renamed = jd.pca(FRAME, 2), FRAME.rename(columns={"c": "z"})
    for call in (model.transform, lambda x: jd.moments(FRAME).merge(jd.moments(x))):
        with pytest.raises(ValueError, match=r"missing: \['c'\]"):
            call(renamed)
    with pytest.raises(ValueError, match=r"repeat: \['a'\]"):
        model.transform(FRAME[list("aabcdef")])
    np.testing.assert_array_equal(model.transform(pd.DataFrame(X)), model.transform(X))


@pytest.mark.parametrize("form", [np.asarray, np.float32, scipy.sparse.csr_array, jd.moments])
def test_a_column_that_is_constant_but_for_rounding(form, dtype):
    shares = np.random.default_rng(0).random((200, 7)).astype("f" if form is np.float32 else "d")
    z = gaussian((200, 1)) + 0.3 * gaussian((200, 5), seed=1)
    x = np.c_[z, (shares / shares.sum(1, keepdims=True)).sum(1)]
    model = jd.pca(form(x), 2, standardize=True)
    expected = np.linalg.eigvalsh(np.corrcoef(z.T))[::-1][:2]
    np.testing.assert_allclose(model.explained_variance, expected, rtol=1e-4)
    assert model.scale[-1] == 1


def test_masks_and_missing_times_are_refused():
    masked, times = np.ma.masked_less(X, -5), np.abs(X).astype(int).astype("m8[s]")
    np.testing.assert_allclose(jd.svd(times, 1).S, jd.svd(times.astype(int), 1).S)
    times[0, 0] = np.timedelta64("NaT", "s")
    mixed = np.array([[np.timedelta64("NaT", "s"), *X[0, 1:]], X[1]], object)
    fitted = PCA(2).fit(X)
    calls = jd.svd, jd.pca, jd.moments, jd.whiten, PCA(2).fit, PCA(2).partial_fit, fitted.transform
    for call in calls:
        for x in (masked, list(masked), times, pd.DataFrame(times), mixed):
            with pytest.raises(ValueError, match="masked|NaT"):
                call(x)


@pytest.mark.parametrize("whiten", [False, True])
def test_the_estimator_follows_its_attributes(whiten):
    estimator = PCA(3, whiten=whiten).fit(X)
    estimator.components_ = -estimator.components_[:2]
    estimator.explained_variance_ = np.float32([4, 9])
    estimator.mean_[0], estimator.scale_[1] = 7, 2
    scores = (X - estimator.mean_) / estimator.scale_ @ estimator.components_.T
    deviations = np.float32([2, 3] if whiten else 1)
    np.testing.assert_allclose(estimator.transform(X), scores / deviations, atol=1e-4)
    rows = scores @ estimator.components_ * estimator.scale_ + estimator.mean_
    np.testing.assert_allclose(estimator.inverse_transform(scores / deviations), rows, atol=1e-4)


def test_the_estimator_does_not_whiten_rounding_error():
    x = np.c_[X[:, :5], X[:, 0] + X[:, 1]]
    assert not PCA(whiten=True).fit_transform(x)[:, -1].any()


def test_partial_fit_starts_from_one_row():
    estimator = PCA(2).partial_fit(X[:1])
    assert not estimator.explained_variance_.any() and not estimator.transform(X[:1]).any()
    np.testing.assert_allclose(
        estimator.partial_fit(X[1:]).components_, PCA(2).fit(X).components_, atol=1e-4
    )


@pytest.mark.parametrize(
    "groups",
    [
        [1.0, np.nan, 2.0, 1.0],
        ["_x", None, r"$\oops$", "_x"],
        pd.array([1, pd.NA, 2, 1]),
        pd.Categorical(["a", None, "b", "a"]),
        np.ma.masked_equal([1, 0, 2, 1], 0),
    ],
)
def test_plots_keep_every_row_and_show_labels_as_text(groups):
    names = [r"cost in $\$", "$a_$", "c", "d", "e", "f"]
    frame, figure = pd.DataFrame(X, columns=names), matplotlib.figure.Figure()
    model = jd.pca(frame, 2)
    ax = plot.biplot(model, frame.iloc[:4, ::-1], groups=groups, arrows=2, ax=figure.subplots())
    figure.draw_without_rendering()
    assert sorted(len(drawn.get_offsets()) for drawn in ax.collections) == [1, 1, 2]
    legend = [text.get_text() for text in ax.get_legend().get_texts()]
    assert len(legend) == 3 and legend[-1] == "(missing)"
    assert {text.get_text() for text in ax.texts} == {"", *names[:2]}


def test_sizes_past_the_limits_are_refused_at_once():
    huge = (2**31 + 5, 3)
    for a in (
        scipy.sparse.coo_array(([1.0], ([2**31 + 1], [0])), huge),
        BCOO((jax.numpy.ones(1), jax.numpy.zeros((1, 2), int)), shape=huge),
    ):
        for call in (jd.svd, jd.pca):
            with pytest.raises(ValueError, match="32 bits"):
                call(a, 1)
    long = jd.operator(lambda v: v, 10**6)
    for call in (
        lambda: jd.spectral_density(np.eye(3), probes=10**9),
        lambda: jd.spectral_density(long, steps=10**5),
        lambda: jd.spectral_density(long, probes=10**4),
        lambda: jd.lanczos(long, 10**5),
    ):
        with pytest.raises(ValueError, match="probes"):
            call()
