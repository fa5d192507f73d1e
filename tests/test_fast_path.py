"""The fast path: right wherever it claims to be, and enough on ordinary matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import plans
import pytest
from helpers import (
    assert_eigenpairs,
    assert_triplets,
    equations,
    gaussian,
    on_both_backends,
    with_eigenvalues,
    with_singular_values,
)
from test_eigh import SPECTRA as EIGENVALUES
from test_svd import SPECTRA as SINGULAR_VALUES

import jaxdecomp as jd
from benchmarks.matrices import Draw


@pytest.mark.parametrize(("block", "k"), [(1, 1), (2, 6), (4, 8)])
def test_eigenpairs_are_right_or_unclaimed(block, k, dtype):
    method = plans.LANCZOS_ALONE._replace(block=block)
    spectra = EIGENVALUES | {"ordinary": np.arange(1, 101) ** -0.5}
    for name, values in spectra.items():
        for a in (np.diag(values).astype(dtype), 1e20 * with_eigenvalues(values, dtype)):
            result = jd.eigh(a, k, method=method, strict=False)
            if result.info.converged or name in ("ordinary", "identity", "zero", "rank two"):
                assert_eigenpairs(result, a)


@pytest.mark.parametrize("method", [plans.LANCZOS_ALONE, plans.GRAM_ALONE])
def test_triplets_are_right_or_unclaimed(method, dtype):
    for name, values in (SINGULAR_VALUES | {"ordinary": np.arange(1, 141) ** -0.5}).items():
        a = with_singular_values((140, 170), values, dtype)
        result = jd.svd(a, 8, method=method, strict=False)
        if result.info.converged or name in ("ordinary", "three copies", "orthogonal"):
            assert_triplets(result, a)


@pytest.mark.parametrize("form", [jnp.diag, lambda d: jd.operator(lambda v: d * v, d)])
@pytest.mark.parametrize(("which", "best"), [("magnitude", -1.03), ("largest", 1.0001)])
def test_a_close_rival_is_found_wherever_it_lies(form, which, best):
    values = np.concatenate([[best, 1], np.linspace(-0.95, 0, 398)]).astype(np.float32)
    top = jax.jit(lambda d: jd.eigh(form(d), 1, which=which).eigenvalues[0])
    found = [top(np.roll(values, place)) for place in range(400)]
    np.testing.assert_allclose(found, best, rtol=1e-5)


def test_davidson_mends_what_the_gram_matrix_blurs():
    a = with_singular_values((300, 140), np.append(800, np.arange(1, 140) ** -0.3), np.float32)
    start = jd.svd(a, 8, method=plans.LANCZOS_ALONE, strict=False)
    assert not start.info.converged
    assert_triplets(jd.svd(a, 8, method=plans.DAVIDSON._replace(warm=True), init=start), a)


@on_both_backends
@pytest.mark.parametrize("condition", [3, 30, 300, 1e3, 1e5])
def test_every_triplet_through_the_gram_matrix(condition):
    a = with_singular_values((400, 60), np.geomspace(condition, 1, 60), np.float32)
    result = jd.svd(a)
    assert_triplets(result, a)
    true = np.linalg.norm(a.astype(float) @ result.Vh.T - result.U * result.S[None], axis=0)
    assert np.all(true <= 1.2 * result.info.residuals + 1e-6 * condition)


@on_both_backends
@pytest.mark.parametrize("values", [np.append(300, np.ones(59)), np.append(np.full(59, 100), 1)])
def test_small_values_of_all_triplets_take_the_second_pass(values):
    a = with_singular_values((400, 60), values, np.float32)
    np.testing.assert_allclose(jd.svd(a).S, values, rtol=2e-5)


def test_a_batch_whose_members_converge_apart():
    spectra = [np.arange(1, 101) ** -power for power in (0.05, 0.5, 1.0)] + [np.full(100, np.nan)]
    a = np.stack([with_eigenvalues(values, np.float32) for values in spectra])
    result = jax.jit(jax.vmap(lambda a: jd.eigh(a, 8, method=plans.LANCZOS_ALONE)))(a)
    assert result.info.status.tolist() == [0, 0, 0, jd.Status.NOT_FINITE]
    np.testing.assert_allclose(result.eigenvalues[:3], np.array(spectra)[:3, :8], rtol=1e-5)


@pytest.mark.parametrize("shape", [(900, 600), (3000, 100), (20, 300, 100)])
def test_no_default_route_is_misled_by_a_stale_init(shape):
    values = np.arange(1, shape[-1] + 1, dtype=np.float32) ** -0.5
    stale = np.eye(4, shape[-1], dtype=np.float32)
    values[-1] = 1.001 * values[3]
    a = np.broadcast_to(np.eye(*shape[-2:], dtype=np.float32) * values, shape)
    np.testing.assert_allclose(jd.svd(a, 4, init=stale).S[..., 3], values[-1], rtol=1e-5)


def test_init_gives_signs_and_is_a_start_where_work_is_capped():
    a = with_singular_values((900, 600), np.arange(1, 601) ** -0.05, np.float32)
    cold = jd.svd(a, 4)
    np.testing.assert_allclose(jd.svd(a, 4, init=-cold.Vh).Vh, -cold.Vh, atol=1e-3)
    assert jd.svd(a, 4, init=cold, max_iter=1, strict=False).info.residuals.max() < 1e-4


@pytest.mark.parametrize(("k", "vectors"), [(1, 64), pytest.param(8, 180, marks=pytest.mark.slow)])
def test_a_long_function_takes_little_memory_and_still_has_a_fallback(k, vectors):
    field = np.linspace(0.5, 0.8, 2**18, dtype=np.float32)
    field[:8], field[-1] = 1, -1e6  # tied, and with a penalty

    def top(field):
        return jd.eigh(jd.operator(lambda v: field * v, field), k).eigenvalues

    compiled = jax.jit(top).lower(field).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < vectors * field.nbytes
    np.testing.assert_allclose(compiled(field), 1, rtol=1e-5)


def test_a_large_basis_stays_orthonormal():
    n = 2**14
    rank_three = np.append([3.0, 2, 1], np.zeros(n - 3))
    for values in (np.arange(1, n + 1) ** -0.1, 5 + np.arange(1, n + 1) ** -0.5, rank_three):
        d = values.astype(np.float32)
        w, v = jd.eigh(jd.operator(lambda v, d=d: d * v, d), 3, method=plans.LANCZOS_ALONE)
        np.testing.assert_allclose(w, d[:3], rtol=1e-5)
        np.testing.assert_allclose(v.T @ v, np.eye(3), atol=1e-5)


def test_what_a_function_computes_from_its_closure_is_computed_once():
    x = gaussian(50, np.float32)

    def operator(width, product):
        return jd.operator(lambda v: product(jnp.exp(-width * (x[:, None] - x[None]) ** 2), v), x)

    def exponentials(operator):
        jaxpr = operator.prepared().forward.code.jaxpr
        return sum(equation.primitive.name == "exp" for equation in equations(jaxpr))

    def fused(kernel, v):
        return jnp.sum(kernel * v[None], axis=1)

    width = jnp.float32(2)
    assert [exponentials(operator(width, product)) for product in (jnp.matmul, fused)] == [0, 1]
    top = jax.value_and_grad(lambda w, product: jd.eigh(operator(w, product), 1).eigenvalues[0])
    np.testing.assert_allclose(top(width, jnp.matmul), top(width, fused), rtol=1e-4)


def test_a_batch_in_chunks_keeps_each_member_in_its_place():
    a = gaussian((101, 100, 70), np.float32) * np.arange(1, 102, dtype=np.float32)[:, None, None]
    a[50, 0, 0] = np.nan
    found = jax.jit(jax.vmap(lambda a: jd.svd(a, 2).S, 1))(a.swapaxes(0, 1))
    a[50] = 0
    expected = np.where(np.arange(101)[:, None] == 50, np.nan, np.linalg.svdvals(a)[:, :2])
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_large_function_takes_its_columns_in_turn():
    x, weights = gaussian((200, 100), np.float32), gaussian((100, 100), np.float32, 1)
    heavy = jd.operator(lambda w: x.T @ (x @ w), weights)
    reads_a_matrix = jd.operator(lambda v: jnp.ones((300, 300)) @ v, 300)
    assert heavy.forward.fills_a_cpu and not reads_a_matrix.forward.fills_a_cpu

    def top(scale):
        return jd.eigh(jd.operator(lambda w: scale * x.T @ (x @ w), weights), 1).eigenvalues[0]

    assert jax.grad(top)(2.0) == pytest.approx(np.linalg.norm(x, 2) ** 2, rel=1e-4)


@pytest.mark.parametrize("scale", [1, 1e-34])
def test_errors_hold_in_a_cluster_that_the_iteration_does_not_resolve(scale, backend):
    values = np.r_[1 + np.linspace(8e-6, 0, 40), np.linspace(0.5, 0, 360)]
    a = (scale * with_eigenvalues(values, float)).astype(np.float32)
    result, exact = jd.eigh(a, 1), np.linalg.eigvalsh(a.astype(float))
    assert np.abs(exact - float(result.eigenvalues[0])).min() <= result.errors[0]
    assert exact[-1] - float(result.eigenvalues[0]) <= 3 * float(result.errors[0])


def test_values_near_zero_stop_at_the_rounding_of_the_recurrence():
    a = Draw(0, "graph", True).neighbour_laplacian(10_000)
    result = jd.eigh(
        a, 10, which="smallest", method=plans.LANCZOS_ALONE._replace(block=2), max_iter=40
    )
    assert result.info.matvecs < 1000


def test_a_looser_tol_takes_no_more_products(backend):
    values = np.arange(1, 501) ** -0.15
    a = with_singular_values((900, 500), values, np.float32)
    strict, *loose = (jd.svd(a, 16, method="lanczos", tol=tol) for tol in (1e-5, 1e-3, 1e-2))
    for result, tol in zip(loose, (1e-3, 1e-2), strict=True):
        np.testing.assert_allclose(result.S, values[:16], rtol=tol)
        assert result.info.matvecs <= strict.info.matvecs


def test_values_that_are_rounding_error_beside_an_outlier_still_descend(backend):
    for seed in range(8):
        a = with_eigenvalues(np.append(1e10, np.linspace(1, 2, 129)), np.float32, seed=seed)
        assert np.all(np.diff(jd.eigh(a, 9, method="lanczos").eigenvalues) <= 0)
