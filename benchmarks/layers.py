"""Gradients through decompositions, as in a model's layer."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecomp as jd
from benchmarks import errors
from benchmarks.harness import Row, jitted
from benchmarks.matrices import Draw, label
from benchmarks.peers import gram_svd, matmul, plain_eigh, plain_svd


def _row(draw: Draw, title: str, a: np.ndarray, ours, plain, by_gram=None) -> Row:
    """The value of `ours(a)` against a fixed target, with the gradient of that loss."""
    target = draw.normal(*jax.eval_shape(plain, a).shape)

    def step(layer):
        def loss(a, target):
            output = layer(a)
            return jnp.sum(output * target), output

        return jax.grad(loss, has_aux=True)

    rivals = {"plain": plain} | ({"plain, by AᴴA": by_gram} if by_gram else {})
    return Row(
        f"{title}, with gradient",
        jitted(step(ours), a, target),
        {name: jitted(step(layer), a, target) for name, layer in rivals.items()},
        errors.against_double(step(plain), a, target),
    )


def _product(factors, f=lambda s: s):
    u, s, vh = factors
    return matmul(u * f(s)[..., None, :], vh)


def _of_eigh(a, f, k=None):
    w, v = plain_eigh(a, k)
    return _product((v, w, v.mT), f)


def _polar(draw: Draw, a: np.ndarray, what: str) -> Row:
    return _row(
        draw,
        f"`polar`, {what}{label(a.shape)}",
        a,
        jd.polar,
        lambda a: _product(plain_svd(a), jnp.ones_like),
    )


def rotations(draw: Draw) -> Row:
    near_identity = 0.3 * draw.normal(draw.size(100_000), 3, 3) + np.eye(3, dtype=np.float32)
    return _polar(draw, near_identity, "")


def polar(draw: Draw) -> Row:
    return _polar(draw, draw.weight(), "transformer weight ")


def low_rank(draw: Draw) -> Row:
    a, k = draw.weight(), draw.size(16)
    return _row(
        draw,
        f"best fit, transformer weight {label(a.shape, k)}",
        a,
        lambda a: jd.svd(a, k).reconstruct(),
        lambda a: _product(plain_svd(a, k)),
        by_gram=lambda a: _product(gram_svd(a, k)),
    )


def spectral_norm(draw: Draw) -> Row:
    a = draw.table(*draw.sizes(1024, 512))
    return _row(
        draw,
        f"spectral normalisation, {label(a.shape)}",
        a,
        lambda a: a / jd.svd(a, 1).S[0],
        lambda a: a / jnp.linalg.norm(a, 2),
        by_gram=lambda a: a / jnp.linalg.eigvalsh(matmul(a.T, a))[-1] ** 0.5,
    )


def inverse_root(draw: Draw, shape) -> Row:
    a = draw.covariances(*draw.sizes(*shape))
    return _row(
        draw,
        f"inverse root, {label(a.shape)}",
        a,
        lambda a: jd.eigh(a).reconstruct(jax.lax.rsqrt),
        lambda a: _of_eigh(a, jax.lax.rsqrt),
    )


def projector(draw: Draw) -> Row:
    a, k = draw.hermitian(draw.spectrum(draw.size(1024))), draw.size(8)

    def ours(a):
        vectors = jd.eigh(a, k).eigenvectors
        return matmul(vectors, vectors.T)

    plain = partial(_of_eigh, f=jnp.ones_like, k=k)
    return _row(draw, f"`V @ V.T`, {label(a.shape, k)}", a, ours, plain)


def normals(draw: Draw) -> Row:
    points = draw.normal(draw.size(100_000), 16, 3) * np.float32([1, 0.5, 0.05])
    points = points @ draw.with_values((3, 3), np.ones(3))

    def flat_and_level(eigh, a):
        values, vectors = eigh(a)
        return values[:, 0] / values[:, 2] + vectors[:, 2, 0] ** 2

    ours = partial(flat_and_level, partial(jd.eigh, which="smallest"))
    a, plain = points.mT @ points, partial(flat_and_level, jnp.linalg.eigh)
    return _row(draw, f"surface normals, {label(a.shape)}", a, ours, plain)


def _centred(x):
    return x - x.mean(axis=-2, keepdims=True)


def _covariance(x):
    return matmul(_centred(x).mT, _centred(x)) / (x.shape[-2] - 1)


def whiten(draw: Draw, shape) -> Row:
    def plain(x):
        return matmul(_centred(x), _of_eigh(_covariance(x), lambda w: jax.lax.rsqrt(w + 1e-5)))

    x = draw.table(*draw.sizes(*shape))
    return _row(draw, f"`whiten`, {label(x.shape)}", x, jd.whiten, plain)


def components(draw: Draw) -> Row:
    x, k = draw.table(*draw.sizes(256, 128, 32)), draw.size(4)
    return _row(
        draw,
        f"`pca`, {label(x.shape, k)}",
        x,
        lambda x: jd.pca(x, k).components ** 2,
        lambda x: plain_eigh(_covariance(x), k)[1].mT[:, ::-1] ** 2,
    )


WORKLOADS = {
    "rotations": rotations,
    "polar": polar,
    "low-rank": low_rank,
    "spectral-norm": spectral_norm,
    "inverse-root": partial(inverse_root, shape=(512,)),
    "inverse-root-batch": partial(inverse_root, shape=(256, 32)),
    "projector": projector,
    "normals": normals,
    "whiten": partial(whiten, shape=(4096, 256)),
    "whiten-small": partial(whiten, shape=(256, 64)),
    "components": components,
}
