"""Dense SVDs and eigenproblems, singly and in batches, and their gradients."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxdecomp._solve import describe
from jaxdecomp._solvers.routes import choose_route

import jaxdecomp as jd
from benchmarks import matrices, peers
from benchmarks.harness import Compiled, Outcome, Race, installed, seconds, to_host, value_error
from jaxdecomp._kernels.products import inner, matmul
from jaxdecomp._operators.base import Scaled
from jaxdecomp._operators.dense import Dense, gram_matrix


def product_seconds(a: jax.Array, k: int, hermitian: bool, matvecs: int, **details) -> float:
    """The time of only those products with `a` that the default route makes."""
    route = choose_route(describe(Dense(a), k, hermitian, **details), "auto")

    def products(a):
        if route.gram and route.gram.formed:
            tall = Scaled(Dense(a), jnp.float32(1), a.shape[0] < a.shape[1])
            gram = gram_matrix(tall, route.gram.in_slabs)
            return tall.rmatmul(tall.matmul(gram[:, :k])) if route.gram.recheck else gram

        def step(_, x):
            image = matmul(a, x) if hermitian else inner(a, matmul(a, x))
            return image / jnp.max(image)

        steps = matvecs // route.plan.block // (1 if hermitian else 2)
        return jax.lax.fori_loop(0, steps, step, a[: route.plan.block].T)

    call = Compiled(jax.vmap(products) if a.ndim == 3 else products, a)
    call()
    return seconds(call)


def _finish(race: Race, solve, a: np.ndarray, k: int) -> Outcome:
    on_device, hermitian = jnp.asarray(a), solve is jd.eigh
    return race.finish(
        Compiled(lambda a: solve(a, k), on_device),
        peers.our_ladder(lambda a, tol: solve(a, k, tol=tol), on_device),
        lambda result: product_seconds(on_device, k, hermitian, int(result.info.matvecs.max())),
    )


def _values(output):
    return getattr(output, "S", getattr(output, "eigenvalues", output))


def svd_race(title: str, a: np.ndarray, k: int, target: float, exact=None) -> Outcome:
    error = value_error(matrices.singular_values(a, k) if exact is None else exact[:k])
    race = Race(f"{title}, k={k}", lambda output: error(_values(output)), 1e-4, target)
    peers.enter_svd_peers(race, a, k)
    return _finish(race, jd.svd, a, k)


def weight(generated: bool) -> Outcome:
    a = matrices.transformer_weight("h.2.mlp.c_fc.weight", generated)
    return svd_race("SVD, transformer weight 768×3072", a, 16, 1.2)


def embeddings(generated: bool) -> Outcome:
    a = matrices.transformer_weight("wte.weight", generated)
    return svd_race("SVD, token embeddings 50257×768", a, 50, 4)


def square(generated: bool, n: int = 4096) -> Outcome:
    values = matrices.slow_decay(n)
    return svd_race(f"SVD, {n}²", matrices.with_singular_values((n, n), values), 32, 2, values)


def batch(generated: bool, shape: tuple[int, int, int] = (256, 256, 128)) -> Outcome:
    title = "SVD, {} matrices of {}×{}".format(*shape)
    return svd_race(title, matrices.decaying_columns(*shape), 8, 1.5)


def eigh(generated: bool, n: int = 4096) -> Outcome:
    values = matrices.slow_decay(n)
    a, error = matrices.with_eigenvalues(values), value_error(values[:16])
    race = Race(f"eigh, {n}², k=16", lambda output: error(_values(output)), 1e-4, 2)
    peers.enter_eigh_peers(race, a, 16)
    return _finish(race, jd.eigh, a, 16)


def gradient_error(reference: np.ndarray):
    return lambda found: float(
        np.linalg.norm(to_host(found) - reference) / np.linalg.norm(reference)
    )


def normals(generated: bool) -> Outcome:
    points = np.random.default_rng(0).standard_normal((100_000, 16, 3), np.float32)
    points = (points * np.float32([1, 0.5, 0.05])) @ matrices.with_singular_values(
        (3, 3), np.ones(3)
    )
    covariances = jnp.asarray(points.mT @ points)

    def gradient(eigh):
        def loss(a):  # how flat each neighbourhood is, and how level
            values, vectors = eigh(a)
            return jnp.sum(values[:, 0] / values[:, 2]) + jnp.sum(vectors[:, 2, 0] ** 2)

        return jax.grad(loss)

    with jax.enable_x64():
        exact = np.asarray(gradient(jnp.linalg.eigh)(covariances.astype(jnp.float64)))
    race = Race("eigh and gradient, 100,000 of 3×3", gradient_error(exact), 1e-3, 5)
    race.peer("jnp.linalg.eigh", [("", Compiled(gradient(jnp.linalg.eigh), covariances))])
    return race.finish(Compiled(gradient(lambda a: jd.eigh(a, which="smallest")), covariances))


def gradient(generated: bool) -> Outcome:
    a, k = matrices.transformer_weight("h.2.mlp.c_fc.weight", generated), 16
    target = np.random.default_rng(0).standard_normal(a.shape, np.float32) * a.std()

    def by_full_svd(a, target):
        u, s, vh = jnp.linalg.svd(a, full_matrices=False)
        return jnp.sum((matmul(u[:, :k] * s[:k], vh[:k]) - target) ** 2)

    def ours(a, target, tol=None):
        return jnp.sum((jd.svd(a, k, tol=tol).reconstruct() - target) ** 2)

    with jax.enable_x64():
        exact = np.asarray(jax.grad(by_full_svd)(a.astype(np.float64), target))
    race = Race("Gradient of rank-16 fit, 768×3072", gradient_error(exact), 1e-3, 3)
    arguments = jnp.asarray(a), jnp.asarray(target)
    race.peer("jnp.linalg.svd", [("", Compiled(jax.grad(by_full_svd), *arguments))])
    if installed("torch"):
        import torch

        leaf, goal = peers.torch_tensor(a).requires_grad_(), peers.torch_tensor(target)

        def run(width, steps):
            u, s, v = peers.torch_sketch(leaf, width, steps)
            return torch.autograd.grad((((u[:, :k] * s[:k]) @ v[:, :k].T - goal) ** 2).sum(), leaf)[
                0
            ]

        race.peer("torch.svd_lowrank", *peers.sketch_ladders(k, run))
    default = Compiled(jax.grad(ours), *arguments)
    return race.finish(default, peers.our_ladder(jax.grad(ours), *arguments))
