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


def _squared_distances(draw: Draw, n: int) -> np.ndarray:
    points = draw.rng.uniform(size=(n, 2))
    return ((points[:, None] - points) ** 2).sum(-1).astype(np.float32)


def _lattice(side: int) -> BCOO:
    path = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return BCOO.from_scipy_sparse(scipy.sparse.kronsum(path, path).astype(np.float32).tocsr())


def _problem(draw: Draw, dense: bool):
    """Two parameters, and what is fixed: a kernel's length and noise, or a coupling and a mass."""
    if dense:
        return np.float32([0.15, 0.01]), _squared_distances(draw, draw.size(3000))
    return np.float32([1, 0.1]), _lattice(draw.size(300))


def _matrix(p, fixed):
    if not isinstance(fixed, BCOO):
        return jnp.exp(-fixed / 2 / p[0] ** 2) + p[1] * jnp.eye(len(fixed))
    data = p[0] * fixed.data + p[1] * (fixed.indices[:, 0] == fixed.indices[:, 1])
    return BCOO((data, fixed.indices), shape=fixed.shape, indices_sorted=True)


def _product(fixed):
    """matfree is fastest this way, with no cotangent for the entries."""
    if isinstance(fixed, BCOO):
        return lambda v, p: p[0] * (fixed @ v) + p[1] * v
    return lambda v, p: jnp.exp(-fixed / 2 / p[0] ** 2) @ v + p[1] * v


def _ladders(step, least: int, *arguments) -> dict:
    """`step(tridiagonalisation)`, at rising depths, with and without reorthogonalising."""
    if not installed("matfree"):
        return {}
    from matfree import decomp

    def ladder(reortho):
        for depth in (depth for depth in DEPTHS if depth >= least):
            lanczos = decomp.tridiag_sym(depth, reortho=reortho)
            yield f"depth {depth}, reortho {reortho}", jitted(step(lanczos), *arguments)

    return {"matfree": ladder("none"), "matfree ": ladder("full")}


def action(draw: Draw, dense: bool) -> Row:
    p, fixed = _problem(draw, dense)
    x, target = draw.normal(2, fixed.shape[0])

    def step(inverse_root):
        def loss(p, fixed, x):
            y = inverse_root(p, fixed, x)
            return y @ target, y

        return jax.grad(loss, has_aux=True)

    def theirs(lanczos):
        from matfree import funm

        apply = funm.funm_lanczos_sym(funm.dense_funm_sym_eigh(jax.lax.rsqrt), lanczos)
        return step(lambda p, fixed, x: apply(_product(fixed), x, p))

    def plain(p, fixed, x):
        w, v = jnp.linalg.eigh(_matrix(p, fixed))
        return matmul(v, matmul(x, v) * jax.lax.rsqrt(w))

    ours = step(lambda p, fixed, x: jd.funm(_matrix(p, fixed), jax.lax.rsqrt, x))
    with jax.enable_x64():
        exact = jax.device_get(jax.jit(ours)(errors.wide(p), fixed.astype(float), errors.wide(x)))
    # Rounding a kernel's entries costs more than `tol`.
    slope, value = (
        errors.of_arrays(exact[0], 1e-2 if dense else 1e-3),
        errors.of_arrays(exact[1], 1e-3 if dense else 1e-5),
    )
    peers = _ladders(theirs, 30, p, fixed, x) | (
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
    p, fixed = _problem(draw, dense)
    n, key = fixed.shape[0], jax.random.key(0)
    if dense:
        values = np.log(np.linalg.eigvalsh(errors.wide(_matrix(p, fixed))))
        truth = values.sum()
    else:
        line = 2 - 2 * np.cos(np.pi * np.arange(1, n**0.5 + 1) / (n**0.5 + 1))
        truth = np.log(line[:, None] + line + 0.1).sum()
    error = float(jd.logdet(_matrix(p, fixed)).error)

    def step(logdet):
        return jax.value_and_grad(logdet)

    def theirs(lanczos):
        from matfree import funm, stochtrace

        probes = stochtrace.sampler_signs(jnp.zeros(n), num=32)
        estimate = stochtrace.estimator_monte_carlo(
            funm.monte_carlo_funm_sym_logdet(lanczos), probes
        )
        return step(lambda p, fixed: estimate(_product(fixed), key, p))

    peers = _ladders(theirs, 20 if dense else 4, p, fixed)
    if dense:
        peers["plain"] = jitted(
            step(lambda *x: 2 * jnp.log(jnp.diag(jnp.linalg.cholesky(_matrix(*x)))).sum()), p, fixed
        )
        error = max(error, values.std() * (2 * n / 32) ** 0.5)  # the noise of their probes
    title = f"`logdet` of a {'kernel' if dense else 'lattice'}, {label(fixed.shape)}, with gradient"
    ours = jitted(step(lambda *x: jd.logdet(_matrix(*x)).value), p, fixed)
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
