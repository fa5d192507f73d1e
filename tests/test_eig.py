"""The leading eigenpairs of matrices that are not Hermitian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
from helpers import central_difference, gaussian, member, pairing, relative_error, with_eigenvalues
from jax.experimental.sparse import BCOO
from jax.test_util import check_grads

import jaxdecomp as jd

N = 160
MERIT = {"magnitude": np.abs, "largest": np.real, "smallest": lambda w: -w.real}


def similar_to(*blocks, n=N, dtype=float, seed=0):
    """Those blocks, and a disc of radius 1, in a basis that is not orthogonal."""
    rest = n - sum(len(np.atleast_2d(block)) for block in blocks)
    core = scipy.linalg.block_diag(*blocks, 0.9 * gaussian((rest, rest), seed=seed) / rest**0.5)
    basis = np.eye(n) + 0.3 * gaussian((n, n), dtype, seed + 1) / n**0.5
    return (basis @ core @ np.linalg.inv(basis)).astype(dtype)


def spiral(value):
    return np.array([[value.real, -value.imag], [value.imag, value.real]])


def damped_rotations(seed, count=100):
    rng = np.random.default_rng(seed)
    values = rng.uniform(0.9, 1.002, count) * np.exp(1j * rng.uniform(0, np.pi, count))
    return scipy.linalg.block_diag(*map(spiral, values)).astype(np.float32), np.abs(values).max()


def assert_leading(result, a, which="magnitude"):
    (values, vectors), a = map(np.asarray, result), np.asarray(a, complex)
    every, k = np.linalg.eigvals(a), len(values)
    tol = (1e-4 if values.dtype == np.complex64 else 1e-9) * np.abs(every).max()
    assert result.info.converged
    np.testing.assert_allclose(
        MERIT[which](values), np.sort(MERIT[which](every))[::-1][:k], atol=tol, rtol=0
    )
    assert np.linalg.norm(a @ vectors - vectors * values[None], axis=0).max() <= tol
    assert np.linalg.svdvals(vectors)[-1] > 1e-2
    basis, core = np.asarray(result.basis, complex), np.asarray(result.core)
    assert np.linalg.norm(a @ basis - basis @ core) <= 5 * tol


def hard_matrices(dtype):
    peaks = similar_to(3, -2.5, spiral(1 + 2j), spiral(-1.5 + 0.5j), 1.4, dtype=dtype)
    return [
        peaks,
        peaks * 1e-25,
        peaks * 1e25,
        gaussian((N, N), dtype),
        damped_rotations(7, N // 2)[0].astype(dtype),
        similar_to(2, 2, 2, 2, -2.2, -2.2, -2.2, dtype=dtype),  # more copies than the block has
        gaussian((N, 2), dtype) @ gaussian((2, N), dtype, 1),
        np.eye(N, dtype=dtype),
        np.zeros((N, N), dtype),
    ]


@pytest.mark.parametrize("method", ["dense", "arnoldi"])
@pytest.mark.parametrize("which", MERIT)
def test_hard_spectra(method, which, dtype):
    for a in hard_matrices(dtype):
        assert_leading(jd.eig(a, 5, which=which, method=method), a, which)


@pytest.mark.parametrize("method", ["dense", "arnoldi"])
def test_hard_spectra_under_jit(method, dtype):
    which = "magnitude" if dtype == np.float32 else "smallest"
    solve = jax.jit(lambda a: jd.eig(a, 5, which=which, method=method))
    for a in hard_matrices(dtype):
        assert_leading(solve(a), a, which)


@pytest.mark.parametrize("method", ["dense", "arnoldi"])
def test_order_phase_conditions_and_warm_starts(method):
    a = similar_to(-3, 3, spiral(1 + 2j), spiral(2j), dtype=np.float32)
    result = jd.eig(a, 5, method=method)
    np.testing.assert_allclose(result.eigenvalues, [3, -3, 1 + 2j, 1 - 2j, 2j], atol=1e-4)
    values, left, right = scipy.linalg.eig(a.astype(float), left=True)
    places = np.abs(values[:, None] - np.asarray(result.eigenvalues)[None]).argmin(axis=0)
    left, right = left[:, places], right[:, places]
    np.testing.assert_allclose(
        result.conditions, 1 / np.abs(np.sum(left.conj() * right, axis=0)), rtol=0.1
    )
    assert np.all(np.abs(result.eigenvalues - values[places]) <= result.errors)
    pivots = right[np.abs(right).argmax(axis=0), np.arange(5)]
    assert relative_error(result.eigenvectors, right * (np.abs(pivots) / pivots)[None]) < 1e-3

    warm = jd.eig(a, 5, method=method, init=1j * result.eigenvectors)
    assert relative_error(warm.eigenvectors, 1j * result.eigenvectors) < 1e-3
    assert warm.info.matvecs <= result.info.matvecs
    overtaken = similar_to(-3, 3, spiral(1 + 2j), spiral(2j), 3.1, dtype=np.float32)
    assert_leading(jd.eig(overtaken, 5, method=method, init=result), overtaken)


def test_a_repeated_value_has_orthonormal_vectors_and_its_own_condition():
    a = with_eigenvalues(np.r_[2, 2, 2, np.linspace(1, 0, N - 3)], np.float32)
    for method in ("dense", "arnoldi"):
        result = jd.eig(a, 5, method=method)
        vectors = np.asarray(result.eigenvectors)
        np.testing.assert_allclose(vectors.conj().T @ vectors, np.eye(5), atol=1e-2)
        assert result.conditions.max() < 2


def test_a_permutation_whose_values_have_one_magnitude():
    values = jd.eig(np.roll(np.eye(N), 1, axis=0), 5).eigenvalues
    np.testing.assert_allclose(
        values, np.exp(2j * np.pi * np.array([0, 1, -1, 2, -2]) / N), atol=1e-5
    )


def test_pagerank_and_its_gradient_match_the_linear_solve(x64):
    n = 2000
    links = (
        scipy.sparse.random_array((n, n), density=0.003, rng=0)
        + scipy.sparse.eye_array(n, k=1)
        + scipy.sparse.eye_array(n, k=1 - n)
    )
    walk = (links / links.sum(axis=0)).tocsc()
    stored, weight = BCOO.from_scipy_sparse(walk), gaussian(n)

    def ours(damping):
        google = jd.operator(lambda v: damping * (stored @ v) + (1 - damping) * v.mean(), n)
        vector = jd.eig(google, 1).eigenvectors[:, 0].real
        return weight @ vector / vector.sum()

    def exact(damping):
        return weight @ np.linalg.solve(
            np.eye(n) - damping * walk.toarray(), np.full(n, (1 - damping) / n)
        )

    value, slope = jax.jit(jax.value_and_grad(ours))(0.85)
    assert value == pytest.approx(exact(0.85), rel=1e-7)
    assert slope == pytest.approx(central_difference(exact, 0.85, 1), rel=1e-6)


@pytest.mark.parametrize("method", ["dense", pytest.param("arnoldi", marks=pytest.mark.slow)])
def test_convection_is_right_or_refused(method, x64):
    def convection(drift):
        a = scipy.sparse.diags_array([1 + drift, -2, 1 - drift], offsets=[-1, 0, 1], shape=(N, N))
        return a, -2 + 2 * (1 - drift**2) ** 0.5 * np.cos(np.pi * np.arange(1, 5) / (N + 1))

    for drift in (0.02, 0.1, 0.2, 0.3, -0.375, -0.5, 0.6, -0.875, 0.9):
        a, expected = convection(drift)
        result = jd.eig(a, 4, which="largest", method=method, strict=False)
        error = np.abs(result.eigenvalues - expected)
        assert result.info.converged or abs(drift) > 0.1
        assert not result.info.converged or np.all(
            error <= np.minimum(2 * result.errors, -expected / 10)
        )
    with pytest.raises(jd.ConvergenceError, match="no right digit"):
        q = np.linalg.qr(gaussian((N, N)))[0]
        jd.eig(q @ a @ q.T, 4, which="largest")


def test_an_unstable_mode_is_not_hidden_by_faster_oscillations():
    modes = np.r_[
        -np.linspace(0.5, 1, 76) + 1j * np.linspace(1, 20, 76), -0.1 + 40j, -0.2 + 50j, -0.3 + 60j
    ]
    a = scipy.linalg.block_diag(*map(spiral, modes), np.diag([0.5, -1])).astype(np.float32)
    assert_leading(jd.eig(a, 5, which="largest", method="arnoldi"), a, "largest")


def test_small_graphs_whose_zeros_are_defective():
    graphs = (np.random.default_rng(0).random((300, 6, 6)) < 0.2).astype(np.float32)
    result = jd.eig(graphs, 3)
    exact = np.sort(np.abs(np.linalg.eigvals(graphs.astype(float))))[:, :-4:-1]
    np.testing.assert_allclose(
        np.abs(result.eigenvalues), exact, atol=3e-2
    )  # eps^(1/4), in a block of four


@pytest.mark.slow
def test_units_cost_nothing():
    a, units = similar_to(3, 2, dtype=np.float32), np.logspace(-4, 4, N, dtype=np.float32)
    np.testing.assert_allclose(
        jd.eig(a * units[None] / units[:, None], 2).eigenvalues, [3, 2], rtol=1e-4
    )
    gradient = jax.jit(jax.grad(lambda a: jd.eig(a, 2).eigenvalues[0].real))
    scales = units[None] / units[:, None]
    assert relative_error(gradient(a * scales), np.asarray(gradient(a)) / scales) < 1e-2
    a[7, 7] = 1e8
    expected = sorted(np.linalg.eigvals(a.astype(float)), key=abs)[:-3:-1]
    np.testing.assert_allclose(jd.eig(a, 2).eigenvalues, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("n", "k", "kind"),
    [(6, 3, float), (5, 5, complex), (N, 2, float)],
)
@pytest.mark.slow
def test_two_derivatives_in_both_modes(n, k, kind, x64):
    a = similar_to(3, spiral(1 + 2j), n=n) if kind is float else gaussian((n, n), kind)
    check_grads(
        jax.jit(lambda a: tuple(jd.eig(a / n**0.5, k))),
        (a * n**0.5,),
        order=2,
        modes=("fwd", "rev"),
        eps=1e-5,
        atol=1e-4,
        rtol=1e-4,
    )


def test_the_spectral_radius_of_a_recurrent_weight():
    a, change = gaussian((2, N, N), np.float32) / np.float32(N**0.5)
    gradient = jax.jit(jax.grad(lambda a: jnp.abs(jd.eig(a, 1).eigenvalues[0])))
    slope = central_difference(
        lambda a: np.abs(np.linalg.eigvals(a)).max(), a.astype(float), change
    )
    assert pairing(gradient(a), change) == pytest.approx(slope, rel=1e-3)
    assert np.isfinite(gradient(np.eye(N, dtype=np.float32))).all()


@pytest.mark.parametrize("method", ["dense", "arnoldi"])
@pytest.mark.slow
def test_a_jordan_block_or_a_tie_inside_the_kept_set(method, x64):
    jordan, n = 2 * np.eye(2) + np.eye(2, k=1), 60
    weight, change = gaussian((2, n, n), seed=3)

    def ours(a):
        result = jd.eig(a, 3, method=method)
        span = jnp.sum(weight * (result.basis @ result.basis.conj().T)) + jnp.trace(
            result.core @ result.core
        )
        return jnp.stack([span, jnp.sum(result.eigenvalues**2)]).real

    def exact(a):
        core, basis, _ = scipy.linalg.schur(a, sort=lambda x, y: np.hypot(x, y) > 1.5)
        squares = np.trace(core[:3, :3] @ core[:3, :3])
        return np.array([np.sum(weight * (basis[:, :3] @ basis[:, :3].T)) + squares, squares])

    slopes = jax.jit(jax.jacrev(ours))
    triangle = scipy.linalg.block_diag(3, jordan, np.diag(np.linspace(-1, 1, n - 3)))
    for a in (similar_to(3, jordan, n=n), similar_to(2, 2, 2, n=n), triangle):
        found = np.sum(np.asarray(slopes(a)) * change[None], axis=(1, 2))
        np.testing.assert_allclose(found, central_difference(exact, a, change), rtol=1e-4)


def test_an_exact_jordan_block_has_its_value():
    result = jd.eig(2 * np.eye(30) + np.eye(30, k=1))
    assert np.all(result.eigenvalues == 2) and np.all(result.conditions > 1e6)


def test_members_stand_alone_and_misuse_is_named():
    a = similar_to(3, spiral(2j), dtype=np.float32)
    result = jax.jit(jax.vmap(lambda a: jd.eig(a, 2)))(np.stack([a, a * np.nan, a.T]))
    assert (
        result.info.status.tolist() == [0, jd.Status.NOT_FINITE, 0]
        and np.isnan(result.eigenvalues[1]).all()
    )
    assert_leading(member(result, 2), a.T)
    with pytest.raises(jd.ConvergenceError, match="max_iter"):
        jd.eig(gaussian((N, N)), 2, max_iter=1)
    for options, words in [({"which": "LM"}, "magnitude"), ({"method": "lanczos"}, "arnoldi")]:
        with pytest.raises(ValueError, match=words):
            jd.eig(a, 2, **options)


def test_it_lowers_for_cuda_and_says_that_a_tpu_cannot():
    gradient = jax.jit(jax.grad(lambda a: jd.eig(a, 2).eigenvalues[0].real))
    traced = gradient.trace(jax.ShapeDtypeStruct((N, N), np.float32))
    assert "callback" not in traced.lower(lowering_platforms=("cuda",)).as_text()
    with pytest.raises(ValueError, match="on a TPU"):
        traced.lower(lowering_platforms=("tpu",))


def test_no_leading_value_hides_in_a_ring_of_others():
    for seed in range(25):
        a, radius = damped_rotations(seed)
        found = jd.eig(a, 1, method="arnoldi").eigenvalues
        assert abs(found[0]) == pytest.approx(radius, rel=2e-5)


def test_copies_come_before_the_opposite_value():
    values = jd.eig(similar_to(2, *[1.5] * 6, *[-1.5] * 6), 4, method="arnoldi").eigenvalues
    np.testing.assert_allclose(values, [2, 1.5, 1.5, 1.5], atol=1e-4)


@pytest.mark.parametrize("method", ["dense", "arnoldi"])
def test_errors_of_a_stiff_flow_are_near_the_truth(method):
    n = 150
    second = (
        scipy.sparse.diags_array([1.0, -2, 1], offsets=[-1, 0, 1], shape=(n, n)) * (n / np.pi) ** 2
    )
    one = scipy.sparse.eye_array(n)
    a = scipy.sparse.block_array([[second / 10 + 4.7 * one, 0.9 * second], [one / 2, -one / 2]])
    result = jd.eig(a.astype(np.float32), 3, which="largest", method=method)
    exact = np.linalg.eigvals(a.toarray())
    distances = np.abs(exact[:, None] - np.asarray(result.eigenvalues)).min(axis=0)
    assert np.all(distances <= result.errors) and result.errors.max() < 0.02


def test_a_weak_drift_in_any_basis():
    n = 300
    a = scipy.sparse.diags_array([0.45, 0.48], offsets=[-1, 1], shape=(n, n)).toarray()
    expected = 2 * np.sqrt(0.45 * 0.48) * np.cos(np.pi * np.arange(1, 4) / (n + 1))
    for q in (np.eye(n), np.linalg.qr(gaussian((n, n)))[0]):
        result = jd.eig((q @ a @ q.T).astype(np.float32), 3, which="largest")
        np.testing.assert_allclose(result.eigenvalues, expected, rtol=5e-5)


@pytest.mark.parametrize("method", ["auto", "arnoldi"])
def test_the_relaxation_rate_of_a_queue_in_single_precision(method):
    n = 400
    rates = scipy.sparse.diags_array([np.full(n - 1, 50.0), np.arange(1.0, n)], offsets=[1, -1])
    generator = (rates - scipy.sparse.diags_array(rates.sum(axis=1))).T.astype(np.float32)
    values = jd.eig(generator, 2, which="largest", method=method).eigenvalues
    np.testing.assert_allclose(values, [0, -1], atol=1e-2)


def test_one_long_row():
    n = 2500
    a = scipy.sparse.csr_array((np.ones(n, "f"), (np.zeros(n, int), np.arange(n))), (n, n))
    for seed in range(4):
        values = jd.eig(a, 5, which="largest", key=jax.random.key(seed)).eigenvalues
        np.testing.assert_allclose(values, [1, 0, 0, 0, 0], atol=1e-5)
