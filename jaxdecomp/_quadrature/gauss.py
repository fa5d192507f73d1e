"""The derivative of a Gauss rule from Lanczos, such that Σ weight · f(node) has the right one.

At a repeated eigenvalue the recurrence breaks down, or finds a second copy from rounding error.
T then has no usable derivative, but the sum still does, and Qᴴ dA Q stands in for dT. That is
exact if Q spans an invariant subspace, and otherwise for polynomials of degree up to `steps`.
It lacks the second derivative, which is then NaN.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._backend import constant, on_host, xp
from jaxdecomp._jax.vanishing import curved, vanishing
from jaxdecomp._linalg.diagonal import turned
from jaxdecomp._linalg.products import inner, matmul
from jaxdecomp._linalg.scaling import epsilon, reciprocal
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.dense import Dense
from jaxdecomp._pipeline import decompose
from jaxdecomp._problems.base import Problem
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.records import Target
from jaxdecomp._quadrature.tangent import Tridiagonal, amplification, differentiable_lanczos
from jaxdecomp._rounding import generous_width
from jaxdecomp._solvers.plan import Plan
from jaxdecomp._subspace.clusters import Clusters, chained
from jaxdecomp._subspace.single import block_diagonalize
from jaxdecomp._subspace.subspace import Subspace


def gauss_rule(problem: Problem, start: Array, found: Tridiagonal) -> tuple[Array, Array]:
    """The nodes and weights for one unit probe."""
    matrix = _jacobi_matrix(problem.source, start, found, problem.settings.seed(6))
    small = Hermitian.pose(
        Dense(matrix), Target(len(matrix), "smallest"), problem.settings, None, True
    )
    return _nodes_and_weights(decompose(small, Plan())[0])


def _jacobi_matrix(operator: Operator, start: Array, found: Tridiagonal, seed: Array) -> Array:
    """T as an array, with the tangent that suits quadrature."""
    alpha, beta, _ = differentiable_lanczos(operator, start, found)
    matrix = xp.diag(alpha) + xp.diag(beta, 1) + xp.diag(beta, -1)
    if on_host():
        return matrix
    basis, eps = found[2], epsilon(alpha.dtype)
    projected = inner(basis, operator.matmul(basis)).real
    # The second derivative cancels terms of the amplification's square.
    stable = eps * amplification(lax.stop_gradient(operator), found, seed) ** 2 < 1
    change = vanishing(jnp.where(stable, matrix, projected))
    curvature = jnp.where(stable, 0, jnp.nan).astype(alpha.dtype)
    return lax.stop_gradient(matrix) + change + curved(change, curvature)


def _nodes_and_weights(subspace: Subspace) -> tuple[Array, Array]:
    """The rule, from the eigenvectors of T and its core."""
    if on_host():
        return subspace.core.diagonal() * subspace.scale, subspace.bases[0][0] ** 2
    core, fixed = subspace.core, lax.stop_gradient(jnp.diagonal(subspace.core))
    # The limit below is exact, so it can serve for nodes that are merely close.
    width = generous_width(fixed, subspace.resolution.errors)
    clusters = Clusters.alone(fixed, width)._replace(labels=chained(fixed, width)[0])
    block, (turn,) = block_diagonalize(core, clusters, sides=1)
    first = turned(subspace.bases[0], turn)[0]
    # Tied nodes i and j add 2 sᵢ sⱼ dTᵢⱼ f′ to the sum, so both move by that over their weight.
    s = lax.stop_gradient(first)
    share = 2 * s * s[:, None] * reciprocal(s**2 + s[:, None] ** 2)
    moves = vanishing(jnp.sum(jnp.where(clusters.partners, share * block, 0), axis=1))
    return (jnp.diagonal(block) + moves) * subspace.scale, first**2


def exact_rule(problem: Problem, count: int) -> tuple[Array, Array, Array]:
    """The whole spectrum on `count` nodes, each the mean of some neighbours; and the status.

    Half of the cuts between them are evenly spaced, and the others lie in the widest gaps.
    """
    (n,), source = problem.lengths, problem.source
    whole = Hermitian.pose(source, Target(n, "smallest"), problem.settings, None, True)
    subspace, info = decompose(whole, Plan())
    values = subspace.pairs(None)[0]
    fixed, index = constant(values), xp.arange(1, n)
    gaps = xp.diff(fixed) * reciprocal(xp.abs(fixed[1:]) + xp.abs(fixed[:-1]))
    gaps = xp.where(index % -(-2 * n // count) == 0, 2, gaps)
    is_cut = xp.argsort(xp.argsort(-gaps)) < count - 1
    members = (xp.cumsum(xp.append(False, is_cut)) == xp.arange(count)[:, None]).astype(
        values.dtype
    )
    sizes = xp.sum(members, axis=1)
    nodes = xp.where(
        sizes > 0, matmul(members, values[:, None])[:, 0] * reciprocal(sizes), fixed[-1]
    )
    return nodes, sizes / n, info.status
