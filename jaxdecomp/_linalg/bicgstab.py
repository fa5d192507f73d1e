"""BiCGstab(2), on each column of a block (Sleijpen and Fokkema, 1993).

Its recurrences are short, and unlike those of BiCGstab they do not stall on complex spectra.
"""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array, lax
from jax.typing import ArrayLike

from jaxdecomp._backend import on_host, repeat, select, xp
from jaxdecomp._linalg.products import column_dots, column_sums, reduce_columns
from jaxdecomp._linalg.scaling import column_scales, reciprocal


class Solution(NamedTuple):
    solution: Array  # with the least residual that was met
    solved: Array
    steps: Array  # of four products each


def step_limit(length: int) -> int:
    return min(200 + length, 2500)


def _dots(a: Array, b: Array) -> Array:
    terms = a.conj() * b
    if on_host() or not xp.iscomplexobj(terms):
        return column_sums(terms)
    return lax.complex(*reduce_columns([terms.real, terms.imag], joint=True))  # in one kernel


def bicgstab(
    apply: Callable[[Array], Array], rhs: Array, shadow: Array, tol: ArrayLike, max_steps: int
) -> Solution:
    size = column_scales(rhs)
    rhs = rhs / size
    target = xp.square(tol) * column_dots(rhs, rhs)
    State = tuple[tuple[Array, ...], tuple[Array, Array], Array]

    def step(state: State) -> State:
        (x, r0, u0, rho, alpha, omega), best, steps = state
        first = _dots(shadow, r0)
        u0 = r0 + alpha * first * reciprocal(omega * rho) * u0
        u1 = apply(u0)
        alpha = first * reciprocal(_dots(shadow, u1))
        x, r0 = x + alpha * u0, r0 - alpha * u1
        r1 = apply(r0)
        rho = _dots(shadow, r1)
        beta = alpha * rho * reciprocal(first)
        u0, u1 = r0 - beta * u0, r1 - beta * u1
        u2 = apply(u1)
        alpha = rho * reciprocal(_dots(shadow, u2))
        x, r0, r1 = x + alpha * u0, r0 - alpha * u1, r1 - alpha * u2
        r2 = apply(r1)

        # The quadratic that leaves the least residual.
        weight = reciprocal(column_dots(r1, r1))
        lean = _dots(r1, r2) * weight
        r2 = r2 - lean * r1
        omega, along = _dots(r2, r0) * reciprocal(column_dots(r2, r2)), _dots(r1, r0) * weight
        gamma = along - omega * lean
        x, u0 = x + gamma * r0 + omega * r1, u0 - gamma * u1 - omega * u2
        r0 = r0 - along * r1 - omega * r2
        squares = column_dots(r0, r0)
        return (
            (x, r0, u0, rho, alpha, omega),
            select(squares < best[1], (x, squares), best),
            steps + 1,
        )

    zero, one = xp.zeros_like(rhs), xp.ones_like(size)
    start: State = (zero, rhs, zero, one, 0 * one, one), (zero, column_dots(rhs, rhs)), xp.int32(0)

    def unfinished(state: State) -> Array:
        return xp.any((state[1][1] > target) & xp.isfinite(state[0][3])) & (state[2] < max_steps)

    _, (x, squares), steps = repeat(unfinished, step, start)
    return Solution(x * size, squares <= target, steps)
