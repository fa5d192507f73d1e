"""Other libraries on the same device. Each entry is built only when its turn comes."""

from functools import partial
from typing import Any

import jax
import numpy as np
import scipy.sparse
from jax.experimental.sparse.linalg import lobpcg_standard

from benchmarks import peers
from benchmarks.harness import ON_CPU, Ladder, installed, jitted

_TOLERANCES = (1e-4, 1e-5, 1e-6, 1e-7)
_STEPS = (2, 4, 8, 16, 32, 64)


def _tensor(a: np.ndarray) -> Any:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    return torch.tensor(a, device="cpu" if ON_CPU else "cuda")


def _cupy(name: str, a: Any, k: int, unit: float, **options: Any) -> Ladder:
    """Its `tol` is absolute, and for `svds` applies to AᴴA. So it is given in this `unit`."""
    import cupy
    from cupyx.scipy import sparse
    from cupyx.scipy.sparse import linalg

    a = (
        sparse.csr_matrix(scipy.sparse.csr_matrix(a))
        if scipy.sparse.issparse(a)
        else cupy.asarray(a)
    )
    for tol in _TOLERANCES:
        solve = partial(getattr(linalg, name), a, k, maxiter=4000, **options)
        yield f"tol={tol:g}", partial(solve, tol=float(tol * unit))


def _torch_lowrank(a: np.ndarray, k: int, center: bool = False) -> Ladder:
    import torch

    def solve(a, steps):
        u, s, v = torch.pca_lowrank(a, min(2 * k + 10, *a.shape[-2:]), center, steps)
        return u[..., :k], s[..., :k], v[..., :k].mT

    tensor = _tensor(a)
    for steps in _STEPS if a.ndim == 2 else (8,):  # its QR loops over a batch
        yield f"{steps} steps", partial(solve, tensor, steps)


def _torch_dense(a: np.ndarray, k: int | None) -> Ladder:
    import torch

    def solve(a, driver):
        u, s, vh = torch.linalg.svd(a, full_matrices=False, driver=driver)
        return u[..., :k], s[..., :k], vh[..., :k, :]

    tensor = _tensor(a)
    for driver in (None,) if ON_CPU else (None, "gesvd"):
        yield f"driver={driver}", partial(solve, tensor, driver)


def _lobpcg(a: np.ndarray, start: np.ndarray) -> Ladder:
    @jax.jit(static_argnums=2)
    def solve(a, start, steps):
        with jax.default_matmul_precision("highest"):  # its products would run in TF32
            return lobpcg_standard(a, start, steps, tol=0.0)[:2]

    arguments = jax.device_put((a, start))
    yield from (
        (f"{4 * steps} steps", partial(solve, *arguments, 4 * steps)) for steps in _STEPS[1:4]
    )


def _present(**libraries: dict[str, Ladder]) -> dict[str, Ladder]:
    return {
        name: x for key, group in libraries.items() if installed(key) for name, x in group.items()
    }


def for_svd(a: np.ndarray, values: np.ndarray, k: int | None) -> dict:
    found = {"plain": jitted(partial(peers.plain_svd, k=k), a)}
    if k is None:
        return found | _present(torch={"PyTorch svd": _torch_dense(a, k)})
    cupy = {"CuPy svds": _cupy("svds", a, k, values[-1] ** 2)} if a.ndim == 2 else {}
    found["plain, by AᴴA"] = jitted(partial(peers.gram_svd, k=k), a)
    return found | _present(torch={"PyTorch svd_lowrank": _torch_lowrank(a, k)}, cupy=cupy)


def for_eigh(a: np.ndarray, values: np.ndarray, start: np.ndarray) -> dict:
    k = len(values)
    found = {"plain": jitted(partial(peers.plain_eigh, k=k), a), "JAX LOBPCG": _lobpcg(a, start)}
    return found | _present(cupy={"CuPy eigsh": _cupy("eigsh", a, k, values[-1], which="LA")})


def for_laplacian(a: Any, k: int) -> dict:
    """Of a normalised Laplacian, whose norm is below 2."""

    def torch_lobpcg() -> Ladder:
        import torch

        entries = a.tocoo()
        matrix = torch.sparse_coo_tensor(
            _tensor(np.stack(entries.coords)), _tensor(entries.data), a.shape
        )
        solve = partial(torch.lobpcg, matrix.coalesce(), k, n=2 * k, largest=False, niter=300)
        yield from ((f"tol={tol:g}", partial(solve, tol=tol)) for tol in _TOLERANCES[1:3])

    cupy = {"CuPy eigsh": _cupy("eigsh", a, k, 2, which="SA", ncv=4 * k + 20)}
    return _present(cupy=cupy, torch={"PyTorch LOBPCG": torch_lobpcg()})


def for_pca(x: np.ndarray, k: int) -> dict:
    found = {"plain, by AᴴA": jitted(lambda x: peers.gram_svd(x - x.mean(axis=0), k), x)}
    return found | _present(torch={"PyTorch pca_lowrank": _torch_lowrank(x, k, center=True)})
