"""The failure policy: raise on concrete values, and give NaN where nothing can raise."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdecomp._backend import xp
from jaxdecomp._jax.pytree import pytree
from jaxdecomp._jax.transforms import beside, compiled, is_traced
from jaxdecomp._status import Status, fault, first_fault

Tree = TypeVar("Tree")

_REFUSALS = {
    Status.NOT_FINITE: (
        "holds NaN or Inf, or overflows its dtype; remove or fill such entries, "
        "or in PCA give their rows zero weight"
    ),
    Status.NOT_HERMITIAN: (
        "is not Hermitian (symmetric); use svd for a general matrix, "
        "or pass (a + aᴴ) / 2 if that is what you mean; if it stores only one triangle, "
        "pass a + aᴴ with the diagonal halved"
    ),
    Status.NOT_LINEAR: (
        "is not linear, or its products are mostly rounding error; for the Jacobian of a "
        "nonlinear function, give operator its jax.jvp"
    ),
    Status.WRONG_ADJOINT: (
        "has an rmatvec that is not the conjugate transpose of its matvec; "
        "leave rmatvec out to have it derived"
    ),
    Status.NOT_DEFINITE: (
        "has a b that is not Hermitian (symmetric) positive definite; with sigma it may be "
        "singular but not zero, and if it is indefinite, use eig"
    ),
    Status.OUT_OF_DOMAIN: (
        "has an eigenvalue at which f is NaN or Inf; for a logarithm or an inverse root it must "
        "be positive definite by more than rounding error, so add a small multiple of the identity"
    ),
    Status.OVERFLOW: (
        "makes f, or its result, overflow the dtype; use float64, or scale f down, as in "
        "exp(w - c) for exp(w)"
    ),
    Status.SKEW_MATTERS: (
        "is not Hermitian (symmetric), and its skew part, though small, can move f(a) by more "
        "than tol; pass (a + aᴴ) / 2 if that is what you mean"
    ),
    Status.WRONG_SOLVE: (
        "has a solve that does not invert A − σB, or with no sigma B, to a digit or so; if sigma "
        "is an eigenvalue, move it a little, in the solve too"
    ),
    Status.EMPTY_COLUMN: "has a column with no cell to fit; drop it",
    Status.BAD_WEIGHTS: "has negative or non-finite weights; they must be finite and at least 0",
}


@pytree
class Info:
    """How a solve went. Each field has the input's batch axes in front.

    Attributes:
        converged: whether every pair met the tolerance.
        status: a `Status` code.
        residuals: `(k,)`, each pair's ‖A v − λ B v‖, or the larger of its two SVD residuals.
        matvecs: products of the matrix or its adjoint with one vector. A dense decomposition
            or a Gram matrix counts as one per column.

    >>> info = jd.svd(jnp.ones((4, 3)), 2).info
    >>> bool(info.converged), info.residuals.shape
    (True, (2,))
    """

    converged: Array
    status: Array
    residuals: Array
    matvecs: Array

    def __repr__(self) -> str:
        fields = (f"{name}={brief(value)}" for name, value in vars(self).items())
        return f"Info({', '.join(fields)})"


def brief(value: Any) -> str:
    """A few numbers of a concrete vector, and only the type of anything else."""
    if not isinstance(value, Array | np.ndarray):
        return "pytree" if isinstance(value, dict | list | tuple) else type(value).__name__
    if is_traced(value) or value.ndim > 1 or not getattr(value, "is_fully_addressable", True):
        return f"{value.dtype}{list(value.shape)}"
    formatter: Any = dict.fromkeys(("float_kind", "complex_kind"), "{:.4g}".format)
    return np.array2string(np.asarray(value), threshold=6, separator=", ", formatter=formatter)


class ConvergenceError(RuntimeError):
    """A solver did not reach its tolerance. `result` holds its best effort.

    >>> try:
    ...     _ = jd.eigh(jnp.diag(jnp.arange(999.0)), 4, method="lanczos", max_iter=1)
    ... except jd.ConvergenceError as error:
    ...     print(error.result.info.converged)
    False
    """

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


def worst_status(status: Array) -> tuple[Status, str]:
    """The gravest status of a batch, and words for the member that has it."""
    if not (status.is_fully_addressable or status.is_fully_replicated):  # other processes hold some
        return Status(int(jax.device_get(status.max()))), "a batch member"
    with jax.transfer_guard_device_to_host("allow"):  # `device_get` takes several times as long
        codes = np.asarray(status)
    if codes.ndim == 0:
        return Status(int(codes)), "the input"
    worst = Status(int(codes.max(initial=0)))
    member = np.unravel_index(codes.argmax(), codes.shape) if worst else ()
    return worst, f"batch member {[int(i) for i in member]}"


@compiled
def _with_nan(tree: Tree, status: Array, strict: Array) -> Tree:
    failed = (status > Status.NOT_CONVERGED) | (strict & (status == Status.NOT_CONVERGED))

    def spoil(leaf: Any) -> Any:
        if isinstance(leaf, Info) or not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf
        # A factor, not a selection, so that the derivative is NaN as well.
        factor = jnp.where(failed, jnp.nan, 1).astype(leaf.dtype)
        return leaf * jnp.expand_dims(factor, range(failed.ndim, leaf.ndim))

    return jax.tree.map(spoil, tree, is_leaf=lambda node: isinstance(node, Info))


def refuse_bad_input(tree: Tree, status: Array, strict: bool | Array = False) -> Tree:
    """Raise for input that was refused; if `tree` is traced, make those members NaN."""
    if is_traced((tree, status, strict)):
        return _with_nan(tree, status, beside(status, strict, bool))
    worst, subject = worst_status(status)
    if worst in _REFUSALS:
        raise ValueError(f"{subject} {_REFUSALS[worst]}")
    return tree


def enforce(result: Any, strict: bool | Array, advice: str = "") -> Any:
    """Apply the whole policy."""
    if not is_traced((result, strict)) and not worst_status(result.info.status)[0]:
        return result
    result = refuse_bad_input(result, result.info.status, strict)
    if is_traced(result):
        return result
    worst, subject = worst_status(result.info.status)
    if worst == Status.NOT_CONVERGED and strict:
        raise ConvergenceError(
            f"the solver did not converge on {subject}: the largest residual is "
            f"{float(jnp.max(result.info.residuals)):.2e} after "
            f"{int(jnp.max(result.info.matvecs))} products. Raise max_iter, loosen tol, use "
            'method="dense" on an array, or pass strict=False to take the best effort, '
            f"which this error holds as .result{advice}",
            result,
        )
    return result


def make_info(status: Array, converged: Array, residuals: Array, matvecs: Array) -> Info:
    """`status` is the input's. A solver's failure counts only if the input was fit."""
    residuals = xp.where(status == 0, residuals, xp.nan)
    status = first_fault(status, fault(~converged, Status.NOT_CONVERGED))
    return Info(status == Status.CONVERGED, status.astype(jnp.int32), residuals, matvecs)


def rescaled(info: Info, factor: Array) -> Info:
    return dataclasses.replace(info, residuals=info.residuals * factor)
