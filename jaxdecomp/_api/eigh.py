"""Eigenpairs of Hermitian matrices and operators."""

import dataclasses
from typing import Any, get_args

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._api.options import (
    check_choice,
    check_k,
    check_method,
    is_warm,
    make_settings,
    start_from_columns,
)
from jaxdecomp._backend import constant, xp
from jaxdecomp._failure import enforce
from jaxdecomp._jax.dispatch import dispatched
from jaxdecomp._jax.transforms import over_batch
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.congruent import congruent
from jaxdecomp._operators.convert import as_operator
from jaxdecomp._operators.function import operator as function_operator
from jaxdecomp._operators.outline import Outline
from jaxdecomp._pipeline import decompose, reads_entries
from jaxdecomp._problems.base import Settings, Target, Which
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.pencil import Pencil
from jaxdecomp._results import EighResult, SVDResult
from jaxdecomp._solvers.plan import Plan, choose

Operators = tuple[Any, ...]  # A, B and the preconditioner; the last two may be None


def eigh(
    a: Any,
    k: int | None = None,
    *,
    b: Any = None,
    preconditioner: Any = None,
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
        b: solve A v = λ B v, with Vᴴ B V = I. It is positive definite, and anything that `a` may
            be. Either may lack the other's batch axes.
        preconditioner: an approximate A⁻¹, to reach the smallest values sooner: a matrix, an
            `Operator` or a function of one vector. It changes the time, never the answer.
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
        ValueError: `a` is not finite or not Hermitian, or `b` is not positive definite. Traced,
            that batch member is NaN instead.
        ConvergenceError: `tol` was not reached. Traced, that batch member is NaN instead.

    >>> a = jnp.diag(jnp.array([-10.0, 8.0, -6.0, 4.0]))
    >>> w, V = jd.eigh(a, 2, which="magnitude")
    >>> w.tolist(), V.shape
    ([-10.0, 8.0], (4, 2))
    >>> jd.eigh(a, 1, b=2 * jnp.eye(4)).eigenvalues.round().tolist()
    [4.0]
    """
    operator, mass = as_operator(a), None if b is None else as_operator(b)
    if operator.shape[0] != operator.shape[1]:
        raise ValueError(f"eigh needs a square matrix, but got {operator.shape}; use svd")
    check_choice("which", which, get_args(Which))
    check_method(method, hermitian=True)
    if isinstance(init, SVDResult):
        raise TypeError("init must be a result of eigh, or its eigenvectors")
    outline = Outline.of(operator).joined(mass, "b")
    inverse = _as_preconditioner(preconditioner, _with_structure(operator, mass), outline.dtype)
    outline = outline.fitting(inverse, "preconditioner")
    start = init.eigenvectors if isinstance(init, EighResult) else init
    target = Target(check_k(k, operator.shape), which)
    settings = make_settings(operator, tol, max_iter, key, outline.dtype)
    kind, warm = Hermitian if mass is None else Pencil, is_warm(init, max_iter, strict)
    plan = choose(kind, outline, target, method, warm=warm, preconditioned=inverse is not None)
    found = _eigh(
        (operator, mass, inverse), start, settings, target=target, outline=outline, plan=plan
    )
    return enforce(found, strict)


def _with_structure(operator: Operator, mass: Operator | None) -> Operator:
    """The one that says what a vector looks like."""
    return mass if mass and mass.storage == "function" != operator.storage else operator


def _as_preconditioner(given: Any, model: Operator, dtype: np.dtype) -> Operator | None:
    if given is None:
        return None
    if callable(given):
        column = jax.ShapeDtypeStruct((model.shape[1], 1), dtype)
        like = jax.eval_shape(
            lambda x: jax.tree.map(lambda x: x[..., 0], model.unflatten(x, 1)), column
        )
        given = function_operator(given, like)
    inverse = as_operator(given)
    if inverse.dtype.kind == "c" != dtype.kind:
        raise TypeError(
            "the preconditioner is complex, so the matrix must have a complex dtype too"
        )
    return inverse


@dispatched
def _eigh(
    operators: Operators,
    columns: Any,
    settings: Settings,
    *,
    target: Target,
    outline: Outline,
    plan: Plan,
) -> EighResult:
    def member(batched: Operators, start: Array | None) -> EighResult:
        a, b, inverse = (own or shared for own, shared in zip(batched, operators, strict=True))
        inverse, by_entries = constant(inverse), reads_entries(outline, plan, hermitian=True)
        problem: Hermitian
        if b is not None:
            problem = Pencil.of(
                (a, b, inverse), target, settings, start, by_entries, plan.first != "davidson"
            )
        else:
            problem = Hermitian.pose(a, target, settings, start, by_entries)
            if inverse is not None:
                inverse = congruent(inverse, xp.ones(a.shape[0], settings.tol.dtype), a.dtype)
                problem = dataclasses.replace(problem, preconditioner=inverse.prepared(False))
        return EighResult.of(*decompose(problem, plan), model, start)

    model = _with_structure(*operators[:2])
    start = start_from_columns(model, columns, target.k, outline)
    batched = tuple(x if x and x.batch_shape else None for x in operators)
    return over_batch(member, outline.batch_shape)(batched, start)
