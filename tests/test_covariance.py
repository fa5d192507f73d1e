"""An eager PCA of a tall table, by its covariance in double precision if that can tell."""

import jax
import numpy as np
import pytest
from helpers import gaussian

import jaxdecomp as jd
from jaxdecomp._jax.platform import on_cpu
from jaxdecomp._pca import fit

ROWS = gaussian((30_000, 12), np.float64)
MIXED = ROWS * np.logspace(0, -3, 12) @ np.linalg.qr(ROWS[:12])[0]


def with_row(table, step, value):
    table = table.copy()
    table[::step] += value
    return table


RESOLVED = {
    "steep": MIXED.astype("f"),
    "in other units": (ROWS * np.logspace(0, 3, 12)).astype("f"),
    "far from zero": MIXED + 1e9,
    "by columns": np.asfortranarray(MIXED.astype("f")),
    "binary": ROWS.cumsum(axis=1) > 1,
    "counts": (100 * ROWS).astype(np.int64) + 10**12,
}
UNRESOLVED = {
    "a marker row": with_row(ROWS, len(ROWS), 1e11 * ROWS[1]).astype("f"),
    "a marker in each row of the sample": with_row(ROWS, len(ROWS) // 31, 1e6).astype("f"),
    "huge": (1e17 * ROWS).astype("f"),
    "tiny": (1e-17 * ROWS).astype("f"),
}


@pytest.fixture
def fits_to_data(monkeypatch):
    calls, original = [], fit._from_source
    monkeypatch.setattr(fit, "_from_source", lambda *x: calls.append(x) or original(*x))
    return calls


@pytest.mark.parametrize("name", RESOLVED | UNRESOLVED)
def test_variances_are_right_by_either_route(name, fits_to_data):
    table = (RESOLVED | UNRESOLVED)[name]
    centred = table.astype(float) - table[-1]
    centred -= centred.mean(axis=0)
    values, axes = np.linalg.svd(centred, full_matrices=False)[1:]
    model, variances = jd.pca(table, 8), values**2 / (len(table) - 1)
    assert bool(fits_to_data) == (name in UNRESOLVED) or not on_cpu()
    assert {x.dtype.name for x in jax.tree.leaves(model)} == {"float32", "int32", "bool"}
    np.testing.assert_allclose(model.explained_variance, variances[:8], rtol=2e-5)
    np.testing.assert_allclose(model.noise_variance, variances[8:].mean(), rtol=1e-3)
    scores = np.abs(model.transform(table[:9])[:, 0] / variances[0] ** 0.5)
    expected = np.abs(centred[:9] @ axes[0] / variances[0] ** 0.5)
    np.testing.assert_allclose(scores, expected, rtol=1e-3, atol=1e-2)


def test_a_dependent_column_is_whitened_to_zero():
    table = np.c_[ROWS, ROWS[:, :3].sum(axis=1)].astype("f")
    scores = jd.pca(table, whiten=True).transform(table)
    np.testing.assert_allclose(np.std(scores, axis=0), [1] * 12 + [0], atol=1e-4)


def test_moments_keep_the_mean_of_a_wider_table():
    table = ROWS + 1e9
    merged = jd.moments(table[:9000]).merge(jd.moments(table[9000:]))
    np.testing.assert_allclose(merged.covariance, np.cov(ROWS.T), atol=2e-6)


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="long doubles are doubles here")
def test_long_doubles_keep_their_last_digits(x64):
    table = np.longdouble(10**14) + np.arange(10, dtype=np.longdouble)[:, None] / 100
    np.testing.assert_allclose(jd.pca(table, 1).explained_variance, 55 / 6e4, rtol=1e-3)


def test_a_column_whose_squares_underflow_is_not_constant(x64):
    table = np.c_[ROWS[:, 0], np.resize([0, 0, 1e-200, -1e-200], len(ROWS))]
    assert jd.pca(table, standardize=True).explained_variance[1] > 0.9
