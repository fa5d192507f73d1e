"""Run by `test_sharding.py` in processes of its own, since devices are fixed at start-up."""

import contextlib
import math
import os
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
from helpers import gaussian, hermitian, relative_error, total
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxdecomp as jd
from jaxdecomp._jax.platform import pretending

TALL, SQUARE = gaussian((1024, 24), np.float32), hermitian(gaussian((256, 256), np.float32))


def truncated(a, k=3):
    u, s, vh = np.linalg.svd(a.astype(float), full_matrices=False)
    return (u[..., :k] * s[..., None, :k]) @ vh[..., :k, :]


def svd(a, solve=jd.svd, **options):
    result = solve(a, 3, **options)
    return result.U, result.reconstruct()


def eigh(a):
    result = jd.eigh(a, 3, which="magnitude")
    return result.eigenvectors, result.reconstruct()


def pca(x, summarize=lambda x: x):
    model = jd.pca(summarize(x), 3)
    scores = model.transform(x)
    return scores, model.inverse_transform(scores)


def centred_truncated(x):
    return truncated(x - x.mean(axis=0)) + x.mean(axis=0)


# Each call returns a long factor and a rank-3 fit, for which the last entry is the reference.
CASES = {
    "tall svd": (svd, TALL, truncated),
    "wide svd": (svd, SQUARE[:160], truncated),
    "sketch": (lambda a: svd(a, jd.randomized_svd, n_iter=1, oversample=21), TALL, truncated),
    "eigh": (eigh, SQUARE, truncated),
    "pca": (pca, TALL, centred_truncated),
    "moments": (lambda x: pca(x, jd.moments), TALL, centred_truncated),
    "batch": (svd, TALL.reshape(32, 32, 24), truncated),
    "vmap": (jax.vmap(svd), TALL.reshape(32, 32, 24), truncated),
}


def largest_gather(program):
    """Of those that run unless a fallback does."""
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) [^\n]*\{$(.*?)^\}", program, re.M | re.S))
    reached = re.findall(r"^ENTRY (%\S+)", program, re.M)
    for name in reached:
        usual = re.sub(r".* conditional\(.*fallback.*", "", bodies[name])
        reached += (set(re.findall(r"%[\w.-]+", usual)) & set(bodies)) - set(reached)
    assert len(reached) > 20
    text = "".join(map(bodies.get, reached))
    shapes = re.findall(r"\[([\d,]+)\]\S* all-gather(?:-start)?\(", text)
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)


def check(name, mesh):
    call, a, reference = CASES[name]
    rows = NamedSharding(mesh, PartitionSpec("rows"))

    def loss(a):
        factor, fit = call(a)
        return jnp.sum(fit**3), (factor, fit)

    def local(x):
        return np.asarray(x.addressable_shards[0].data), x.addressable_shards[0].index

    sharded = jax.make_array_from_callback(a.shape, rows, a.__getitem__)
    compiled = jax.jit(jax.grad(loss, has_aux=True)).lower(sharded).compile()
    gradient, (factor, fit) = compiled(sharded)
    assert largest_gather(compiled.as_text()) < a.size / 8, name
    assert factor.sharding.is_equivalent_to(rows, factor.ndim), name
    assert not gradient.is_fully_replicated, name
    part, index = local(fit)
    assert relative_error(part, reference(a)[index]) < 1e-3, name

    part, index = local(gradient)
    direction = np.zeros(a.shape)
    direction[index] = part
    direction = (
        1e-5 * (hermitian(direction) if name == "eigh" else direction) / np.linalg.norm(part)
    )
    slope = np.sum(reference(a + direction) ** 3 - reference(a - direction) ** 3) / 2e-5
    assert abs(slope / np.linalg.norm(part) - 1) < 2e-3, name
    print("ok", name)


def check_shard_map(mesh):
    """Each device has a matrix of its own, or a share of one; `shift` is common to all."""
    a, rows = TALL.reshape(4, 256, 24), PartitionSpec("rows")

    def own(a, shift):
        shifted = jd.operator(lambda v: a.T @ (a @ v) + shift * v, 24)
        hessian = jd.hessian_operator(lambda p: shift * jnp.sum((a @ p) ** 2), a[0])
        fixed = jd.operator(lambda v: shift * jnp.arange(24.0) * v, 24)
        return (
            jd.svd(a, 2, method="lanczos").reconstruct(lambda s: s**shift)[0],
            jd.eigh(shifted, 2).eigenvectors[:, 0],
            jd.eigh(hessian, 1).eigenvalues / 500,
            jd.lanczos(fixed, 3, start=a[0]).diagonal,
            jd.pca(a, 2).transform(a)[0],
            jd.funm(fixed, lambda w: jnp.exp(-shift * w), a[0], max_iter=23),
        )

    def mapped(a, shift):
        return jax.shard_map(
            lambda a, s: own(a[0], s), mesh=mesh, in_specs=(rows, jax.P()), out_specs=rows
        )(a, shift)

    def shared(a, shift):
        def top(a, shift):
            product = lambda v: jax.lax.psum(shift * a[0].T @ (a[0] @ v), "rows")  # noqa: E731
            return jd.eigh(jd.operator(product, 24), 1).eigenvalues / 500

        return jax.shard_map(top, mesh=mesh, in_specs=(rows, jax.P()), out_specs=jax.P())(a, shift)

    def whole(a, shift):
        return shift * jnp.linalg.norm(a.reshape(-1, 24), 2) ** 2 / 500

    for ours, plain in ((mapped, jax.vmap(own, (0, None))), (shared, whole)):
        found, expected = (
            jax.jit(jax.grad(lambda *x, f=f: total(f(*x)), (0, 1)))(a, 0.5) for f in (ours, plain)
        )
        assert max(map(relative_error, found, expected)) < 1e-3
    print("ok shard_map")


if __name__ == "__main__":
    if sys.argv[1] == "Manual":
        jax.config.update("jax_num_cpu_devices", 4)
        sys.exit(check_shard_map(jax.make_mesh((4,), ("rows",), axis_types=(AxisType.Auto,))))
    kind, names = AxisType[sys.argv[1]], list(CASES)
    if len(sys.argv) > 2:
        jax.distributed.initialize(
            sys.argv[2], 2, int(sys.argv[3]), coordinator_bind_address=sys.argv[2]
        )
        names = ["tall svd", "eigh", "pca"]
    else:
        jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), axis_types=(kind,))
    plans = pretending(os.environ.get("TEST_PLANS") or None)
    with plans, jax.set_mesh(mesh) if kind == AxisType.Explicit else contextlib.nullcontext():
        for name in names:
            check(name, mesh)
        rows = NamedSharding(mesh, PartitionSpec("rows"))
        assert jd.svd(
            jax.make_array_from_callback(TALL.shape, rows, TALL.__getitem__), 3
        ).info.converged
