"""Derivatives of losses that are written from the unpacked pairs, at and near ties."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    allowance,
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

import jaxdecomp as jd

N = 40
FUNCTIONS = (lambda x, xp: x, lambda x, xp: x**-0.5, lambda x, xp: xp.log(x))


def bound(dtype):
    return 2e-2 if np.finfo(dtype).bits == 32 else 1e-5


def by_hand(decompose, a, f, xp=jnp):
    left, values, right = decompose(a)
    return (left * f(values, xp)[None]) @ right


def from_eigh(eigh):
    def decompose(a):
        w, v = eigh(a)
        return v, w, v.conj().T

    return decompose


def exact_eigh(k):
    return from_eigh(lambda a: (x[..., ::-1][..., :k] for x in np.linalg.eigh(hermitian(a))))


def exact_svd(k):
    def decompose(a):
        u, s, vh = np.linalg.svd(a, full_matrices=False)
        return u[:, :k], s[:k], vh[:k]

    return decompose


def gradient_of(decompose, functions=FUNCTIONS):
    """Of ⟨weight, f(a)⟩ for each f. The derivative is self-adjoint, so that is a slope too."""

    def loss(a, weight, index):
        chosen = by_hand(
            decompose, a, lambda x, xp: jnp.stack([f(x, xp) for f in functions])[index]
        )
        return jnp.sum(weight.conj() * chosen).real

    gradient = jax.jit(jax.vmap(jax.grad(loss), (None, None, 0)))
    return lambda a, weight: gradient(a, weight.astype(a.dtype), jnp.arange(len(functions))).conj()


def slopes(exact, a, weight, functions=FUNCTIONS):
    a = a.astype(wide_dtype(a.dtype))
    return [
        central_difference(lambda a, f=f: by_hand(exact, a, f, np), a, weight) for f in functions
    ]


@pytest.mark.parametrize("problem", ["eigh", "svd"])
def test_matrix_functions_at_ties(problem, dtype):
    shape = (N, N) if problem == "eigh" else (N + 9, N)
    weight = gaussian(shape, wide_dtype(dtype), seed=1)
    weight = hermitian(weight) if problem == "eigh" else weight
    ours = from_eigh(lambda a: jd.eigh(a, 35)) if problem == "eigh" else lambda a: jd.svd(a, 35)
    exact, gradient = (exact_eigh if problem == "eigh" else exact_svd)(35), gradient_of(ours)
    for copies in (2, 3, 8, 32):
        values = np.concatenate([[3], np.ones(copies), np.linspace(0.8, 0.2, N - 1 - copies)])
        diagonal = np.eye(*shape, dtype=dtype) * values.astype(dtype)
        rotated = with_singular_values(shape, values, dtype)
        for a in (diagonal, with_eigenvalues(values, dtype) if problem == "eigh" else rotated):
            for found, expected in zip(gradient(a, weight), slopes(exact, a, weight), strict=True):
                assert relative_error(found, expected) < bound(dtype), copies


def test_truncation_by_an_iterative_solver_and_by_pca(dtype):
    values, weight = spectrum([2, 2, 2], 100), hermitian(gaussian((100, 100), wide_dtype(dtype), 1))
    a = with_eigenvalues(values, dtype)
    found = gradient_of(from_eigh(lambda a: jd.eigh(a, 3, method="lanczos")))(a, weight)
    assert relative_error(found, slopes(exact_eigh(3), a, weight)) < bound(dtype)

    scores = orthonormal(400, 6)
    scores = np.linalg.qr(scores - scores.mean(axis=0))[0] * 399**0.5
    x, weight = (
        (scores * [2, 2, 2, 1, 1, 0.5]) @ orthonormal(6, 6, seed=1),
        gaussian((6, 6), seed=2),
    )

    def loss(x):
        model = jd.pca(x, 5)
        return jnp.sum(
            weight * ((model.components.T / model.explained_variance[None]) @ model.components)
        )

    def exact(x):
        return np.sum(weight * by_hand(exact_eigh(5), np.cov(x.T), lambda w, _: 1 / w))

    gradient = np.asarray(jax.jit(jax.grad(loss))(x.astype(np.finfo(dtype).dtype)), float)
    for direction in (gradient, gradient + 0.1 * gaussian(x.shape, seed=3) * gradient.std()):
        slope = central_difference(exact, x, direction)
        assert np.sum(gradient * direction) == pytest.approx(slope, rel=bound(dtype))


def test_the_jacobian_of_a_logarithm_at_the_identity(dtype):
    logarithm = lambda a: by_hand(from_eigh(jd.eigh), a, FUNCTIONS[2])  # noqa: E731
    eye = np.eye(3, dtype=np.finfo(dtype).dtype)
    expected = (np.einsum("ik,jl", eye, eye) + np.einsum("il,jk", eye, eye)) / 2
    for jacobian in (jax.jacrev, jax.jacfwd):
        assert relative_error(jax.jit(jacobian(logarithm))(eye), expected) < bound(dtype)


def test_ties_at_zero(dtype):
    functions = (lambda x, xp: x, lambda x, xp: xp.tanh(x), lambda x, xp: xp.exp(-x))
    functions += (lambda x, xp: (x + 0.01) ** -0.5,)
    values, weight = [2.0, 1, 0.5, 0, 0, 0, 0], hermitian(gaussian((7, 7), wide_dtype(dtype), 1))
    gradient = gradient_of(from_eigh(jd.eigh), functions)
    for a in (
        with_eigenvalues(values, dtype),
        np.diag(values).astype(dtype),
        np.zeros((7, 7), dtype),
    ):
        expected = slopes(exact_eigh(7), a, weight / 100, functions)
        for found, slope in zip(gradient(a, weight / 100), expected, strict=True):
            assert relative_error(found, slope) < bound(dtype)
    weight, gradient = gaussian((9, 7), wide_dtype(dtype), 1), gradient_of(jd.svd, functions[:2])
    for a in (with_singular_values((9, 7), values, dtype), np.zeros((9, 7), dtype)):
        expected = slopes(exact_svd(7), a, weight, functions[:2])
        assert relative_error(gradient(a, weight), expected) < bound(dtype)


@pytest.mark.parametrize("k", [8, 2], ids=["inside the kept set", "at the cut"])
def test_no_gap_is_twice_as_bad_as_in_jnp_linalg(k):
    """Errors of rounding are random, so each is the root mean square over several matrices."""
    weight = hermitian(gaussian((8, 8), seed=1))
    functions = (FUNCTIONS[1],)
    plain = from_eigh(lambda a: (x[..., ::-1][..., :k] for x in jnp.linalg.eigh(a)))
    gradients = [gradient_of(d, functions) for d in (from_eigh(lambda a: jd.eigh(a, k)), plain)]
    with jax.enable_x64():
        wide = gradient_of(plain, functions)
    for gap in np.logspace(-7.5, -2, 23):
        errors = []
        for seed in range(40):
            a = with_eigenvalues([3, 2 + 2 * gap, 2, 1.5, 1.2, 1, 0.7, 0.5], np.float32, seed)
            with jax.enable_x64():
                expected = np.asarray(wide(a.astype(float), weight))
            errors.append([relative_error(g(a, weight), expected) for g in gradients])
        ours, theirs = np.sqrt(np.mean(np.minimum(np.nan_to_num(errors, nan=1), 1) ** 2, axis=0))
        assert ours < 2 * theirs, gap


def test_one_vector_in_a_tie_has_a_tame_gradient(dtype):
    probe = gaussian(N, dtype, seed=1) / N**0.5

    def loss(a):
        return (
            jnp.abs(probe @ jd.eigh(a).eigenvectors[:, 1]) ** 2 + jnp.sum(jd.svd(a).U ** 3).real / N
        )

    gradient = jax.jit(jax.grad(loss))
    for copies in (2, 3, 32, N):
        values = np.concatenate([np.full(copies, 20.0), np.arange(N - copies) / 2.5])
        for a in (np.diag(values).astype(dtype), with_eigenvalues(values, dtype)):
            assert np.linalg.norm(gradient(a)) < 5, copies


def test_hessians_of_sums_over_tied_values(dtype):
    change = hermitian(gaussian((5, 5), dtype, seed=1))
    a = with_eigenvalues([3, 2, 2, 2, 1], dtype)
    inverse = np.linalg.solve(a.astype(wide_dtype(dtype)), change)
    for values in (lambda a: jd.eigh(a).eigenvalues, lambda a: jd.svd(a).S):
        logdet = lambda t, values=values: jnp.log(values(a + t * change)).sum()  # noqa: E731
        for second in (jax.hessian(logdet), jax.grad(jax.grad(logdet))):
            expected = -np.trace(inverse @ inverse).real
            assert jax.jit(second)(0.0) == pytest.approx(expected, rel=bound(dtype))


@pytest.mark.parametrize("problem", ["eigh", "svd", "pencil"])
def test_pairs_move_by_less_than_the_tolerance(problem, dtype):
    eps, tol = np.finfo(dtype).eps, allowance(dtype, 1, 0)
    solve = {
        "eigh": jd.eigh,
        "svd": lambda a: jd.svd(a)[1::-1],
        "pencil": lambda a: jd.eigh(2 * a, b=2 * np.eye(N, dtype=dtype)),
    }[problem]
    # Both under `jit`, since at a tie the host may pick other vectors.
    plain, moving = jax.jit(solve), jax.jit(lambda a: jax.vjp(lambda a: tuple(solve(a)), a)[0])
    for values in (np.full(N, 7.0), spectrum(np.ones(32), N), 100 + spectrum([4] * 7, N)):
        for a in (np.diag(values).astype(dtype), with_eigenvalues(values, dtype)):
            (w, v), (moved, turned) = plain(a), moving(a)
            size = np.minimum(values, np.ptp(values) or np.inf)
            assert np.all(np.abs(moved - w) <= np.maximum(tol * size, 3 * eps * values) + eps**2)
            assert np.all(np.diff(moved) <= 0)
            assert np.linalg.norm(turned - v, axis=0).max() < 40 * eps


def test_losses_on_the_values_do_not_see_the_moves():
    q = orthonormal(64, 64).astype("f")
    penalty = jax.value_and_grad(lambda a: jax.nn.relu(jd.svd(a).S - 1.0001).sum())(q)
    assert penalty[0] == 0 and not penalty[1].any()
    barrier = jax.value_and_grad(lambda a: jnp.log(1 + 1e-4 - jd.svd(a).S ** 2).sum())(q)
    assert barrier[0] == pytest.approx(64 * np.log(1e-4), rel=2e-3)
    assert relative_error(barrier[1], -2e4 * q) < 2e-2

    free_energy = jax.grad(lambda h: -jax.nn.logsumexp(-100 * jd.eigh(h).eigenvalues) / 100)
    for copies in (7, 64):
        levels = np.append(np.zeros(copies), np.linspace(0.5, 4, 64 - copies)) - 100
        expected = np.diag(np.arange(64) < copies) / copies
        assert relative_error(free_energy(np.diag(levels).astype("f")), expected) < 2e-3


def test_forward_mode_is_nan_only_in_a_crowded_cluster():
    values = np.concatenate([[3, 2, 2], np.ones(61)]).astype("f")
    vectors = lambda a: jd.eigh(a).eigenvectors  # noqa: E731
    tangent = jax.jvp(vectors, (np.diag(values),), (np.ones((64, 64), "f"),))[1]
    assert np.isfinite(tangent[:, :3]).all() and np.isnan(tangent[:, 3:]).all()


def test_second_derivatives_beside_and_across_a_large_tie():
    a = with_eigenvalues(np.append([3, 2], np.ones(38)), "f")
    change, probe = hermitian(gaussian((N, N), "f", 1)), gaussian(N, "f", 2)

    def loss(eigh, a):
        w, v = eigh(a)
        return (probe @ v[:, -1]) ** 2 + jnp.log(w).sum()

    def exact(a):
        w, v = np.linalg.eigh(a)
        turn = v[:, :-1] @ (probe @ v[:, :-1] / (w[-1] - w[:-1]))
        return 2 * (probe @ v[:, -1]) * hermitian(np.outer(turn, v[:, -1])) + np.linalg.inv(a)

    gradient = jax.grad(lambda a: loss(lambda a: jd.eigh(a, which="smallest"), a))
    found = jax.jit(lambda a: jax.jvp(gradient, (a,), (change,))[1])(a)
    assert relative_error(found, central_difference(exact, a.astype(float), change)) < 5e-3


def test_neither_a_shift_nor_a_large_value_makes_a_tie():
    shifted = jnp.diag(jnp.array([0, 0.01, 0.5, 1]) + 1000)
    entry = lambda t: jd.eigh(shifted + t * (1 - jnp.eye(4)), which="smallest").eigenvectors[1, 0]  # noqa: E731
    assert jax.grad(entry)(0.0) == pytest.approx(-100, rel=2e-2)

    q, w, c = np.eye(6), np.array([1e6, 1, 0.85, 0.6, 0.4, 0.2]), np.arange(6.0)
    q[1:, 1:] = orthonormal(5, 5)
    expected = (
        2 * (q[:, 1] @ c) * np.outer(q @ (q.T @ c / np.where(w == 1, np.inf, 1 - w)), q[:, 1])
    )
    for k in (2, 6):
        loss = lambda a, k=k: (jd.eigh(a, k).eigenvectors[:, 1] @ c) ** 2  # noqa: E731
        found = jax.jit(jax.grad(loss))(((q * w) @ q.T).astype(np.float32))
        assert relative_error(found, hermitian(expected)) < 1e-3


@pytest.mark.parametrize("gap", [1.5e-6, 3e-6, 1e-5])
def test_a_cluster_that_is_only_partly_tied(gap):
    functions, weight = (lambda x, xp: 50 + xp.log(x), FUNCTIONS[2]), hermitian(gaussian((12, 12)))
    gradient = gradient_of(from_eigh(jd.eigh), functions)
    errors = []
    for seed in range(50):
        a = with_eigenvalues(np.append(1 + gap * np.arange(6), np.arange(1, 7) / 10), "f", seed)
        expected = slopes(exact_eigh(12), a, weight, functions)
        errors.append(list(map(relative_error, gradient(a, weight), expected)))
    # Rounding f costs a quotient eps · f / gap, whatever the rule.
    assert np.max(errors, axis=0)[0] < 50 * 1.2e-7 / gap
    assert np.median(errors, axis=0)[1] < 1e-4


@pytest.mark.parametrize("gap", [1e-6, 1e-5, 1e-4])
def test_a_loss_on_the_span_of_nearly_tied_vectors(gap):
    weight = hermitian(gaussian((300, 300), seed=1))
    gradient = gradient_of(from_eigh(lambda a: jd.eigh(a, 5)), (lambda x, xp: xp.ones_like(x),))
    for seed in range(10):
        a = with_eigenvalues(spectrum(2 + 2 * gap * np.arange(5), 300, 1.9), np.float32, seed)
        (expected,) = slopes(exact_eigh(5), a, weight / 100, (lambda x, xp: xp.ones_like(x),))
        assert relative_error(gradient(a, weight / 100)[0], expected) < 2e-3


def test_a_penalty_on_the_values_near_its_minimum():
    gradient = jax.jit(jax.grad(lambda a: jnp.sum((jd.eigh(a).eigenvalues - 1) ** 2)))
    for offsets in (np.zeros(6), 1e-6 * np.arange(-2, 4)):
        a = np.diag(np.float32(1 + offsets))
        np.testing.assert_allclose(gradient(a), 2 * (a - np.eye(6)), atol=1e-7)


def test_two_functions_of_a_small_multiple_of_the_identity_are_seldom_far_off():
    first, second = hermitian(gaussian((2, 300, 3, 3), "f"))

    def loss(a, first, second):
        w, v = jd.eigh(a)
        return jnp.sum(first * ((v * jnp.tanh(w)[None]) @ v.T) + second * ((v * w[None]) @ v.T))

    a = np.float32(1.5 * np.eye(3))
    found = jax.jit(jax.vmap(jax.grad(loss), (None, 0, 0)))(a, first, second)
    errors = np.array(list(map(relative_error, found, first / np.cosh(1.5) ** 2 + second)))
    assert np.mean(errors < 5e-2) > 0.95 and not np.any(errors > 0.1)
