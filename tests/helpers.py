"""Matrices with known spectra, and checks of a result against float64."""

import contextlib

import jax
import numpy as np
import pytest
import scipy.sparse

on_both_backends = pytest.mark.usefixtures("backend")


def gaussian(shape, dtype=np.float64, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(shape)
    if np.issubdtype(dtype, np.complexfloating):
        values = values + 1j * rng.standard_normal(shape)
    return values.astype(dtype)


def wide_dtype(dtype):
    return np.promote_types(dtype, np.float64)


def orthonormal(rows, columns, dtype=np.float64, seed=0):
    return np.linalg.qr(gaussian((rows, columns), wide_dtype(dtype), seed))[0]


def hermitian(a):
    return (a + a.conj().swapaxes(-1, -2)) / 2


def with_eigenvalues(values, dtype=np.float64, seed=0):
    q = orthonormal(len(values), len(values), dtype, seed)
    return hermitian((q * values) @ q.conj().T).astype(dtype)


def with_singular_values(shape, values, dtype=np.float64, seed=0):
    u, v = (orthonormal(n, len(values), dtype, seed + i) for i, n in enumerate(shape))
    return ((u * values) @ v.conj().T).astype(dtype)


def spectrum(leading, length, start=0.97):
    """`leading`, then an even fall from `start` to zero."""
    return np.concatenate([leading, np.linspace(start, 0, length - len(leading))])


def path_laplacian(n):
    steps = scipy.sparse.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(n - 1, n))
    return (steps.T @ steps).tocsr()


def kernel(n, length, jitter, xp=np):
    """A Gaussian process's covariance at n random points of the unit square."""
    points = xp.asarray(np.random.default_rng(0).uniform(size=(n, 2)).astype(np.float32), float)
    squares = xp.sum((points[:, None] - points[None]) ** 2, axis=-1)
    return xp.exp(-squares / 2 / length**2) + jitter * xp.eye(n)


def relative_error(found, expected):
    found, expected = (np.asarray(x).astype(np.complex128) for x in (found, expected))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def allowance(dtype, values, norm):
    """The contract: tol·|value| plus a rounding floor."""
    info = np.finfo(dtype)
    return (1e-5 if info.bits == 32 else 1e-10) * np.abs(values) + 32 * float(info.eps) * norm


def _assert_orthonormal(vectors, dtype):
    gram = vectors.conj().T @ vectors
    np.testing.assert_allclose(gram, np.eye(len(gram)), atol=float(3 * allowance(dtype, 1, 1)))


def _widened(*arrays):
    return [np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else float) for x in arrays]


def assert_eigenpairs(result, a, which="largest"):
    dtype = result.eigenvalues.dtype
    a, values, vectors = _widened(a, *result)
    every = np.linalg.eigvalsh(hermitian(a))
    merit = {"largest": every, "smallest": -every, "magnitude": np.abs(every)}[which]
    expected = every[np.argsort(-merit)][: len(values)]
    bound = allowance(dtype, expected, np.abs(every).max())
    assert result.info.converged
    assert np.all(np.abs(values - expected) <= bound), (values, expected)
    assert np.all(np.linalg.norm(hermitian(a) @ vectors - vectors * values, axis=0) <= bound)
    _assert_orthonormal(vectors, dtype)


def assert_triplets(result, a):
    dtype = result.S.dtype
    a, u, s, vh = _widened(a, *result)
    expected = np.linalg.svdvals(a)[: len(s)]
    bound, v = allowance(dtype, expected, expected[0]), vh.conj().T
    assert result.info.converged
    assert np.all(np.abs(s - expected) <= bound), (s, expected)
    assert np.all(np.linalg.norm(a @ v - u * s, axis=0) <= bound)
    assert np.all(np.linalg.norm(a.conj().T @ u - v * s, axis=0) <= bound)
    _assert_orthonormal(u, dtype)
    _assert_orthonormal(v, dtype)


def signed(vectors):
    """Columns with their largest entry real and positive; differentiable."""
    pivot = vectors[abs(vectors).argmax(axis=0), np.arange(vectors.shape[1])]
    return vectors * (pivot.conj() / abs(pivot))[None]


def member(result, index):
    return jax.tree.map(lambda leaf: leaf[index], result)


def central_difference(f, x, direction, step=1e-5):
    return (f(x + step * direction) - f(x - step * direction)) / (2 * step)


def pairing(gradient, direction):
    """The directional derivative that a JAX gradient stands for."""
    return float(np.sum(np.asarray(gradient) * np.asarray(direction)).real)


def equations(jaxpr):
    """Every equation of a jaxpr, at any depth."""
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


@contextlib.contextmanager
def compilations():
    """A list that gets an entry for each program that XLA compiles."""
    events = []

    def record(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record)


def total(tree):
    """A loss that sees every real entry."""
    leaves = jax.tree.leaves(tree)
    return sum(jax.numpy.sum(jax.numpy.sin(x)) for x in leaves if x.dtype == np.float32)


def finite_elements(n, dimensions, free=False):
    """Stiffness, mass and exact values, for linear elements on a unit cube with n cells a side."""
    stiffness = path_laplacian(n + 1) * n
    mass = (abs(stiffness) / n + scipy.sparse.diags_array(stiffness.diagonal() / n)) / (6 * n)
    inside = slice(None) if free else slice(1, -1)
    stiffness, mass = (x.tocsr()[inside, inside] for x in (stiffness, mass))
    cosines = np.cos(np.pi * np.arange(n + 1)[inside] / n)
    line = 6 * n**2 * (1 - cosines) / (2 + cosines)
    k, m, values = stiffness, mass, line
    for _ in range(dimensions - 1):
        k = scipy.sparse.kron(k, mass) + scipy.sparse.kron(m, stiffness)
        m, values = scipy.sparse.kron(m, mass), np.add.outer(values, line).ravel()
    return k.tocsr(), m.tocsr(), np.sort(values)
