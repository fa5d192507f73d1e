"""Every call under JAX's stricter settings, in exports and checkpoints, and side by side."""

import re
import subprocess
import sys

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint
import pytest
from helpers import assert_eigenpairs, gaussian, hermitian, total
from jax.experimental.sparse import BCOO

import jaxdecomp as jd
from jaxdecomp._jax.platform import platform

X = gaussian((30, 8), np.float32)


def every_call(x):
    a, model = jnp.matmul(x.T, x), jd.pca(x, 2, whiten=True)
    function = jd.operator(lambda v: 2.0 * jnp.matmul(a, v), 8)
    return (
        jd.svd(x, 2, tol=1e-4, max_iter=50, init=jd.randomized_svd(x, 2, n_iter=1)).S,
        jd.eigh(function, 2).reconstruct(lambda w: w**0.5),
        model.inverse_transform(model.transform(x)),
        model.reconstruction_error(x),
        jd.moments(x).merge(jd.moments(x)).covariance,
        jd.whiten(x, eps=0.1),
        jd.polar(a),
        jd.logdet(a).value,
        function.T @ a.diagonal(),
        jd.lanczos(a, 3, start=a.diagonal()),
        jd.spectral_density(a, steps=3).smooth(x.ravel()),
    )


@pytest.mark.slow
def test_no_call_transfers_device_input():
    x, key = jnp.asarray(X), jax.random.key(1)
    sparse, row, batch = BCOO.fromdense(x), x[0], jnp.stack([x, x])
    gradient, one = jax.jit(jax.grad(lambda x: total(every_call(x)))), jnp.ones(())
    with jax.transfer_guard("disallow"):
        found = every_call(x), gradient(x), jd.svd(sparse, 2, key=key), jd.svd(batch, 2)
        model = jd.pca(x, 0.9)
        found += (jd.svd(x, error=0.5), jd.funm(jnp.matmul(x.T, x), jnp.sqrt, row))
        found += (model.inverse_transform(model.transform(row)),)
        found += jax.vjp(lambda x: jd.svd(x, 2).S.sum(), x)[1](one)
    chex.assert_tree_all_finite(found)


@pytest.mark.parametrize(
    ("shape", "call"),
    [
        ((50, 50), lambda a: jd.svd(a).reconstruct(jnp.sqrt)),
        ((6, 120, 100), lambda a: jd.svd(a, 3, method="lanczos").U),
        pytest.param((30, 8), every_call, marks=pytest.mark.slow),
    ],
)
def test_export_with_the_gradient(shape, call):
    a, loss = gaussian(shape, np.float32), jax.jit(lambda a: total(call(a)))
    loaded = jax.export.deserialize(jax.export.export(loss)(a).serialize(vjp_order=1))
    found, expected = (jax.jit(jax.value_and_grad(f))(a) for f in (loaded.call, loss))
    chex.assert_trees_all_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.fixture
def state():
    return {
        "svd": jd.svd(X),
        "eigh": jd.eigh(X.T @ X, 2),
        "pca": jd.pca(X, 2),
        "moments": jd.moments(X),
        "density": jd.spectral_density(X.T @ X, steps=3),
        "lanczos": jd.lanczos(X.T @ X, 3),
    }


def test_flax_checkpoints(state):
    blank = jax.tree.map(jnp.zeros_like, state)
    loaded = flax.serialization.from_bytes(blank, flax.serialization.to_bytes(state))
    chex.assert_trees_all_equal(loaded, state)
    chex.assert_trees_all_equal(loaded["pca"].transform(X), state["pca"].transform(X))
    assert jd.svd(X, init=loaded["svd"]).info.converged


def test_orbax_checkpoints(state, tmp_path):
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", state)
        checkpointer.wait_until_finished()
        loaded = checkpointer.restore(tmp_path / "step", jax.tree.map(jnp.zeros_like, state))
    chex.assert_trees_all_equal(loaded, state)


def test_flax_is_optional():
    program = "import sys; sys.modules['flax'] = None; import jaxdecomp"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_first_init_of_zeros_or_of_one_vector():
    a = hermitian(gaussian((80, 80), np.float32))
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: jd.eigh(a, 3)))
    for init in (blank, np.ones(80)):
        assert_eigenpairs(jd.eigh(a, 3, method="lanczos", init=init), a)
    np.testing.assert_allclose(jd.svd(X, 1, init=X[0]).S, np.linalg.norm(X, 2), rtol=1e-5)


@pytest.mark.slow
def test_batched_calls_side_by_side_finish():
    program = """
import jax, numpy as np, jaxdecomp as jd
a, b = np.random.default_rng(0).normal(size=(2, 8, 256, 32)).astype("f")
density = lambda x: jd.spectral_density(x[0] @ x[0].T, steps=32).nodes.sum()
both = jax.jit(lambda a, b: (jd.whiten(a) * jd.whiten(b)).sum() + density(a) + density(b))
for _ in range(200):
    both(a, b).block_until_ready()
"""
    subprocess.run([sys.executable, "-c", program], timeout=300, check=True)


@pytest.mark.skipif(jax.__version_info__ >= (0, 11, 1), reason="later versions do not split")
@pytest.mark.slow
def test_no_library_call_is_large_enough_to_be_split():
    def on_cpu(a):
        found = jd.svd(a, 24), jd.svd(a, 24, method="lanczos"), jd.svd(a, method="dense")
        return total((found, jd.randomized_svd(a, 40, n_iter=1)))

    traced = jax.jit(jax.grad(on_cpu)).trace(jax.ShapeDtypeStruct((5, 7, 900, 300), np.float32))
    calls = re.findall(r"@lapack_s(\w+)_ffi.*?: \(tensor<([\dx]+)xf32", traced.lower().as_text())
    names = {"potrf", "syevd", "trsm", *["gesdd"] * (platform() == "cpu")}
    assert {name for name, _ in calls} == names
    for name, shape in calls:
        *batch, m, n = map(int, shape.split("x"))
        costs = {"potrf": n**3 // 3, "syevd": 5 * n**3, "trsm": n**3}
        cost = costs.get(name, 10 * m * n * min(m, n))
        assert np.prod(batch) <= np.ceil(200_000 / cost)
