"""`lanczos` and `spectral_density`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from helpers import central_difference, gaussian, hermitian, path_laplacian, with_eigenvalues
from jax.test_util import check_grads

import jaxdecomp as jd


def test_tridiagonalises_also_at_breakdown(dtype):
    n, atol = 30, 200 * np.finfo(dtype).eps
    matrices = [np.eye(n), np.zeros((n, n)), np.diag(np.arange(n) / n), np.diag(np.arange(n) % 3)]
    for a in [*matrices, with_eigenvalues(np.linspace(-1, 1, n), dtype)]:
        for start in (np.eye(n)[4], gaussian(n)):
            for scale in (1, 1e-25):
                scaled = (scale * a).astype(dtype)
                alpha, beta, q = jax.device_get(jd.lanczos(scaled, n, start=scale * start))
                t = np.diag(alpha) + np.diag(beta, 1) + np.diag(beta, -1)
                np.testing.assert_allclose(q.conj().T @ q, np.eye(n), atol=atol)
                np.testing.assert_allclose(q.conj().T @ a @ q, t / scale, atol=atol)
                np.testing.assert_allclose(q[:, 0], start / np.linalg.norm(start), atol=atol)


def test_lanczos_derivatives(x64):
    run = jax.jit(lambda a, start: tuple(jd.lanczos(hermitian(a), 4, start=start)))
    a, start = gaussian((7, 7), np.complex128), gaussian(7, np.complex128, seed=1)
    check_grads(run, (a, start), order=2, modes=("fwd", "rev"), eps=1e-6, atol=1e-4, rtol=1e-4)
    at_breakdown = jax.grad(lambda a: sum(x.real.sum() for x in run(a, start)))(jnp.eye(7) + 0j)
    assert np.isfinite(at_breakdown).all()


def test_density_of_a_path():
    density = jd.spectral_density(path_laplacian(4000), steps=40, probes=8)
    assert density.weights.sum() == pytest.approx(1, abs=1e-5)
    grid = np.linspace(0.7, 3.3, 9)
    arcsine = 1 / (np.pi * np.sqrt(grid * (4 - grid)))
    np.testing.assert_allclose(density.smooth(grid, 0.15), arcsine, rtol=0.1)


def test_gradient_of_a_log_determinant():
    @jax.jit
    @jax.grad
    def gradient(diagonal):  # random signs make the trace of a diagonal matrix exact
        density = jd.spectral_density(jd.operator(lambda v: diagonal * v, 50), steps=12, probes=2)
        return 50 * density.weights @ jnp.log(density.nodes)

    for diagonal in (jnp.linspace(1, 2, 50), 2 * jnp.ones(50)):
        np.testing.assert_allclose(gradient(diagonal), 1 / diagonal, rtol=1e-3)


def test_density_derivatives_at_repeated_values(dtype):
    real, n = np.finfo(dtype).dtype, 200
    change = np.linspace(0, 1, n, dtype=real)

    def mean_log(t, values):  # exact for a diagonal matrix
        density = jd.spectral_density(jnp.diag(values + t * change), steps=40, probes=2)
        return density.weights @ jnp.log(density.nodes)

    derivatives = jax.jit(jax.value_and_grad(jax.grad(mean_log)))
    simple = np.linspace(1, 3, n)
    repeated = [np.ones(n), 1 + 0.25 ** np.arange(n), np.arange(n) % 10 + 1, [9, 9, *simple[2:]]]
    for values in [simple, *repeated]:
        slope, curvature = derivatives(real.type(0), np.asarray(values, real))
        assert slope == pytest.approx(np.mean(change / values), rel=1e-4)
        if values is simple:
            assert curvature == pytest.approx(-np.mean((change / values) ** 2), rel=1e-3)
        else:
            assert np.isnan(curvature)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: jd.lanczos(np.eye(3), 4), "steps"),
        (lambda: jd.lanczos(np.eye(3), 2, start=np.zeros(3)), "not zero"),
        (lambda: jd.lanczos(np.eye(3), 2, start=np.ones(4)), "length 3"),
        (lambda: jd.lanczos(np.tri(3), 2), "not Hermitian"),
        (lambda: jd.spectral_density(np.eye(3), probes=0), "probes"),
        (lambda: jd.spectral_density(np.ones((3, 4))), "square"),
    ],
)
def test_misuse(call, words):
    with pytest.raises(ValueError, match=words):
        call()


@pytest.mark.parametrize("steps", [64, 200])
def test_log_determinant_of_an_ill_conditioned_kernel_in_float32(steps):
    x = np.random.default_rng(0).uniform(size=(1000, 2)).astype(np.float32)
    squares = ((x[:, None] - x) ** 2).sum(-1)

    def kernel(length, squares, xp=jnp):
        return xp.exp(-squares / 2 / length**2) + 1e-4 * xp.eye(1000)

    def logdet(length, squares):
        density = jd.spectral_density(kernel(length, squares), steps=steps, probes=8)
        return 1000 * density.weights @ jnp.log(density.nodes)

    def exact(length):
        return np.linalg.slogdet(kernel(length, squares.astype(float), np))[1]

    value, slope = jax.jit(jax.value_and_grad(logdet))(0.2, squares)
    assert value == pytest.approx(exact(0.2), rel=0.01)
    assert slope == pytest.approx(central_difference(exact, 0.2, 1), rel=0.15)


@pytest.mark.parametrize("penalty", [1e8, 1e30])
def test_a_penalty_does_not_blur_the_density(penalty, backend):
    a = scipy.sparse.kronsum(path_laplacian(20), path_laplacian(20)).toarray()
    a[range(20), range(20)] += penalty
    density, inner = jd.spectral_density(a.astype("f"), steps=20, probes=4), a[20:, 20:]
    for bar in (0, 1, 4, 10):
        expected = np.sum(np.linalg.eigvalsh(inner) < bar) / 400
        assert density.weights @ (density.nodes < bar) == pytest.approx(expected, abs=0.03)


def test_a_large_penalised_density_goes_on_in_double_precision():
    def density(penalty):
        a = path_laplacian(3000) + scipy.sparse.diags_array(penalty * (np.arange(3000) < 30))
        return jd.spectral_density(a.astype("f"), steps=40, probes=4)

    found = density(1e9)
    for bar, expected in ((0, 0), (1, 0.33), (2, 0.495), (5, 0.99)):
        assert found.weights @ (found.nodes < bar) == pytest.approx(expected, abs=0.05)
    with pytest.raises(jd.ConvergenceError, match="penalty"):
        density(1e15)
