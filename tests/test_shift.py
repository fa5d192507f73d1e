"""`eigh` near a shift, and the factorisation that the smallest values take unasked."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
from helpers import (
    allowance,
    central_difference,
    finite_elements,
    gaussian,
    hermitian,
    pairing,
    path_laplacian,
    relative_error,
    with_eigenvalues,
)
from jax.experimental.sparse import BCOO

import jaxdecomp as jd
from jaxdecomp._jax.platform import on_cpu

PATH = path_laplacian(24)
GRID, LINE = scipy.sparse.kronsum(PATH, PATH).tocsr(), 2 - 2 * np.cos(np.pi * np.arange(24) / 24)
GRID_VALUES = np.sort(np.add.outer(LINE, LINE), None)


def assert_nearest(result, a, b, sigma, every):
    values, vectors = (np.asarray(x, np.result_type(x.dtype, float)) for x in result)
    duals, norm = vectors if b is None else b @ vectors, np.abs(every).max()
    bound = allowance(result.eigenvalues.dtype, values, norm)
    assert result.info.converged
    assert np.all(abs(abs(values - sigma) - np.sort(abs(every - sigma))[: len(values)]) <= bound)
    residuals = np.linalg.norm(a @ vectors - duals * values, axis=0)
    assert np.all(residuals <= 4 * bound * np.linalg.norm(duals, axis=0))
    within = 3 * allowance(result.eigenvalues.dtype, 1, 1)
    np.testing.assert_allclose(vectors.conj().T @ duals, np.eye(len(values)), atol=within)


@pytest.fixture
def on_the_host():
    if not on_cpu():
        pytest.skip("only the host factors unasked")


@pytest.fixture
def factorisations(monkeypatch):
    calls, splu = [], scipy.sparse.linalg.splu
    monkeypatch.setattr(
        scipy.sparse.linalg, "splu", lambda *x, **y: (calls.append(1), splu(*x, **y))[1]
    )
    return calls


@pytest.mark.parametrize("form", [scipy.sparse.csr_array, lambda x: x.toarray()])
def test_shifts_beside_on_and_beyond_the_values(form, dtype, backend):
    """At 4 there are 23 copies, and at 2 the diagonal's pivots are zero."""
    for sigma in (0, -0.01, 2, 4, GRID_VALUES[40], 1.2345, 9):
        result = jd.eigh(form(GRID.astype(dtype)), 9, sigma=sigma)
        assert_nearest(result, GRID, None, sigma, GRID_VALUES)


def test_modes_of_a_free_cube_with_sixfold_copies(dtype, backend, factorisations):
    a, b, every = finite_elements(7, 3, free=True)
    for sigma in (0, every[35], 150):
        factorisations.clear()
        result = jd.eigh(a.astype(dtype), 20, b=b.astype(dtype), sigma=sigma)
        assert_nearest(result, a, b, sigma, every)
        assert len(factorisations) == 1


@pytest.mark.parametrize(("k", "sigma"), [(7, 0), (40, 0), (40, 0.03)])
def test_more_copies_than_any_block(k, sigma, x64):
    a = scipy.sparse.block_diag([path_laplacian(20)] * 30).tocsr()
    every = np.repeat(2 - 2 * np.cos(np.pi * np.arange(20) / 20), 30)
    assert_nearest(jd.eigh(a, k, sigma=sigma), a, None, sigma, every)


def test_a_band_edge_is_not_lost_to_an_isolated_value_on_the_other_side():
    values = np.r_[-1, -np.linspace(20, 99, 999), np.linspace(0.97, 3, 2000)]
    a = scipy.sparse.diags_array(values.astype("f"))
    assert jd.eigh(a, 1, sigma=0).eigenvalues[0] == pytest.approx(0.97)


@pytest.mark.parametrize("n", [6, 300])
def test_of_two_values_as_near_the_upper_comes_first(n):
    found = jd.eigh(np.diag(np.arange(n, dtype="f")), 4, sigma=2.5).eigenvalues
    np.testing.assert_allclose(found, [3, 2, 4, 1], atol=1e-5)


def test_a_value_of_zero_far_from_the_shift_in_an_indefinite_matrix(x64):
    a = (GRID - GRID_VALUES[200] * scipy.sparse.eye_array(576)).tocsr()
    assert_nearest(jd.eigh(a, 12, sigma=0.02), a, None, 0.02, GRID_VALUES - GRID_VALUES[200])


@pytest.mark.parametrize(("n", "masses"), [(400, 200), (400, 6), (12, 5)])
def test_massless_nodes(n, masses, x64):
    a, places = path_laplacian(n) + 0.01 * scipy.sparse.eye_array(n), np.arange(masses) * 2
    b = scipy.sparse.diags_array(np.isin(np.arange(n), places) * 1.0)
    every = np.sort(1 / np.linalg.eigvalsh(np.linalg.inv(a.toarray())[np.ix_(places, places)]))
    for sigma in (0, every[2]):
        assert_nearest(jd.eigh(a, 5, b=b, sigma=sigma), a, b, sigma, every)
    if masses < 10:
        with pytest.raises(jd.ConvergenceError, match="fewer than k finite"):
            jd.eigh(a, masses + 1, b=b, sigma=0)


def test_an_incompressible_flow(dtype):
    stiffness, mass, _ = finite_elements(18, 2)
    constraints = scipy.sparse.random_array((289, 50), density=0.05, rng=0)
    free = scipy.linalg.null_space(constraints.T.toarray())
    a = scipy.sparse.block_array([[stiffness, constraints], [constraints.T, None]])
    b = scipy.sparse.block_diag([mass, scipy.sparse.csr_array((50, 50))])
    every = scipy.linalg.eigvalsh(free.T @ stiffness @ free, free.T @ mass @ free)
    assert_nearest(jd.eigh(a.astype(dtype), 6, b=b.astype(dtype), sigma=0), a, b, 0, every)


def test_shifts_within_a_few_roundings_of_an_interior_value(x64):
    """One of them may cancel the move of the diagonal."""
    a, b, every = finite_elements(20, 2)
    for roundings in range(-30, 30):
        sigma = every[150] * (1 + roundings * 2.0**-52)
        assert_nearest(jd.eigh(a, 6, b=b, sigma=sigma, tol=1e-13), a, b, sigma, every)


def test_a_penalty_costs_nothing():
    a, b, _ = finite_elements(24, 2, free=True)
    a += scipy.sparse.diags_array(np.pad(np.zeros((23, 23)), 1, constant_values=1e30).ravel())
    found = jd.eigh(a.astype("f"), 4, b=b.astype("f"), sigma=0).eigenvalues
    np.testing.assert_allclose(found, finite_elements(24, 2)[2][:4], rtol=1e-4)


def test_an_operator_takes_the_users_solve(backend):
    field = jnp.linspace(0, 3, 400) ** 2
    a, b = jd.operator(lambda v: field * v, field), 3 * scipy.sparse.eye_array(400, dtype="f")
    result = jd.eigh(a, 4, b=b, sigma=1.1, solve=lambda v: v / (field - 3.3))
    assert_nearest(result, np.diag(field), b, 1.1, np.asarray(field) / 3)
    with pytest.raises(ValueError, match="pass solve"):
        jd.eigh(a, 4, sigma=1.1)


@pytest.mark.parametrize("call", [jd.eigh, jd.eig])
def test_a_solve_may_be_rough_but_not_wrong(call):
    rough = np.linalg.inv(GRID.toarray() + 0.1 * np.eye(576)).astype(np.float16)
    found = call(GRID, 3, sigma=-0.1, solve=rough).eigenvalues
    np.testing.assert_allclose(found, GRID_VALUES[:3], atol=1e-5)
    for wrong in (GRID, np.linalg.pinv(GRID.toarray(), 1e-9)):
        with pytest.raises(ValueError, match="solve that does not invert"):
            call(GRID, 3, sigma=0, solve=wrong)
    with pytest.raises(TypeError, match="must be JAX code"):
        call(GRID, 3, sigma=1.1, solve=scipy.sparse.linalg.factorized(GRID[:2, :2].tocsc()))


@pytest.mark.parametrize("call", [jd.eigh, jd.eig])
def test_a_value_of_zero_far_from_the_shift(call, x64):
    assert abs(call(GRID, 1, sigma=-1000).eigenvalues[0]) < 1e-10
    many = scipy.sparse.diags_array(np.r_[np.zeros(80), 0.01, -0.01, np.linspace(0.5, 2, 218)])
    np.testing.assert_allclose(call(many, 3, sigma=0.2).eigenvalues, [0.01, 0, 0], atol=1e-12)


def test_copies_of_zero_that_rounding_keeps_adding_to(x64):
    a = scipy.sparse.diags_array(np.r_[np.zeros(80), 1e-4, -1e-4, np.linspace(0.5, 2, 218)])
    found = jd.eigh(a, 3, sigma=0.2, max_iter=30).eigenvalues
    np.testing.assert_allclose(found, [1e-4, 0, 0], atol=1e-14)


@pytest.mark.parametrize("options", [{"sigma": 0}, {"which": "smallest"}])
def test_the_hub_of_a_star_in_double_precision(options, x64):
    spokes = scipy.sparse.coo_array(([1.0] * 9999, ([0] * 9999, range(1, 10_000))), (10_000,) * 2)
    found = jd.eigh(scipy.sparse.csgraph.laplacian(spokes + spokes.T), 3, **options).eigenvalues
    np.testing.assert_allclose(found, [0, 1, 1], atol=1e-10)


@pytest.mark.parametrize("rank", [10, 30, 65, 129])
def test_a_mass_whose_null_space_is_not_along_the_axes(rank, dtype):
    x, a = gaussian((130, rank)), path_laplacian(130).toarray() + np.eye(130)
    b = x @ x.T / 130
    every = np.sort(1 / scipy.linalg.eigvalsh(b, a)[-rank:])
    for sigma in (0, every[2], 1.01 * every[rank // 2]):
        result = jd.eigh(a.astype(dtype), 5, b=b.astype(dtype), sigma=sigma)
        assert_nearest(result, a, b, sigma, every[: rank // 2 + 5])


def test_a_run_that_stalls_has_a_dense_one_behind_it(x64):
    """The values are packed as seen from the shift, and B's null vector is a constant."""
    b = path_laplacian(200)
    a = (b + scipy.sparse.diags_array(np.r_[2.0, np.ones(198), 2])).tocsr()
    every = np.sort(1 / scipy.linalg.eigvalsh(b.toarray(), a.toarray())[1:])
    assert_nearest(jd.eigh(a, 5, b=b, sigma=0), a, b, 0, every[:20])
    found = jd.eigh(b @ b, 3, sigma=-500, b=scipy.sparse.eye_array(200)).eigenvalues
    np.testing.assert_allclose(found, (2 - 2 * np.cos(np.pi * np.arange(3) / 200)) ** 2, atol=1e-11)


def test_a_pencil_with_no_finite_value():
    with pytest.raises(jd.ConvergenceError, match="fewer than k finite"):
        jd.eigh(np.array([[0.0, 1], [1, 0]]), 1, b=np.diag([1.0, 0]), sigma=0)


def test_traced_shifts_in_a_batch_and_a_bad_member(x64):
    pattern = BCOO.from_scipy_sparse(GRID)

    def solve(data, sigma):
        return jd.eigh(BCOO((data, pattern.indices), shape=GRID.shape), 3, sigma=sigma)

    found = jax.jit(jax.vmap(solve, (None, 0)))(pattern.data, jnp.array([0, 1.3, np.nan]))
    for index, sigma in enumerate((0, 1.3)):
        assert_nearest(jax.tree.map(lambda x: x[index], found), GRID, None, sigma, GRID_VALUES)  # noqa: B023
    assert found.info.status[2] == jd.Status.NOT_FINITE and np.isnan(found.eigenvalues[2]).all()
    with pytest.raises(ValueError, match="factored by SciPy on the host"):
        jax.export.export(jax.jit(lambda x: solve(x, 1.0).eigenvalues))(pattern.data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": 1, "which": "largest"}, "which cannot go with it"),
        ({"sigma": 1j}, "one real number"),
        ({"sigma": [1, 2]}, "jax.vmap"),
        ({"sigma": np.inf}, "must be finite"),
        ({"solve": GRID}, "solve goes with sigma"),
        ({"sigma": 1, "preconditioner": GRID}, "preconditioner without it"),
        ({"sigma": 1, "b": GRID - scipy.sparse.eye_array(576)}, "if it is indefinite, use eig"),
    ],
)
def test_misuse_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        jd.eigh(GRID, 2, **options)


def test_two_derivatives_in_both_patterns_at_ties_and_an_exact_shift(x64):
    """The shift is a double value, and the kept ones lie on both sides of it."""
    a, b, every = finite_elements(10, 2)
    a, b, sigma, k = *map(BCOO.from_scipy_sparse, (a, b)), every[6], 6
    assert np.diff(np.sort(abs(every - sigma)))[k - 1] > 1
    target, data = gaussian(a.shape), jnp.r_[a.data, b.data]

    def matrices(data):
        parts = jnp.split(data, [a.nse])
        return [BCOO((x, m.indices), shape=m.shape) for x, m in zip(parts, (a, b), strict=True)]

    def loss(data):
        stiffness, mass = matrices(data)
        # The central difference of the gradient magnifies its error a millionfold.
        result = jd.eigh(stiffness, k, b=mass, sigma=sigma, tol=1e-13)
        return jnp.sum(result.reconstruct(jnp.sqrt) * target)

    def exact(data):
        w, v = scipy.linalg.eigh(*(hermitian(np.asarray(x.todense())) for x in matrices(data)))
        kept = np.argsort(abs(w - sigma))[:k]
        return np.sum((v[:, kept] * np.sqrt(w[kept])) @ v[:, kept].T * target)

    # A change must keep the matrices Hermitian to 1%.
    direction = gaussian(data.shape, seed=1) * data
    both = jax.jit(lambda x: jax.jvp(jax.grad(loss), (x,), (direction,)))
    gradient, curvature = both(data)
    slope = central_difference(exact, data, direction, 1e-6)
    assert pairing(gradient, direction) == pytest.approx(slope, rel=1e-6)
    bend = central_difference(lambda x: both(x)[0], data, direction, 1e-6)
    assert relative_error(curvature, bend) < 1e-5


@pytest.mark.parametrize("method", ["lanczos", "dense"])
def test_a_loss_on_unpacked_pairs_at_ties_on_both_sides(method):
    values = np.r_[1.0, 1, 3, 3, 2.2, np.linspace(5, 9, 75)]
    a, target = with_eigenvalues(values, np.float32), gaussian((80, 80), np.float32)

    def losses(a):
        result = jd.eigh(a, 5, sigma=2, method=method)
        w, v = result
        by_hand = jnp.matmul(v * jnp.log(w)[None], v.T, precision="highest")
        return jnp.sum(
            jnp.stack([by_hand, result.reconstruct(jnp.log)]) * target[None], axis=(1, 2)
        )

    def exact(a):
        w, v = np.linalg.eigh(hermitian(a))
        return np.sum((v[:, :5] * np.log(w[:5])) @ v[:, :5].T * target)

    gradients, direction = jax.jit(jax.jacrev(losses))(a), gaussian(a.shape, seed=3)
    slope = central_difference(exact, np.float64(a), direction)
    assert pairing(gradients[1], direction) == pytest.approx(slope, rel=1e-3)
    assert relative_error(gradients[0], gradients[1]) < 2e-2


def test_gradients_beside_massless_nodes_and_at_a_tie_across_the_cut(x64):
    n = 60
    a, masses = path_laplacian(n).toarray() + 0.1 * np.eye(n), np.arange(n) % 2 * 1.0
    target, direction = gaussian((n, n)), hermitian(gaussian((n, n), seed=1))

    @jax.jit
    @jax.value_and_grad
    def loss(a, masses):
        return jnp.sum(jd.eigh(a, 2, b=jnp.diag(masses), sigma=0).reconstruct(jnp.exp) * target)

    slope = central_difference(lambda x: float(loss(x, masses)[0]), a, direction, 1e-7)
    assert pairing(loss(a, masses)[1], direction) == pytest.approx(slope, rel=1e-5)
    parts = scipy.linalg.block_diag(*[path_laplacian(20).toarray()] * 3)
    assert np.abs(loss(parts, np.ones(n))[1]).max() < 1e3


@pytest.mark.usefixtures("on_the_host")
def test_the_smallest_values_factor_a_flat_mesh_and_no_other(factorisations):
    def count(a, **options):
        factorisations.clear()
        assert jd.eigh(a.astype("f"), 3, which="smallest", **options).info.converged
        return len(factorisations)

    assert count(GRID) == 1 and count(GRID, method="lanczos") == 0
    assert count(finite_elements(16, 3)[0]) == 0
    links = scipy.sparse.random_array((3000, 3000), density=2e-3, rng=0)
    assert count(scipy.sparse.csgraph.laplacian(links + links.T, normed=True)) == 0


@pytest.mark.parametrize("offset", [0, -0.5, -6, 1e4])
def test_the_smallest_values_of_a_mesh_that_may_be_indefinite(offset, dtype):
    a, b, _ = finite_elements(20, 2)
    for stiffness, mass in ((GRID, None), (a, b)):
        stiffness = (stiffness + offset * scipy.sparse.eye_array(stiffness.shape[0])).astype(dtype)
        dense = [x if x is None else x.toarray().real.astype(float) for x in (stiffness, mass)]
        every, mass = scipy.linalg.eigvalsh(*dense), mass if mass is None else mass.astype(dtype)
        found = jd.eigh(stiffness, 4, b=mass, which="smallest").eigenvalues
        assert np.all(abs(found - every[:4]) <= allowance(dtype, every[:4], abs(every).max()))


@pytest.mark.usefixtures("on_the_host")
@pytest.mark.parametrize("wide", [True, False])
def test_the_smallest_singular_values_of_a_long_difference_matrix(wide):
    a = scipy.sparse.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(5100, 5101))
    found = jd.svd(a if wide else a.T, 2, which="smallest").S
    np.testing.assert_allclose(found, 2 * np.sin(np.pi / 2 * np.arange(1, 3) / 5101), rtol=1e-4)


def test_unknowns_without_mass_may_have_any_units():
    a, masses = hermitian(gaussian((220, 220))), np.arange(220) % 3 > 0
    every = 1 / np.linalg.eigvals(np.linalg.inv(a)[np.ix_(masses, masses)]).real
    units = 2.0 ** (24 * (np.arange(220) % 2))
    sigma = float(np.float32(every[np.argmin(abs(every + 8))] * (1 + 1e-4)))
    found = jd.eigh(a * units * units[:, None], 6, b=np.diag(masses * units**2), sigma=sigma)
    np.testing.assert_allclose(found.eigenvalues, every[np.argsort(abs(every - sigma))[:6]], 1e-5)
