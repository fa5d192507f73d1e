"""Ways to the polar factor: from all triplets, or on an accelerator from products alone."""

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.control import when
from jaxdecomp._jax.platform import on_cpu
from jaxdecomp._kernels.determinant import orientation
from jaxdecomp._kernels.full import full_eigh
from jaxdecomp._kernels.products import adjoint, fused_matmul, inner, is_orthonormal, matmul
from jaxdecomp._kernels.scaling import epsilon, reciprocal
from jaxdecomp._kernels.svd import JACOBI_SVD, full_svd
from jaxdecomp._problems.base import Problem
from jaxdecomp._problems.polar import Factors
from jaxdecomp._rounding import MAX_FLOOR, NULL, Sides
from jaxdecomp._solvers.base import Solver

# The quick routes take singular values down to this share of the largest.
_REACH = 1e-3


def polar_factors(solver: Solver, proper: bool, problem: Problem) -> tuple[Factors, Array]:
    """The factors of the problem's operator, and whether they are accurate."""
    matrix = problem.operator.entries()
    is_tiny = all(size <= most for size, most in zip(matrix.shape, JACOBI_SVD, strict=True))
    if is_tiny and on_cpu():
        factors, converged = _unchecked(proper, matrix)
    elif not (is_tiny or on_cpu() or proper):
        factors, converged = _by_products(matrix)
    else:
        return _by_solver(solver, proper, problem)
    needed = problem.usable & ~converged
    return when(needed, lambda: _by_solver(solver, proper, problem), (factors, converged))


def _by_solver(solver: Solver, proper: bool, problem: Problem) -> tuple[Factors, Array]:
    pairs = solver.solve(problem)
    return _from_triplets(proper, pairs.values, pairs.vectors, pairs.errors), pairs.converged


def _unchecked(proper: bool, matrix: Array) -> tuple[Factors, Array]:
    """An error of eps·‖A‖ is harmless, unless the sums of values that divide it are small."""
    (left, values, right), eps = full_svd(matrix), epsilon(matrix.dtype)
    # The least value of a real, square matrix counts only by its sign.
    is_square = matrix.shape[0] == matrix.shape[1] > 1 and not jnp.iscomplexobj(matrix)
    is_safe = values[-1 - is_square] > _REACH * values[0]
    is_safe &= proper or values[-1] > MAX_FLOOR * eps * values[0]
    return _from_triplets(proper, values, (right, left), eps * (values + values[0])), is_safe


def _from_triplets(proper: bool, values: Array, vectors: Sides, errors: Array) -> Factors:
    (right, left), resolved = vectors, values > NULL * errors
    signs = resolved.astype(values.dtype)
    if proper:
        is_last = jnp.arange(len(values)) == len(values) - 1
        signs = jnp.where(is_last, orientation(fused_matmul(left, adjoint(right))), 1)
    factor = fused_matmul(left, signs[:, None] * adjoint(right))
    return Factors(factor, left * signs, right, jnp.where(resolved, signs * values, 0), errors)


def _gains(eps: float) -> list[float]:
    """Scales for x ← x (3 − x²) / 2 that fold [least, 1] onto the narrowest interval below 1.

    See Chen and Chow, "A stable scaling of Newton–Schulz" (2014). The fold is held short of zero,
    or it would cost the largest values their accuracy.
    """
    least, gains = _REACH, []
    while 1 - least > eps:
        gain = min((3 / (1 + least + least**2)) ** 0.5, 1.65)
        least = gain * least * (3 - (gain * least) ** 2) / 2
        gains.append(gain)
    return gains


def _by_products(matrix: Array) -> tuple[Factors, Array]:
    """Only a derivative needs the eigenpairs of H. Without one, XLA drops that library call."""
    gram, eps = inner(matrix, matrix), epsilon(matrix.dtype)
    square, identity = matmul(gram, gram), jnp.eye(len(gram), dtype=gram.dtype)
    bound = jnp.linalg.norm(square) ** 0.25  # (Σ σ⁸)^(1/8) ≥ σ₁

    def step(x: Array, gain: Array) -> tuple[Array, None]:
        return matmul(x, gain / 2 * (3 * identity - gain**2 * inner(x, x))), None

    factor, _ = lax.scan(step, matrix * reciprocal(bound), jnp.array(_gains(eps), bound.dtype))
    values, vectors = full_eigh(inner(factor, matrix))
    factors = Factors(factor, matmul(factor, vectors), vectors, values, 0 * values)
    return factors, is_orthonormal(factor, MAX_FLOOR)
