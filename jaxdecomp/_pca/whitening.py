"""ZCA whitening."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxdecomp._api.options import check_k, make_settings
from jaxdecomp._backend import xp
from jaxdecomp._failure import Info, enforce
from jaxdecomp._jax.dispatch import dispatched
from jaxdecomp._jax.transforms import beside, is_traced, over_batch
from jaxdecomp._linalg.scaling import power_of_two, reciprocal, root
from jaxdecomp._pca.data import Data, Summary, as_data, as_weights, bessel, summarize
from jaxdecomp._pca.fit import (
    check_rows,
    null_deviations,
    pose_deviations,
)
from jaxdecomp._pipeline import decompose
from jaxdecomp._problems.records import Settings, Target
from jaxdecomp._problems.singular import Singular
from jaxdecomp._rounding import NULL
from jaxdecomp._solvers.plan import Plan, choose
from jaxdecomp._subspace.matrix_function import Curve, two_sided_product


class _Whitened(NamedTuple):
    rows: Array
    info: Info


def whiten(x: Any, *, weights: Any = None, eps: ArrayLike = 1e-5) -> Array:
    """ZCA whitening: (x − mean) (C + eps·I)^(−1/2), where C is the rows' covariance.

    It has no signs or order to flip. Its first two derivatives are exact at tied variances and
    finite through dead channels, so it is the form of PCA to use as a layer.

    Args:
        x: dense rows, `(..., n, d)`.
        weights: `(..., n)`, relative. A row of weight 0 may hold anything, and comes out as zeros.
        eps: added to each variance. Directions whose variance is rounding error come out as zero.

    Returns:
        The whitened rows, `(..., n, d)`.

    >>> x = jax.random.normal(jax.random.key(0), (100, 2)) @ jnp.array([[3.0, 1.0], [0.0, 2.0]])
    >>> bool(jnp.allclose(jnp.cov(jd.whiten(x).T), jnp.eye(2), atol=1e-4))
    True
    """
    data = as_data(x)
    operator = data.operator
    if operator.storage != "array":
        raise TypeError("whitened rows are dense; for sparse data use pca(x, k, whiten=True)")
    check_rows(operator.shape)
    if np.ndim(eps) != 0 or (not is_traced(eps) and not 0 <= float(eps) < float("inf")):  # type: ignore[arg-type]
        raise ValueError(f"eps must be a finite number, at least 0, but got {eps!r}")
    target = Target(check_k(None, operator.shape))
    eps, weights = beside(data, eps, xp.finfo(operator.dtype).dtype), as_weights(weights, operator)
    plan = choose(Singular, operator, target, "dense", centred=True)
    return enforce(_whiten(data, weights, eps, make_settings(operator), plan=plan), True).rows


@dispatched
def _whiten(
    data: Data, weights: Array | None, eps: Array, settings: Settings, *, plan: Plan
) -> _Whitened:
    """For deviations Z = U S Vᴴ they are U g(S) Vᴴ, with g(s) = s / √(s² + eps)."""

    def member(data: Data, weights: Array | None) -> _Whitened:
        summary, target = summarize(data, weights, center=True), Target(min(data.operator.shape))
        problem, scaling = pose_deviations(summary, False, None, settings, target, by_entries=True)
        subspace, info = decompose(problem, plan)
        (core, spill, _), floor = subspace.unscaled(), null_deviations(summary, scaling, subspace)
        curve = Curve.of(Partial(_gain, root(eps) / scaling.size, floor), core, floor / NULL)
        rows = two_sided_product(curve, subspace.bases, core, spill)
        return _Whitened(_unweighted(summary, rows), info)

    return over_batch(member, data.operator.batch_shape)(data, weights)


def _gain(softness: Array, floor: Array, s: Array) -> Array:
    # Rounding error arrives as zero, and has a slope only where eps is large enough.
    real = (s > floor) | (softness > floor)
    # In these units the squares stay in range. `hypot` and its derivatives take many kernels.
    factor = 1 / power_of_two(xp.maximum(s, softness))
    s, softness = xp.where(real, s * factor, 1), softness * factor
    return xp.where(real, s * (s * s + softness * softness) ** -0.5, 0)


def _unweighted(summary: Summary, rows: Array) -> Array:
    weight = summary.deviations.row.real * root(bessel(summary.concentration))
    return rows * reciprocal(weight).astype(rows.dtype)
