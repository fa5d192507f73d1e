"""Whitening as a layer: ZCA, and PCA with `whiten=True`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import central_difference, gaussian, orthonormal, pairing, relative_error
from jax.test_util import check_grads

import jaxdecomp as jd


def reference(x, eps=1e-5, weights=None):
    x = np.asarray(x, np.float64)
    w, v = np.linalg.eigh(np.cov(x.T, aweights=weights))
    return (x - np.average(x, 0, weights)) @ (v / np.sqrt(np.abs(w) + eps)) @ v.T


def isotropic(n, d):
    """Rows whose covariance is exactly the identity."""
    x = orthonormal(n, d)
    return np.linalg.qr(x - x.mean(axis=0))[0] * np.sqrt(n - 1)


@pytest.mark.parametrize("shape", [(300, 10), (10, 30)])
def test_matches_the_formula(shape):
    x = (gaussian(shape) * np.logspace(1, -3, shape[1])).astype(np.float32)
    weights = np.random.default_rng(0).uniform(0.1, 1, len(x))
    assert relative_error(jd.whiten(x, weights=weights), reference(x, 1e-5, weights)) < 1e-3


def test_faint_rows_are_as_accurate_as_the_others():
    x, weights = gaussian((100, 5), np.float32), np.ones(100, np.float32)
    slope = jax.jit(jax.grad(lambda w: jd.pca(x, 1, weights=w).explained_variance[0]))
    weights[0] = 1e-6
    expected = central_difference(
        lambda w: np.linalg.eigvalsh(np.cov(x.T, aweights=w))[-1], weights, np.eye(100)[0], 1e-7
    )
    for weights[0] in (1e-6, 1e-12, 1e-20):
        row = jd.whiten(x, weights=weights)[0]
        assert relative_error(row, reference(x, weights=weights)[0]) < 1e-5
        assert slope(weights)[0] == pytest.approx(expected, rel=1e-4)
    weights[0] = 0
    assert slope(weights)[0] == 0


def test_null_directions_come_out_as_zero():
    x = (gaussian((300, 3)) @ gaussian((3, 10), seed=1)).astype(np.float32)
    for data, eps in [(x, 0.0), (1e20 * x, 1e-5), (x + 1e3, 0.0)]:
        covariance = np.cov(np.asarray(jd.whiten(data, eps=eps)).T)
        np.testing.assert_allclose(np.linalg.eigvalsh(covariance), [0] * 7 + [1] * 3, atol=1e-4)


@pytest.mark.slow
def test_exact_derivatives_at_tied_variances_and_dead_channels(x64):
    x = np.pad(isotropic(12, 3), ((0, 0), (0, 2)))
    layer = jax.jit(lambda x, eps: jd.whiten(x, eps=eps))
    check_grads(layer, (x, 0.1), order=2, modes=("fwd", "rev"), eps=1e-5)


def test_whitened_pca_scores_at_tied_variances(x64):
    x, probe, direction = isotropic(12, 3), gaussian((12, 12)), gaussian((12, 3), seed=1)

    def loss(x):
        scores = jd.pca(x, whiten=True).transform(x)
        return jnp.sum(probe * (scores @ scores.T))

    expected = central_difference(
        lambda x: np.sum(probe * (reference(x, 0) @ reference(x, 0).T)), x, direction
    )
    # The scores come from single pairs, whose losses at a tie are right to 1e-4 in float64.
    assert pairing(jax.jit(jax.grad(loss))(x), direction) == pytest.approx(expected, rel=1e-4)


def test_layer_trains_on_padded_rank_deficient_batches():
    x = gaussian((4, 24, 3), np.float32) @ gaussian((3, 8), np.float32, seed=1)
    mask = np.arange(24) < np.array([24, 17, 5, 0])[:, None]
    target = np.where(mask, np.tanh(x[..., 0]), 0)
    params = {"mix": jnp.eye(8).at[:, -2:].set(0), "read": jnp.zeros(8)}
    optimizer = optax.adam(0.02)

    def loss(params):
        hidden = jnp.where(mask[..., None], x @ params["mix"], jnp.nan)
        return jnp.mean((jd.whiten(hidden, weights=mask) @ params["read"] - target) ** 2)

    def step(carry, _):
        params, state = carry
        value, gradient = jax.value_and_grad(loss)(params)
        update, state = optimizer.update(gradient, state)
        return (optax.apply_updates(params, update), state), value

    losses = jax.lax.scan(step, (params, optimizer.init(params)), length=100)[1]
    assert np.isfinite(losses).all() and losses[-1] < 0.5 * losses[0]


def _plain(x, eps):
    centred = x - x.mean(axis=0, keepdims=True)
    u, s, vh = np.linalg.svd(centred / (len(x) - 1) ** 0.5, full_matrices=False)
    gain = np.where(s > 1e-12 * s[0], s / np.hypot(s, eps**0.5), 0)
    return (len(x) - 1) ** 0.5 * (u * gain) @ vh


@pytest.mark.parametrize("shape", [(16, 64), (60, 6)])
def test_both_routes_at_any_scale_and_rank(shape):
    plain, target, direction = (gaussian(shape, seed=seed) for seed in range(3))
    step = jax.jit(
        jax.value_and_grad(lambda x, eps: jnp.sum(jd.whiten(x, eps=eps) * target), (0, 1))
    )
    for first, scale, eps in (
        (1, 1, 1e-2),
        (1e3, 1, 1e-5),
        (0, 1, 1e-2),
        (1, 1e-20, 0),
        (1, 1e-22, 1e-5),
    ):
        units = scale * np.append(first, np.ones(shape[1] - 1))
        x = (plain * units).astype(np.float32)

        def loss(t, eps=eps, x=x, units=units):
            return np.sum(_plain(x + t * units * direction, eps) * target)

        value, (to_x, to_eps) = step(x, np.float32(eps))
        assert value == pytest.approx(loss(0), rel=1e-3, abs=0)
        expected = (loss(1e-6) - loss(-1e-6)) / 2e-6
        assert np.sum(np.float64(to_x) * units * direction) == pytest.approx(
            expected, rel=3e-3, abs=0
        )
        if eps == 1e-2:
            assert to_eps == pytest.approx(
                (loss(0, eps + 1e-8) - loss(0, eps - 1e-8)) / 2e-8, rel=1e-3
            )
