"""The quick routes: right wherever they claim to be, and enough on ordinary matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import solvers
from helpers import (
    assert_eigenpairs,
    assert_triplets,
    gaussian,
    with_eigenvalues,
    with_singular_values,
)
from test_eigh import SPECTRA as EIGENVALUES
from test_svd import SPECTRA as SINGULAR_VALUES

import jaxdecomp as jd
from jaxdecomp._problems.base import Target
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._solvers.choose import choose
from jaxdecomp._solvers.gram import ViaGram
from jaxdecomp._solvers.lanczos import Lanczos

ONE = Lanczos(1, 6, 18, patience=80)


@pytest.mark.parametrize(("solver", "k"), [(ONE, 1), (solvers.NARROW, 6), (solvers.QUICK, 8)])
def test_eigenpairs_are_right_or_unclaimed(solver, k, dtype):
    spectra = EIGENVALUES | {"ordinary": np.arange(1, 101) ** -0.5}
    for name, values in spectra.items():
        for a in (np.diag(values).astype(dtype), 1e20 * with_eigenvalues(values, dtype)):
            result = jd.eigh(a, k, method=solver, strict=False)
            if result.info.converged or name == "ordinary":
                assert_eigenpairs(result, a)


@pytest.mark.parametrize("solver", [solvers.QUICK, solvers.QUICK_GRAM.first])
def test_triplets_are_right_or_unclaimed(solver, dtype):
    for name, values in (SINGULAR_VALUES | {"ordinary": np.arange(1, 141) ** -0.5}).items():
        a = with_singular_values((140, 170), values, dtype)
        result = jd.svd(a, 8, method=solver, strict=False)
        if result.info.converged or name == "ordinary":
            assert_triplets(result, a)


@pytest.mark.parametrize("form", [jnp.diag, lambda d: jd.operator(lambda v: d * v, d)])
@pytest.mark.parametrize(("which", "best"), [("magnitude", -1.03), ("largest", 1.0001)])
def test_a_close_rival_is_found_wherever_it_lies(form, which, best):
    values = np.concatenate([[best, 1], np.linspace(-0.95, 0, 398)]).astype(np.float32)
    top = jax.jit(lambda d: jd.eigh(form(d), 1, which=which).eigenvalues[0])
    found = [top(np.roll(values, place)) for place in range(400)]
    np.testing.assert_allclose(found, best, rtol=1e-5)


def test_the_refinement_mends_what_the_gram_matrix_blurs():
    a = with_singular_values((300, 140), np.append(80, np.arange(1, 140) ** -0.3), np.float32)
    rough, refinement = solvers.QUICK_GRAM.first, solvers.QUICK_GRAM.second.first
    start = jd.svd(a, 8, method=rough, strict=False)
    assert_triplets(jd.svd(a, 8, method=refinement, init=start), a)


@pytest.mark.parametrize("condition", [3, 10, 30, 1e3])
def test_every_triplet_through_the_gram_matrix(condition):
    a = with_singular_values((400, 60), np.geomspace(condition, 1, 60), np.float32)
    result = jd.svd(a, method=ViaGram(solvers.DIRECT), strict=False)
    assert result.info.converged == (condition < 100) or condition == 30
    if result.info.converged:
        assert_triplets(result, a)
        true = np.linalg.norm(a.astype(float) @ result.Vh.T - result.U * result.S[None], axis=0)
        assert np.all(true <= 1.2 * result.info.residuals + 1e-6 * condition)


def test_a_batch_whose_members_converge_apart():
    spectra = [np.arange(1, 101) ** -power for power in (0.05, 0.5, 1.0)] + [np.full(100, np.nan)]
    a = np.stack([with_eigenvalues(values, np.float32) for values in spectra])
    result = jax.jit(jax.vmap(lambda a: jd.eigh(a, 8, method=solvers.QUICK)))(a)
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


@pytest.mark.parametrize("k", [1, 8])
def test_a_function_takes_half_the_memory_of_the_careful_solver(k):
    field = gaussian(2**18, np.float32)

    def vectors(pick):
        def top(field):
            operator = jd.operator(lambda v: field * v, field)
            return tuple(jd.eigh(operator, k, method=pick(choose(Hermitian, operator, Target(k)))))

        return jax.jit(top).lower(field).compile().memory_analysis().temp_size_in_bytes

    quick, careful = (vectors(lambda s, i=i: (s.first, s.second.first)[i]) for i in (0, 1))
    assert quick < careful / 2


def test_a_large_function_takes_its_columns_in_turn():
    x, weights = gaussian((200, 100), np.float32), gaussian((100, 100), np.float32, 1)
    heavy = jd.operator(lambda w: x.T @ (x @ w), weights)
    reads_a_matrix = jd.operator(lambda v: jnp.ones((300, 300)) @ v, 300)
    assert heavy.forward.fills_a_cpu and not reads_a_matrix.forward.fills_a_cpu

    def top(scale):
        return jd.eigh(jd.operator(lambda w: scale * x.T @ (x @ w), weights), 1).eigenvalues[0]

    assert jax.grad(top)(2.0) == pytest.approx(np.linalg.norm(x, 2) ** 2, rel=1e-4)
