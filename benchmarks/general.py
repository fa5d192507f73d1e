"""Matrices that are not Hermitian, against ARPACK at the same residual."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg

import jaxdecomp as jd
from benchmarks import errors
from benchmarks.harness import Row, jitted, seconds
from benchmarks.matrices import Draw, label


def _leading(draw: Draw, *shape: int) -> np.ndarray:
    """Values whose magnitudes fall as a power of their rank, on axes that are not orthogonal."""
    n = shape[-1]
    return (draw.normal(*shape) / n**0.5 * draw.spectrum(n) + np.diag(draw.spectrum(n))).astype(
        np.float32
    )


def _chain(draw: Draw, n: int) -> scipy.sparse.csr_array:
    """A walk on twelve groups of states, with a few steps between them."""
    sources = np.repeat(np.arange(n), 8)
    leaks = draw.rng.random(len(sources)) < 0.02 * (1 + sources % 12)
    targets = draw.rng.integers(n // 12, size=len(sources)) * 12 + np.where(
        leaks, draw.rng.integers(12, size=len(sources)), sources % 12
    )
    return scipy.sparse.csr_array(
        (np.full(len(sources), 1 / 8, np.float32), (targets, sources)), (n, n)
    )


def _row(a, k: int, what: str = "") -> Row:
    members = list(a) if a.ndim == 3 else [a]
    exact = [
        np.sort(np.abs(scipy.sparse.linalg.eigs(errors.wide(x), k + 4, tol=1e-8)[0]))[-k:]
        for x in members
    ]

    def score(output) -> float:
        found = zip(
            members,
            exact,
            *(errors.wide(x).reshape(len(members), -1, k) for x in output),
            strict=True,
        )
        worst = 0.0
        for matrix, sizes, values, vectors in found:
            allowed = 1e-5 * np.abs(values) + 64 * np.finfo(np.float32).eps * sizes[-1]
            residuals = np.linalg.norm(matrix @ vectors - vectors * values, axis=0) / allowed
            worst = max(
                worst, residuals.max(), np.abs(np.sort(np.abs(values[0])) / sizes - 1).max() / 1e-3
            )
        return worst

    def arpack(**options):
        found = [scipy.sparse.linalg.eigs(x, k, **options) for x in members]
        return [np.stack(part) for part in zip(*found, strict=True)]

    def ladder(ncv: int):
        for tol in (1e-2, 1e-3, 1e-4, 3e-5, 1e-5, 1e-6):
            yield f"ncv={ncv}, tol={tol:g}", partial(arpack, ncv=ncv, tol=tol)

    def plain(a):
        values, vectors = jnp.linalg.eig(a)
        order = jnp.argsort(-jnp.abs(values))[..., :k]
        return jnp.take_along_axis(values, order, -1), jnp.take_along_axis(
            vectors, order[..., None, :], -1
        )

    peers = {"SciPy ARPACK": ladder(max(2 * k + 1, 20)), "SciPy ARPACK ": ladder(max(5 * k, 60))}
    if scipy.sparse.issparse(a):
        return Row(
            f"`eig`, eager, {what}{label(a.shape, k)}", lambda: tuple(jd.eig(a, k)), peers, score
        )
    if a.shape[-1] < 1000:  # a large one takes half a minute
        peers["plain"] = jitted(plain, a)
    return Row(
        f"`eig`, {what}{label(a.shape, k)}", jitted(lambda a: tuple(jd.eig(a, k)), a), peers, score
    )


def gradient(draw: Draw) -> str:
    ratios, n = [], draw.size(2048)
    for what, a, k in [
        ("a falling spectrum", _leading(draw, n, n), 8),
        ("a recurrent weight", draw.normal(n // 4, n // 4), 1),
    ]:

        def loss(a, k=k):
            return jnp.sum(jnp.abs(jd.eig(a, k).eigenvalues))

        ratio = seconds(jitted(jax.grad(loss), a)) / seconds(jitted(loss, a))
        ratios.append(f"{ratio:.1f} for {what}, {label(a.shape, k)}")
    return (
        "**A gradient of `eig`,** with its call, takes so many times as long as the call alone: "
        f"{'; '.join(ratios)}."
    )


WORKLOADS = {
    "eig": lambda draw: _row(_leading(draw, *[draw.size(4096)] * 2), 8),
    "eig-batch": lambda draw: _row(_leading(draw, draw.size(64), *[draw.size(256)] * 2), 8),
    "eig-recurrent": lambda draw: _row(
        draw.normal(*[draw.size(1024)] * 2), 2, "a recurrent weight "
    ),
    "eig-chain": lambda draw: _row(_chain(draw, draw.size(100_000)), 4, "a Markov chain "),
}
STUDIES = {"eig-gradient": gradient}
