"""Large batches of tiny matrices, which take Jacobi rotations."""

import jax
import numpy as np
import pytest
from helpers import (
    assert_eigenpairs,
    assert_triplets,
    gaussian,
    hermitian,
    member,
    with_eigenvalues,
    with_singular_values,
)

import jaxdecomp as jd


def hard_spectra(n):
    steps = np.arange(n)
    return [np.ones(n), np.zeros(n), steps // 2, 1 + 1e-7 * steps, 1e-4**steps]


@pytest.mark.parametrize("n", [2, 3, 6])
def test_every_member_of_a_mixed_batch(n, dtype):
    spectra = hard_spectra(n)
    special = [m for w in spectra for m in (np.diag(w), with_eigenvalues(w, dtype))]
    a = hermitian(gaussian((300, n, n), dtype))
    a[:30] = [scale * m for m in special for scale in (1, 1e-25, 1e25)]
    a[-1, 0, 0] = np.nan
    solve = jax.jit(jax.vmap(jd.eigh))
    assert "evd_ffi" not in solve.lower(a.reshape(20, 15, n, n)).as_text()
    result = jax.tree.map(
        lambda x: np.reshape(x, (300, *x.shape[2:])), jax.device_get(solve(a.reshape(20, 15, n, n)))
    )
    assert np.isnan(result.eigenvalues[-1]).all()
    for i in range(299):
        assert_eigenpairs(member(result, i), a[i])


@pytest.mark.parametrize("shape", [(2, 2), (3, 3), (4, 12), (9, 8)])
def test_singular_values_of_every_member(shape, dtype):
    n = min(shape)
    spectra = hard_spectra(n)
    special = [with_singular_values(shape, s, dtype) for s in spectra]
    special += [np.eye(*shape) * np.resize(s, shape[1]) for s in spectra]
    a = gaussian((3000, *shape), dtype)
    a[:30] = [scale * m for m in special for scale in (1, 1e-25, 1e25)]
    a[30:60, 0], a[60:90, :, 1], a[90:120] = 0, a[60:90, :, 0], np.round(a[90:120].real)
    a[120:150] *= np.logspace(0, -6, shape[1]).astype(dtype)
    solve = jax.jit(jd.svd)
    ordinary = np.concatenate([a[200:], [special[0], special[3]] * 100])  # no column vanishes
    outer = np.round(a[:, :, :1].real.clip(-2, 2)) * np.round(a[:, :1].real.clip(-2, 2))
    for batch in (a, ordinary, outer.astype(dtype), (a.real > 0).astype(dtype)):
        result = jax.device_get(solve(batch))
        assert result.info.converged.all()
        for i in (*range(160), 2998, 2999):
            assert_triplets(member(result, i), batch[i])


def test_small_values_of_a_graded_batch_survive():
    a = np.broadcast_to(np.diag(np.float32([1e8, 1e-9])), (256, 2, 2))
    np.testing.assert_allclose(jd.svd(a).S, a.sum(axis=1), rtol=1e-6)
