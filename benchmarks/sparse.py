"""Sparse matrices, with conversion from SciPy counted, and functions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse.linalg
from jax.flatten_util import ravel_pytree

import jaxdecomp as jd
from benchmarks import errors, peers
from benchmarks.harness import Row, jitted
from benchmarks.matrices import Draw, label


def _eigenpairs(title: str, ours, single, double, k: int, which: str) -> Row:
    """`single` and `double` are the matrix for SciPy, in each precision."""
    exact = scipy.sparse.linalg.eigsh(double, k, which=which, ncv=4 * k + 20, tol=1e-8)[0]
    norm = abs(scipy.sparse.linalg.eigsh(double, 1, tol=1e-2)[0][0])
    error = errors.of_eigenpairs(double, exact, norm, np.float32)
    return Row(title, ours, peers.arpack(single, k, which), error)


def graph(draw: Draw, name: str, build) -> Row:
    a, k = build(draw, draw.size(50_000)), draw.size(10)
    title = f"`eigh`, eager, smallest of a {name} graph {label(a.shape, k)}"
    ours = lambda: tuple(jd.eigh(a, k, which="smallest"))  # noqa: E731
    return _eigenpairs(title, ours, a, a.astype(float), k, "SA")


def documents(draw: Draw) -> Row:
    a, k = draw.word_counts(*draw.sizes(60_000, 20_000, 64)), draw.size(32)
    exact = scipy.sparse.linalg.svds(a.astype(float), k, tol=1e-5)[1][::-1]
    title = f"`svd`, eager, {a.nnz / 1e6:.1f}M entries of {label(a.shape, k)}"
    ours = lambda: tuple(jd.svd(a, k))  # noqa: E731
    return Row(title, ours, peers.svd_peers(a, k), errors.of_triplets(a, exact))


def _for_scipy(product, parameters, size: int, dtype):
    """`product(parameters, v)`, jitted."""
    compiled = jax.jit(product)
    with jax.enable_x64(dtype == np.float64):
        parameters = jax.tree.map(lambda x: jnp.asarray(x, dtype), parameters)

    def matvec(v):
        with jax.enable_x64(dtype == np.float64):
            return np.asarray(compiled(parameters, v.ravel().astype(dtype, copy=False)))

    return scipy.sparse.linalg.LinearOperator((size, size), matvec, dtype=dtype)


def _function(title: str, product, parameters, size: int, k: int, which: str) -> Row:
    def ours(parameters):
        operator = jd.operator(partial(product, parameters), size)
        return tuple(jd.eigh(operator, k, which={"SA": "smallest", "LA": "largest"}[which]))

    forms = (_for_scipy(product, parameters, size, dtype) for dtype in (np.float32, np.float64))
    return _eigenpairs(f"`eigh`, {title}, k={k}", jitted(ours, parameters), *forms, k, which)


def spins(draw: Draw) -> Row:
    count = 16 + int(draw.rng.integers(-1, 2)) * bool(draw.seed)
    signs = 1 - 2 * (np.arange(2**count)[:, None] >> np.arange(count) & 1)
    energy = -np.sum(signs * np.roll(signs, 1, axis=1), axis=1).astype(np.float32)

    def ising(parameters, v):
        energy, field = parameters
        flips = (v.reshape(2**i, 2, -1)[:, ::-1].ravel() for i in range(count))
        return energy * v - field * sum(flips)

    parameters = energy, np.float32(draw.size(130) / 100)
    return _function(f"ground state of {count} spins", ising, parameters, 2**count, 1, "SA")


def hessian(draw: Draw, k: int) -> Row:
    rows, features, width = draw.sizes(512, 64, 128)
    shapes = (features, width), (width, width), (width, 10)
    flat, unravel = ravel_pytree([draw.normal(*shape) / shape[0] ** 0.5 for shape in shapes])

    def loss(flat, x, y):
        first, second, last = unravel(flat)
        hidden = jnp.tanh(peers.matmul(jnp.tanh(peers.matmul(x, first)), second))
        return jnp.mean((peers.matmul(hidden, last) - y) ** 2)

    def product(parameters, v):
        flat, x, y = parameters
        return jax.jvp(lambda flat: jax.grad(loss)(flat, x, y), (flat,), (v,))[1]

    parameters = flat, draw.table(rows, features), draw.normal(rows, 10)
    title = f"Hessian of {flat.size:,} parameters"
    return _function(title, product, parameters, flat.size, draw.size(k), "LA")


def _plain_lanczos(a, start, steps: int):
    def step(state, index):
        basis, vector = state
        basis, image = basis.at[index].set(vector), peers.matmul(a, vector)
        rest = image
        for _ in range(2):
            rest -= peers.matmul(peers.matmul(basis, rest), basis)
        length = jnp.linalg.norm(rest)
        return (basis, rest / length), (vector @ image, length)

    state = jnp.zeros((steps, len(start)), a.dtype), start / jnp.linalg.norm(start)
    (basis, _), (alpha, beta) = jax.lax.scan(step, state, jnp.arange(steps))
    return alpha, beta[:-1], basis.T


def lanczos(draw: Draw) -> Row:
    a, steps = draw.hermitian(draw.spectrum(draw.size(2000))), draw.size(40)
    start, plain = draw.normal(len(a)), partial(_plain_lanczos, steps=steps)
    score = errors.against_double(lambda a, x: plain(a, x)[0], a, start)
    return Row(
        f"`lanczos`, {steps} steps, {label(a.shape)}",
        jitted(lambda a, x: jd.lanczos(a, steps, start=x), a, start),
        {"plain": jitted(plain, a, start)},
        lambda found: score(found[0]),
    )


def density(draw: Draw) -> Row:
    values = draw.spectrum(draw.size(2000))
    a = draw.hermitian(values)

    def ours(a):
        found = jd.spectral_density(a)
        return found.weights @ jnp.log(found.nodes)

    def rule(a, start):
        alpha, beta, _ = _plain_lanczos(a, start, 64)
        nodes, vectors = jnp.linalg.eigh(jnp.diag(alpha) + jnp.diag(beta, 1) + jnp.diag(beta, -1))
        return vectors[0] ** 2 @ jnp.log(nodes)

    probes = np.sign(draw.normal(16, len(a)))
    return Row(
        f"`spectral_density`, {label(a.shape)}",
        jitted(ours, a),
        {"plain": jitted(lambda a, x: jax.vmap(rule, (None, 0))(a, x).mean(), a, probes)},
        errors.of_arrays(np.log(values).mean(), 0.02),
    )


WORKLOADS = {
    "neighbours": partial(graph, name="neighbour", build=Draw.neighbour_laplacian),
    "power-law": partial(graph, name="power-law", build=Draw.power_law_laplacian),
    "documents": documents,
    "spins": spins,
    "hessian-top": partial(hessian, k=1),
    "hessian": partial(hessian, k=6),
    "lanczos": lanczos,
    "density": density,
}
