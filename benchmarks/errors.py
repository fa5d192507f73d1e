"""Scores for outputs, computed in double precision. Our default accuracy scores at most 1."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

Score = Callable[[Any], float]


def wide(x: Any) -> Any:
    if hasattr(x, "detach"):
        x = x.detach().cpu().numpy()
    x = x.get() if type(x).__module__.startswith("cupy") else x
    x = np.asarray(x) if isinstance(x, jax.Array) else x
    return x.astype(np.promote_types(x.dtype, np.float64))


def _excess(
    residuals: np.ndarray, values: np.ndarray, exact: np.ndarray, norm: Any, dtype
) -> float:
    """The larger of each residual and each value's error, over tol·|value| + 64·eps·‖A‖."""
    info = np.finfo(dtype)
    order = np.argsort(values, axis=-1)
    residuals = np.take_along_axis(np.linalg.norm(residuals, axis=-2), order, -1)
    values, exact = np.sort(values), np.sort(exact)
    allowed = (1e-5 if info.bits == 32 else 1e-10) * np.abs(exact) + 64 * float(info.eps) * norm
    return float(np.max(np.maximum(residuals, np.abs(values - exact)) / allowed))


def of_eigenpairs(a: Any, exact: np.ndarray, norm: Any, dtype) -> Score:
    """`a` is anything that multiplies a block in double precision."""

    def score(output: Any) -> float:
        values, vectors = map(wide, output)
        return _excess(a @ vectors - vectors * values[..., None, :], values, exact, norm, dtype)

    return score


def of_triplets(a: Any, exact: np.ndarray) -> Score:
    matrix = wide(a)

    def score(output: Any) -> float:
        u, s, vh = map(wide, output)
        v, transposed = vh.conj().mT, matrix.T if a.ndim == 2 else matrix.mT
        residuals = matrix @ v - u * s[..., None, :], transposed.conj() @ u - v * s[..., None, :]
        return np.max([_excess(r, s, exact, exact[..., :1], a.dtype) for r in residuals])

    return score


def of_arrays(exact: Any, bound: float = 1e-3) -> Score:
    def score(output: Any) -> float:
        pairs = zip(jax.tree.leaves(output), jax.tree.leaves(exact), strict=True)
        return max(np.linalg.norm(wide(x) - y) / np.linalg.norm(y) for x, y in pairs) / bound

    return score


def against_double(function: Callable[..., Any], *arguments: np.ndarray) -> Score:
    with jax.enable_x64():
        return of_arrays(jax.device_get(jax.jit(function)(*map(wide, arguments))))
