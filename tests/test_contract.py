"""Results, transformations and the failure policy, which every call shares."""

import dataclasses
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_eigenpairs, compilations, gaussian, hermitian, member

import jaxdecomp as jd

A = hermitian(gaussian((80, 80), np.float32))


def lanczos(a, **options):
    return jd.eigh(a, 3, method="lanczos", **options)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_svd(self):
        u, s, vh = self.variant(lambda a: jd.svd(a, 3))(A[:10, :6])
        chex.assert_shape([u, s, vh], [(10, 3), (3,), (3, 6)])
        chex.assert_trees_all_close(s, jnp.linalg.svdvals(A[:10, :6])[:3], rtol=1e-5)


def test_results_are_immutable_and_brief():
    result = lanczos(A)
    assert result[0] is result.eigenvalues and len(result) == 2
    assert len(repr(result)) < 120 and "converged=True" in repr(result.info)
    chex.assert_trees_all_equal(pickle.loads(pickle.dumps(result)), result)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.eigenvalues = None


def test_calls_repeat_exactly_and_compile_once():
    first, key = lanczos(A), jax.random.key(0)
    lanczos(A, key=key)
    with compilations() as compiled:
        chex.assert_trees_all_equal(lanczos(A), first, lanczos(A, key=key))
        loose = lanczos(A, tol=1e-2, max_iter=77, strict=False)
    assert not compiled
    assert loose.info.matvecs < first.info.matvecs


def test_each_batch_member_stands_alone():
    bad = A.copy()
    bad[3, 4] = np.inf
    members = [A, 1e20 * np.eye(80, dtype=np.float32), bad, np.triu(A), A * np.nan, 0 * A]
    batch = np.stack(members).reshape(2, 3, 80, 80)
    result = jax.jit(jax.vmap(lanczos))(batch)  # one axis by vmap, and one leading axis
    assert result.info.status.ravel().tolist() == [0, 0, 2, 3, 2, 0]
    for index in np.ndindex(2, 3):
        if result.info.converged[index]:
            assert_eigenpairs(member(result, index), batch[index])
        else:
            assert all(np.isnan(x).all() for x in member(result, index))
            assert np.isnan(result.reconstruct()[index]).all()
    assert result.info.matvecs[0, 0] > result.info.matvecs[1, 2]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    "call",
    [
        lanczos,
        lambda a: jd.eigh(a, 3, strict=False),
        lambda a: jd.svd(a, 3, method="lanczos"),
        lambda a: jd.svd(np.stack([A, a]), 3),
        lambda a: jd.randomized_svd(a, 3, n_iter=1),
        lambda a: jd.pca(a, 3),
    ],
)
def test_non_finite_input_is_refused(call, value, backend):
    a = A.copy()
    a[5, 5] = value
    with pytest.raises(ValueError, match="NaN or Inf|missing cells"):
        call(a)


def test_no_convergence():
    with pytest.raises(jd.ConvergenceError, match="max_iter") as raised:
        lanczos(A, max_iter=1)
    best = lanczos(A, max_iter=1, strict=False)
    chex.assert_trees_all_equal(raised.value.result, best)
    assert best.info.status == jd.Status.NOT_CONVERGED
    true = np.linalg.norm(
        A @ best.eigenvectors - best.eigenvectors * best.eigenvalues[None], axis=0
    )
    np.testing.assert_allclose(best.info.residuals, true, rtol=1e-3)

    traced = jax.jit(lanczos)  # every solver option may be traced
    options = {"max_iter": 1, "tol": 1e-5, "key": jax.random.key(0)}
    assert np.isnan(traced(A, strict=True, **options).eigenvalues).all()
    lenient = traced(A, strict=False, **options)
    chex.assert_trees_all_close(lenient.eigenvalues, best.eigenvalues, rtol=1e-5)


def test_warm_starts_carry_through_scan():
    drift = hermitian(gaussian((80, 80), np.float32, seed=1))

    def step(previous, t):
        current = lanczos(A + t * drift, init=previous)
        return current, jnp.sum(previous.eigenvectors * current.eigenvectors, axis=0)

    last, overlaps = jax.lax.scan(step, lanczos(A), jnp.linspace(0, 0.5, 20))
    assert_eigenpairs(last, A + 0.5 * drift)
    assert overlaps.min() > 0


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: jd.svd(A[0]), ValueError, "expected a matrix"),
        (lambda: jd.svd(A[:0]), ValueError, "empty"),
        (lambda: jd.svd(A, 0), ValueError, "k must be from 1 to 80"),
        (lambda: jd.svd(A, 81), ValueError, "k must be from 1 to 80"),
        (lambda: jd.svd(A, 2.0), TypeError, "k must be an integer"),
        (lambda: jd.svd(A, True), TypeError, "k must be an integer"),
        (lambda: jax.jit(jd.svd)(A, 2), TypeError, "static"),
        (lambda: jd.svd(A, method="qr"), ValueError, "'lanczos'"),
        (lambda: jd.svd(A, tol=-1), ValueError, "tol"),
        (lambda: jd.svd(A, tol=np.nan), ValueError, "tol"),
        (lambda: jd.svd(A, max_iter=0), ValueError, "max_iter"),
        (lambda: jd.svd(A, key=0), TypeError, "jax.random.key"),
        (lambda: jd.svd(A, 2, init=A[:2, :5]), ValueError, "init"),
        (lambda: jd.svd(A, 2, init=jd.eigh(A, 3)), TypeError, "init"),
        (lambda: jd.svd([["a", "b"]]), TypeError, "text"),
        (lambda: jd.svd(np.ma.masked_less(A, 0)), ValueError, "masked"),
        (lambda: jd.eigh(A[:5]), ValueError, "square"),
        (lambda: jd.eigh(A, which="LM"), ValueError, "'magnitude'"),
        (lambda: jd.eigh(lambda v: v, 1), TypeError, "jaxdecomp.operator"),
        (lambda: jd.eigh(A, 3).reconstruct(lambda x: x[:2]), ValueError, "elementwise"),
        (lambda: jd.randomized_svd(A, 2, n_iter=-1), ValueError, "n_iter"),
        (lambda: jd.randomized_svd(A, 2, n_iter=1, max_iter=3), ValueError, "max_iter"),
    ],
)
def test_misuse_names_the_fix(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_gradient_survives_export():
    gradient = jax.jit(jax.grad(lambda a: jnp.sum(lanczos(a).eigenvectors ** 3)))
    chex.assert_trees_all_close(jax.export.export(gradient)(A).call(A), gradient(A), atol=1e-5)


def test_an_empty_batch():
    chex.assert_shape(lanczos(np.zeros((0, 80, 80), np.float32)).eigenvectors, (0, 80, 3))
