"""Traces and log-determinants: their values, their error bars and their gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from helpers import (
    central_difference,
    gaussian,
    hermitian,
    kernel,
    path_laplacian,
    relative_error,
    with_eigenvalues,
)

import jaxdecomp as jd

KEYS = jax.random.split(jax.random.key(1), 120)


def hidden(a):
    return jd.operator(lambda v: a @ v, a[0])


def assert_honest(estimates, truth):
    scores = np.abs(np.asarray(estimates.value, complex) - truth) / estimates.error
    assert np.mean(scores < 2) >= 0.88 and np.median(scores) > 0.25


def test_error_bars_are_honest_and_dominant_values_add_no_noise():
    n = 400
    over_keys = jax.jit(jax.vmap(lambda a, key: jd.logdet(hidden(a), probes=8, key=key), (None, 0)))
    flat, peaks = np.linspace(1, 3, n), np.r_[np.logspace(2, 4, 20), np.linspace(1, 1.1, n - 20)]
    for values, limit in [(flat, 5), (np.logspace(-3, 0, n), 25), (peaks, 0.5)]:
        estimates = over_keys(with_eigenvalues(values, np.float32), KEYS)
        assert_honest(estimates, np.log(values).sum())
        assert np.median(estimates.error) < limit


def test_a_count_beyond_the_first_nodes_and_a_diagonal_with_no_scatter():
    values = np.logspace(-4, 0, 400, dtype=np.float32)
    for a in (with_eigenvalues(values, np.float32), np.diag(values)):
        count, error = jd.trace(hidden(a), lambda w: w > 1e-3)
        assert abs(count - 300) <= 3 * error < 15


def test_the_trace_of_any_square_operator():
    a = gaussian((300, 300), np.float32) + 5 * np.eye(300, dtype=np.float32)
    assert_honest(jax.vmap(lambda key: jd.trace(hidden(a), key=key))(KEYS), np.trace(a))
    for exact in (a, scipy.sparse.csr_array(a)):
        assert jd.trace(exact).value == pytest.approx(np.trace(a), rel=1e-6)
    assert jd.trace(hidden(a[:9, :9])).value == pytest.approx(np.trace(a[:9, :9]), rel=1e-6)
    slope = jax.grad(lambda t: jd.trace(jd.operator(lambda v: t * v, 300)).value)(2.0)
    assert slope == pytest.approx(300, rel=1e-5)


@pytest.mark.parametrize("hold", [lambda a: a, hidden])
def test_gaussian_process_kernels_in_float32(hold):
    n = 1100

    @jax.jit
    def ours(p):
        def value_and_error(p):
            return tuple(jd.logdet(hold(kernel(n, *jnp.exp(p), jnp))))

        return jax.value_and_grad(value_and_error, has_aux=True)(p)

    def exact(p):
        return np.linalg.slogdet(kernel(n, *np.exp(p)))[1]

    for point in np.log([[0.2, 1e-4], [0.1, 1e-2], [1.0, 1e-4]]):
        (value, error), gradient = ours(point.astype(np.float32))
        assert abs(value - exact(point)) < 3 * error < 2e-3 * abs(value)
        expected = [central_difference(exact, point, e) for e in np.eye(2)]
        assert relative_error(gradient, expected) < 1e-2


def test_small_matrices_are_exact_to_second_order(x64):
    a = np.stack([with_eigenvalues(w, complex) for w in ([3, 2, 1, 0.5], [2, 2, 2, 1])])
    change = hermitian(gaussian(a.shape, complex))
    for call in (jd.logdet, lambda a: jd.trace(a, jnp.log)):
        estimate = call(a)
        np.testing.assert_allclose(estimate.value, np.log([3, 8]), atol=1e-14)
        assert estimate.error.max() < 1e-13
        gradient = jax.jit(jax.grad(lambda a, call=call: call(a).value.sum()))
        found, curvature = jax.jit(lambda a, g=gradient: jax.jvp(g, (a,), (change,)))(a)
        assert relative_error(found, np.linalg.inv(a).conj()) < 1e-12
        assert relative_error(curvature, central_difference(gradient, a, change)) < 1e-7


def test_units_cost_a_log_determinant_nothing():
    n = 3000
    a, units = path_laplacian(n) + scipy.sparse.eye_array(n), np.logspace(-6, 8, n)
    value, error = jd.logdet((a * units * units[:, None]).astype(np.float32))
    truth = np.log(3 - 2 * np.cos(np.pi * np.arange(n) / n)).sum() + 2 * np.log(units).sum()
    assert abs(value - truth) < 3 * error < 40


@pytest.mark.parametrize("n", [300, 2500])
@pytest.mark.slow
def test_derivatives_in_the_matrix_and_in_f(n, x64):
    """Random signs make the trace of a diagonal matrix exact."""
    field = np.linspace(1, 2, n)

    def f(w, p):
        return jnp.exp((1j - 1) * p[1] * w)

    def ours(p):
        return jd.trace(jd.operator(lambda v: field ** p[0] * v, n), lambda w: f(w, p)).value.real

    def exact(p):
        return jnp.sum(f(field ** p[0], p)).real

    point = np.array([1.0, 0.7])
    for derive in (jax.jacfwd, jax.hessian):
        assert relative_error(jax.jit(derive(ours))(point), derive(exact)(point)) < 1e-5


def test_bad_input():
    indefinite = with_eigenvalues(np.linspace(-1, 5, 300), np.float32)
    for a in (indefinite, hidden(indefinite), np.ones((3, 3))):
        with pytest.raises(ValueError, match="positive definite"):
            jd.logdet(a)
    for call, words in [
        (lambda: jd.logdet(np.tri(3)), "not Hermitian"),
        (lambda: jd.trace(np.full((3, 3), np.inf)), "NaN or Inf"),
        (lambda: jd.trace(np.ones((3, 4))), "square"),
        (lambda: jd.trace(np.eye(3), probes=1), "probes"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    value, _ = jax.jit(jd.logdet)(np.stack([2 * np.eye(3), -np.eye(3)]))
    assert value[0] == pytest.approx(np.log(8)) and np.isnan(value[1])


def test_the_slope_in_a_jitter_is_resolved_on_its_own_terms():
    n = 4096
    ring = jd.operator(lambda v: 2 * v - jnp.roll(v, 1) - jnp.roll(v, -1), n)
    slope = jax.jit(
        jax.grad(lambda s, key: jd.trace(ring, lambda w: jnp.log(w + s), key=key).value)
    )
    expected = np.sum(1 / (4 * np.sin(np.pi * np.arange(n) / n) ** 2 + 1e-3))
    assert np.mean([slope(1e-3, key) for key in KEYS[:4]]) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("n", [100, 2100])
def test_a_skew_part_is_refused_where_it_would_show(n):
    drift = scipy.sparse.diags_array([0.005, -0.005], offsets=[1, -1], shape=(n, n))
    a = (path_laplacian(n) + 1e-3 * scipy.sparse.eye_array(n) + drift).astype(np.float32)
    with pytest.raises(ValueError, match="skew part"):
        jd.trace(a, lambda w: jnp.cos(1000 * w) if n == 100 else jnp.exp(-1000 * w))
    if n == 100:
        with pytest.raises(ValueError, match="skew part"):
            jd.logdet(a)
    assert jd.trace(a, lambda w: w).value == pytest.approx(a.trace(), rel=0.01)


def test_the_error_bar_holds_the_rounding_of_a_dominant_value():
    values = np.r_[1e-4, np.linspace(1, 2, 2999)].astype(np.float32)
    value, error = jd.trace(scipy.sparse.diags_array(values), jnp.reciprocal)
    assert abs(value - np.sum(1 / values.astype(float))) < 3 * error < 100
