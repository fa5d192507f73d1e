"""What can be checked of GPUs and TPUs without one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import equations, path_laplacian
from jax.experimental.sparse import BCOO

import jaxdecomp as jd

SQUARE, TALL = (400, 400), (3000, 300)
PATTERN = BCOO.from_scipy_sparse(path_laplacian(400))


def sparse(a):
    return BCOO((a.ravel()[: PATTERN.nse], PATTERN.indices), shape=SQUARE)


def used(result):
    return result, result.reconstruct(jnp.sqrt)


def round_trip(model, x):
    return model.inverse_transform(model.transform(x)), model.reconstruction_error(x)


CALLS = {
    "eigh": (lambda a: used(jd.eigh(a, 4, init=a[:, :4])), SQUARE),
    "tiny eigh": (lambda a: used(jd.eigh(a)), (300, 3, 3)),
    "sparse eigh": (lambda a: jd.eigh(sparse(a), 4, which="smallest"), SQUARE),
    "operator": (lambda a: jd.svd(jd.operator(lambda v: a @ v, a[0]), 4), SQUARE),
    "hessian": (
        lambda a: jd.eigh(jd.hessian_operator(lambda p: jnp.sum((a @ p) ** 4), a[0]), 1),
        SQUARE,
    ),
    "svd": (lambda a: used(jd.svd(a, 4)), TALL),
    "randomized": (lambda a: jd.randomized_svd(a, 4), SQUARE),
    "sketch": (lambda a: jd.randomized_svd(a, 4, n_iter=2), SQUARE),
    "pca": (lambda x: round_trip(jd.pca(x, 4, whiten=True, weights=x[:, 0]), x), TALL),
    "sparse pca": (lambda a: round_trip(jd.pca(sparse(a), 4), sparse(a)), SQUARE),
    "moments": (lambda x: jd.pca(jd.moments(x).merge(jd.moments(x)), 4), (3000, 30)),
    "whiten": (jd.whiten, (3000, 30)),
    "lanczos": (lambda a: jd.lanczos(a, 5), SQUARE),
    "density": (lambda a: jd.spectral_density(a).smooth(a[0]), SQUARE),
}


@pytest.mark.parametrize("name", CALLS)
def test_call_and_gradient_lower_with_every_precision_named(name, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # take the accelerators' routes
    call, shape = CALLS[name]

    def loss(a):
        leaves = jax.tree.leaves(call(a))
        return sum(jnp.sum(leaf**3) for leaf in leaves if leaf.dtype == np.float32)

    traced = jax.jit(jax.value_and_grad(loss)).trace(jax.ShapeDtypeStruct(shape, jnp.float32))
    products = [e for e in equations(traced.jaxpr) if e.primitive.name == "dot_general"]
    assert products
    assert all(e.params["precision"] == (jax.lax.Precision.HIGHEST,) * 2 for e in products)
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "callback" not in text and "f64" not in text
        assert all(
            "HIGHEST" in line for line in text.splitlines() if "stablehlo.dot_general" in line
        )


@pytest.mark.parametrize("name", CALLS)
def test_float32_stays_float32_with_x64_on(name, x64):
    call, shape = CALLS[name]

    def loss(a):
        leaves = [x for x in jax.tree.leaves(call(a)) if jnp.issubdtype(x.dtype, jnp.inexact)]
        assert all(leaf.dtype == np.float32 for leaf in leaves)
        return sum(jnp.sum(leaf**3) for leaf in leaves)

    assert (
        jax.eval_shape(jax.grad(loss), jax.ShapeDtypeStruct(shape, np.float32)).dtype == np.float32
    )
