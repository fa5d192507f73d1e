"""An orthonormal basis of a block's span, differentiable at any rank."""

from jax import Array

from jaxdecomp._jax.rules import Along, of_inverse, unchanged, with_tangent
from jaxdecomp._linalg.orthonormal import orthonormalize
from jaxdecomp._linalg.products import adjoint, inner, matmul, project_out
from jaxdecomp._linalg.scaling import epsilon, reciprocal
from jaxdecomp._linalg.svd import full_svd


@with_tangent(of_inverse)
def pseudo_inverse(matrix: Array) -> Array:
    left, values, right, _ = full_svd(matrix)
    resolved = values > 16 * epsilon(values.dtype) * values[0]
    inverses = reciprocal(values, resolved).astype(matrix.dtype)
    return matmul(right * inverses, adjoint(left))


def _span_tangent(along: Along, basis: Array, block: Array, seed: Array) -> Array:
    """For Y = Q R, dQ = (I − Q Qᴴ) dY R⁺. Directions that only pad the rank stay put."""
    inverse = pseudo_inverse(inner(basis, block))
    return matmul(project_out(basis, unchanged(along)), inverse)


@with_tangent(_span_tangent)
def span(block: Array, seed: Array) -> Array:
    """Q with the span of `block`. Only what does not depend on the choice of Q may be derived."""
    return orthonormalize(block, seed)
