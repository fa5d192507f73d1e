"""A smallest value that is called converged has two right digits, or is zero."""

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from helpers import finite_elements, gaussian, on_both_backends, path_laplacian

import jaxdecomp as jd

pytestmark = on_both_backends


def cantilever(elements):
    """Every stiffness entry is exact in float32, though a product with it has no right digit."""
    h = 1 / elements
    units = np.outer([1, h, 1, h], [1, h, 1, h])
    k = np.array([[12, 6, -12, 6], [6, 4, -6, 2], [-12, -6, 12, -6], [6, 2, -6, 4]])
    m = np.array([[156, 22, 54, -13], [22, 4, 13, -3], [54, 13, 156, -22], [-13, -3, -22, 4]])
    both = np.zeros((2, 2 * elements + 2, 2 * elements + 2))
    for i in range(0, 2 * elements, 2):
        both[:, i : i + 4, i : i + 4] += [k * units / h**3, m * units * h / 420]
    return np.float32(both[:, 2:, 2:])


@pytest.mark.parametrize(
    ("form", "method"), [(np.asarray, "auto"), (scipy.sparse.csr_array, "lanczos")]
)
def test_lowest_modes_of_a_cantilever(form, method):
    stiffness, mass = cantilever(100)
    exact = scipy.linalg.eigvalsh(np.float64(stiffness), np.float64(mass))[:3]
    assert exact[0] == pytest.approx(1.875104**4, rel=1e-4)
    result = jd.eigh(form(stiffness), 3, b=form(mass), which="smallest", method=method)
    np.testing.assert_allclose(result.eigenvalues, exact, rtol=1e-2)
    assert np.all(abs(result.eigenvalues - exact) <= result.errors)


def test_a_membrane_held_by_a_penalty():
    stiffness, mass, _ = finite_elements(35, 2, free=True)
    edge = np.pad(np.zeros((34, 34)), 1, constant_values=1e30).ravel()
    a, b = (x.astype("f") for x in (stiffness + scipy.sparse.diags_array(edge), mass))
    found = jd.eigh(a, 5, b=b, which="smallest").eigenvalues
    np.testing.assert_allclose(found, finite_elements(35, 2)[2][:5], rtol=1e-3)


def test_hydrogen_in_a_nearly_dependent_basis(x64):
    width = 0.02 * 1.35 ** np.arange(20)
    total, product = np.add.outer(width, width), np.outer(width, width)
    norm = (4 * product / np.pi**2) ** 0.75
    b = norm * (np.pi / total) ** 1.5
    a = 3 * product / total * b - 2 * np.pi * norm / total
    found = jd.eigh(a, 2, b=b, which="smallest").eigenvalues
    np.testing.assert_allclose(found, scipy.linalg.eigvalsh(a, b)[:2], rtol=1e-6)


def test_a_long_path_has_an_exact_zero_and_then_digits():
    found = jd.eigh(path_laplacian(4000).astype("f"), 3, which="smallest").eigenvalues
    np.testing.assert_allclose(found, 4 * np.sin(np.pi * np.arange(3) / 8000) ** 2, rtol=1e-2)


@pytest.mark.parametrize("columns", [10, 40])
def test_pca_with_a_row_of_sentinels(columns):
    x = gaussian((170, 3)) @ gaussian((3, columns), seed=1) + 0.3 * gaussian((170, columns), seed=2)
    x[5] = 1e9
    exact = np.float64(x := np.float32(x))
    expected = np.linalg.svdvals(exact - exact.mean(axis=0))[:3]
    np.testing.assert_allclose(jax.device_get(jd.pca(x, 3).singular_values), expected, rtol=1e-3)


def test_a_value_with_digits_reaches_f_though_it_is_near_rounding():
    result = jd.eigh(path_laplacian(3000).astype(np.float32), 2, which="smallest")
    inverse = result.reconstruct(lambda w: jax.numpy.where(w > 0, 1 / w, 0))
    assert np.trace(inverse) == pytest.approx((3000 / np.pi) ** 2, rel=1e-2)


def test_values_in_a_cluster_of_rounding_errors_have_digits_or_are_zero():
    factor = gaussian((130, 12), np.float64)
    a = np.float32(factor @ factor.T)
    found = jd.eigh(a, 3, which="smallest", method="lanczos").eigenvalues
    exact = np.linalg.eigvalsh(np.float64(a))[:3]
    assert np.all((found == 0) | (abs(found - exact) < 0.01 * abs(exact)))
