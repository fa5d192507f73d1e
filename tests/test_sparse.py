"""Sparse input."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from helpers import (
    assert_eigenpairs,
    assert_triplets,
    gaussian,
    member,
    on_both_backends,
    path_laplacian,
    relative_error,
)
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO, BCSR

import jaxdecomp as jd
from jaxdecomp._jax.transforms import compiled
from jaxdecomp._operators.convert import as_operator


def grid_laplacian(*sides):
    """With its eigenvalues, which are sums of those of the paths."""
    matrix, values = scipy.sparse.csr_array((1, 1)), np.zeros(1)
    for n in sides:
        matrix = scipy.sparse.kronsum(matrix, path_laplacian(n))
        values = np.add.outer(values, 4 * np.sin(np.pi * np.arange(n) / (2 * n)) ** 2).ravel()
    return matrix, np.sort(values)


@pytest.mark.parametrize(
    ("dtype", "sides"),
    [("float64", (3000,)), ("float32", (60, 60)), ("float32", (14, 14, 14))],
    indirect=["dtype"],
)
def test_smallest_of_grid_laplacians(dtype, sides):
    laplacian, expected = grid_laplacian(*sides)  # the cube has a sixfold value at 11 to 16
    values = jd.eigh(laplacian.astype(dtype), 18, which="smallest").eigenvalues
    np.testing.assert_allclose(values, expected[:18], rtol=1e-5, atol=50 * np.finfo(dtype).eps)


def test_a_shuffled_grid_with_three_loose_nodes():
    laplacian, expected = grid_laplacian(27, 26, 25)
    shuffle = np.random.default_rng(0).permutation(len(expected))
    a = scipy.sparse.block_diag([laplacian.tocsr()[shuffle][:, shuffle], np.eye(3)])
    result = jd.eigh(a, 4, which="smallest")
    values, vectors = jax.device_get(tuple(result))
    np.testing.assert_allclose(values, expected[:4], atol=1e-5)
    assert np.linalg.norm(a @ vectors - vectors * values, axis=0).max() < 5e-5
    size = np.abs(vectors)
    first = np.argmax(size >= (1 - 2**-12) * size.max(axis=0), axis=0)
    assert np.all(vectors[first, np.arange(4)] > 0)
    flipped = jd.eigh(a, 4, which="smallest", init=-vectors)
    np.testing.assert_allclose(flipped.eigenvectors, -vectors, atol=1e-3)


@pytest.mark.slow
def test_an_outlier_and_a_large_tie():
    impurity = path_laplacian(1200) + scipy.sparse.diags_array(10.0 * (np.arange(1200) == 400))
    assert_eigenpairs(jd.eigh(impurity, 6, max_iter=20), impurity.toarray())
    for value, top_of_rest in itertools.product((0.9999, 0.999), (0, 0.9, 0.999)):
        values = np.concatenate([np.ones(4), np.full(600, value), np.linspace(0, top_of_rest, 596)])
        tied = scipy.sparse.diags_array(values)
        assert_eigenpairs(jd.eigh(tied, 6), tied.toarray())


@on_both_backends
def test_a_value_just_beyond_a_huge_tie_is_found():
    for rest in (np.zeros(50_000), np.linspace(0, 0.5, 50_000)):
        a = scipy.sparse.diags_array(np.concatenate([[1.001], np.ones(50_000), rest]))
        np.testing.assert_allclose(jd.eigh(a, 3).eigenvalues, [1.001, 1, 1], rtol=1e-5)


@on_both_backends
def test_null_space_larger_than_the_basis():
    laplacian = scipy.sparse.block_diag([path_laplacian(20)] * 60).astype(np.float32)
    assert_eigenpairs(jd.eigh(laplacian, 4, which="smallest"), laplacian.toarray(), "smallest")


@on_both_backends
@pytest.mark.parametrize("which", ["smallest", "largest"])
def test_laplacian_with_hubs(which):
    rng = np.random.default_rng(0)
    targets = (1200 * rng.random(3600) ** 5).astype(int)
    edges = scipy.sparse.coo_array((np.ones(3600), (np.arange(3600) // 3, targets)), (1200, 1200))
    laplacian = scipy.sparse.csgraph.laplacian(edges + edges.T).astype(np.float32)
    assert_eigenpairs(jd.eigh(laplacian, 5, which=which), laplacian.toarray(), which)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
@pytest.mark.parametrize("container", [scipy.sparse.csr_array, scipy.sparse.csr_matrix])
def test_every_scipy_format(layout, container):
    laplacian = container(path_laplacian(30).astype(np.int8)).asformat(layout)
    assert_eigenpairs(jd.eigh(laplacian, 3), laplacian.toarray())


def test_scipy_duplicates_add_up_without_overflow():
    a = scipy.sparse.coo_array((np.full(3, 100, np.int8), ([0] * 3, [0] * 3)), (2, 2))
    assert jd.svd(a, 1).S[0] == pytest.approx(300)
    assert a.nnz == 3


@jax.jit
def _products(a, right, left):
    ready = compiled(lambda a: a.prepared())(as_operator(a))
    return ready.matmul(right), ready.rmatmul(left)


@given(st.integers(0, 999), st.floats(0.2, 8))
def test_packed_products_with_duplicates_padding_and_hubs(seed, skew):
    rng = np.random.default_rng(seed)
    indices = (rng.random((3000, 2)) ** skew * [2400, 50]).astype(np.int32)
    indices[rng.random(3000) < 0.1] = [2400, 50]
    a = BCOO((gaussian(3000, np.complex64, seed), indices), shape=(2400, 50))
    right, left = gaussian((50, 3), np.complex64), gaussian((2400, 3), np.complex64)
    forward, backward = _products(a, right, left)
    assert relative_error(forward, a.todense() @ right) < 1e-5
    assert relative_error(backward, a.todense().conj().T @ left) < 1e-5


def test_jax_formats_and_batches():
    dense = gaussian((2, 70, 50), np.float32) * (gaussian((2, 70, 50), seed=1) > 1)
    dense[:, 5] = 0
    batch = BCSR.fromdense(dense, nse=800, n_batch=1)  # padded
    result = jax.jit(lambda a: jd.svd(a, 3, method="lanczos"))(batch)
    for i in range(2):
        assert_triplets(member(result, i), dense[i])
    mapped = jax.vmap(lambda a: jd.svd(a, 3).S)(BCOO.fromdense(dense, n_batch=1))
    chex.assert_trees_all_close(mapped, result.S, jd.svd(BCOO.fromdense(dense), 3).S, rtol=1e-5)


@on_both_backends
def test_no_stored_entries():
    assert_triplets(jd.svd(scipy.sparse.csr_array((9, 7), dtype=np.float32), 2), np.zeros((9, 7)))


def test_large_input_is_never_densified():
    laplacian = path_laplacian(6000)
    for options in ({}, {"k": 2, "method": "dense"}):
        for call in (jd.eigh, jd.svd, jd.pca):
            with pytest.raises(ValueError, match="25,000,000"):
                call(laplacian, **options)


def test_gradient_to_edge_weights_of_a_graph_with_three_components(x64):
    rng = np.random.default_rng(0)
    heads = np.tile(np.arange(90), 2)
    tails = heads // 30 * 30 + (heads + np.repeat([1, 4], 90)) % 30
    indices = np.array([[*heads, *tails, *heads, *tails], [*tails, *heads, *heads, *tails]]).T
    weights, probe = rng.uniform(0.5, 1.5, 180), gaussian((90, 90))

    def laplacian(w):
        return BCOO((jnp.concatenate([-w, -w, w, w]), indices), shape=(90, 90))

    def loss(w):
        v = jd.eigh(laplacian(w), 6, which="smallest", method="lanczos").eigenvectors
        return jnp.sum(probe * (v @ v.T))

    def reference(w):  # the null space is constant, so only the next three vectors move
        v = jnp.linalg.eigh(laplacian(w).todense())[1][:, 3:6]
        return jnp.sum(probe * (v @ v.T))

    tangent = gaussian(180)
    expected = float(jax.jvp(reference, (weights,), (tangent,))[1])
    assert jax.jit(jax.grad(loss))(weights) @ tangent == pytest.approx(expected, rel=1e-6)


def test_sketch_gradient_keeps_the_sparse_pattern():
    a = BCOO.fromdense(gaussian((30, 20), np.float32) * (gaussian((30, 20), seed=1) > 0.5))

    def loss(a):
        return jd.randomized_svd(a, 2, n_iter=1).reconstruct().sum()

    found = jax.jit(jax.grad(lambda data: loss(BCOO((data, a.indices), shape=a.shape))))(a.data)
    expected = jax.jit(jax.grad(loss))(a.todense())[tuple(a.indices.T)]
    assert relative_error(found, expected) < 1e-3
