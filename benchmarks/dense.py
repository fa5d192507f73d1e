"""Pairs and triplets of arrays, singly and in batches."""

from functools import partial

import jax.numpy as jnp
import numpy as np

import jaxdecomp as jd
from benchmarks import errors, peers
from benchmarks.harness import Row, installed, jitted
from benchmarks.matrices import Draw, label, singular_values


def _ours(solve, a: np.ndarray, k: int | None, eager: bool):
    if eager:
        return lambda a=jnp.asarray(a): tuple(solve(a, k))  # noqa: B008
    return jitted(lambda a: tuple(solve(a, k)), a)


def _svd(a: np.ndarray, k: int | None, what: str = "", eager: bool = False, exact=None) -> Row:
    title = f"`svd`{', eager' * eager}, {what}{label(a.shape, k, a.dtype)}"
    error = errors.of_triplets(a, singular_values(a, k) if exact is None else exact[:k])
    return Row(title, _ours(jd.svd, a, k, eager), peers.svd_peers(a, k), error)


def weight(draw: Draw, k: int, eager: bool = False) -> Row:
    return _svd(draw.weight(), draw.size(k), "transformer weight ", eager)


def embeddings(draw: Draw) -> Row:
    return _svd(draw.weight(embeddings=True), draw.size(50), "embeddings ", eager=True)


def svd(draw: Draw, shape, k: int | None = None, dtype=np.float32, eager: bool = False) -> Row:
    shape, k = draw.sizes(*shape), k and draw.size(k)
    if len(shape) > 2:
        return _svd(draw.table(*shape), k, eager=eager)
    values = draw.spectrum(min(shape))
    return _svd(draw.with_values(shape, values, dtype), k, eager=eager, exact=values)


def tiny_svd(draw: Draw, count: int, shape: tuple[int, int]) -> Row:
    return _svd(draw.normal(draw.size(count), *shape), None)


def eigh(draw: Draw, shape, k: int | None = None, dtype=np.float32, eager: bool = False) -> Row:
    shape, k = draw.sizes(*shape), k and draw.size(k)
    if len(shape) > 1:
        a = draw.covariances(*shape)
        values = np.linalg.eigvalsh(errors.wide(a))[..., ::-1]
    else:
        values = draw.spectrum(*shape)
        a = draw.hermitian(values, dtype)
    error = errors.of_eigenpairs(errors.wide(a), values[..., :k], values[..., :1], dtype)
    title = f"`eigh`{', eager' * eager}, {label(a.shape, k, dtype)}"
    return Row(title, _ours(jd.eigh, a, k, eager), peers.eigh_peers(a, k), error)


def sketch(draw: Draw) -> Row:
    """At a fixed cost, so all that is asked is that the values are near."""
    a, k, steps = draw.weight(), draw.size(32), 4
    start = draw.normal(a.shape[1], k + 10)

    def plain(a, block):
        for _ in range(steps + 1):
            basis = jnp.linalg.qr(peers.matmul(a, block))[0]
            block = peers.matmul(a.T, basis)
        v, s, uh = peers.plain_svd(block, k)
        return peers.matmul(basis, uh.T), s, v.T

    rivals = {"plain": jitted(plain, a, start)}
    if installed("torch"):
        import torch

        rivals["torch.svd_lowrank"] = partial(torch.svd_lowrank, torch.tensor(a), k + 10, steps)
    near = errors.of_arrays(singular_values(a, k), 0.05)
    return Row(
        f"`randomized_svd`, {steps} steps, transformer weight {label(a.shape, k)}",
        jitted(lambda a: tuple(jd.randomized_svd(a, k, n_iter=steps)), a),
        rivals,
        lambda output: near(output[1][:k]),
    )


WORKLOADS = {
    **{f"weight-{k}": partial(weight, k=k, eager=k in (8, 64)) for k in (1, 8, 16, 64, 128, 256)},
    "embeddings": embeddings,
    "svd-large": partial(svd, shape=(4096, 4096), k=32),
    "svd-medium": partial(svd, shape=(1000, 700), k=6, eager=True),
    "svd-double": partial(svd, shape=(2000, 1000), k=12, dtype=np.float64),
    "svd-complex": partial(svd, shape=(1200, 600), k=12, dtype=np.complex64),
    "svd-full": partial(svd, shape=(256, 256)),
    "svd-full-tall": partial(svd, shape=(8000, 200), eager=True),
    "svd-batch": partial(svd, shape=(256, 256, 128), k=8),
    "svd-batch-small": partial(svd, shape=(1024, 64, 48), k=4),
    "svd-3x3": partial(tiny_svd, count=100_000, shape=(3, 3)),
    "svd-8x8": partial(tiny_svd, count=8192, shape=(8, 8)),
    "svd-12x4": partial(tiny_svd, count=20_000, shape=(12, 4)),
    "sketch": sketch,
    "eigh-large": partial(eigh, shape=(4096,), k=16),
    "eigh-top": partial(eigh, shape=(2000,), k=1, eager=True),
    "eigh-medium": partial(eigh, shape=(768,), k=8),
    "eigh-double": partial(eigh, shape=(1500,), k=40, dtype=np.float64, eager=True),
    "eigh-full": partial(eigh, shape=(512,)),
    "eigh-eager": partial(eigh, shape=(8,), eager=True),
    "eigh-batch": partial(eigh, shape=(128, 128), k=4),
}
