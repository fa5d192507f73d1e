"""Hard cases with known answers. Each gives its error over what is promised, so 1 is the limit."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jaxdecomp as jd
from benchmarks import errors
from benchmarks.matrices import Draw
from jaxdecomp._operators.convert import as_operator


def _spectra(n: int) -> list[np.ndarray]:
    """Ordinary, tied, rank-deficient, steep, shifted and packed."""
    rank = np.arange(1.0, n + 1)
    tied = np.where(rank <= 6, 1, 0.5 / rank)
    return [rank**-0.5, tied, (rank <= 3) / rank, 0.5**rank, 100 + 1 / rank, 1 - (rank / n) ** 2]


def _relative(found, exact, bound: float) -> float:
    return np.max(np.abs(errors.wide(found) / exact - 1)) / bound


def eigenpairs(draw: Draw, dtype=np.float32) -> float:
    solve, scores = jax.jit(lambda a: tuple(jd.eigh(a, 8))), []
    for values in _spectra(draw.size(1200)):
        a = draw.hermitian(values, dtype)
        scores.append(errors.of_eigenpairs(errors.wide(a), values[:8], values[0], dtype)(solve(a)))
    return np.max(scores)


def complex_double(draw: Draw) -> float:
    with jax.enable_x64():
        return eigenpairs(draw, np.complex128)


def _triplets(draw: Draw, shape: tuple[int, int], k: int | None, batched: bool = False) -> float:
    spectra = np.stack(_spectra(min(shape)))
    stack = np.stack([draw.with_values(shape, values) for values in spectra])
    solve = jax.jit(lambda a: tuple(jd.svd(a, k)))
    pairs = [(stack, spectra)] if batched else zip(stack, spectra, strict=True)
    return np.max([errors.of_triplets(a, values[..., :k])(solve(a)) for a, values in pairs])


def mixed_units(draw: Draw) -> float:
    x = draw.table(draw.size(20_000), draw.size(400)) + np.float32(10)
    x[:, 5] *= 1e5
    exact = np.linalg.svdvals(errors.wide(x) - errors.wide(x).mean(axis=0))[:6]
    return _relative(jax.jit(lambda x: jd.pca(x, 6).singular_values)(x), exact, 1e-4)


def gradient_at_a_tie(draw: Draw) -> float:
    n = draw.size(200)
    target = draw.normal(n, n)

    def loss(a):
        return jnp.sum(jd.eigh(a).reconstruct(jax.lax.rsqrt) * target)

    return errors.of_arrays(-(target + target.T) / 4, 1e-4)(jax.jit(jax.grad(loss))(jnp.eye(n)))


def grid(draw: Draw) -> float:
    n = draw.size(150)
    path = scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(n, n))
    a, line = scipy.sparse.kronsum(path, path), 2 - 2 * np.cos(np.pi * np.arange(1, 7) / (n + 1))
    solve = jax.jit(lambda a: tuple(jd.eigh(a, 6, which="smallest")))
    score = errors.of_eigenpairs(a, np.sort(line[:, None] + line, None)[:6], 8, np.float32)
    return score(solve(as_operator(a.astype(np.float32))))


def function(draw: Draw) -> float:
    field = np.arange(1, draw.size(100_000) + 1, dtype=np.float32) ** -0.5
    top = jax.jit(lambda d: jd.eigh(jd.operator(lambda v: d * v, d), 1).eigenvalues)
    return _relative(top(field), 1, 1e-5)


CASES = {
    "eigenpairs of six hard spectra": eigenpairs,
    "the same in complex128": complex_double,
    "leading triplets": lambda draw: _triplets(draw, draw.sizes(800, 3000), 8),
    "all triplets": lambda draw: _triplets(draw, draw.sizes(400, 400), None),
    "all triplets of a batch of 33×33": lambda draw: _triplets(draw, (33, 33), None, batched=True),
    "PCA in mixed units": mixed_units,
    "an inverse root's gradient at a tie": gradient_at_a_tie,
    "double modes of a sparse grid": grid,
    "the top value of a function": function,
}
