"""The smallest eigenvalues of graph Laplacians, from a SciPy matrix with conversion counted."""

import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from jax.experimental.sparse import BCSR

import jaxdecomp as jd
from benchmarks import matrices, peers
from benchmarks.harness import Compiled, Outcome, Race, installed, seconds, to_host
from jaxdecomp._operators.convert import as_operator
from jaxdecomp._operators.locality import renumbered

K = 10


def product_seconds(laplacian: scipy.sparse.csr_array, width: int = 16) -> float:
    """The time of one product with a block."""
    block = jnp.ones((laplacian.shape[0], width))
    packed = Compiled(lambda a: a.prepared(), as_operator(renumbered(laplacian)[0]))()
    product = Compiled(lambda a, x: a.matmul(x), packed, block)
    product()
    return seconds(product)


def _race(title: str, laplacian: scipy.sparse.csr_array, target: float | None) -> Outcome:
    exact = scipy.sparse.linalg.eigsh(laplacian.astype(float), K, which="SA", ncv=60, tol=1e-7)[0]

    def error(output) -> float:
        values = np.sort(to_host(getattr(output, "eigenvalues", output)))
        return float(np.max(np.abs(values - np.sort(exact))) / exact.max())

    race = Race(f"{K} smallest, {title}", error, 1e-3, target)
    peers.enter_arpack(race, laplacian, K, "SA")
    if target is not None:  # these two take minutes to tune, so they run on one graph only
        mirrored = (2 * scipy.sparse.eye_array(laplacian.shape[0]) - laplacian).astype(np.float32)
        peers.enter_lobpcg(
            race, BCSR.from_scipy_sparse(mirrored), K, (90, 135, 200), lambda w: 2 - w
        )
        if installed("matfree"):
            peers.enter_matfree(race, BCSR.from_scipy_sparse(laplacian), K)

    def ours(tol):
        return lambda: jd.eigh(laplacian, K, which="smallest", tol=tol)

    return race.finish(
        ours(None),
        ((f"tol={tol:g}", ours(tol)) for tol in peers.TOLERANCES),
        lambda result: product_seconds(laplacian) * int(result.info.matvecs) / 16,
    )


def neighbours(generated: bool) -> Outcome:
    return _race("neighbour graph of 50,000", matrices.neighbour_laplacian(50_000), 2)


def power_law(generated: bool) -> Outcome:
    return _race("power-law graph of 50,000", matrices.power_law_laplacian(50_000), None)
