"""Matrix-free input."""

from functools import partial

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_eigenpairs,
    assert_triplets,
    compilations,
    equations,
    gaussian,
    hermitian,
    on_both_backends,
    relative_error,
    with_eigenvalues,
)
from jax.flatten_util import ravel_pytree

import jaxdecomp as jd

SPINS = 12


def test_ising_chain_against_its_closed_form(x64):
    states = np.arange(2**SPINS)
    spins = 1 - 2 * (states[:, None] >> np.arange(SPINS) & 1)
    coupling = -(spins * np.roll(spins, 1, axis=1)).sum(axis=1)
    momenta = np.pi * np.arange(1, SPINS, 2) / SPINS

    def ground(field, flips):
        hamiltonian = jd.operator(lambda v: coupling * v - field * v[flips].sum(0), 2**SPINS)
        energy, state = jd.eigh(hamiltonian, 1, which="smallest")
        return energy[0], state[:, 0]

    def exact_energy(h):
        return -2 * jnp.sqrt(1 + h**2 - 2 * h * jnp.cos(momenta)).sum()

    @jax.jit
    def derivatives(field, flips):  # the integer indices are traced too
        def first(h):
            return jax.jvp(lambda h: ground(h, flips), (h,), (1.0,))

        ((energy, _), (slope, moved)), (_, (bend, _)) = jax.jvp(first, (field,), (1.0,))
        return energy, slope, bend, moved @ moved

    for h in (0.9, 1.0, 1.5):
        susceptibility = np.sum((np.sin(momenta) / (1 + h**2 - 2 * h * np.cos(momenta))) ** 2) / 4
        expected = exact_energy(h), jax.grad(exact_energy)(h), jax.hessian(exact_energy)(h)
        found = derivatives(h, states ^ (1 << np.arange(SPINS))[:, None])
        np.testing.assert_allclose(found, [*expected, susceptibility], rtol=1e-7)


def test_complex_operator_to_second_order(x64):
    a, b = (hermitian(gaussian((50, 50), np.complex128, seed)) for seed in (0, 1))

    def ours(t):  # `like` is a length, so the complex dtype has to be found
        operator = jd.operator(lambda v: a @ v + t * (b @ v), 50)
        return jd.eigh(operator, 1, method="lanczos").eigenvalues[0]

    expected = float(jax.grad(jax.grad(lambda t: jnp.linalg.eigvalsh(a + t * b)[-1]))(0.3))
    assert jax.jit(jax.grad(jax.grad(ours)))(0.3) == pytest.approx(expected, rel=1e-7)


def test_rectangular_operator_on_pytrees():
    a = gaussian((70, 46), np.complex64)
    like = {"b": jnp.zeros(6, jnp.complex64), "w": jax.ShapeDtypeStruct((8, 5), jnp.complex64)}

    def matvec(v):
        image = a @ jnp.concatenate([v["b"], v["w"].ravel()])
        return image[:10], image[10:].reshape(6, 10)

    result = jd.svd(jd.operator(matvec, like), 2, method="lanczos")
    chex.assert_shape([*result.U, result.Vh["w"]], [(10, 2), (6, 10, 2), (2, 8, 5)])
    expected = jd.svd(a, 2)
    chex.assert_trees_all_close(result.Vh["b"], expected.Vh[:, :6], atol=1e-3)
    assert relative_error(result.reconstruct(), expected.reconstruct()) < 1e-3
    warm = jd.svd(jd.operator(matvec, like), 2, init=jax.tree.map(jnp.negative, result.Vh))
    chex.assert_trees_all_close(warm.Vh["w"], -result.Vh["w"], atol=1e-3)


def test_adjoints_given_and_derived():
    a = jnp.asarray(gaussian((20, 30), np.float32))

    @jax.custom_vjp
    def opaque(v):
        return a @ v

    opaque.defvjp(lambda v: (a @ v, None), lambda _, u: (a.T @ u,))
    assert_triplets(jd.svd(jd.operator(opaque, 30), 2), a)
    assert_triplets(jd.svd(jd.operator(opaque, 30, rmatvec=lambda u: a.T @ u), 2), a)
    with pytest.raises(ValueError, match="rmatvec"):
        jd.svd(jd.operator(opaque, 30, rmatvec=lambda u: 2 * a.T @ u), 2)


def test_new_values_do_not_compile_again_and_are_not_stale():
    def top(diagonal, shift):
        def matvec(v):
            return jax.nn.relu(diagonal) * v + shift * v

        return float(jd.eigh(jd.operator(matvec, 20), 1).eigenvalues[0])

    first, second = jnp.arange(20.0), 2 * jnp.arange(20.0)
    assert top(first, 1.0) == pytest.approx(20)
    with compilations() as compiled:
        assert top(second, 3.0) == pytest.approx(41)
    assert not compiled
    for factor in (1.0, 2.0):  # constants of a nested jit are part of its code
        nested = jd.operator(jax.jit(partial(jnp.multiply, factor * np.arange(20.0))), 20)
        assert jd.eigh(nested, 1).eigenvalues[0] == pytest.approx(19 * factor)


def test_matvec_runs_at_the_highest_precision():
    a = jnp.eye(50)
    jaxpr = jax.make_jaxpr(lambda: jd.svd(jd.operator(lambda v: a @ v, 50), 2))()
    products = [e for e in equations(jaxpr) if e.primitive.name == "dot_general"]
    assert products and all(e.params["precision"] is not None for e in products)


@on_both_backends
def test_bfloat16_operator_converges_to_its_noise():
    a = jnp.asarray(with_eigenvalues(0.8 ** np.arange(300)), jnp.bfloat16)
    result = jd.eigh(jd.operator(lambda v: a @ v, a[0]), 3, method="lanczos")
    assert result.eigenvalues.dtype == jnp.float32 and result.info.matvecs < 200
    np.testing.assert_allclose(result.eigenvalues, 0.8 ** np.arange(3), atol=0.01)


@on_both_backends
@pytest.mark.parametrize(
    ("matvec", "words"),
    [
        (jnp.cumsum, "not Hermitian"),
        (jnp.abs, "not linear"),
        (lambda v: v + 1, "not linear"),
        (lambda v: v / 0, "NaN or Inf"),
        (lambda v: v[:5], "square"),
    ],
)
def test_unfit_operators_are_refused(matvec, words):
    with pytest.raises(ValueError, match=words):
        jd.eigh(jd.operator(matvec, 20), 1)


X, Y = gaussian((32, 5), np.float32), gaussian((32, 1), np.float32, seed=1)


def test_hessian_and_its_gradient_against_dense():
    model = nn.Sequential([nn.Dense(40), nn.tanh, nn.Dense(1)])
    params = model.init(jax.random.key(0), X)

    def loss(params):
        return jnp.mean((model.apply(params, X) - Y) ** 2)

    def sharpness(params):
        return jd.eigh(jd.hessian_operator(loss, params), 1).eigenvalues[0]

    flat, unravel = ravel_pytree(params)
    dense = jax.hessian(lambda p: loss(unravel(p)))
    expected = jax.jit(jax.value_and_grad(lambda p: jnp.linalg.eigvalsh(dense(p))[-1]))(flat)
    value, gradient = jax.jit(jax.value_and_grad(sharpness))(params)
    assert value == pytest.approx(float(expected[0]), rel=1e-5)
    assert relative_error(ravel_pytree(gradient)[0], expected[1]) < 1e-3


def test_hessian_of_an_equinox_model():
    model = eqx.nn.MLP(5, 1, 4, 1, activation=jax.nn.gelu, key=jax.random.key(0))

    def loss(model):
        return jnp.mean((jax.vmap(model)(X) - Y) ** 2)

    arrays, rest = eqx.partition(model, eqx.is_array)
    flat, unravel = ravel_pytree(arrays)
    dense = jax.jit(jax.hessian(lambda p: loss(eqx.combine(unravel(p), rest))))(flat)
    result = jd.eigh(jd.hessian_operator(loss, model), 2)
    chex.assert_shape(result.eigenvectors.layers[0].weight, (4, 5, 2))
    assert_eigenpairs(jd.eigh(dense, 2), dense)
    assert relative_error(result.reconstruct(), jd.eigh(dense, 2).reconstruct()) < 1e-4
