"""The two derivative rules. They differentiate the kept subspace, never a solver's loop.

A subspace has a derivative whenever the gap at the cut is open, however its own values tie. Its
basis moves only at right angles to itself, and a k×k core takes up the rest: the core is diagonal
in value but full in tangent. Each rule is written for a full core, so it can be differentiated
again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._derivatives.complement import Solved, solve_eigen, solve_singular
from jaxdecomp._numerics.products import adjoint, hermitian_part, inner, matmul, project_out
from jaxdecomp._numerics.rules import Along, with_tangent
from jaxdecomp._operators.base import Operator


def _hermitian_solve(apply: Callable[[Any], Any], rhs: Any, solve: Callable[[Any], Any]) -> Any:
    # The transpose of a Hermitian map is its conjugate, which `symmetric=True` would ignore.
    conjugate = partial(jax.tree.map, jnp.conj)
    return lax.custom_linear_solve(
        apply,
        rhs,
        solve=lambda _, b: solve(b),
        transpose_solve=lambda _, b: conjugate(solve(conjugate(b))),
    )


def _stiffness(solved: Solved) -> Array:
    """What the systems do along the kept vectors. It makes them invertible on the whole space."""
    norm = solved.pairs.norm
    return jnp.where(norm > 0, norm, 1).astype(solved.pairs.right.dtype)


def _invariant_tangent(
    along: Along, output: tuple[Array, Array], operator: Operator, solved: Solved
) -> tuple[Array, Array]:
    """dT = Qᴴ dA Q, and dQ = P dQ solves dQ T − P A dQ = P dA Q, with P = I − Q Qᴴ."""
    basis, core = output
    pushed = along(lambda a, _: a.matmul(basis))
    d_core = hermitian_part(inner(basis, pushed))
    if basis.shape[0] == basis.shape[1]:
        return jnp.zeros_like(basis), d_core
    stiffness = _stiffness(solved)

    def apply(x: Array) -> Array:
        outside = project_out(basis, x)
        image = project_out(basis, operator.matmul(outside))
        return matmul(outside, core) - image + stiffness * (x - outside)

    def solve(rhs: Array) -> Array:
        outside = project_out(solved.pairs.right, rhs)
        return solve_eigen(solved, outside) + (rhs - outside) / stiffness

    return _hermitian_solve(apply, project_out(basis, pushed), solve), d_core


@with_tangent(_invariant_tangent)
def invariant_subspace(operator: Operator, solved: Solved) -> tuple[Array, Array]:
    """Q and T with A Q = Q T, as differentiable functions of the Hermitian `operator`."""
    pairs = solved.pairs
    return pairs.right, jnp.diag(pairs.values).astype(pairs.right.dtype)


def _singular_tangent(
    along: Along, output: tuple[Array, Array, Array], operator: Operator, solved: Solved
) -> tuple[Array, Array, Array]:
    """dS = Uᴴ dA V,  dU S − P_U A dV = P_U dA V,  dV Sᴴ − P_V Aᴴ dU = P_V dAᴴ U."""
    left, core, right = output
    pushed, pulled = along(lambda a, _: (a.matmul(right), a.rmatmul(left)))
    d_core = inner(left, pushed)
    if left.shape[0] == left.shape[1]:
        return jnp.zeros_like(left), d_core, jnp.zeros_like(right)
    stiffness = _stiffness(solved)

    def apply(unknowns: tuple[Array, Array]) -> tuple[Array, Array]:
        x, y = project_out(left, unknowns[0]), project_out(right, unknowns[1])
        return (
            matmul(x, core) - project_out(left, operator.matmul(y)) + stiffness * (unknowns[0] - x),
            matmul(y, adjoint(core))
            - project_out(right, operator.rmatmul(x))
            + stiffness * (unknowns[1] - y),
        )

    def solve(rhs: tuple[Array, Array]) -> tuple[Array, Array]:
        assert solved.pairs.left is not None
        b, c = project_out(solved.pairs.left, rhs[0]), project_out(solved.pairs.right, rhs[1])
        x, y = solve_singular(solved, b, c)
        return x + (rhs[0] - b) / stiffness, y + (rhs[1] - c) / stiffness

    rhs = (project_out(left, pushed), project_out(right, pulled))
    d_left, d_right = _hermitian_solve(apply, rhs, solve)
    return d_left, d_core, d_right


@with_tangent(_singular_tangent)
def singular_subspaces(operator: Operator, solved: Solved) -> tuple[Array, Array, Array]:
    """U, S and V with A V = U S and Aᴴ U = V Sᴴ, as differentiable functions of `operator`."""
    pairs = solved.pairs
    assert pairs.left is not None
    return pairs.left, jnp.diag(pairs.values).astype(pairs.right.dtype), pairs.right
