"""The polar factor."""

from functools import partial
from typing import Any, NamedTuple

from jax import Array

from jaxdecomp._api.options import check_k, make_settings
from jaxdecomp._failure import Info, enforce, make_info
from jaxdecomp._jax.dispatch import dispatched
from jaxdecomp._jax.rules import deferred
from jaxdecomp._jax.transforms import over_batch
from jaxdecomp._linalg.products import adjoint
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.convert import as_operator
from jaxdecomp._problems.polar import differentiable
from jaxdecomp._problems.records import Settings, Target
from jaxdecomp._problems.singular import Singular
from jaxdecomp._solvers.plan import Plan, refuse_densifying
from jaxdecomp._solvers.polar import polar_factors


class _Polar(NamedTuple):
    factor: Array
    info: Info


def polar(a: Any, *, proper: bool = False) -> Array:
    """The nearest matrix with orthonormal columns, or rows if `a` is wide: U Vh, for A = U S Vh.

    Its derivatives divide only by sums of singular values, so they are exact at ties.

    Args:
        a: an array or sparse matrix of shape `(..., m, n)`, or an `Operator`.
        proper: give the nearest rotation, whose determinant is 1, of a real, square `a`. That is
            unique, and has derivatives, at rank n − 1 too.

    Returns:
        An array shaped as `a`. Without `proper` it is zero along the null directions of `a`.

    Raises:
        ValueError: `a` is not finite. Traced, that batch member is NaN instead.

    >>> a = jnp.diag(jnp.array([3.0, -2.0, 0.0]))
    >>> jnp.diag(jd.polar(a)).tolist(), jnp.diag(jd.polar(a, proper=True)).tolist()
    ([1.0, -1.0, 0.0], [1.0, -1.0, -1.0])
    """
    operator = as_operator(a)
    target = Target(check_k(None, operator.shape))
    if proper and (operator.shape[0] != operator.shape[1] or operator.dtype.kind == "c"):
        raise ValueError(
            "a rotation is real and square, so proper=True cannot take "
            f"{operator.dtype}{list(operator.shape)}"
        )
    refuse_densifying(Plan(), operator, target.k, "auto")
    return enforce(_polar(operator, make_settings(operator), proper=bool(proper)), True).factor


@dispatched
def _polar(operator: Operator, settings: Settings, *, proper: bool) -> _Polar:
    def member(operator: Operator) -> _Polar:
        problem = Singular.pose(
            operator, Target(min(operator.shape)), settings, None, by_entries=True
        )
        factors, converged = deferred(partial(polar_factors, proper), problem)
        factor = differentiable(problem.source.entries(), factors)
        info = make_info(
            problem.validation.status, converged, 0 * problem.shift, 0 * problem.validation.status
        )
        return _Polar(adjoint(factor) if problem.operator.flipped else factor, info)

    return over_batch(member, operator.batch_shape)(operator)
