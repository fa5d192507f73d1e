"""Eigenpairs of Hermitian matrices and operators."""

from functools import partial
from typing import Any, get_args

from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._api.options import (
    check_choice,
    check_k,
    check_method,
    make_settings,
    start_from_columns,
    use_of,
)
from jaxdecomp._jax.transforms import compiled, over_batch
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.convert import as_operator
from jaxdecomp._operators.locality import Numbering, renumbered
from jaxdecomp._pipeline import decompose, reads_entries, run
from jaxdecomp._problems.base import Settings, Target, Which
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._results import EighResult, SVDResult
from jaxdecomp._solvers.base import Solver
from jaxdecomp._solvers.choose import choose


def eigh(
    a: Any,
    k: int | None = None,
    *,
    which: Which = "largest",
    method: str = "auto",
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    key: Array | None = None,
    init: Any = None,
    strict: bool | Array = True,
) -> EighResult:
    """The k extreme eigenpairs of a Hermitian matrix, with repeated values in full.

    Args:
        a: an array or sparse matrix of shape `(..., n, n)`, or an `Operator`. A matrix within 1%
            of Hermitian stands for its Hermitian part.
        k: how many pairs, from 1 to n. `None` means all.
        which: `"largest"` (descending), `"smallest"` (ascending) or `"magnitude"`.
        method: `"auto"`, `"lanczos"` or `"dense"`.
        tol: the residual to reach, relative to each value. By default 1e-5 in single and 1e-10
            in double precision.
        max_iter: the most restart cycles to run; 1000 by default.
        key: a PRNG key for the start vectors. `None` means a fixed one.
        init: an earlier result, or its `eigenvectors`, to start from and to align signs with.
        strict: if false, return the best effort instead of failing to converge.

    Returns:
        An `EighResult`: `eigenvalues` of shape `(..., k)` and `eigenvectors` of `(..., n, k)`.

    Raises:
        ValueError: `a` is not finite or not Hermitian. Traced, that batch member is NaN instead.
        ConvergenceError: `tol` was not reached. Traced, that batch member is NaN instead.

    >>> a = jnp.diag(jnp.array([-10.0, 8.0, -6.0, 4.0]))
    >>> w, V = jd.eigh(a, 2, which="magnitude")
    >>> w.tolist(), V.shape
    ([-10.0, 8.0], (4, 2))
    """
    matrix, numbering = renumbered(a)
    operator = as_operator(matrix)
    if operator.shape[0] != operator.shape[1]:
        raise ValueError(f"eigh needs a square matrix, but got {operator.shape}; use svd")
    check_choice("which", which, get_args(Which))
    check_method(method, hermitian=True)
    if isinstance(init, SVDResult):
        raise TypeError("init must be a result of eigh, or its eigenvectors")
    start = init.eigenvectors if isinstance(init, EighResult) else init
    target = Target(check_k(k, operator.shape), which)
    settings = make_settings(operator, tol, max_iter, key)
    solver = choose(Hermitian, operator, target, method, start=use_of(init, max_iter, strict))
    program = partial(_eigh, target=target)
    return run(program, operator, numbering, start, settings, solver=solver, strict=strict)


@compiled
def _eigh(
    operator: Operator,
    numbering: Numbering | None,
    columns: Any,
    settings: Settings,
    *,
    target: Target,
    solver: Solver,
) -> EighResult:
    def member(operator: Operator, start: Array | None) -> EighResult:
        guess = start if start is None or numbering is None else start[numbering.nodes]
        by_entries = reads_entries(operator, solver, hermitian=True)
        problem = Hermitian.pose(operator, target, settings, guess, by_entries)
        subspace, info = decompose(problem, solver)
        if numbering is not None:
            subspace = subspace._replace(bases=(subspace.bases[0][numbering.places],))
        return EighResult.of(subspace, info, operator, start)

    start = start_from_columns(operator, columns, target.k)
    return over_batch(member, operator.batch_shape)(operator, start)
