"""`eig` with a shift or a B."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from helpers import (
    allowance,
    central_difference,
    finite_elements,
    gaussian,
    pairing,
    path_laplacian,
    relative_error,
)
from jax.experimental.sparse import BCOO

import jaxdecomp as jd

N = 160
RANDOM, MASS = gaussian((N, N)) / N**0.5, np.eye(N) + gaussian((N, N), seed=1) / 50


def assert_found(result, a, b, sigma, every):
    values, vectors, basis, core = map(np.complex128, (*result, result.basis, result.core))
    b = np.eye(a.shape[0]) if b is None else b
    rank = (lambda w: -abs(w)) if sigma is None else (lambda w: abs(w - sigma))
    assert result.info.converged
    misses = abs(rank(values) - np.sort(rank(every))[: len(values)])
    assert np.all(misses <= 2 * result.errors + 1e-12 * abs(every).max())
    bound = 4 * allowance(result.errors.dtype, abs(values).max() * abs(b).max(), 8 * abs(a).max())
    assert abs(a @ vectors - b @ vectors * values).max() <= bound
    assert abs(a @ basis - b @ basis @ core).max() <= 10 * bound


def test_real_complex_and_exact_shifts(dtype):
    for b in (None, MASS):
        every = scipy.linalg.eigvals(RANDOM, b)
        for sigma in (0.2, 0.3 + 0.4j, every[7], every[every.imag == 0][0].real, None):
            mass = b if b is None else b.astype(dtype)
            result = jd.eig(RANDOM.astype(dtype), 5, b=mass, sigma=sigma)
            assert_found(result, RANDOM, b, sigma, every)


@pytest.mark.parametrize(("k", "sigma"), [(7, 0.1j), (3, None)])
def test_a_small_pencil(k, sigma, backend):
    a, b = np.float32(RANDOM[:7, :7]), np.float32(MASS[:7, :7])
    assert_found(jd.eig(a, k, b=b, sigma=sigma), a, b, sigma, scipy.linalg.eigvals(a, b))


def test_a_free_structure_at_a_shift_of_zero(dtype, backend):
    a, b, every = finite_elements(14, 2, free=True)
    assert_found(jd.eig(a.astype(dtype), 6, b=b.astype(dtype), sigma=0), a, b, 0, every)


def test_a_rigid_mode_in_first_order_form_is_defective(dtype):
    a = path_laplacian(100)
    a = scipy.sparse.block_array([[None, scipy.sparse.eye_array(100)], [-a, -a / 128]])
    line = 2 - 2 * np.cos(np.pi * np.arange(100) / 100)
    every = -line / 256 + np.sqrt(line**2 / 256**2 - line + 0j) * np.array([[1], [-1]])
    result = jd.eig(a.astype(dtype), 6, sigma=0)
    np.testing.assert_allclose(abs(result.eigenvalues), np.sort(abs(every), None)[:6], atol=1e-6)


def test_a_flow_with_a_constraint_and_with_rows_of_two_sizes(x64):
    stiffness, mass, _ = finite_elements(14, 2)
    stiffness += scipy.sparse.diags_array([-0.1, 0.1], offsets=[-1, 1], shape=mass.shape)
    constraints = scipy.sparse.random_array((169, 30), density=0.08, rng=0)
    free = scipy.linalg.null_space(constraints.T.toarray())
    a = scipy.sparse.block_array([[stiffness, constraints], [constraints.T, None]])
    b = scipy.sparse.block_diag([mass, scipy.sparse.csr_array((30, 30))])
    every = scipy.linalg.eigvals(free.T @ stiffness @ free, free.T @ mass @ free)
    for rows in (np.ones(199), 1e5 ** (np.arange(199) % 2)):
        scaled = [scipy.sparse.diags_array(rows) @ x for x in (a, b)]
        found = jd.eig(scaled[0], 4, b=scaled[1], sigma=0).eigenvalues
        np.testing.assert_allclose(abs(found), np.sort(abs(every))[:4], rtol=1e-8)
    with pytest.raises(jd.ConvergenceError, match="give sigma"):
        jd.eig(a, 4, b=b)


def test_a_matrix_that_is_singular_by_its_pattern():
    for seed in range(8):
        a = scipy.sparse.random_array((200, 200), density=0.01, rng=seed)
        assert abs(jd.eig(a, 1, sigma=0, strict=False, max_iter=5).eigenvalues[0]) < 0.2


def test_copies_come_back_in_full():
    found = jd.eig(scipy.sparse.block_diag([path_laplacian(20)] * 10), 12, sigma=0).eigenvalues
    np.testing.assert_allclose(found, [0] * 10 + [2 - 2 * np.cos(np.pi / 20)] * 2, atol=1e-6)


def test_an_operator_takes_the_users_solve():
    field = jnp.linspace(0, 3, 200) * jnp.exp(1j * jnp.arange(200))
    a = jd.operator(lambda v: field * v, field)
    result = jd.eig(a, 3, sigma=1j, solve=lambda v: v / (field - 1j))
    assert_found(result, np.diag(field), None, 1j, np.asarray(field))
    with pytest.raises(ValueError, match="solve goes with sigma or b"):
        jd.eig(a, 3, solve=lambda v: v)


@pytest.mark.parametrize(("n", "sigma"), [(N, 0.1 + 0.5j), (N, None), (8, "exact")])
def test_two_derivatives_reach_both_patterns(n, sigma, x64):
    pattern, k = BCOO.fromdense(np.abs(np.subtract.outer(*[np.arange(n)] * 2)) < 3), 4
    rows, columns = np.asarray(pattern.indices).T
    data = jnp.stack([(RANDOM * 4 + np.diag(np.arange(N) / N))[rows, columns], MASS[rows, columns]])
    target, direction = gaussian((n, n)), gaussian(data.shape, seed=2)

    def matrices(data):
        return [BCOO((x, pattern.indices), shape=(n, n)) for x in data]

    def spectrum(data):
        return scipy.linalg.eig(*(np.asarray(x.todense()) for x in matrices(data)))

    sigma = spectrum(data)[0][0] if sigma == "exact" else sigma

    def solve(data):
        a, b = matrices(data)
        return jd.eig(a, k, b=b, sigma=sigma)

    def loss(data):
        result = solve(data)
        projector = result.basis @ result.basis.conj().T
        return jnp.sum(projector * target).real + jnp.sum(result.eigenvalues**2).real

    def exact(moved):
        w, v = spectrum(moved)
        kept = abs(w - first[:, None]).argmin(axis=1)
        basis = np.linalg.qr(v[:, kept])[0]
        return np.sum(basis @ basis.conj().T * target).real + np.sum(w[kept] ** 2).real

    first = np.asarray(solve(data).eigenvalues)
    both = jax.jit(lambda x: jax.jvp(jax.grad(loss), (x,), (direction,)))
    gradient, curvature = both(data)
    slope = central_difference(exact, data, direction, 1e-7)
    assert pairing(gradient, direction) == pytest.approx(slope, rel=1e-5)
    bend = central_difference(lambda x: both(x)[0], data, direction, 1e-7)
    assert relative_error(curvature, bend) < 1e-4


def test_the_slope_of_a_value_of_an_array_in_single_precision():
    def nearest(a):
        return jd.eig(a, 1, sigma=0.3 + 0.4j).eigenvalues[0].imag

    w, left, right = scipy.linalg.eig(RANDOM, left=True)
    y, x = (v[:, abs(w - 0.3 - 0.4j).argmin()] for v in (left.conj(), right))
    gradient = jax.jit(jax.grad(nearest))(np.float32(RANDOM))
    assert relative_error(gradient, (np.outer(y, x) / (y @ x)).imag) < 1e-4


@pytest.mark.parametrize(("rows", "columns"), [(0, 1), (1, 0), (1, 1), (1, -1)])
@pytest.mark.parametrize("seed", range(2))
def test_the_units_of_a_pencil_cost_nothing(rows, columns, seed):
    a, b = gaussian((2, 200, 200), seed=seed) / 200**0.5
    b, units = np.eye(200) + 0.3 * b, 10 ** np.random.default_rng(seed).uniform(-6, 6, 200)
    every = np.linalg.eigvals(np.linalg.solve(b, a))
    a, b = (units[:, None] ** rows * x * units**columns for x in (a, b))
    result = jd.eig(a, 3, b=b, sigma=0.3)
    distances = np.abs(np.asarray(result.eigenvalues) - 0.3)
    np.testing.assert_allclose(distances, np.sort(np.abs(every - 0.3))[:3], atol=1e-6)
    assert result.errors.max() < 1e-4


def test_a_shift_at_a_triangular_jordan_block():
    a = np.diag(np.r_[1.0, 1, np.arange(3, 151)])
    a[0, 1] = 1
    np.testing.assert_allclose(jd.eig(a, 3, sigma=1.0).eigenvalues, [1, 1, 3], atol=1e-3)


@pytest.mark.parametrize("columns", [0, 1])
@pytest.mark.parametrize("unit", [2.0**8, 2.0**24])
def test_a_zero_among_rows_in_other_units(unit, columns, x64):
    units, path = np.tile([1, unit], 20), path_laplacian(40).toarray()
    a, b = (units[:, None] * x * units**columns for x in (path, np.eye(40)))
    found = jd.eig(a, 2, b=b, sigma=0).eigenvalues
    np.testing.assert_allclose(found, [0, 2 - 2 * np.cos(np.pi / 40)], atol=1e-12)
