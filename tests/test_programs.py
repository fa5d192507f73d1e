"""Users' functions: when two are the same program, and an `f` that reads all values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    central_difference,
    compilations,
    gaussian,
    hermitian,
    relative_error,
    with_eigenvalues,
    with_singular_values,
)

import jaxdecomp as jd
from jaxdecomp._jax.rules import with_tangent


@pytest.mark.parametrize("around", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.parametrize("hold", [jnp.asarray, np.asarray])
def test_adjoints_from_one_factory_stay_apart(around, hold):
    def product_with(a):
        product = jax.custom_vjp(lambda v: jnp.matmul(a, v))
        product.defvjp(lambda v: (jnp.matmul(a, v), None), lambda _, u: (jnp.matmul(a.T, u),))
        return around(product)

    for seed in (0, 1):
        a = hold(gaussian((5, 7), np.float32, seed))
        found = jd.svd(jd.operator(product_with(a), 7), 2).S
        np.testing.assert_allclose(found, np.linalg.svdvals(a)[:2], rtol=1e-5)


def claiming(slope):
    """The identity, with the derivative `slope(x)`."""
    same = jax.custom_jvp(lambda x: x)
    same.defjvp(lambda x, dx: (same(x[0]), slope(x[0]) * dx[0]))
    return same


def test_rules_from_one_factory_stay_apart_at_every_order():
    def top(same):
        field = lambda t: same(t) * jnp.arange(2.0)  # noqa: E731
        return lambda t: jd.eigh(jd.operator(lambda v: field(t) * v, 2), 1).eigenvalues[0]

    for factor in (1.0, 5.0):
        constant = claiming(lambda x, factor=factor: factor)
        assert jax.grad(top(constant))(1.0) == pytest.approx(factor)
        assert jax.hessian(top(claiming(constant)))(1.0) == pytest.approx(factor)
        slope = jax.grad(lambda t, f=constant: jd.eigh(t * jnp.eye(1)).reconstruct(f)[0, 0])(2.0)
        assert slope == pytest.approx(factor)


def test_a_network_with_new_parameters_does_not_compile_again():
    x = gaussian((9, 3), np.float32)

    def sharpness(seed):
        loss = lambda w: jnp.sum(jax.nn.softplus(jax.nn.relu(x @ w)) ** 2)  # noqa: E731
        return jd.eigh(jd.hessian_operator(loss, gaussian((3, 2), np.float32, seed)), 1)

    first = sharpness(0)
    with compilations() as compiled:
        second = sharpness(1)
    assert not compiled and first.eigenvalues != second.eigenvalues


WHOLE = {
    "share": lambda w, xp: w / w.sum(),
    "damped": lambda w, xp: (w + 0.1 * w.max()) ** -0.5,
    "softmax": lambda w, xp: xp.exp(w) / xp.exp(w).sum(),
}


@pytest.mark.parametrize("name", WHOLE)
@pytest.mark.parametrize("solve", [jd.eigh, jd.svd])
@pytest.mark.slow
def test_f_may_read_the_whole_spectrum(name, solve, x64):
    f, shape = WHOLE[name], (5, 5) if solve is jd.eigh else (7, 5)
    spectra = [[3, 2, 1.5, 1, 0.5], [9, 2, 2, 2, 1]]
    weight, change = gaussian((2, 2, *shape), seed=1)
    if solve is jd.eigh:
        a, change = np.stack([with_eigenvalues(w) for w in spectra]), hermitian(change)
    else:
        a = np.stack([with_singular_values(shape, w) for w in spectra])

    def exact(a):
        return np.array(
            [(u * f(s, np)) @ vh for u, s, vh in zip(*np.linalg.svd(a, False), strict=True)]
        )

    def ours(a):
        return solve(a).reconstruct(lambda w: f(w, jnp))

    assert relative_error(ours(a), exact(a)) < 1e-12
    gradient = jax.jit(jax.grad(lambda a: jnp.sum(weight * ours(a))))
    slope = np.sum(weight * central_difference(exact, a, change))
    assert np.sum(gradient(a) * change) == pytest.approx(slope, rel=1e-7)
    curvature = jax.jit(lambda a: jax.jvp(gradient, (a,), (change,))[1])(a)
    assert relative_error(curvature, central_difference(gradient, a, change, 1e-4)) < 1e-5


def by_custom_jvp(function, tangent):
    ruled = jax.custom_jvp(function)
    ruled.defjvp(lambda x, dx: (ruled(*x), tangent(*x, *dx)))
    return ruled


def by_primitive(function, tangent):
    return with_tangent(lambda along, _, x: tangent(x, along(lambda x: x)))(function)


def curvature_through_scan(rule):
    square = rule(jnp.ones_like, lambda x, dx: dx)  # it claims to be x, at x = 1
    cube = rule(jnp.ones_like, lambda x, dx: 3 * square(x) ** 2 * dx)

    def total(x):
        return jax.lax.scan(lambda carry, _: (carry + cube(x), None), 0.0, length=1)[0]

    return float(jax.hessian(total)(1.0))


def tangents_of_a_constant(rule):
    constant = rule(lambda x: jnp.zeros(2), lambda x, dx: dx)
    x = jnp.ones((2, 2))
    return jax.jvp(jax.jit(jax.vmap(constant)), (x,), (jnp.arange(4.0).reshape(2, 2),))[1].tolist()


@pytest.mark.parametrize(
    ("measure", "right"), [(curvature_through_scan, 6), (tangents_of_a_constant, [[0, 1], [2, 3]])]
)
def test_the_faults_of_custom_jvp_that_our_primitive_is_there_for(measure, right):
    """When the oldest supported JAX has neither, `_jax/rules.py` can build on `custom_jvp`."""
    assert measure(by_primitive) == right
    if jax.__version_info__ < (0, 11):
        try:
            found = measure(by_custom_jvp)
        except (TypeError, ValueError, AssertionError):
            found = None
        assert found != right
