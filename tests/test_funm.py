"""f(A) x, and applying an operator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
from helpers import (
    central_difference,
    compilations,
    gaussian,
    hermitian,
    kernel,
    pairing,
    path_laplacian,
    relative_error,
    with_eigenvalues,
)
from jax.experimental.sparse import BCOO

import jaxdecomp as jd

N = 200


def exact(a, f, x):
    values, vectors = np.linalg.eigh(hermitian(np.asarray(a, np.result_type(a, float))))
    return (vectors * f(values)) @ (vectors.conj().T @ x)


def test_inverse_roots_of_hard_matrices(dtype, backend):
    even, units = with_eigenvalues(np.linspace(1, 3, N), dtype), np.where(np.arange(N) == 5, 1e4, 1)
    x, tol = gaussian(N, dtype, seed=1), 1e-5 if dtype == np.float32 else 1e-10
    cases = {
        "even": (even, 1),
        "tiny": (even * 1e-25, 1),
        "huge": (even * 1e25, 1),
        "shifted": (even + 1e4 * np.eye(N), 1),
        "identity": (np.eye(N), 1),
        "tied": (with_eigenvalues(np.arange(N) % 3 + 1.0, dtype), 1),
        "steep": (with_eigenvalues(np.logspace(-2, 0, N), dtype), 1),
        "kernel": (kernel(N, 0.2, 1e-2), 10),  # rounding the entries alone costs this much
    }
    if dtype == np.float32:
        cases["graded"] = even * units * units[:, None], 1
    for name, (a, slack) in cases.items():
        a = a.astype(dtype)
        found = jd.funm(a, jax.lax.rsqrt, x)
        assert relative_error(found, exact(a, lambda w: w**-0.5, x)) < slack * tol, name
    assert not jd.funm(even, jax.lax.rsqrt, 0 * x).any()


def test_functions_that_could_hide_from_the_first_nodes():
    values = np.concatenate([np.linspace(-1, -0.2, N // 2), np.linspace(0.2, 1, N // 2)])
    a, x = with_eigenvalues(values, np.float32), gaussian(N, np.float32)

    def bump(w, floor, centre, width, step, xp=jnp):
        return floor + xp.exp(-(((w - centre) / width) ** 2)) + step * (w > 0)

    for shape in [(1.0, 0.61, 0.005, 0.0), (0.0, 0.61, 0.005, 0.0), (0.0, 9.0, 0.1, 1.0)]:
        found = jd.funm(a, lambda w, shape=shape: bump(w, *shape), x)
        assert relative_error(found, exact(a, lambda w, s=shape: bump(w, *s, np), x)) < 1e-4


def test_a_step_beyond_the_first_nodes():
    a, x = with_eigenvalues(np.logspace(-4, 0, N), np.float32), gaussian(N, np.float32)
    found = jd.funm(a, lambda w: w > 1.03e-3, x)
    assert relative_error(found, exact(a, lambda w: w > 1.03e-3, x)) < 1e-3


def test_time_evolution_matches_scipy_past_the_kept_vectors(backend):
    n = 3000
    a = path_laplacian(n) + scipy.sparse.diags_array(np.linspace(-1, 1, n) ** 2)
    x = gaussian((n, 2), np.complex64)
    for time in (1.0, 150.0):
        found = jd.funm(a.astype(np.float32), lambda w, t=time: jnp.exp(-1j * t * w), x)
        expected = scipy.sparse.linalg.expm_multiply(-1j * time * a, x.astype(complex))
        assert relative_error(found, expected) < 1e-5 + 1e-6 * time


def test_a_root_of_a_singular_matrix():
    a, x = path_laplacian(N).toarray().astype(np.float32), gaussian(N, np.float32)
    expected = exact(a, lambda w: np.sqrt(np.abs(w)), x)
    assert relative_error(jd.funm(a, jnp.sqrt, x), expected) < 1e-4


@pytest.mark.slow
def test_derivatives_in_every_argument(x64):
    n, kind = 150, complex
    directions = hermitian(gaussian((n, n), kind, 1)) / n, 0.3, gaussian(n, kind, 2)
    weight = gaussian(n, complex, 3)

    def loss(funm, xp, a, t, x):
        return xp.sum(weight * funm(a, lambda w: xp.exp((0.1 - 1j) * t * w), x)).real

    ours = lambda *point: loss(jd.funm, jnp, *point)  # noqa: E731
    gradient = jax.jit(jax.grad(ours, (0, 1, 2)))
    forward = jax.jit(lambda point: jax.jvp(ours, point, directions)[1])
    spread, x = with_eigenvalues(np.linspace(-1, 1, n), kind), gaussian(n, kind)
    # The last two end after one step, and their derivatives need more.
    for point in [
        (spread, 50.0, x),
        (np.eye(n, dtype=kind), 2.0, x),
        (spread, 2.0, np.linalg.eigh(spread)[1][:, 3]),
    ]:

        def along(s, point=point):
            return loss(exact, np, *(p + s * d for p, d in zip(point, directions, strict=True)))

        slope = central_difference(along, 0, 1, 1e-5)
        assert sum(map(pairing, gradient(*point), directions)) == pytest.approx(slope, rel=1e-6)
        assert forward(point) == pytest.approx(slope, rel=1e-6)


def test_the_gradient_through_a_kernel_whose_values_cluster(x64):
    x, target = gaussian((2, 400))

    def loss(funm, xp, p):
        return target @ funm(kernel(400, p[0], p[1], xp), lambda w: w**-0.5, x)

    gradient = jax.jit(jax.grad(lambda p: loss(jd.funm, jnp, p)))
    for point in np.array([[0.15, 1e-2], [0.4, 1e-3]]):
        expected = [
            central_difference(lambda p: loss(exact, np, p), point, e, 1e-6) for e in np.eye(2)
        ]
        np.testing.assert_allclose(gradient(point), expected, rtol=1e-4)


@pytest.mark.parametrize("n", [150, 2500])
@pytest.mark.slow
def test_second_derivatives(n, x64):
    field, x = np.linspace(1, 2, n), gaussian(n)

    def loss(p, funm=jd.funm):
        a = jd.operator(lambda v: p[0] ** 2 * field * v + (jnp.roll(v, 1) + jnp.roll(v, -1)) / 4, n)
        return jnp.sum(field * jd.funm(a, lambda w: w ** -p[1], x + p[2] * field))

    point, gradient = np.array([1.0, 0.5, 0.2]), jax.jit(jax.grad(loss))
    expected = [central_difference(gradient, point, e, 1e-4) for e in np.eye(3)]
    assert relative_error(jax.jit(jax.jacfwd(gradient))(point), expected) < 1e-6


@pytest.mark.slow
def test_a_long_run_has_a_gradient_in_memory_that_does_not_grow():
    n = 20_000
    x, laplacian = (
        gaussian(n, np.float32),
        BCOO.from_scipy_sparse(path_laplacian(n).astype(np.float32)),
    )

    def loss(scale, steps=None):
        a = BCOO((scale * laplacian.data, laplacian.indices), shape=(n, n))
        return x @ jd.funm(a, lambda w: 1 / (w + 1e-3), x, max_iter=steps)

    gradient = jax.jit(jax.grad(loss), static_argnums=1)
    short, long = (gradient.lower(1.0, steps).compile() for steps in (400, 800))
    grown = long.memory_analysis().temp_size_in_bytes - short.memory_analysis().temp_size_in_bytes
    assert grown < 4 * n * 400 / 4
    y = scipy.sparse.linalg.spsolve(path_laplacian(n) + 1e-3 * scipy.sparse.eye_array(n), x)
    assert long(1.0) == pytest.approx(-y @ (path_laplacian(n) @ y), rel=1e-3)


def test_batches_blocks_and_pytrees():
    a, x = hermitian(gaussian((2, 5, 5), np.float32)), gaussian((2, 5, 3), np.float32)
    expected = np.stack([exact(a[i], np.exp, x[i]) for i in range(2)])
    assert relative_error(jd.funm(a, jnp.exp, x), expected) < 1e-5
    assert relative_error(jd.funm(a, jnp.exp, x[..., 0]), expected[..., 0]) < 1e-5
    assert relative_error(jd.funm(a, jnp.exp, x[0])[0], expected[0]) < 1e-5
    assert relative_error(jd.funm(a[0], jnp.exp, x)[0], expected[0]) < 1e-5

    params = {"w": jnp.linspace(1, 2, 300).reshape(100, 3), "b": jnp.array(2.0)}
    hessian = jd.hessian_operator(lambda p: sum(jnp.sum(x**3) / 6 for x in p.values()), params)
    step = jd.funm(hessian, lambda w: 1 / w, params)
    assert step["w"].shape == (100, 3) and all(np.allclose(x, 1, 1e-4) for x in step.values())


def test_failure_is_loud_and_members_stand_alone():
    good, x = with_eigenvalues(np.linspace(1, 2, N), np.float32), gaussian(N, np.float32)
    batch = np.stack([good, np.triu(good), -good, good * np.nan]).astype(np.float32)
    found = jax.jit(lambda a: jd.funm(a, jax.lax.rsqrt, x))(batch)
    assert relative_error(found[0], exact(good, lambda w: w**-0.5, x)) < 1e-5
    assert np.isnan(found[1:]).all()
    for a, words in zip(batch[1:], ["not Hermitian", "f is NaN", "holds NaN"], strict=True):
        with pytest.raises(ValueError, match=words):
            jd.funm(a, jax.lax.rsqrt, x)
    with pytest.raises(jd.ConvergenceError, match="max_iter") as raised:
        jd.funm(good, jax.lax.rsqrt, x, max_iter=3)
    assert relative_error(raised.value.result, found[0]) < 1e-2


@pytest.mark.parametrize(
    ("f", "x", "words"),
    [
        (lambda w: w / w.sum(), np.ones(3), "whole spectrum"),
        (jnp.diff, np.ones(3), "each value"),
        (jnp.exp, np.ones(4), r"shape \[3\]"),
        (jnp.exp, np.full(3, np.nan), "NaN"),
    ],
)
def test_misuse(f, x, words):
    with pytest.raises(ValueError, match=words):
        jd.funm(np.eye(3), f, x)


def test_a_new_closure_does_not_compile_again():
    heat = lambda t: jd.funm(np.eye(3), lambda w: jnp.exp(-t * w), np.ones(3))  # noqa: E731
    heat(1.0)
    with compilations() as compiled:
        assert np.allclose(heat(2.0), np.exp(-2))
    assert not compiled


def test_an_operator_can_be_applied_and_transposed():
    a, x, y = (gaussian(shape, np.complex64, i) for i, shape in enumerate([(4, 6), (6, 2), 4]))
    op = jd.operator(lambda v: {"y": a @ v.ravel()}, np.zeros((2, 3), np.complex64))
    assert relative_error((op @ x.reshape(2, 3, 2))["y"], a @ x) < 1e-6
    assert relative_error(op @ x[:, 0], a @ x[:, 0]) < 1e-6
    assert relative_error(op.T @ {"y": y}, (a.T @ y).reshape(2, 3)) < 1e-6
    assert relative_error(op.H @ y, a.conj().T @ y) < 1e-6
    assert relative_error(op.H.T @ x, a.conj() @ x) < 1e-6
    assert op.T.T is op and op.H.shape == (6, 4)
    assert relative_error(jd.svd(op.T).reconstruct(), a.T) < 1e-5

    real = jd.operator(lambda v: a.real @ v, 6)
    assert relative_error(real @ x, a.real @ x) < 1e-6
    assert jax.grad(lambda t: jnp.sum(jd.operator(lambda v: t * v, 3).T @ np.ones(3)))(2.0) == 3
    with pytest.raises(TypeError, match="compose"):
        real.T @ real


@pytest.mark.parametrize("n", [60, N])
def test_a_skew_part_is_refused_where_it_would_show(n, backend):
    """Advection beside diffusion: it is a thousandth of the norm, and moves the pulse."""
    steps = np.eye(n, k=1, dtype=np.float32)
    diffusion = 0.01 * n**2 * (steps + steps.T - 2 * np.eye(n, dtype=np.float32))
    x = np.exp(-(((np.arange(n) / n - 0.3) / 0.05) ** 2))
    drifting = diffusion + np.float32(1e-5 * n**2) * (steps - steps.T)
    for a in (drifting, scipy.sparse.csr_array(drifting))[: 1 if backend == "jax" else 2]:
        with pytest.raises(ValueError, match="skew part"):
            jd.funm(a, jnp.exp, x)
    brief = jd.funm(drifting, lambda w: jnp.exp(w / 1000), x, tol=1e-2)
    assert relative_error(brief, scipy.linalg.expm(drifting / 1000) @ x) < 1e-2


def test_a_dip_at_the_zero_of_a_laplacian():
    rng, n = np.random.default_rng(0), 600
    edges = np.zeros((n, n))
    edges[np.arange(1, n), (np.arange(1, n) * rng.random(n - 1) ** 3).astype(int)] = 1
    edges = np.maximum(edges, rng.random((n, n)) < 0.004)
    edges = np.maximum(edges, edges.T)
    a, x = (np.diag(edges.sum(axis=1)) - edges).astype(np.float32), gaussian(n, np.float32)
    for f in (lambda w, xp: 1 - xp.exp(-300 * w), lambda w, xp: 1 - xp.exp(-((300 * w) ** 2))):
        found = jd.funm(a, lambda w, f=f: f(w, jnp), x)
        assert relative_error(found, exact(a, lambda w, f=f: f(w, np), x)) < 1e-3


def test_the_gradient_of_a_filter_that_starts_as_the_identity():
    n, centres = 3000, np.linspace(0, 4, 32, dtype=np.float32)
    x, y = gaussian((2, n), np.float32)
    ring = jd.operator(lambda v: 2 * v - jnp.roll(v, 1) - jnp.roll(v, -1), n)

    def bumps(w, xp=jnp):
        return xp.exp(-(((w[:, None] - centres[None]) / 0.13) ** 2))

    loss = lambda c: y @ jd.funm(ring, lambda w: 1 + bumps(w) @ c, x)  # noqa: E731
    values = 4 * np.sin(np.pi * np.arange(n) / n) ** 2
    expected = (np.fft.fft(x) * np.fft.fft(y).conj()).real / n @ bumps(values, np)
    assert relative_error(jax.jit(jax.grad(loss))(0 * centres), expected) < 1e-3


@pytest.mark.parametrize("n", [5, N])
def test_an_overflow_is_named(n):
    a = with_eigenvalues(np.linspace(1, 80, n), np.float32)
    for scale, size in [(2, 1), (1, 1e30)]:
        with pytest.raises(ValueError, match="overflow the dtype"):
            jd.funm(scale * a, jnp.exp, size * np.ones(n))


def test_a_pseudo_inverse():
    a, x = with_eigenvalues(np.r_[np.linspace(1, 2, 50), np.zeros(450)], np.float32), gaussian(500)
    found = jd.funm(a, lambda w: jnp.where(w > 0, 1 / w, 0), x)
    assert relative_error(found, np.linalg.pinv(a.astype(float), 1e-3) @ x) < 1e-5
