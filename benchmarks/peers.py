"""What a user would write instead: plain `jnp.linalg` code, and other libraries' solvers."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse.linalg

from benchmarks.harness import Call, Ladder, jitted

# Every iterative peer climbs this one ladder, until it is as accurate as our default.
TOLERANCES = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6, 1e-8, 1e-10, 1e-12)
matmul = partial(jnp.matmul, precision="highest")


def ladder(solve) -> Ladder:
    return ((f"tol={tol:g}", partial(solve, tol=tol)) for tol in TOLERANCES)


def plain_eigh(a, k=None, xp=jnp):
    w, v = xp.linalg.eigh(a)
    return (w, v) if k is None else (w[..., -k:], v[..., -k:])


def plain_svd(a, k=None):
    u, s, vh = jnp.linalg.svd(a, full_matrices=False)
    return u[..., :k], s[..., :k], vh[..., :k, :]


def gram_svd(a, k=None, xp=jnp):
    if a.shape[-2] < a.shape[-1]:
        u, s, vh = gram_svd(a.mT, k, xp)
        return vh.mT, s, u.mT
    product = matmul if xp is jnp else np.matmul
    w, v = plain_eigh(product(a.conj().mT if np.iscomplexobj(a) else a.mT, a), k, xp)
    return product(a, v) / xp.sqrt(w)[..., None, :], xp.sqrt(w), v.conj().mT


def svd_peers(a: Any, k: int | None) -> dict[str, Call | Ladder]:
    found: dict[str, Call | Ladder] = {}
    dense, short = isinstance(a, np.ndarray), min(a.shape[-2:])
    if k is not None and a.ndim == 2 and 8 * k < short:
        for solver in ("propack", "arpack"):
            solve = partial(scipy.sparse.linalg.svds, a, k, rng=0, solver=solver)
            found[f"SciPy {solver.upper()}"] = ladder(solve)
    if dense and k is not None and short <= 2500:
        found["plain, by AᴴA"] = jitted(partial(gram_svd, k=k), a)
        found["NumPy, by AᴴA"] = partial(gram_svd, a, k, np)
    if dense and (k is None or short <= 128):
        found["plain"] = jitted(partial(plain_svd, k=k), a)
    return found


def arpack(a: Any, k: int, which: str) -> dict[str, Ladder]:
    solve = partial(scipy.sparse.linalg.eigsh, a, k, which=which, rng=0)
    sizes = {max(2 * k + 1, 20), 3 * k + 20}
    return {f"SciPy ARPACK, ncv={n}": ladder(partial(solve, ncv=n)) for n in sorted(sizes)}


def eigh_peers(a: np.ndarray, k: int | None) -> dict[str, Call | Ladder]:
    found: dict[str, Call | Ladder] = {}
    if k is not None and a.ndim == 2 and 8 * k < len(a):
        found |= arpack(a, k, "LA")
    if a.shape[-1] <= 1500:
        found["plain"] = jitted(partial(plain_eigh, k=k), a)
    return found
