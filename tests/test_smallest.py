"""The smallest singular triplets."""

import jax
import numpy as np
import pytest
import scipy.sparse
from helpers import allowance, central_difference, gaussian, pairing, signed, with_singular_values

import jaxdecomp as jd


@pytest.mark.parametrize(("method", "shape"), [("auto", (50, 70)), ("lanczos", (90, 50))])
def test_small_values_are_not_squared_away(method, shape, dtype):
    solve, eps = (
        jax.jit(lambda a: jd.svd(a, 2, which="smallest", method=method)),
        np.finfo(dtype).eps,
    )
    for least in ([0.05, 0.07], [100 * eps, 3000 * eps], [0, 0.01], [0.02] * 3, [0] * 9):
        values = np.append(least, np.linspace(0.1, 1, 50 - len(least)))
        a = with_singular_values(shape, values, dtype)
        u, s, vh = (np.complex128(x) for x in solve(a))
        bound, v = allowance(dtype, values[:2], 1), vh.conj().T
        assert np.all(abs(s - values[:2]) <= bound), least
        for residual in (a @ v - u * s, a.conj().T @ u - v * s):
            assert np.all(np.linalg.norm(residual, axis=0) <= bound), least
        for x in (u, v):
            np.testing.assert_allclose(x.conj().T @ x, np.eye(2), atol=100 * eps)


def test_a_repeated_row_and_column():
    a = gaussian((60, 60), np.float32) / 20 + np.eye(60, dtype=np.float32)
    a[:, 1] = a[:, 0]
    a[1] = a[0]
    u, s, vh = jd.svd(a, 1, which="smallest", method="lanczos")
    np.testing.assert_allclose(abs(np.stack([u[:2, 0], vh[0, :2]])), 0.5**0.5, rtol=1e-4)
    assert s[0] < 1e-5


def test_a_large_sparse_matrix_is_never_made_dense(x64):
    n = 6000
    values = np.append([1e-9, 1e-4], np.linspace(0.02, 1, n - 2) ** 0.5)
    turn = scipy.sparse.kron(scipy.sparse.eye_array(n // 2), [[0.6, 0.8], [-0.8, 0.6]])
    a = turn @ scipy.sparse.diags_array(np.roll(values, 1)) @ turn
    np.testing.assert_allclose(jd.svd(a, 3, which="smallest").S, values[:3], rtol=1e-7)


@pytest.mark.parametrize(("method", "shape"), [("auto", (9, 6)), ("lanczos", (50, 50))])
def test_two_derivatives(method, shape, x64):
    values = np.append([1e-3, 0.1], np.linspace(0.3, 1, shape[1] - 2))
    a, direction = with_singular_values(shape, values, complex), gaussian(shape, complex, 4) / 10
    target = gaussian(shape, complex, 5)

    def loss(u, s, vh):
        return ((u * s[None] ** 2) @ vh * target).sum().real + signed(vh.T)[1, 0].real

    def reference(a):
        u, s, vh = np.linalg.svd(a, full_matrices=False)
        return loss(u[:, :-3:-1], s[:-3:-1], vh[:-3:-1])

    ours = jax.grad(lambda a: loss(*jd.svd(a, 2, which="smallest", method=method)))
    gradient, curvature = jax.jit(lambda a: jax.jvp(ours, (a,), (direction,)))(a)
    bend = (
        sum(c * reference(a + t * direction) for c, t in ((1, 3e-5), (-2, 0), (1, -3e-5))) / 9e-10
    )
    assert pairing(gradient, direction) == pytest.approx(
        central_difference(reference, a, direction, 1e-6), rel=1e-6
    )
    assert pairing(curvature, direction) == pytest.approx(bend, rel=1e-3)


def test_homographies_from_exact_pixels_with_their_gradient():
    rng = np.random.default_rng(0)
    h = np.eye(3) + rng.normal(size=(300, 3, 3)) * [[0.1, 0.1, 10], [0.1, 0.1, 10], [1e-4, 1e-4, 0]]
    x = np.append(rng.uniform(0, 500, (300, 8, 2)), np.ones((300, 8, 1)), axis=2)
    y = x @ h.mT / (x @ h.mT)[..., 2:]
    a = np.block([[x, 0 * x, -y[..., :1] * x], [0 * x, x, -y[..., 1:2] * x]])

    def entry(null):
        return (null[:, 0] / null[:, 8]).sum(), null

    def fit(a):
        return entry(jd.svd(a, 1, which="smallest").Vh[:, 0])

    gradient, null = jax.jit(jax.grad(fit, has_aux=True))(np.float32(a))
    np.testing.assert_allclose(null[:, :2] / null[:, 8:], h[:, 0, :2], atol=2e-4)
    direction = a * rng.normal(size=a.shape)
    expected = central_difference(
        lambda a: entry(np.linalg.svd(a)[2][:, -1])[0], a, direction, 1e-8
    )
    assert pairing(gradient, direction) == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize("shape", [(3, 2), (2, 3)])
def test_the_part_along_a_null_vector_has_a_derivative(shape):
    def corner(a):
        return jd.svd(a, 1, which="smallest").reconstruct()[-1, -1]

    a, expected = np.zeros((2, *shape), np.float32)
    a[0, 0], expected[-1, -1] = 2, 1
    np.testing.assert_allclose(jax.jit(jax.grad(corner))(a), expected, atol=1e-6)


def test_an_unknown_end_is_refused():
    with pytest.raises(ValueError, match="which must be one of"):
        jd.svd(np.eye(3), 1, which="magnitude")
