"""First and second derivatives of pairs, where no values tie."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    central_difference,
    equations,
    gaussian,
    hermitian,
    pairing,
    relative_error,
    signed,
    with_eigenvalues,
    with_singular_values,
)
from jax.test_util import check_grads
from plans import FORMED_OR_DENSE, GRAM_OR_DENSE

import jaxdecomp as jd

K = 3


def tolerance(dtype):
    return 2e-3 if np.finfo(dtype).bits == 32 else 1e-6


def score(*arrays):
    """A loss that sees every entry, signs and phases included."""
    return sum(jnp.sum((gaussian(x.shape, x.dtype, i) * x).real) for i, x in enumerate(arrays))


def reference_svd(a):
    u, s, vh = jnp.linalg.svd(a, full_matrices=False)
    v = signed(vh[:K].conj().T)
    return a @ v / s[None, :K], s[:K], v.conj().T


@pytest.mark.parametrize(
    ("dtype", "method", "which"),
    [
        ("float32", "lanczos", "smallest"),
        ("complex128", "lanczos", "magnitude"),
        ("complex64", "dense", "largest"),
    ],
    indirect=["dtype"],
)
def test_eigh_matches_jnp_linalg_at_any_scale(dtype, method, which):
    a = with_eigenvalues(10 * (-0.9) ** np.arange(60), dtype)

    def reference(a):
        w, v = jnp.linalg.eigh(a)
        order = jnp.argsort({"largest": -w, "smallest": w, "magnitude": -abs(w)}[which])[:K]
        return score(w[order], signed(v[:, order]))

    def loss(a, scale):
        w, v = jd.eigh(a * scale, K, which=which, method=method)
        return score(w / scale, v)

    expected, gradient = jax.grad(reference)(a), jax.jit(jax.grad(loss))
    for scale in (1.0, 1e8, 1e-20):
        assert relative_error(gradient(a, scale), expected) < tolerance(dtype)
    chex.assert_trees_all_close(gradient(a, 1.0), gradient(a, 1.0).conj().T, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "method", "shape"),
    [
        ("complex128", "lanczos", (50, 70)),
        ("float32", "randomized", (130, 60)),
        ("float32", GRAM_OR_DENSE, (200, 30)),
        ("float32", FORMED_OR_DENSE, (130, 60)),
        ("complex128", "dense", (9, 12)),
    ],
    indirect=["dtype"],
)
def test_svd_matches_jnp_linalg_at_any_scale(dtype, method, shape):
    def loss(a, scale):
        u, s, vh = jd.svd(a * scale, K, method=method)
        return score(u, s / scale, vh)

    gradient = jax.jit(jax.grad(loss))
    for top in (1, 150):  # the second is too wide a range for the Gram matrix
        values = 0.9 ** np.arange(min(shape))
        values[0] = top
        a = with_singular_values(shape, values, dtype)
        with jax.enable_x64():
            wide = a.astype(np.promote_types(dtype, float))
            expected = jax.grad(lambda a: score(*reference_svd(a)))(wide)
        for scale in (1.0, 1e8, 1e-20):
            assert relative_error(gradient(a, scale), expected) < tolerance(dtype)


@pytest.mark.slow
def test_eigh_to_second_order_in_both_modes(x64):
    a = with_eigenvalues(0.8 ** np.arange(40), np.complex128)
    pairs = jax.jit(lambda a: tuple(jd.eigh(hermitian(a), K, method="lanczos", tol=1e-13)))
    check_grads(pairs, (a,), order=2, modes=("fwd", "rev"), eps=1e-6, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_svd_to_second_order_in_both_modes(x64):
    a = with_singular_values((7, 9), 0.8 ** np.arange(7), np.complex128)
    triplets = jax.jit(lambda a: tuple(jd.svd(a, K)))
    check_grads(triplets, (a,), order=2, modes=("fwd", "rev"), eps=1e-6, atol=1e-4, rtol=1e-4)


def test_hessian_through_scan_and_vmap(x64):
    a, direction = gaussian((2, 2, 40, 30)), gaussian((40, 30), seed=1)

    def total(decompose, t):
        def step(carry, batch):
            losses = jax.vmap(lambda a: score(*decompose(a + t * direction)))(batch)
            return carry + losses.sum(), None

        return jax.lax.scan(step, 0.0, a)[0]

    def ours(t):
        return total(lambda a: jd.svd(a, K, method="lanczos"), t)

    expected = float(jax.jit(jax.hessian(lambda t: total(reference_svd, t)))(0.0))
    assert jax.jit(jax.hessian(ours))(0.0) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("solve", [jd.eigh, jd.svd])
def test_a_loss_on_values_needs_no_solve(solve):
    def loss(a):
        result = solve(a, K, method="lanczos")
        return jnp.sum(result[0 if solve is jd.eigh else 1] ** 2)

    def loops(f):
        return jax.jit(f).lower(jnp.ones((100, 100))).as_text().count("stablehlo.while")

    assert loops(jax.grad(loss)) == loops(loss)


def test_backward_pass_stores_nothing_per_iteration():
    """A loop that is differentiated step by step would stack its states, in a `scan`."""

    def loss(a):
        return jd.svd(a, K, method="lanczos").reconstruct().sum()

    jaxpr = jax.make_jaxpr(jax.grad(loss))(jnp.ones((100, 100)))
    scans = [e for e in equations(jaxpr) if e.primitive.name == "scan"]
    stacked = [v.aval.size for e in scans for v in e.outvars if v.aval.ndim > 2]
    assert max(stacked, default=0) <= 2 * 100 * K
    assert max(v.aval.size for e in equations(jaxpr) for v in e.outvars) == 100 * 100


def test_a_failed_solve_gives_nan_for_that_member_alone():
    a = np.stack([with_eigenvalues(0.8 ** np.arange(40), np.float32)] * 3)
    a[1, 0, 0] = np.nan
    cotangent = np.ones((3, 40, K), np.float32)
    cotangent[2, 0, 0] = np.inf

    def loss(a):
        return jnp.sum(jd.eigh(a, K, method="lanczos").eigenvectors * cotangent)

    gradient = jax.jit(jax.grad(loss))(a)
    assert np.isfinite(gradient[0]).all() and np.isnan(gradient[1:]).all()


def test_fixed_sketch_differentiates_what_it_computed(x64):
    def loss(a):
        result = jd.randomized_svd(a, K, n_iter=1, oversample=2)
        return score(*result, result.reconstruct())

    a, direction = (gaussian((14, 20), np.complex128, seed) for seed in (0, 1))
    gradient = jax.jit(jax.grad(loss))
    expected = float(central_difference(jax.jit(loss), a, direction))
    assert pairing(gradient(a), direction) == pytest.approx(expected, rel=1e-6)
    curvature = jax.jit(lambda a: jax.jvp(gradient, (a,), (direction,))[1])(a)
    assert relative_error(curvature, central_difference(gradient, a, direction)) < 1e-5
    for degenerate in (0 * a, with_singular_values(a.shape, [2.0, 1.0], a.dtype)):
        assert np.abs(gradient(degenerate)).max() < 100


@pytest.mark.parametrize("steps", [1, 3])
def test_a_sketch_of_a_steep_spectrum_keeps_its_digits(steps):
    probe = gaussian(100, "f")

    def loss(decompose, a, index):
        return (decompose(a)[0][:, index] @ probe) ** 2

    gradient = jax.jit(jax.grad(partial(loss, lambda a: jd.randomized_svd(a, 20, n_iter=steps))))
    for rate in (0.3, 0.6, 0.7):
        a = with_singular_values((100, 90), rate ** np.arange(90), "f")
        for index in (0, 2):
            with jax.enable_x64():
                thin = partial(jnp.linalg.svd, full_matrices=False)
                expected = jax.grad(partial(loss, thin))(a.astype(float), index)
            assert relative_error(gradient(a, index), expected) < 1e-4
