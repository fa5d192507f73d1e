"""Graded, shifted, penalised and packed matrices: a converged value is as good as its entries."""

import itertools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import plans
import pytest
import scipy.linalg
import scipy.sparse
from helpers import (
    gaussian,
    hermitian,
    on_both_backends,
    orthonormal,
    path_laplacian,
    relative_error,
    with_eigenvalues,
    with_singular_values,
)
from hypothesis import example, given
from hypothesis import strategies as st

import jaxdecomp as jd

N, K = 120, 5
EPS = float(np.finfo(np.float32).eps)
seeds = st.integers(0, 10_000)


def scales(rng, length, decades):
    """A few outliers, a slope over all the decades, or two levels."""
    exponents = [
        rng.random(length) * (rng.permutation(length) < 3),
        rng.random(length),
        1.0 * (rng.random(length) < 0.3),
    ]
    return 10 ** (decades * exponents[rng.integers(3)])


def hard_hermitian(seed):
    rng = np.random.default_rng(seed)
    values = np.abs(gaussian(N, seed=seed)) + 0.1
    tied = np.repeat(np.sort(values)[::4], 4)
    a = with_eigenvalues(tied if rng.integers(2) else values, seed=seed)
    kind = rng.choice(["scaled", "penalised", "shifted"])
    if kind == "scaled":
        d = scales(rng, N, rng.uniform(0, 4.5))
        a = a * d * d[:, None]
    elif kind == "penalised":
        a = a + np.diag(scales(rng, N, rng.uniform(0, 9)) - 1)
    if kind == "shifted" or rng.integers(4) == 0:
        a = a + rng.choice([-1, 1]) * 10 ** rng.uniform(0, 5) * np.eye(N)
    return hermitian(a).astype(np.float32)


def assert_as_good_as_the_entries(result, a, which):
    values, vectors = np.linalg.eigh(a.astype(float))
    merit = {"largest": values, "smallest": -values, "magnitude": np.abs(values)}[which]
    order = np.argsort(-merit)[: len(result.eigenvalues)]
    size = np.abs(vectors[:, order])
    rounding = EPS * np.sum(size * (np.abs(a) @ size), axis=0)
    bound = 1e-5 * np.minimum(np.abs(values[order]), np.ptp(values)) + 8 * rounding
    assert result.info.converged
    assert np.all(np.abs(result.eigenvalues - values[order]) <= bound)


@on_both_backends
@pytest.mark.parametrize(
    ("method", "which", "form"),
    [
        ("dense", "largest", np.asarray),
        ("dense", "smallest", np.asarray),
        (plans.LANCZOS_OR_DENSE, "largest", np.asarray),
        (plans.LANCZOS_OR_DENSE, "smallest", np.asarray),
        ("lanczos", "largest", np.asarray),
        ("lanczos", "magnitude", np.asarray),
        (plans.DAVIDSON, "largest", scipy.sparse.csr_array),
        ("lanczos", "smallest", scipy.sparse.csr_array),
        ("lanczos", "smallest", lambda a: jd.operator(lambda v: jnp.asarray(a) @ v, N)),
    ],
    ids=lambda x: getattr(x, "__name__", x if isinstance(x, str) else "plan"),
)
@given(seed=seeds)
@example(seed=786)
@example(seed=1100)
def test_eigenvalues(method, which, form, seed):
    a = hard_hermitian(seed)
    assert_as_good_as_the_entries(jd.eigh(form(a), K, which=which, method=method), a, which)


@on_both_backends
@pytest.mark.parametrize(
    "method", ["dense", "lanczos", plans.GRAM_OR_DENSE, plans.LANCZOS_OR_DENSE]
)
@given(seed=seeds)
def test_singular_values(method, seed):
    rng = np.random.default_rng(seed)
    a = gaussian((300, N), seed=seed)
    if rng.integers(3) == 0:  # two columns that nearly agree
        a[:, 1] = a[:, 0] + 1e-3 * a[:, 1]
        a[:, :2] *= 3e3
    rows, columns = [(1, 0), (0, 1), (0.5, 0.5)][rng.integers(3)]
    a *= scales(rng, 300, rows * rng.uniform(0, 7))[:, None]
    a = (a * scales(rng, N, columns * rng.uniform(0, 7))).astype(np.float32)
    u, s, vh = np.linalg.svd(a.astype(float), full_matrices=False)
    rounding = EPS * np.sum(np.abs(u) * (np.abs(a) @ np.abs(vh.T)), axis=0)
    result = jd.svd(a, K, method=method)
    assert np.all(np.abs(result.S - s[:K]) <= (1e-5 * s + 8 * rounding)[:K])
    np.testing.assert_allclose(result.U.T @ result.U, np.eye(K), atol=3e-5)


@on_both_backends
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array, jd.moments])
@given(seed=seeds)
@example(seed=171)
def test_pca_in_mixed_units(form, seed):
    x = gaussian((400, 30), seed=seed) @ (np.eye(30) + 0.2) + 3
    x = (x * scales(np.random.default_rng(seed), 30, 6)).astype(np.float32)
    model = jd.pca(form(x), whiten=True)
    expected = np.linalg.svdvals(x - x.mean(axis=0, dtype=float)) ** 2 / 399
    np.testing.assert_allclose(model.explained_variance, expected, rtol=1e-4)
    np.testing.assert_allclose(np.cov(model.transform(x).T), np.eye(30), atol=1e-3)
    np.testing.assert_allclose(np.cov(jd.whiten(x, eps=0).T), np.eye(30), atol=1e-3)


def test_default_calls_with_one_feature_in_larger_units():
    x = gaussian((2000, 400), np.float32) * np.float32([1e6] + [1] * 399)
    expected = np.linalg.svdvals(x - x.mean(axis=0, dtype=float))[:4] ** 2 / 1999
    np.testing.assert_allclose(jd.pca(x, 4).explained_variance, expected, rtol=1e-4)
    for method in ("auto", "lanczos"):
        result = jd.eigh(np.cov(x.T).astype(np.float32), 4, method=method)
        np.testing.assert_allclose(result.eigenvalues, expected, rtol=1e-4)


def bosons(penalty):
    """Four on a chain of eight sites. Under a huge penalty they act as free fermions."""
    states = [s for s in itertools.product(range(5), repeat=8) if sum(s) == 4]
    place, hop = {s: i for i, s in enumerate(states)}, np.zeros((330, 330))
    for s, i in itertools.product(states, range(7)):
        if s[i]:
            moved = (*s[:i], s[i] - 1, s[i + 1] + 1, *s[i + 2 :])
            hop[place[moved], place[s]] = -np.sqrt(s[i] * moved[i + 1])
    return hop + hop.T + penalty * np.diag([sum(n * (n - 1) / 2 for n in s) for s in states])


@pytest.mark.parametrize("method", ["auto", "lanczos", "dense"])
def test_ground_state_and_its_gradient_under_a_huge_penalty(method):
    h, probe = bosons(1e8), gaussian(330, seed=1)

    def loss(h):
        energy, state = jd.eigh(h, 1, which="smallest", method=method)
        return (probe @ state[:, 0]) ** 2, energy

    gradient, energy = jax.jit(jax.grad(loss, has_aux=True))(h.astype(np.float32))
    np.testing.assert_allclose(energy, -2 * np.cos(np.pi * np.arange(1, 5) / 9).sum(), rtol=1e-5)
    w, v = np.linalg.eigh(h)
    turn = v[:, 1:] @ (probe @ v[:, 1:] / (w[0] - w[1:]))
    assert (
        relative_error(gradient, hermitian(2 * (probe @ v[:, 0]) * np.outer(turn, v[:, 0]))) < 1e-3
    )


@on_both_backends
def test_soft_modes_of_a_large_stiff_chain(dtype):
    """Masses 1e8 apart, at a size that no dense decomposition stands behind."""
    n = 3000
    d = np.where(np.arange(n) % 200 < 150, 1e4, 1 + np.arange(n) / n)
    a = scipy.sparse.diags_array(d) @ path_laplacian(n) @ scipy.sparse.diags_array(d)
    a = (a + scipy.sparse.diags_array(0.01 * d**2)).astype(np.finfo(dtype).dtype)
    bands = a.diagonal().astype(float), a.diagonal(1).astype(float)
    expected = scipy.linalg.eigvalsh_tridiagonal(*bands, "i", (0, 3), tol=1e-14)
    found = jd.eigh(a, 4, which="smallest").eigenvalues
    np.testing.assert_allclose(found, expected, rtol=1e-4 if dtype == np.float32 else 1e-10)


@pytest.mark.parametrize(("n", "form"), [(330, np.asarray), (600, np.asarray), (1100, None)])
def test_a_shift_does_not_cost_the_vectors(n, form):
    a = (400 * scipy.sparse.eye_array(n) - (n // 330) ** 2 * path_laplacian(n)).astype(np.float32)
    fiedler = np.cos(np.pi * (np.arange(n) + 0.5) / n) * (2 / n) ** 0.5
    # The longest path has a gap below the default `tol` times the spectrum's width.
    result = jd.eigh(a.toarray(), 2) if form else jd.eigh(a, 2, tol=2e-6)
    assert abs(fiedler @ result.eigenvectors[:, 1]) > 0.99


@on_both_backends
@pytest.mark.parametrize("method", ["dense", "lanczos"])
def test_true_zeros_converge_and_reach_f_as_zero(method):
    x = gaussian((3, N), np.float32)
    dead = x * (np.arange(N) < 3)
    for rows in (x, x * np.logspace(0, 3, N, dtype=np.float32), dead, 0 * x):
        a = rows.T @ rows
        result = jd.eigh(a, K, method=method)
        root = result.reconstruct(jnp.sqrt)
        assert np.linalg.norm(root @ root - a) <= 1e-5 * np.linalg.norm(a)
        for found in (result, jd.svd(a, K, method=method)):
            assert np.sum(found.reconstruct(jnp.sign) ** 2) == pytest.approx(3 * a.any(), abs=1e-4)
    graded = jd.eigh(np.diag(np.logspace(0, -12, N, dtype=np.float32)))
    assert np.trace(graded.reconstruct(jnp.sign)) == N


def test_a_packed_spectrum_under_jit_with_the_default_max_iter_spelled_out():
    values = -np.geomspace(1e-4, 1, 1030)
    solve = jax.jit(lambda a, max_iter: jd.eigh(a, 8, max_iter=max_iter))
    a = with_eigenvalues(values, np.float32)
    np.testing.assert_allclose(solve(a, 1000).eigenvalues, values[:8], rtol=1e-2)
    assert not solve(a, 5).info.converged


def test_a_packed_spectrum_beside_a_second_device():
    program = """
import jax, numpy as np, jaxdecomp as jd
q = np.linalg.qr(np.random.default_rng(0).normal(size=(600, 600)))[0]
a = ((q * np.logspace(-6, 0, 600)) @ q.T).astype("f")
assert jax.jit(lambda a: jd.eigh(a, 8, which="smallest").info.converged)(a)
"""
    two_devices = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", program], env=two_devices, timeout=300, check=True)


def test_the_derivative_falls_back_too():
    weight = gaussian((300, 300), np.float32)
    gradient = jax.jit(jax.grad(lambda a: jnp.sum(jd.svd(a, 8).reconstruct() * weight)))
    packed = with_singular_values((300, 300), 1 - np.geomspace(1e-7, 1, 300), np.float32)
    assert np.isfinite(gradient(packed)).all()
    a = with_singular_values((300, 300), 1 - np.geomspace(1e-3, 1, 300), np.float32)
    u, s, vh = np.linalg.svd(a.astype(float))
    c, kept = u.T @ weight @ vh.T, np.arange(300) < 8
    f, gaps = s * kept, np.where(kept == kept[:, None], 1, s[:, None] - s)
    same = np.where(kept == kept[:, None], kept, (f[:, None] - f) / gaps)
    opposite = (f[:, None] + f) / np.maximum(s[:, None] + s, 1e-9)
    expected = u @ (same * hermitian(c) + opposite * (c - c.T) / 2) @ vh
    assert relative_error(gradient(a), expected) < 2e-2


def test_an_orthogonal_start_computed_in_float32_is_a_tie():
    q = jnp.linalg.qr(jnp.asarray(gaussian((64, 64), np.float32)))[0]
    weight = orthonormal(64, 64, seed=1)
    for solve, a in ((jd.svd, q), (jd.eigh, q.T @ q)):
        loss = lambda a, solve=solve: jnp.sum(solve(a, 4).reconstruct() * weight)  # noqa: E731
        assert np.abs(jax.jit(jax.grad(loss))(a)).max() < 10


@on_both_backends
def test_magnitude_prefers_the_positive_value():
    a = with_eigenvalues(np.concatenate([[3, -3, 2, -2], np.linspace(-1, 1, N - 4)]), np.float32)
    for method, seed in itertools.product(("dense", "lanczos"), range(8)):
        found = jd.eigh(a, 3, which="magnitude", method=method, key=jax.random.key(seed))
        np.testing.assert_allclose(found.eigenvalues, [3, -3, 2], rtol=1e-5)
    slow_end = with_eigenvalues(np.append(-0.999, 1 - np.geomspace(1e-4, 1, N - 1)), np.float32)
    assert jd.eigh(slow_end, 1, which="magnitude", method="lanczos").eigenvalues[0] > 0.999


def weakly_connected(rng):
    points = 8 * rng.normal(size=(40, 2))
    weights = np.exp(-np.sum((points[:, None] - points) ** 2, axis=-1)) * (1 - np.eye(40))
    return np.diag(weights.sum(axis=1)) - weights


def low_rank_in_mixed_units(rng):
    rows = rng.normal(size=(3, 40)) * 10 ** rng.uniform(-3, 3, 40)
    return rows.T @ rows


def constrained(rng):
    ties = np.eye(40)[:20:2] - np.eye(40)[1:20:2]
    return hermitian(rng.normal(size=(40, 40))) + 1e6 * ties.T @ ties


@on_both_backends
@pytest.mark.parametrize("build", [weakly_connected, low_rank_in_mixed_units, constrained])
def test_all_pairs_converge_where_some_values_are_rounding_error(build, dtype):
    for seed in range(20):
        a = build(np.random.default_rng(seed)).astype(np.finfo(dtype).dtype)
        exact, bound = np.linalg.eigvalsh(a.astype(float)), 16 * np.finfo(dtype).eps * abs(a).max()
        np.testing.assert_allclose(jd.eigh(a).eigenvalues, exact[::-1], atol=bound)
        np.testing.assert_allclose(jd.svd(a).S, np.sort(abs(exact))[::-1], atol=bound)


@pytest.mark.parametrize("unit", [1e-3, 1e-6, 0])
def test_the_gradient_of_a_span_that_holds_a_very_soft_pair(unit):
    x, weight = gaussian((100, 12)) * np.append(unit, np.ones(11)), hermitian(gaussian((12, 12)))
    a = np.cov(x.T).astype(np.float32)
    w, v = np.linalg.eigh(a.astype(float))
    turn = v[:, 3:] @ (v[:, 3:].T @ weight @ v[:, :3] / (w[:3] - w[3:, None]))

    def loss(a):
        return jnp.sum(weight * jd.eigh(a, 3, which="smallest").reconstruct(jnp.ones_like))

    assert relative_error(jax.jit(jax.grad(loss))(a), hermitian(2 * turn @ v[:, :3].T)) < 1e-4


@on_both_backends
@pytest.mark.parametrize("row", [0, 150, 299])
def test_one_outlying_row_does_not_round_the_others_away(row):
    x = gaussian((300, 12), np.float32)
    x[row] *= 1e6
    expected = np.linalg.svdvals(x - x.mean(axis=0, dtype=float))[:3] ** 2 / 299
    np.testing.assert_allclose(jd.pca(x, 3).explained_variance, expected, rtol=1e-3)


@on_both_backends
def test_a_square_matrix_with_rows_over_twelve_decades():
    for seed in range(8):
        rng = np.random.default_rng(seed)
        a = (rng.normal(size=(30, 30)) * 10 ** rng.uniform(-6, 6, (30, 1))).astype(np.float32)
        expected = scipy.linalg.lapack.dgejsv(a.T.astype(float))[0]  # Jacobi keeps small values
        np.testing.assert_allclose(jd.svd(a).S, expected, rtol=1e-3)


BLOCK = with_eigenvalues(np.linspace(5, 1, N))


@on_both_backends
@pytest.mark.parametrize("solve", [jd.eigh, jd.svd])
def test_a_penalty_up_to_the_largest_float_leaves_the_other_values_their_digits(solve):
    expected = np.linalg.eigvalsh(BLOCK[2:, 2:].astype("f").astype(float))[::-1]
    for penalty in (1e30, 1e32, 1e35, 3e38):
        result = solve((BLOCK + np.diag(penalty * (np.arange(N) < 2))).astype("f"))
        values = tuple(result)[solve is jd.svd][2:]
        np.testing.assert_allclose(values, expected, rtol=2e-5)
        assert np.all(np.abs(values - expected) <= result.errors[2:])


@on_both_backends
@pytest.mark.parametrize("power", [0, 1], ids=["columns", "rows and columns"])
def test_an_iteration_reaches_the_values_beside_two_huge_ones(power):
    for size in (1e10, 1e14, 1e20):
        units = np.where(np.arange(N) < 2, size ** (1 / (1 + power)), 1)
        a = (BLOCK * units * units[:, None] ** power).astype("f")
        rest = a.astype(float)[:, 2:]
        if power:  # the Schur complement
            rest = rest[2:] - a[2:, :2] @ np.linalg.solve(a[:2, :2].astype(float), rest[:2])
        else:
            rest -= a[:, :2] @ np.linalg.lstsq(a[:, :2].astype(float), rest)[0]
        values = jd.svd(a, K, method="lanczos").S
        np.testing.assert_allclose(values[2:], np.linalg.svdvals(rest)[: K - 2], rtol=2e-5)
