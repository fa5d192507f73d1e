"""Functions of a matrix against matfree at its best depth, and a rank found from an error."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO

import jaxdecomp as jd
from benchmarks import errors
from benchmarks.harness import Row, installed, jitted, seconds
from benchmarks.matrices import Draw, label, singular_values
from benchmarks.peers import matmul

DEPTHS = [round(4 * 1.2**i) for i in range(27)]


def _kernel(draw: Draw, n: int):
    """A Gaussian process's covariance, as a function of its scale and noise."""
    points = draw.rng.uniform(size=(n, 2))
    shape = np.exp(-((points[:, None] - points) ** 2).sum(-1) / 2 / 0.15**2).astype(np.float32)
    return (lambda p, shape: p[0] * shape + p[1] * jnp.eye(n)), np.float32([1, 0.01]), shape


def _grid(side: int):
    """A lattice's Laplacian with a mass, as a function of both weights."""
    path = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    pattern = BCOO.from_scipy_sparse(scipy.sparse.kronsum(path, path).astype(np.float32).tocsr())

    def build(p, a):
        data = p[0] * a.data + p[1] * (a.indices[:, 0] == a.indices[:, 1])
        return BCOO((data, a.indices), shape=a.shape, indices_sorted=True, unique_indices=True)

    return build, np.float32([1, 0.1]), pattern


def _product(v, a):
    return a @ v if isinstance(a, BCOO) else matmul(a, v)


def _ladders(step, *arguments) -> dict:
    """`step(tridiagonalisation)`, at rising depths, with and without reorthogonalising."""
    if not installed("matfree"):
        return {}
    from matfree import decomp

    def ladder(reortho):
        for depth in DEPTHS:
            lanczos = decomp.tridiag_sym(depth, reortho=reortho)
            yield f"depth {depth}, reortho {reortho}", jitted(step(lanczos), *arguments)

    return {"matfree": ladder("none"), "matfree ": ladder("full")}


def action(draw: Draw, dense: bool) -> Row:
    build, p, fixed = _kernel(draw, draw.size(3000)) if dense else _grid(draw.size(300))
    x, target = draw.normal(2, fixed.shape[0])

    def step(inverse_root):
        def loss(p, fixed, x):
            y = inverse_root(build(p, fixed), x)
            return y @ target, y

        return jax.grad(loss, has_aux=True)

    def theirs(lanczos):
        from matfree import funm

        apply = funm.funm_lanczos_sym(funm.dense_funm_sym_eigh(jax.lax.rsqrt), lanczos)
        return step(lambda a, x: apply(_product, x, a))

    def plain(a, x):
        w, v = jnp.linalg.eigh(a)
        return matmul(v, matmul(x, v) * jax.lax.rsqrt(w))

    ours = step(lambda a, x: jd.funm(a, jax.lax.rsqrt, x))
    with jax.enable_x64():
        exact = jax.device_get(jax.jit(ours)(*jax.tree.map(errors.wide, (p, fixed, x))))
    # Rounding a kernel's entries costs more than `tol`.
    slope, value = (
        errors.of_arrays(exact[0], 1e-2 if dense else 1e-3),
        errors.of_arrays(exact[1], 1e-3 if dense else 1e-5),
    )
    peers = _ladders(theirs, p, fixed, x) | (
        {"plain": jitted(step(plain), p, fixed, x)} if dense else {}
    )
    title = f"`funm`, inverse root of a {'kernel' if dense else 'lattice'}, {label(fixed.shape)}"
    return Row(
        f"{title}, with gradient",
        jitted(ours, p, fixed, x),
        peers,
        lambda y: max(slope(y[0]), value(y[1])),
    )


def determinant(draw: Draw, dense: bool) -> Row:
    """matfree takes our 32 probes, and must come within three standard errors of its own.

    On a kernel those are far larger than ours, so that flatters it.
    """
    build, p, fixed = _kernel(draw, draw.size(4000)) if dense else _grid(draw.size(300))
    n, key = fixed.shape[0], jax.random.key(0)
    if dense:
        truth = np.linalg.slogdet(fixed.astype(float) + 0.01 * np.eye(n))[1]
    else:
        line = 2 - 2 * np.cos(np.pi * np.arange(1, n**0.5 + 1) / (n**0.5 + 1))
        truth = np.log(line[:, None] + line + 0.1).sum()
    error = float(jd.logdet(build(p, fixed)).error)

    def step(logdet):
        return jax.value_and_grad(lambda p, fixed: logdet(build(p, fixed)))

    def theirs(lanczos):
        from matfree import funm, stochtrace

        probes = stochtrace.sampler_signs(jnp.zeros(n), num=32)
        estimate = stochtrace.estimator_monte_carlo(
            funm.monte_carlo_funm_sym_logdet(lanczos), probes
        )
        return step(lambda a: estimate(_product, key, a))

    peers = _ladders(theirs, p, fixed)
    if dense:
        peers["plain"] = jitted(
            step(lambda a: 2 * jnp.log(jnp.diag(jnp.linalg.cholesky(a))).sum()), p, fixed
        )
        values = np.log(np.linalg.eigvalsh(fixed.astype(float)).clip(0) + 0.01)
        error = max(error, values.std() * (2 * n / 32) ** 0.5)  # the noise of their probes
    title = f"`logdet` of a {'kernel' if dense else 'lattice'}, {label(fixed.shape)}, with gradient"
    ours = jitted(step(lambda a: jd.logdet(a).value), p, fixed)
    return Row(
        title, ours, peers, lambda y: np.nan_to_num(abs(y[0] - truth) / (3 * error), nan=np.inf)
    )


def unknown_rank(draw: Draw) -> str:
    ratios = []
    for a, ranks in [
        (draw.weight(), (12, 40, 200)),
        (draw.table(*draw.sizes(4000, 2000)), (10, 30, 100)),
    ]:
        squares, a = singular_values(a, None) ** 2, jnp.asarray(a)
        for rank in map(draw.size, ranks):
            error = float(np.sqrt((squares[rank:].sum() + squares[rank - 1] / 2) / squares.sum()))
            assert len(jd.svd(a, error=error).S) == len(jd.svd(a, rank).S)
            found = seconds(lambda a=a, error=error: jd.svd(a, error=error))
            ratio = found / seconds(lambda a=a, rank=rank: jd.svd(a, rank))
            ratios.append(f"{ratio:.2f} for {label(a.shape, rank)}")
    return (
        "**A rank from an error.** `svd(a, error=e)` takes so many times as long as a call that "
        f"knew the rank: {'; '.join(ratios)}."
    )


WORKLOADS = {
    "funm-kernel": lambda draw: action(draw, dense=True),
    "funm-lattice": lambda draw: action(draw, dense=False),
    "logdet-kernel": lambda draw: determinant(draw, dense=True),
    "logdet-lattice": lambda draw: determinant(draw, dense=False),
}
STUDIES = {"unknown-rank": unknown_rank}
