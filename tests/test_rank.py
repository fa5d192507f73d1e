"""The rank that an error allows, in `svd` and in `pca`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from helpers import (
    assert_triplets,
    central_difference,
    gaussian,
    pairing,
    relative_error,
    with_singular_values,
)

import jaxdecomp as jd


def tails(values):
    return np.sqrt(np.append(np.cumsum(values[::-1] ** 2)[::-1], 0) / np.sum(values**2))


def budget_for(values, rank):
    return float(tails(values)[rank - 1 : rank + 1].mean())


@pytest.mark.parametrize(
    ("shape", "ranks"), [((1500, 1400), (5, 40)), ((60, 900), (30,)), ((20, 12), (4,))]
)
def test_the_fewest_triplets(shape, ranks):
    values = np.arange(1, min(shape) + 1) ** -0.8
    a = with_singular_values(shape, values, np.float32)
    for rank in ranks:
        result = jd.svd(a, error=budget_for(values, rank))
        assert result.S.shape == (rank,) and result.rank == rank
        assert_triplets(result, a)
        assert float(result.error) == pytest.approx(tails(values)[rank], rel=1e-4)
        assert relative_error(result.reconstruct(), a) == pytest.approx(
            tails(values)[rank], rel=1e-4
        )


@pytest.mark.slow
def test_the_search_solves_for_less_than_twice_the_rank():
    a = scipy.sparse.random_array((3000, 2000), density=0.002, rng=0) * np.arange(1, 2001) ** -0.6
    values = np.sqrt(np.linalg.eigvalsh((a.T @ a).toarray()).clip(0))[::-1]
    result = jd.svd(a, error=budget_for(values, 50))
    np.testing.assert_allclose(result.S, values[:50], rtol=1e-5)
    assert result.info.matvecs < jd.svd(a, 100).info.matvecs


@pytest.mark.parametrize(
    ("values", "error", "rank"),
    [
        ([3, 2, 1], 0.0, 3),
        (0.1 ** np.arange(8), 3e-5, 5),  # far below what a difference of squares resolves
        (np.ones(30), 0.51, 23),  # a tie across the cut, with more copies than a block has
        ([0], 0.1, 0),
    ],
)
def test_hard_spectra(values, error, rank):
    a = with_singular_values((300, 200), np.array(values), np.float32)
    result = jd.svd(jd.operator(lambda v: a @ v, 200), error=error)
    assert result.rank == rank == len(result.S)
    assert np.linalg.norm(result.reconstruct() - a) <= max(error, 1e-5) * np.linalg.norm(a)


def test_the_capped_form_is_jitted_batched_and_differentiable(x64):
    spectra = np.array(
        [[5, 5, 1, 0.1, 0.1, 0], [9, 1, 0.5, 0.2, 0.1, 0], [1, 0.9, 0.8, 0.7, 0.6, 0.5]]
    )
    a = np.stack([with_singular_values((8, 6), s, complex) for s in spectra])
    result = jax.jit(lambda a, error: jd.svd(a, 4, error=error))(a, 0.2)
    assert result.rank.tolist() == [2, 1, 4] and result.S.shape == (3, 4)
    assert not result.U[0, :, 2:].any() and not result.Vh[1, 1:].any() and not result.S[1, 1:].any()
    np.testing.assert_allclose(
        result.error, [tails(s)[r] for s, r in zip(spectra, [2, 1, 4], strict=True)]
    )
    weight, change = gaussian((2, *a.shape), complex, seed=1)

    def exact(a):
        u, s, vh = np.linalg.svd(a, full_matrices=False)
        fit = u * np.where(np.arange(6)[None] < np.array(result.rank)[:, None], s, 0)[:, None] @ vh
        return np.sum(weight * fit).real + sum(map(relative_error, fit, a))

    def ours(a, k=4):
        result = jd.svd(a, k, error=0.2)
        return jnp.sum(weight * result.reconstruct()).real + result.error.sum()

    slope = central_difference(exact, a, change)
    assert pairing(jax.jit(jax.grad(ours))(a), change) == pytest.approx(slope, rel=1e-6)


def test_without_a_cap_it_has_a_gradient_but_no_jit():
    a = np.diag(np.float32([4, 3, 0.1]))
    gradient = jax.grad(lambda a: jd.svd(a, error=0.1).S.sum())(a)
    np.testing.assert_allclose(gradient, np.diag([1, 1, 0]), atol=1e-6)
    with pytest.raises(TypeError, match="cap"):
        jax.jit(lambda a: jd.svd(a, error=0.1))(a)
    for options in ({"error": 1.0}, {"error": -1}, {"error": 0.1, "which": "smallest"}):
        with pytest.raises(ValueError, match="error"):
            jd.svd(a, **options)


def test_a_share_never_takes_more_components_than_there_are_rows():
    assert len(jd.pca(gaussian((5, 40), np.float32), 1 - 1e-9).components) <= 5


def test_a_share_of_the_variance_in_a_batch():
    x = gaussian((2, 900, 200), np.float32) * np.float32(
        np.arange(1, 201)[None, None] ** -np.array([0.7, 1])[:, None, None]
    )
    values = np.linalg.svdvals(x - x.mean(axis=1, keepdims=True))
    model = jd.pca(x + 100, 1 - budget_for(values[0], 25) ** 2)
    np.testing.assert_allclose(model.singular_values, values[:, :25], rtol=1e-4)
