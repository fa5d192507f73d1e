"""What a call compiles. Counts do not depend on the machine's load, as times would."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from helpers import compilations, gaussian, hermitian, path_laplacian
from jax.experimental.sparse import BCOO, BCSR
from jax.experimental.sparse.linalg import spsolve

import jaxdecomp as jd
from benchmarks import kernels
from jaxdecomp._jax.platform import on_cpu
from jaxdecomp.sklearn import PCA

TALL = gaussian((700, 310), np.float32) / np.arange(1, 311, dtype=np.float32)
SQUARE, PATH = hermitian(TALL[:310]), path_laplacian(310).astype(np.float32)


def round_trip(x, k=3, **options):
    model = jd.pca(x, k, **options)
    scores = model.transform(x)
    return model, model.inverse_transform(scores), model.score_samples(x)


EAGER = {
    "eigh": lambda: jd.eigh(SQUARE).reconstruct(),
    "a few pairs": lambda: jd.eigh(SQUARE, 3, which="magnitude", init=SQUARE[:, :3]),
    "pencil": lambda: jd.eigh(SQUARE, 2, b=np.eye(310, dtype="f") + PATH.toarray()),
    "modes": lambda: jd.eigh(
        PATH, 2, b=PATH + scipy.sparse.eye_array(310, dtype="f"), which="smallest"
    ),
    "svd": lambda: jd.svd(TALL[:, :30]).reconstruct(),
    "a few triplets": lambda: jd.svd(TALL, 3),
    "a few matrices": lambda: jd.svd(TALL.reshape(7, 100, 310), 3),
    "within": lambda: jd.svd(TALL, error=0.3).reconstruct(),
    "sketch": lambda: jd.randomized_svd(TALL, 3, n_iter=2),
    "polar": lambda: jd.polar(TALL[:9, :9], proper=True),
    "pca": lambda: round_trip(TALL, 0.9, whiten=True, weights=np.arange(700)),
    "sparse pca": lambda: round_trip(PATH, standardize=True),
    "whiten": lambda: jd.whiten(TALL[:, :9]),
    "moments": lambda: jd.pca(jd.moments(TALL[:99]).merge(jd.moments(TALL[99:])), 2),
    "eig": lambda: jd.eig(TALL[:9, :9]),
    "a few of any matrix": lambda: jd.eig(TALL[:310], 2, init=TALL[:310, :2]),
    "lanczos": lambda: jd.lanczos(SQUARE, 5, start=SQUARE[0]),
    "density": lambda: jd.spectral_density(PATH, steps=9, probes=2).smooth(np.arange(3)),
    "holes": lambda: round_trip(np.where(TALL > 1, np.nan, TALL)[:, :9], missing="fit"),
    "estimator": lambda: PCA(4).fit(TALL).partial_fit(TALL).transform(TALL),
}


@pytest.mark.parametrize("name", EAGER)
def test_an_eager_call_on_a_cpu_compiles_nothing_and_keeps_its_dtype(name, x64):
    jax.clear_caches()
    with compilations() as compiled:
        found = jax.tree.leaves(EAGER[name]())
    assert not compiled or not on_cpu()
    assert all(isinstance(x, jax.Array) or name == "estimator" for x in found)
    assert {x.dtype.name for x in found} <= {"float32", "complex64", "int32", "bool"}


@pytest.mark.parametrize(
    "call",
    [
        lambda a: jd.funm(a, jnp.sqrt, np.ones(a.shape[0], "f")),
        lambda a: jd.trace(a, jnp.sqrt),
        jd.logdet,
    ],
)
def test_an_eager_function_of_a_matrix_compiles_only_f(call, x64):
    jax.clear_caches()
    with compilations() as compiled:
        found = [
            call(path_laplacian(n).astype("f") + scipy.sparse.eye_array(n, dtype="f"))
            for n in (9, 300, 700)
        ]
    assert len(compiled) <= 1 or not on_cpu()
    assert {x.dtype.name for x in jax.tree.leaves(found)} == {"float32"}


def test_an_eager_call_on_an_operator_compiles_only_its_product():
    field = jnp.asarray(np.linspace(0, 1, 777, dtype=np.float32) ** 9)
    operator = jd.operator(lambda v: field * v, field)
    with compilations() as compiled:
        values = jd.eigh(operator, 3).eigenvalues
    assert len(compiled) == 1
    np.testing.assert_allclose(values, field[:-4:-1], rtol=1e-5)


@pytest.mark.parametrize(("solve", "k"), [(jd.eigh, 4), (jd.svd, 4), (jd.eigh, None)])
def test_the_back_ends_agree_in_values_and_signs(solve, k):
    call = functools.partial(solve, k=k)
    a = (TALL.T @ TALL)[:200, :200] + 0.01 * np.eye(200, dtype="f")
    host, traced = call(a), jax.jit(call)(a)
    for ours, theirs in zip(host, traced, strict=True):
        np.testing.assert_allclose(ours[..., :4], theirs[..., :4], rtol=1e-5, atol=1e-4)
    # The matrix alone decides a bound, except that an iteration adds its own residual.
    ours, theirs = ((x.errors - (x.info.residuals if k else 0))[:4] for x in (host, traced))
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)


def test_an_operator_with_no_batching_rule(backend):
    a = BCSR.from_scipy_sparse(PATH + 0.1 * scipy.sparse.eye_array(310, dtype="f"))
    inverse = jd.operator(lambda v: spsolve(a.data, a.indices, a.indptr, v), 310)
    expected = 2.1 - 2 * np.cos(np.pi * np.arange(2) / 310)
    np.testing.assert_allclose(1 / jd.eigh(inverse, 2).eigenvalues, expected, rtol=1e-4)


def test_constant_indices_leave_xla_nothing_to_sort():
    a = BCOO.from_scipy_sparse(path_laplacian(2000).astype("f"))

    def sorts(call):
        lines = jax.jit(call).lower(a.data, a.indices).as_text().splitlines()
        return sum("@argsort" in line and f"<{a.nse}xi32" in line for line in lines)

    assert sorts(lambda data, indices: jd.svd(BCOO((data, indices), shape=a.shape), 2).S)
    assert not sorts(lambda data, _: jd.svd(BCOO((data, a.indices), shape=a.shape), 2).S)


def test_a_tree_of_weights_is_named_as_one():
    with pytest.raises(TypeError, match="jax.tree.map"):
        jd.svd({"w": TALL}, 2)


CEILINGS = {
    "`eigh`": 65,
    "`svd`": 80,
    "`polar`": 70,
    "`pca`": 135,
    "`eigh` of 3×3 matrices": 55,
    "`eigh`, k=8": 145,
    "`svd`, k=16": 165,
    "`svd` of 6000×4000, k=32": 175,
    "`svd` of a batch, k=8": 195,
    "`eigh` with `b`": 155,
    "`eigh` of an operator": 230,
    "sparse `eigh`": 340,
    "sparse `svd`": 385,
    "inverse root, with gradient": 95,
    "`polar`, with gradient": 80,
    "`whiten`, with gradient": 130,
    "best fit, with gradient": 225,
    "spectral norm, with gradient": 170,
    "`pca`, with gradient": 245,
    "unpacked pairs, with gradient": 270,
    "`eig`, k=4": 430,
    "`logdet`, with gradient": 365,
    "`funm`, with gradient": 350,
}


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the counts are those of a CPU")
@pytest.mark.parametrize("name", kernels.CALLS)
def test_kernels_stay_under_their_ceilings(name):
    """The suite's XLA flags give fewer kernels than the defaults do."""
    assert 0 < kernels.count(name) <= CEILINGS[name]
