"""Reverse gradients of losses on unpacked pairs, swept over float32 clusters of every width."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    gaussian,
    hermitian,
    relative_error,
    with_eigenvalues,
)

import jaxdecomp as jd


@jax.jit
@jax.grad
def two_functions_and_a_determinant(a, weights, share):
    w, v = jd.eigh(a)
    heights = jnp.stack([jax.lax.rsqrt(w + 1), jnp.log(w + 2), jnp.ones_like(w)])
    return jnp.einsum("rij,ik,rk,jk", weights, v, heights, v) + share * jnp.log(w + 1).sum()


def error_of_two_functions(a, weights, share):
    w, v = np.linalg.eigh(a.astype(float))
    roots, gaps = np.sqrt(w + 1), (w[:, None] - w) / (w + 2) + 1e-30
    slopes = (
        -1 / (roots[:, None] * roots * (roots[:, None] + roots)),
        np.log1p(gaps) / gaps / (w + 2),
    )
    core = sum(x * (v.T @ g @ v) for x, g in zip(slopes, weights, strict=False))
    expected = v @ (hermitian(core) + np.diag(share / (w + 1))) @ v.T
    return relative_error(two_functions_and_a_determinant(a, weights.astype("f"), share), expected)


def clusters(n=64):
    for copies in (2, 4, 8, 32, n - 1):
        for gap in (0, 1e-6, 1e-5, 1e-4):
            for lowest in (0, 5):
                steps = np.arange(copies)
                yield np.append(
                    lowest + max(lowest, 1) * gap * steps, np.linspace(9, 20, n - copies)
                )
    for rate in (0.1, 0.5, 0.8):
        yield from (lowest + 10 * rate ** np.arange(n) for lowest in (0, 5))


def test_one_function_or_the_span_in_any_cluster():
    for seed, values in enumerate(clusters()):
        for a in (np.diag(values).astype("f"), with_eigenvalues(values, "f", seed)):
            for function, share in ((0, 0.0), (0, 1.0), (1, 1.0), (2, 1.0)):
                weights = gaussian((3, 64, 64), seed=seed) * np.eye(3)[function, :, None, None]
                assert error_of_two_functions(a, weights, share) < 2e-2, (values, function, share)


@pytest.mark.parametrize(("cluster", "function", "seed"), [(12, 0, 212), (0, 2, 900)])
def test_noise_in_one_quotient_beside_zero_refutes_nothing(cluster, function, seed):
    a = with_eigenvalues(list(clusters())[cluster], "f", cluster)
    weights = gaussian((3, 64, 64), seed=seed) * np.eye(3)[function, :, None, None]
    assert error_of_two_functions(a, weights, 1.0) < 2e-2


def test_a_sum_or_one_entry_of_a_function_at_the_identity():
    for weight in (np.ones((64, 64)), np.outer(*np.eye(64)[:2]), np.eye(64)):
        for share in (0.0, 1.0):
            weights = weight * np.eye(3)[0, :, None, None]
            assert error_of_two_functions(5 * np.eye(64, dtype="f"), weights, share) < 2e-2


def test_two_functions_are_right_or_nan():
    for seed, values in enumerate(clusters()):
        weights = gaussian((3, 64, 64), seed=seed) * np.array([1, 1, 0])[:, None, None]
        error = error_of_two_functions(with_eigenvalues(values, "f", seed), weights, 0.0)
        copies = np.sum(values == 5)
        assert error < 5e-2 if copies in (2, 4) else not error > 5e-2, values
        assert np.isnan(error) or copies < 63


def test_two_tied_values_among_close_neighbours_go_by_the_line_through_all():
    a = with_eigenvalues(np.append(1e-5 * np.arange(32), np.linspace(9, 20, 32)), "f", 28)
    for function, seed in ((0, 328), (0, 528), (2, 228), (2, 428)):
        weights = gaussian((3, 64, 64), seed=seed) * np.eye(3)[function, :, None, None]
        assert error_of_two_functions(a, weights, 1.0) < 2e-2
