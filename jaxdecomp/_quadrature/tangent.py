"""The derivative of a Lanczos tridiagonalisation.

Differentiating the loop would store the basis once per step. The tangent of the recurrence is
linear and needs only the finished basis, so memory stays at that of one basis.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.rules import Along, with_tangent
from jaxdecomp._linalg.products import column_dots, column_norms, inner, matmul
from jaxdecomp._linalg.random import random_block
from jaxdecomp._linalg.scaling import reciprocal
from jaxdecomp._operators.base import Operator

Tridiagonal = tuple[Array, Array, Array]


def _propagate(
    operator: Operator, found: Tridiagonal, pushed: Array, d_start: Array
) -> Tridiagonal:
    """The tangent for dA Q = `pushed`, from βⱼ qⱼ₊₁ = A qⱼ − αⱼ qⱼ − βⱼ₋₁ qⱼ₋₁ and Qᴴ Q = I.

    A restart after breakdown is fixed.
    """
    alpha, beta, basis = found
    steps, dtype = len(alpha), basis.dtype
    couplings = jnp.pad(beta, 1)
    State = tuple[Array, Array, Array]

    def step(state: State, known: tuple[Array, ...]) -> tuple[State, tuple[Array, Array]]:
        d_basis, d_previous, d_current = state
        index, a, b_before, b, current, following, push = known
        d_basis = lax.dynamic_update_slice_in_dim(d_basis, d_current, index, 1)
        change = push + operator.matmul(d_current) - a.astype(dtype) * d_current
        change -= b_before.astype(dtype) * d_previous
        d_alpha = column_dots(current, change) + b * column_dots(d_current, following)
        d_beta = jnp.where(b > 0, column_dots(following, change), 0)
        d_next = (change - d_beta.astype(dtype) * following) * reciprocal(b).astype(dtype)
        # Along the earlier columns, orthogonality fixes the tangent: Qᴴ dq = −dQᴴ q.
        overlap = inner(basis, d_next) + inner(d_basis, following)
        d_next -= matmul(basis, jnp.where(jnp.arange(steps)[:, None] <= index, overlap, 0))
        return (d_basis, d_current, d_next), (d_alpha[0], d_beta[0])

    # The last step has no next vector in the basis, so its residual stands in, with β = 1.
    last = operator.matmul(basis[:, -1:])
    residual = last - matmul(basis, inner(basis, last))
    columns = (basis, jnp.hstack([basis[:, 1:], residual]), pushed)
    known = (jnp.arange(steps), alpha, couplings[:-1], couplings[1:].at[-1].set(1))
    state = (jnp.zeros_like(basis), jnp.zeros_like(basis[:, :1]), d_start)
    (d_basis, _, _), (d_alpha, d_beta) = lax.scan(
        step, state, (*known, *(x.T[:, :, None] for x in columns))
    )
    return d_alpha, d_beta[:-1], d_basis


def amplification(operator: Operator, found: Tridiagonal, seed: Array) -> Array:
    """How far the basis moves per relative change of A, for a random one; ∞ after a breakdown."""
    alpha, beta, basis = found
    norm = jnp.max(jnp.abs(alpha)) + jnp.max(beta, initial=0)
    pushed = random_block(seed, (len(basis), len(alpha)), basis.dtype) * norm.astype(basis.dtype)
    moved = _propagate(operator, found, pushed, jnp.zeros_like(basis[:, :1]))[2]
    return jnp.where(jnp.all(beta > 0), jnp.max(column_norms(moved)), jnp.inf)


def _lanczos_tangent(
    along: Along, output: Tridiagonal, operator: Operator, start: Array, found: Tridiagonal
) -> Tridiagonal:
    return _propagate(operator, output, *along(lambda a, start, _: (a.matmul(output[2]), start)))


@with_tangent(_lanczos_tangent)
def differentiable_lanczos(operator: Operator, start: Array, found: Tridiagonal) -> Tridiagonal:
    """`found`, which is α, β and Q, as a function of the operator and the unit start vector."""
    return found
