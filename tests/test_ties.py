"""Derivatives at repeated values, against closed forms and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    central_difference,
    gaussian,
    hermitian,
    orthonormal,
    relative_error,
    spectrum,
    wide_dtype,
    with_eigenvalues,
    with_singular_values,
)
from jax.test_util import check_grads

import jaxdecomp as jd

GAPS = [0, 1e-14, 1e-12, 1e-10, 1e-8, 1e-7, 1e-6, 1e-5, 3e-5, 1e-4, 1e-3, 1e-2]
# Each function, written for NumPy and for JAX.
FUNCTIONS = {
    "identity": lambda x, xp: x,
    "inverse root": lambda x, xp: 1 / xp.sqrt(x),
    "logarithm": lambda x, xp: xp.log(x),
    "ones": lambda x, xp: xp.ones_like(x),
    "threshold": lambda x, xp: xp.maximum(x - 4, 0),
}


def exact_eigh(a, k, f):
    w, v = np.linalg.eigh(hermitian(a))
    return (v[:, -k:] * f(w[-k:], np)) @ v[:, -k:].conj().T


def exact_svd(a, k, f):
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    return (u[:, :k] * f(s[:k], np)) @ vh[:k]


PROBLEMS = {
    "eigh": (jd.eigh, exact_eigh, (30, 30), lambda w, dtype: with_eigenvalues(w, dtype)),
    "svd": (jd.svd, exact_svd, (30, 36), lambda s, dtype: with_singular_values((30, 36), s, dtype)),
}


def every_function(result):
    def chosen(x):  # one compiled program serves all the functions
        return jnp.stack([f(x, jnp) for f in FUNCTIONS.values()])

    return jax.vmap(lambda i: result.reconstruct(lambda x: chosen(x)[i]))(
        jnp.arange(len(FUNCTIONS))
    )


@pytest.mark.parametrize("problem", PROBLEMS)
def test_no_cliff_as_kept_values_meet(problem, dtype):
    solve, exact, shape, build = PROBLEMS[problem]
    single = np.finfo(dtype).bits == 32
    direction = gaussian(shape, wide_dtype(dtype), seed=5)
    direction = hermitian(direction) if problem == "eigh" else direction

    def along(a):
        def value(t):
            return every_function(solve(a + t * direction.astype(dtype), 4, method="lanczos"))

        return jax.jvp(lambda t: jax.jvp(value, (t,), (1.0,))[1], (0.0,), (1.0,))

    along = jax.jit(along)
    for gap in GAPS:
        a = build(spectrum([5 + 2 * gap, 5 + gap, 5, 3], 30, start=1), wide_dtype(dtype))
        for f, first, second in zip(FUNCTIONS.values(), *along(a.astype(dtype)), strict=True):

            def value(a, f=f):
                return exact(a, 4, f)

            slope = central_difference(value, a, direction)
            assert relative_error(first, slope) < (2e-3 if single else 1e-6), gap
            bend = (value(a + 1e-4 * direction) - 2 * value(a) + value(a - 1e-4 * direction)) / 1e-8
            assert relative_error(second, bend) < (1e-2 if single else 1e-4), gap


def test_projector_from_single_vectors_near_a_tie(dtype):
    weight = hermitian(gaussian((30, 30), dtype, seed=1))

    def loss(a):
        v = jd.eigh(a, 3).eigenvectors
        return jnp.sum(weight.conj() * (v @ v.conj().T)).real

    gradient = jax.jit(jax.grad(loss))
    for gap in GAPS:  # the projector's derivative is a self-adjoint map
        a = with_eigenvalues(spectrum([5 + gap, 5, 3], 30, start=1), wide_dtype(dtype))
        slope = central_difference(lambda a: exact_eigh(a, 3, FUNCTIONS["ones"]), a, weight)
        error = relative_error(gradient(a.astype(dtype)).conj(), slope)
        assert error < (2e-3 if dtype == np.float32 else 1e-6), gap


def test_inverse_root_at_the_identity_with_a_closed_over_shift(x64):
    def inverse_root(a, shift):
        return jd.eigh(hermitian(a)).reconstruct(lambda x: jax.lax.rsqrt(x + shift))

    check_grads(jax.jit(inverse_root), (jnp.eye(5), 0.5), order=2, modes=("fwd", "rev"), eps=1e-5)


@pytest.mark.parametrize("shape", [(4, 4), (4, 6)])
@pytest.mark.slow
def test_polar_factor_of_an_orthogonal_matrix(x64, shape):
    polar = jax.jit(lambda a: jd.svd(a).reconstruct(jnp.ones_like))
    a = orthonormal(*shape[::-1], np.complex128).T
    check_grads(polar, (a,), order=2, modes=("fwd", "rev"), eps=1e-5)


@pytest.mark.parametrize("shape", [(9, 5), (5, 9), (600, 5)])
def test_all_triplets_of_a_rank_deficient_matrix(x64, shape):
    a, direction = with_singular_values(shape, [3.0, 1.0]), gaussian(shape, seed=3)
    functions = [None, jnp.tanh, lambda s: jnp.maximum(s - 2, 0)]

    @jax.jit
    def derivatives(a):
        def value(t):
            return jnp.stack([jd.svd(a + t * direction).reconstruct(f) for f in functions])

        return jax.jvp(lambda t: jax.jvp(value, (t,), (1.0,))[1], (0.0,), (1.0,))

    for point in (a, 0 * a):
        first, second = derivatives(point)
        np.testing.assert_allclose(first[0], direction, atol=1e-12)
        np.testing.assert_allclose(second[0], 0, atol=1e-10)
        for i, f in enumerate([lambda s, xp: xp.tanh(s), lambda s, xp: xp.maximum(s - 2, 0)], 1):
            below, at, above = (exact_svd(point + t * direction, 5, f) for t in (-1e-5, 0, 1e-5))
            np.testing.assert_allclose(first[i], (above - below) / 2e-5, atol=1e-6)
            np.testing.assert_allclose(second[i], (above - 2 * at + below) / 1e-10, atol=1e-3)


def test_functions_without_a_slope_stay_finite_at_null_values():
    a = with_singular_values((9, 5), [3.0, 1.0], np.float32)

    @jax.jit
    @jax.grad
    def gradient(a):
        result, covariance = jd.svd(a), jd.eigh(a.T @ a)
        inverse_root = covariance.reconstruct(lambda x: jnp.where(x > 1e-4, x**-0.5, 0))
        return result.reconstruct(jnp.ones_like).sum() + inverse_root.sum()

    for point in (a, 0 * a):
        assert np.abs(gradient(point)).max() < 100


def least_norm_tangent(a, values, vectors, direction):
    """Of the projector on `vectors`, by the pseudo-inverse of each shifted matrix."""
    outside = np.eye(len(a)) - vectors @ vectors.conj().T
    tangent = np.zeros_like(a)
    for value, vector in zip(values, vectors.T, strict=True):
        gaps, directions = np.linalg.eigh(outside @ (value * np.eye(len(a)) - a) @ outside)
        kept = directions[:, np.abs(gaps) > 1e-3]
        turn = kept @ (kept.conj().T @ direction @ vector / gaps[np.abs(gaps) > 1e-3])
        tangent += np.outer(turn, vector.conj())
    return 2 * hermitian(tangent)


@pytest.mark.parametrize("method", ["lanczos", "dense"])
def test_eigh_with_ties_at_and_past_the_cut(dtype, method):
    direction = hermitian(gaussian((30, 30), dtype, seed=1))

    @jax.jit
    def tangent(a):
        def projector(a):
            result = jd.eigh(a, 3, method=method)
            return result.reconstruct(jnp.ones_like), tuple(result)

        return jax.jvp(projector, (a,), (direction,), has_aux=True)[1:]

    for values in (
        np.array([5, 4, 3] + [1.0] * 27),
        np.pad([5.0, 4, 3], (0, 27)),
        spectrum([5, 3, 3, 3, 3], 30),
        np.pad([5.0, 3], (0, 28)),
        np.ones(30),
        np.zeros(30),
    ):
        a = with_eigenvalues(values, wide_dtype(dtype))
        found, pairs = tangent(a.astype(dtype))
        expected = least_norm_tangent(a, *(np.asarray(x, a.dtype) for x in pairs), direction)
        np.testing.assert_allclose(found, expected, atol=2e-4 if dtype == np.float32 else 1e-7)


@pytest.mark.parametrize("method", ["lanczos", "dense"])
def test_svd_with_ties_at_and_past_the_cut(x64, method):
    direction = gaussian((36, 30), seed=1)

    @jax.jit
    def tangent(a):
        def polar(a):
            result = jd.svd(a, 3, method=method)
            return result.reconstruct(jnp.ones_like), tuple(result)

        return jax.jvp(polar, (a,), (direction,), has_aux=True)[1:]

    def dilation(a):
        return np.block([[np.zeros((36, 36)), a], [a.T, np.zeros((30, 30))]])

    for values in (np.pad([5.0, 4, 3], (0, 27)), spectrum([5, 3, 3, 3, 3], 30), np.ones(30)):
        a = with_singular_values((36, 30), values)
        found, (u, s, vh) = jax.device_get(tangent(a))
        vectors = np.vstack([u, vh.T]) / np.sqrt(2)
        expected = 2 * least_norm_tangent(dilation(a), s, vectors, dilation(direction))[:36, 36:]
        np.testing.assert_allclose(found, expected, atol=1e-7)
    for values in ([5.0, 3.0], [0.0]):
        assert np.abs(tangent(with_singular_values((36, 30), values))[0]).max() < 10


def test_a_third_derivative_is_refused():
    def f(t):
        return jd.eigh(t * jnp.eye(2)).reconstruct(jnp.log).sum()

    with pytest.raises(NotImplementedError, match="no third"):
        jax.eval_shape(jax.jacfwd(jax.jacfwd(jax.jacfwd(f))), 1.0)


@pytest.mark.parametrize("start", [0.0, 1.0])
def test_training_from_a_degenerate_start(start):
    x = gaussian((64, 8), np.float32)
    y = x @ with_singular_values((8, 8), [3.0, 2.0], np.float32)
    optimizer = optax.adam(0.05)

    @jax.jit
    def step(weight, state):
        loss, gradient = jax.value_and_grad(
            lambda w: jnp.mean((x @ jd.svd(w, 2).reconstruct() - y) ** 2)
        )(weight)
        update, state = optimizer.update(gradient, state)
        return weight + update, state, loss, gradient

    weight = start * jnp.eye(8)
    state, losses = optimizer.init(weight), []
    for _ in range(300):
        weight, state, loss, gradient = step(weight, state)
        assert np.isfinite(gradient).all()
        losses.append(loss)
    assert losses[-1] < 0.01 * losses[0]
