"""A device's library may be far less accurate than LAPACK. Its errors must not reach the result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_eigenpairs, assert_triplets, with_eigenvalues, with_singular_values

import jaxdecomp as jd
from jaxdecomp._jax.platform import pretending
from jaxdecomp._linalg.full import full_eigh

N = 100
RANK = np.arange(1.0, N + 1)
SPECTRA = [
    RANK**-0.5,
    1 - RANK / 101,
    np.where(RANK <= 6, 1, 0.5 / RANK),
    1.0 * (RANK <= 3),
    0.7**RANK,
]


@pytest.fixture(autouse=True, scope="module")
def _errors_of_2000_eps():
    def spoiled(call):
        def with_errors(a, **options):
            def noise(x):
                values = np.random.default_rng(x.size).normal(size=x.shape[1:]) / x.shape[1] ** 0.5
                unit = 1 if x.ndim == 3 else jnp.max(jnp.abs(x), axis=-1, keepdims=True)
                return 2000 * jnp.finfo(x.dtype).eps * unit * values.astype(x.dtype)[None]

            return tuple(x + noise(x) for x in call(a, **options))

        return with_errors

    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch, pretending("gpu"):
        for name in ("eigh", "svd"):
            patch.setattr(jax.lax.linalg, name, spoiled(getattr(jax.lax.linalg, name)))
        yield


@pytest.mark.parametrize(("method", "k"), [("dense", N), ("lanczos", 8)])
def test_eigenpairs(method, k):
    solve = jax.jit(lambda a: jd.eigh(a, k, method=method))
    for values in [*SPECTRA, np.ones(N)]:
        a = with_eigenvalues(values, np.float32)
        assert_eigenpairs(solve(a), a)


@pytest.mark.parametrize(("method", "k"), [("auto", None), ("lanczos", 8)])
def test_triplets(method, k):
    solve = jax.jit(lambda a: jd.svd(a, k, method=method))
    for values in SPECTRA:
        a = with_singular_values((160, N), values, np.float32)
        assert_triplets(solve(a), a)


def test_the_errors_are_there_and_graded_values_survive_them(x64):
    a = with_eigenvalues(RANK**-0.5)
    assert np.abs(full_eigh(a)[0] - RANK**-0.5).max() > 200 * np.finfo(float).eps
    units = np.where(RANK == 50, 1e9, 1)
    # The other values are those of the Schur complement.
    rest = np.delete(np.delete(a - np.outer(a[49], a[49]) / a[49, 49], 49, 0), 49, 1)
    found = jd.eigh(a * units * units[:, None]).eigenvalues
    np.testing.assert_allclose(found[1:], np.linalg.eigvalsh(rest)[::-1], rtol=1e-10)
