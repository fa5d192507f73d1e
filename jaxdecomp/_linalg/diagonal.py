"""Products with a matrix that is diagonal in value, though not in its derivatives.

Only the derivative costs a matrix product. Rules may apply them to tangents.
"""

from collections.abc import Callable

from jax import Array

from jaxdecomp._backend import xp
from jaxdecomp._jax.rules import Along, unchanged, with_tangent
from jaxdecomp._linalg.products import diagonal, matmul
from jaxdecomp._linalg.scaling import reciprocal


def _product(value: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    def tangent(along: Along, _: Array, factor: Array, x: Array) -> Array:
        return ruled(factor, along(lambda _, x: x)) + along(lambda factor, _: matmul(x, factor))

    ruled = with_tangent(tangent, transpose=lambda factor, x: ruled(factor.T, x))(value)
    return lambda x, factor: ruled(factor, x)


scaled = _product(lambda factor, x: x * diagonal(factor))
turned = _product(lambda factor, x: x)  # for a factor that is the identity in value


def _inverse_tangent(along: Along, inverse: Array, *_: Array) -> Array:
    return -scaled(scaled(unchanged(along), inverse).T, inverse.T).T


@with_tangent(_inverse_tangent)
def inverted(matrix: Array, invertible: Array) -> Array:
    """The inverse, with zeros for the diagonal entries that are not `invertible`."""
    return xp.diag(reciprocal(diagonal(matrix), invertible))
