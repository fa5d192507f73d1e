"""The command line, the scikit-learn estimator and the plots."""

import re
from decimal import Decimal

import jax
import matplotlib
import numpy as np
import pytest
from helpers import compilations, gaussian
from sklearn import datasets, decomposition
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import jaxdecomp as jd
from jaxdecomp import plot
from jaxdecomp.__main__ import main
from jaxdecomp._jax.platform import on_cpu
from jaxdecomp._pca.evidence import most_probable_rank
from jaxdecomp.sklearn import PCA

matplotlib.use("agg")
WINE, CULTIVAR = datasets.load_wine(return_X_y=True, as_frame=True)


@pytest.mark.parametrize(
    ("offset", "unit", "kind"),
    [(0, 1, "f4"), (0, 1e-30, ">f4"), (1e9, 1, "f8"), (0, 1e-60, "f8"), (0, 1e200, "f8")],
)
def test_command_line(offset, unit, kind, tmp_path, capsys):
    x = gaussian((30, 12))
    np.save(tmp_path / "a.npy", np.asfortranarray((offset + unit * x).astype(kind)))
    main([str(tmp_path / "a.npy"), "-k", "1"])
    printed = capsys.readouterr().out
    errors = re.findall(r"by (\S+)", printed)
    assert len(errors) == 6 and max(map(float, errors)) < 1e-4
    variance = Decimal(re.search(r"variances: (\S+)", printed)[1]) / Decimal(unit) ** 2
    assert float(variance) == pytest.approx(np.linalg.norm(np.cov(x.T), 2), rel=1e-4)


def test_command_line_errors_take_one_line(tmp_path):
    np.save(tmp_path / "vector.npy", np.ones(3))
    np.save(tmp_path / "nan.npy", np.full((30, 12), np.nan))
    np.save(tmp_path / "objects.npy", np.full((2, 2), None))
    good = (tmp_path / "nan.npy").read_bytes()
    damaged = {
        "text": b"1, 2",
        "empty": b"",
        "cut": good[:-9],
        "unclosed": good.replace(b"12)", b"12("),
        "huge": good.replace(b"(30, 12), }" + 16 * b" ", b"(3000000000, 1200000000), }"),
    }
    for name, content in damaged.items():
        (tmp_path / f"{name}.npy").write_bytes(content)
    for name in ("missing", "vector", "nan", "objects", *damaged):
        with pytest.raises(SystemExit, match=f"{name}.npy") as stopped:
            main([str(tmp_path / f"{name}.npy"), "-k", "2"])
        assert "\n" not in stopped.value.code


@pytest.mark.slow
def test_estimator_passes_the_checks_of_scikit_learn():
    outcomes = check_estimator(PCA(), on_skip=None)
    assert sum(outcome["status"] == "passed" for outcome in outcomes) > 40


def test_estimator_in_a_pipeline():
    pipeline = make_pipeline(PCA(3, standardize=True), LogisticRegression())
    pipeline.set_output(transform="pandas").fit(WINE, CULTIVAR)
    assert pipeline.score(WINE, CULTIVAR) > 0.95
    assert list(pipeline[0].transform(WINE).columns) == ["pca0", "pca1", "pca2"]
    assert not jax.config.jax_enable_x64


def test_partial_fit_equals_one_fit():
    x = datasets.load_digits().data[:1500]
    expected = decomposition.PCA(10, svd_solver="full").fit(x)
    streamed, continued = PCA(10).partial_fit(x[:500]), PCA(10).fit(x[:500])
    for model in (streamed, continued):
        model.partial_fit(x[500:1000]).partial_fit(x[1000:])
        np.testing.assert_allclose(model.components_, expected.components_, atol=1e-9)
        round_trip = model.inverse_transform(model.transform(x))
        np.testing.assert_allclose(
            round_trip, expected.inverse_transform(expected.transform(x)), atol=1e-8
        )


def test_plots_draw_their_data_on_the_given_axes():
    model = jd.pca(WINE, 4, standardize=True)
    axes = matplotlib.figure.Figure().subplots(5)
    assert plot.scree(model, ax=axes[0]) is axes[0]
    np.testing.assert_allclose(axes[0].lines[0].get_ydata()[-1], 0.736, atol=1e-3)
    assert plot.scores(model, WINE, components=(1, 2), ax=axes[1]) is axes[1]
    np.testing.assert_allclose(axes[1].collections[0].get_offsets(), model.transform(WINE)[:, 1:3])
    assert plot.biplot(model, WINE, groups=CULTIVAR, ax=axes[2]) is axes[2]
    assert "color_intensity" in [text.get_text() for text in axes[2].texts]
    assert plot.spectrum(model, ax=axes[3]) is axes[3]
    np.testing.assert_allclose(axes[3].lines[0].get_ydata(), model.singular_values)
    assert plot.density(jd.spectral_density(np.corrcoef(WINE.T)), ax=axes[4]) is axes[4]
    assert np.trapezoid(*axes[4].lines[0].get_data()[::-1]) == pytest.approx(1, abs=1e-3)
    with pytest.raises(ValueError, match="one batch member"):
        plot.scree(jax.tree.map(lambda x: x[None], model))


@pytest.mark.parametrize("shape", [(100, 12), (12, 30)])
def test_estimator_drops_in(shape):
    x = gaussian((shape[0], 4)) @ gaussian((4, shape[1]), seed=1) + 0.3 * gaussian(shape, seed=2)
    arguments = decomposition.PCA().get_params()
    assert arguments.items() <= PCA().get_params().items()
    for k in (3, 0, *["mle"] * (shape[0] > shape[1])):
        ours, theirs = (kind(k, svd_solver="full").fit(x) for kind in (PCA, decomposition.PCA))
        assert ours.n_components_ == theirs.n_components_
        assert ours.noise_variance_ == pytest.approx(theirs.noise_variance_)
        np.testing.assert_allclose(ours.get_covariance(), theirs.get_covariance(), atol=1e-9)
        np.testing.assert_allclose(ours.get_precision(), theirs.get_precision(), atol=1e-9)
        np.testing.assert_allclose(ours.score_samples(x), theirs.score_samples(x))


def test_minkas_choice_is_that_of_scikit_learn():
    for seed in range(30):
        x = gaussian((40, 12), seed=seed) * np.linspace(1, 0.1, 12) ** (seed / 15)
        theirs = decomposition.PCA("mle").fit(x).n_components_
        assert most_probable_rank(np.linalg.eigvalsh(np.cov(x.T))[::-1], 40) == theirs


def test_a_search_shares_its_compiled_code():
    x = gaussian((203, 20)) * np.where(np.arange(20) < 5, 4, 1)
    PCA(1).fit(x[:162])
    with compilations() as compiled:
        PCA(1).fit(x[:163])
    assert not compiled or not on_cpu()
    assert GridSearchCV(PCA(), {"n_components": [2, 5, 12]}).fit(x).best_params_ == {
        "n_components": 5
    }


def test_estimator_with_holes():
    wines = WINE.astype("Float64").mask(np.random.default_rng(0).random(WINE.shape) < 0.05)
    with pytest.raises(ValueError, match="'alcohol'.*missing="):
        PCA(3).fit(wines)
    model = PCA(3, standardize=True, missing="fit")
    assert (
        make_pipeline(model, LogisticRegression()).fit(wines, CULTIVAR).score(wines, CULTIVAR) > 0.9
    )
    assert np.isfinite(model.impute(wines)).all() and np.isfinite(model.score(wines))


def test_the_estimator_in_every_plot_and_with_its_output_container():
    holed = WINE.mask(gaussian(WINE.shape) > 1.5)
    model = PCA(2, missing="fit", standardize=True).fit(holed)
    assert type(model.impute(holed)) is np.ndarray
    filled = model.set_output(transform="pandas").impute(holed[5:])
    assert filled.index[0] == 5 and list(filled) == list(WINE) and filled.notna().all(axis=None)

    figure = matplotlib.figure.Figure()
    axes = figure.subplots(4)
    assert len(plot.scree(model, ax=axes[0]).patches) == 2
    np.testing.assert_allclose(
        plot.spectrum(model, ax=axes[1]).lines[0].get_ydata(), model.singular_values_
    )
    points = plot.scores(model, holed, groups=CULTIVAR / 2, ax=axes[2]).collections
    assert len(points) == 3 and axes[2].get_legend()
    plot.biplot(model, holed, groups=holed["alcohol"].rename("$^$"), ax=axes[3])
    np.testing.assert_allclose(
        axes[3].collections[0].get_offsets(), model.transform(holed), atol=1e-4
    )
    assert axes[3].get_legend() is None and figure.axes[-1].get_ylabel() == "$^$"
    figure.draw_without_rendering()
