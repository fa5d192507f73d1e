"""A v = λ B v, against SciPy and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from helpers import (
    central_difference,
    finite_elements,
    gaussian,
    hermitian,
    on_both_backends,
    orthonormal,
    pairing,
    with_eigenvalues,
)
from jax.experimental.sparse import BCOO
from sklearn.datasets import load_wine
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import jaxdecomp as jd

N = 60
ITERATIVE = "lanczos"


def assert_modes(result, a, b, expected, scale=None):
    tol = 1e-4 if result.eigenvalues.dtype == np.float32 else 1e-9
    values, vectors = np.float64(result.eigenvalues), np.complex128(result.eigenvectors)
    scale = np.abs(expected).max() if scale is None else scale
    np.testing.assert_allclose(values, expected, rtol=tol, atol=tol * scale)
    np.testing.assert_allclose(vectors.conj().T @ (b @ vectors), np.eye(len(values)), atol=tol)
    residuals = np.linalg.norm(a @ vectors - b @ vectors * values, axis=0)
    bound = 10 * tol * np.abs(expected).max() * np.linalg.norm(b @ vectors, axis=0)
    assert np.all(residuals <= bound)
    np.testing.assert_allclose(result.info.residuals, residuals, atol=bound.max() / 10)


def with_modes(values, dtype=np.float64):
    root = np.eye(len(values)) + 0.3 * orthonormal(len(values), len(values), dtype, 3)
    a = root @ with_eigenvalues(values, np.promote_types(dtype, float)) @ root.conj().T
    return hermitian(a).astype(dtype), hermitian(root @ root.conj().T).astype(dtype)


@pytest.mark.parametrize(
    ("which", "method"), [("smallest", "auto"), ("magnitude", "auto"), ("magnitude", "lanczos")]
)
def test_hard_spectra(which, method, dtype):
    solve = jax.jit(lambda a, b: jd.eigh(a, 4, b=b, which=which, method=method))
    line = np.linspace(-1, 0.9, N)
    for values in (line, -line, np.append([-2] * 6, line[6:]), (line < -0.9) * line):
        a, b = with_modes(values, dtype)
        expected = np.sort(values) if which == "smallest" else values[np.argsort(-abs(values))]
        assert_modes(solve(1e8 * a, 1e-12 * b), 1e8 * a, 1e-12 * b, 1e20 * expected[:4])


@pytest.mark.parametrize(("cells", "dimensions", "k"), [(34, 2, 8), (11, 3, 17)])
def test_finite_elements_with_their_repeated_and_rigid_modes(cells, dimensions, k, x64):
    stiffness, mass, exact = finite_elements(cells, dimensions, free=dimensions == 2)
    assert_modes(jd.eigh(stiffness, k, b=mass, which="smallest"), stiffness, mass, exact[:k])


def test_a_few_pairs_of_large_arrays():
    values = np.arange(1, 701) ** -0.5
    a, b = with_modes(values, np.float32)
    assert_modes(jd.eigh(a, 3, b=b), a, b, values[:3])


def test_any_mix_of_inputs(x64):
    a, b = with_modes(np.linspace(1, 2, N))
    turned = a + 1j * (np.triu(a, 1) - np.tril(a, -1))
    mass = jd.operator(lambda v: {"u": b @ v["u"]}, {"u": np.zeros(N)})
    result = jd.eigh(BCOO.fromdense(turned), 3, b=mass, method=ITERATIVE)
    assert result.eigenvectors["u"].shape == (N, 3)
    np.testing.assert_allclose(result.eigenvalues, scipy.linalg.eigvalsh(turned, b)[:-4:-1])
    batch = jd.eigh(
        scipy.sparse.csr_array(a), 2, b=np.stack([b, 2 * b]), init=-jd.eigh(a, 2, b=b)[1]
    )
    np.testing.assert_allclose(batch.eigenvalues[:, 0], [2, 1])
    np.testing.assert_allclose(batch.eigenvectors[0], -jd.eigh(a, 2, b=b)[1], atol=1e-9)
    with pytest.raises(ValueError, match="b must have the shape of a"):
        jd.eigh(np.stack([a] * 3), b=np.stack([b] * 2))


@on_both_backends
def test_an_ill_conditioned_b_costs_the_low_modes_nothing():
    a = with_eigenvalues(np.linspace(1, 2, N), np.float32)
    b = with_eigenvalues(np.logspace(0, -5, N), np.float32, 1)
    exact = 1 / scipy.linalg.eigvalsh(np.float64(b), np.float64(a))[:-5:-1]
    assert_modes(jd.eigh(a, 4, b=b, which="smallest"), a, b, exact)


@on_both_backends
def test_discriminants_of_features_in_their_own_units():
    x, y = load_wine(return_X_y=True)
    within = x - np.stack([x[y == label].mean(axis=0) for label in range(3)])[y]
    between = x - within - x.mean(axis=0)
    result = jd.eigh(np.float32(between.T @ between), 2, b=np.float32(within.T @ within / len(x)))
    expected = LinearDiscriminantAnalysis(solver="eigen").fit(x, y).scalings_[:, :2]
    np.testing.assert_allclose(abs(result.eigenvectors), abs(expected), rtol=2e-3)


@pytest.mark.parametrize("method", ["dense", ITERATIVE])
def test_a_bad_b_has_its_own_status(method):
    a, good = with_modes(np.linspace(1, 2, N), np.float32)
    rest = np.linspace(1, 2, N - 1)
    bad = [with_eigenvalues(np.append(least, rest), np.float32) for least in (-1e-3, 0)]
    batch = np.stack([good, *bad, -good, 0 * good, np.tril(good), np.nan * good])
    result = jax.jit(lambda b: jd.eigh(a, 2, b=b, method=method))(batch)
    assert result.info.status.tolist() == [0, *[jd.Status.NOT_DEFINITE] * 5, jd.Status.NOT_FINITE]
    assert np.isfinite(result.eigenvalues[0]).all() and np.isnan(result.eigenvalues[1:]).all()
    if method == "dense":
        with pytest.raises(ValueError, match="b that is not Hermitian .* positive definite"):
            jd.eigh(a, b=bad[0])


@pytest.mark.parametrize(("method", "k", "dtype"), [("dense", N, float), (ITERATIVE, 4, complex)])
def test_two_derivatives_at_a_tie(method, k, dtype, x64):
    pair = np.stack(with_modes(np.append([1, 2, 2, 2], np.linspace(3, 5, N - 4)), np.dtype(dtype)))
    target, direction = gaussian((N, N), dtype, 5), hermitian(gaussian(pair.shape, dtype, 6)) / N

    def loss(pair):
        result = jd.eigh(pair[0], k, b=pair[1], which="smallest", method=method)
        return jnp.sum(result.reconstruct(jnp.log) * target).real + abs(result[1][0, 0]) ** 2

    def reference(pair):
        w, v = scipy.linalg.eigh(*pair, subset_by_index=(0, k - 1))
        return np.sum((v * np.log(w)[None]) @ v.conj().T * target).real + abs(v[0, 0]) ** 2

    gradient, curvature = jax.jit(lambda x: jax.jvp(jax.grad(loss), (x,), (direction,)))(pair)
    slope = central_difference(reference, pair, direction)
    bend = (
        sum(c * reference(pair + t * direction) for c, t in ((1, 1e-3), (-2, 0), (1, -1e-3))) / 1e-6
    )
    assert pairing(gradient, direction) == pytest.approx(slope, rel=1e-6)
    assert pairing(curvature, direction) == pytest.approx(bend, rel=1e-4)


def test_gradients_reach_sparse_values_in_their_own_pattern(x64):
    matrices = finite_elements(9, 2)[:2]
    patterns = [BCOO.from_scipy_sparse(x) for x in matrices]

    def loss(*values):
        a, b = (BCOO((x, p.indices), shape=p.shape) for x, p in zip(values, patterns, strict=True))
        return jnp.sum(jd.eigh(a, 1, b=b, which="smallest", method=ITERATIVE).eigenvalues)

    w, v = scipy.linalg.eigh(*(x.toarray() for x in matrices))
    found = jax.jit(jax.grad(loss, (0, 1)))(*(p.data for p in patterns))
    for gradient, pattern, factor in zip(found, patterns, (1, -w[0]), strict=True):
        np.testing.assert_allclose(gradient, factor * v[pattern.indices, 0].prod(axis=1), atol=1e-7)


@pytest.mark.parametrize("with_b", [False, True])
def test_a_preconditioner_changes_only_the_time(with_b, x64):
    stiffness, mass, _ = finite_elements(150, 1)
    a, b = stiffness.toarray(), mass.toarray() if with_b else None
    (w, v), inverse, target = scipy.linalg.eigh(a, b), np.linalg.inv(a), gaussian((149, 149))
    blind = np.eye(149) - np.outer(v[:, 1], v[:, 1]) / (v[:, 1] @ v[:, 1])
    interior = np.linalg.inv(a - 1.01 * w[9] * (np.eye(149) if b is None else b))

    @jax.jit
    def solve(a, t):
        def loss(a):
            result = jd.eigh(
                a, 3, b=b, which="smallest", method="lanczos", preconditioner=lambda x: t @ x
            )
            return jnp.sum(result.reconstruct() * target), result

        return jax.grad(loss, has_aux=True)(a)

    expected, good = solve(a, inverse)
    assert good.info.matvecs < 149
    wrong = [
        blind @ inverse @ blind,
        interior,
        -inverse,
        np.tril(inverse),
        a,
        0 * a,
        np.nan * a,
        target,
    ]
    for t in (inverse, 1e100 * inverse, *wrong):
        gradient, result = solve(a, t)
        np.testing.assert_allclose(result.eigenvalues, w[:3], rtol=1e-9)
        np.testing.assert_allclose(gradient, expected, atol=1e-6 * abs(expected).max())
