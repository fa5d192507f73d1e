"""ZCA whitening."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxdecomp._api.options import check_k, make_settings
from jaxdecomp._failure import Info
from jaxdecomp._jax.transforms import beside, compiled, is_traced, over_batch
from jaxdecomp._kernels.scaling import reciprocal, root
from jaxdecomp._pca.data import Data, as_data, as_weights, bessel, summarize
from jaxdecomp._pca.fit import check_rows, decompose_deviations, null_deviations
from jaxdecomp._pipeline import run
from jaxdecomp._problems.base import Settings, Target
from jaxdecomp._problems.singular import Singular
from jaxdecomp._rounding import NULL
from jaxdecomp._solvers.base import Solver
from jaxdecomp._solvers.choose import choose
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
    check_rows(operator)
    if np.ndim(eps) != 0 or (not is_traced(eps) and not 0 <= float(eps) < float("inf")):  # type: ignore[arg-type]
        raise ValueError(f"eps must be a finite number, at least 0, but got {eps!r}")
    target = Target(check_k(None, operator.shape))
    solver, eps = (
        choose(Singular, operator, target),
        beside(data, eps, jnp.finfo(operator.dtype).dtype),
    )
    arguments = data, as_weights(weights, operator), eps, make_settings(operator)
    return run(partial(_whiten, target=target), *arguments, solver=solver, strict=True).rows


@compiled
def _whiten(
    data: Data,
    weights: Array | None,
    eps: ArrayLike,
    settings: Settings,
    *,
    target: Target,
    solver: Solver,
) -> _Whitened:
    def member(data: Data, weights: Array | None) -> _Whitened:
        # For deviations Z = U S Vᴴ, Z (Zᴴ Z + eps)^(−1/2) is U g(S) Vᴴ with g(s) = s / √(s² + eps).
        # That never squares the condition number, as a route through C would.
        summary = summarize(data, weights, center=True)
        subspace, info, scaling = decompose_deviations(
            summary, False, None, settings, target, solver
        )
        core, spill, _ = subspace.unscaled()
        floor = null_deviations(summary, scaling, subspace)
        softness = root(jnp.asarray(eps, floor.dtype)) / scaling.size
        curve = Curve.of(Partial(_gain, softness, floor), core, floor / NULL)
        whitened = two_sided_product(curve, subspace.bases, core, spill)
        row = summary.deviations.row.real * root(bessel(summary.concentration))
        return _Whitened(whitened * reciprocal(row).astype(whitened.dtype), info)

    return over_batch(member, data.operator.batch_shape)(data, weights)


def _gain(softness: Array, floor: Array, s: Array) -> Array:
    # Rounding error arrives as zero, and has a slope only where eps is large enough.
    real = (s > floor) | (softness > floor)
    return jnp.where(real, s / jnp.hypot(jnp.where(real, s, 1), softness), 0)
