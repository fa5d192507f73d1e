"""Determinants of whole matrices."""

from jax import Array

from jaxdecomp._backend import constant, on_host, xp
from jaxdecomp._jax.rules import of_inverse, unchanged, with_tangent
from jaxdecomp._linalg.full import cholesky, inverse_cholesky, triangular_inverse
from jaxdecomp._linalg.products import hermitian_part, inner, matmul, skew_part, squared
from jaxdecomp._linalg.scaling import epsilon
from jaxdecomp._linalg.stacks import library_call, on_whole_batch


@with_tangent(of_inverse)
def _inverse(matrix: Array, factor: Array) -> Array:
    root = triangular_inverse(factor)
    return inner(root, root)


@with_tangent(lambda along, _, *x: xp.sum((_inverse(*x).conj() * unchanged(along)).real))
def _from_factor(matrix: Array, factor: Array) -> Array:
    return 2 * xp.sum(xp.log(xp.diagonal(factor).real))


def log_determinant(matrix: Array) -> tuple[Array, Array]:
    """Of the Hermitian part, with its rounding error. It is NaN unless that is definite."""
    matrix = hermitian_part(matrix)
    fixed = constant(matrix)
    factor, eps = cholesky(fixed), epsilon(matrix.dtype)
    pivots = xp.diagonal(factor).real
    # Each squared pivot is what remains of a diagonal entry, and has that entry's rounding error.
    # On a kernel those errors share their sign.
    cancelled = eps * (xp.sqrt(xp.diagonal(fixed).real) / pivots) ** 2
    error = xp.sum(cancelled) + 2 * eps * xp.sum(xp.abs(xp.log(pivots)))
    is_definite = xp.max(cancelled) < 0.5
    one_or_nan = xp.where(is_definite, 1, xp.nan).astype(error.dtype)
    return _from_factor(matrix, factor) * one_or_nan, error


def skew_effect(matrix: Array) -> Array:
    """What the skew part adds to that. With K = L⁻¹ S L⁻ᴴ, it is near tr K + ‖K‖² / 2."""
    whitener = inverse_cholesky(hermitian_part(matrix))
    turned = inner(whitener, matmul(skew_part(matrix), whitener))
    return xp.abs(xp.trace(turned).imag) + xp.sum(squared(turned)) / 2


def orientation(square: Array) -> Array:
    """The sign of the determinant of a real, orthogonal matrix."""
    if on_host() or len(square) <= 3:  # JAX has closed forms for small ones
        return xp.sign(square[0, 0] if len(square) == 1 else xp.linalg.det(square))
    cost = len(square) ** 3
    return on_whole_batch(lambda stack: library_call(xp.linalg.slogdet, stack, cost)[0])(square)
