"""Large batches of tiny matrices, which take Jacobi rotations."""

import jax
import numpy as np
import pytest
from helpers import assert_eigenpairs, gaussian, hermitian, member, with_eigenvalues

import jaxdecomp as jd


@pytest.mark.parametrize("n", [2, 3, 4, 5, 6])
def test_every_member_of_a_mixed_batch(n, dtype):
    spectra = [
        np.ones(n),
        np.zeros(n),
        np.arange(n) // 2,
        1 + 1e-7 * np.arange(n),
        1e-4 ** np.arange(n),
    ]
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
