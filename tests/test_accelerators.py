"""What can be checked of GPUs and TPUs without one."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import plans
import pytest
from helpers import (
    assert_eigenpairs,
    assert_triplets,
    gaussian,
    path_laplacian,
    with_eigenvalues,
    with_singular_values,
)
from jax.experimental.sparse import BCOO
from test_eigh import SPECTRA

import jaxdecomp as jd
from benchmarks.counts import count
from jaxdecomp._jax.platform import pretending
from jaxdecomp._operators.convert import as_operator
from jaxdecomp.sklearn import PCA

SQUARE, TALL = (400, 400), (3000, 300)
PATTERN = BCOO.from_scipy_sparse(path_laplacian(400))


def sparse(a):
    return BCOO((a.ravel()[: PATTERN.nse], PATTERN.indices), shape=SQUARE)


def used(result):
    return result, result.reconstruct(jnp.sqrt)


def round_trip(model, x):
    return model.inverse_transform(model.transform(x)), model.reconstruction_error(x)


def largest_library_svd(text):
    shapes = re.findall(r"gesvd.*: \(tensor<(?:\d+x)*(\d+)x(\d+)x", text)
    return max((int(length) for shape in shapes for length in shape), default=0)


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
    "holes": (lambda x: round_trip(jd.pca(x, 2, missing="fit"), x), (300, 8)),
    "moments": (lambda x: jd.pca(jd.moments(x).merge(jd.moments(x)), 4), (3000, 30)),
    "whiten": (jd.whiten, (3000, 30)),
    "within": (lambda a: used(jd.svd(a, 4, error=0.5)), TALL),
    "polar": (lambda a: jd.polar(jnp.matmul(a.T, a, precision="highest")), TALL),
    "funm": (lambda a: jd.funm(a, jnp.exp, a[0], max_iter=50), SQUARE),
    "logdet": (
        lambda a: jd.logdet(jd.operator(lambda v: jnp.tile(a[0], 9) * v, jnp.tile(a[0], 9))),
        SQUARE,
    ),
    "lanczos": (lambda a: jd.lanczos(a, 5), SQUARE),
    "density": (lambda a: jd.spectral_density(a).smooth(a[0]), SQUARE),
}


@pytest.mark.parametrize("name", CALLS)
def test_call_and_gradient_lower_with_every_precision_named(name):
    call, shape = CALLS[name]

    def loss(a):
        leaves = jax.tree.leaves(call(a))
        return sum(jnp.sum(leaf**3) for leaf in leaves if leaf.dtype == np.float32)

    with pretending(None):
        traced = jax.jit(jax.value_and_grad(loss)).trace(jax.ShapeDtypeStruct(shape, jnp.float32))
        texts = {x: traced.lower(lowering_platforms=(x,)).as_text() for x in ("cuda", "tpu")}
    for platform, text in texts.items():
        assert "callback" not in text and "lapack" not in text
        assert platform == "cuda" or "f64" not in text
        assert largest_library_svd(text) <= 32
        products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
        assert products and all("HIGHEST" in line for line in products)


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


def lowered(call, shape, platform, dtype=np.float32):
    traced = jax.jit(call).trace(jax.ShapeDtypeStruct(shape, dtype))
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    ("shape", "largest"), [((9, 32, 32), 32), ((9, 33, 33), 0), ((999, 20), 0)]
)
def test_cuda_calls_its_own_svd_only_where_that_is_batched(shape, largest):
    text = lowered(lambda a: jd.svd(a, method="dense"), shape, "cuda")
    assert largest_library_svd(text) == largest


@pytest.mark.parametrize("default", ["cpu", "gpu"])
def test_the_plan_is_that_of_the_platform_and_not_of_the_default(default, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: default)
    with pretending(None):
        for platform, basis in (("cpu", "60x4096xf32"), ("cuda", "176x4096xf32")):
            text = lowered(lambda a: jd.eigh(a, 8), (4096, 4096), platform)
            assert {x for x in ("60x4096xf32", "176x4096xf32") if f"<{x}" in text} == {basis}


def test_a_gradient_is_right_on_another_platform_than_was_expected(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    a = with_singular_values((1500, 500), np.arange(1, 501) ** -0.5, np.float32)
    u, _, vh = np.linalg.svd(a, full_matrices=False)
    with pretending(None):
        found = jax.jit(jax.grad(lambda a: jnp.sum(jd.svd(a, 2).reconstruct() ** 2) / 2))(a)
    np.testing.assert_allclose(found, u[:, :2] @ u[:, :2].T @ a, atol=1e-6)


def test_a_tpu_refuses_double_precision_and_the_estimator_does_without(x64):
    with pretending(None), pytest.raises(ValueError, match="TPU cannot decompose float64"):
        lowered(jd.eigh, (50, 50), "tpu", np.float64)
    for call in (jd.moments, jd.logdet, lambda a: jd.lanczos(a, 2)):
        with pretending("tpu"), pytest.raises(ValueError, match="TPU cannot decompose float64"):
            call(np.eye(5))
    x = 1e9 + gaussian((60, 4)) * np.arange(1, 5)
    with pretending("tpu"):
        model = PCA(2).fit(x)
        scores = model.transform(x)
    assert scores.dtype == model.components_.dtype == np.float64
    np.testing.assert_allclose(
        model.explained_variance_, np.linalg.eigvalsh(np.cov(x.T))[:1:-1], rtol=1e-5
    )
    np.testing.assert_allclose(scores, (x - x.mean(axis=0)) @ model.components_.T, atol=1e-4)


def test_cycles_with_no_tests_take_blocks_that_have_lost_rank(dtype):
    rank, method = np.arange(1.0, 101), plans.LANCZOS_ALONE
    easy = {"steep": rank**-2, "spike": np.append(100, 1 / rank[1:]), "low": (rank < 12) / rank}
    with pretending("gpu"):
        for name, values in (SPECTRA | easy).items():
            a = with_eigenvalues(values, dtype)
            result = jd.eigh(a, 4, method=method, strict=False)
            if result.info.converged or name in easy:
                assert_eigenpairs(result, a)


@pytest.mark.slow
def test_the_host_seldom_waits():
    a = with_singular_values((768, 1500), np.arange(1, 769) ** -0.6, np.float32)
    result, counts = count(lambda a: jd.svd(a, 16), a)
    assert_triplets(result, a)
    assert 0 < counts.syncs <= 12 and 0 < counts.library_calls <= 13
    path = path_laplacian(2000).astype(np.float32)
    result, counts = count(lambda a: jd.eigh(a, 2), as_operator(path))
    assert result.info.converged and 2 * counts.syncs < result.info.matvecs / 8
