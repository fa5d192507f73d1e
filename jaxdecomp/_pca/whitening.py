"""ZCA whitening."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdecomp._failure import Info, enforce
from jaxdecomp._numerics.scaling import reciprocal, root, rounding_floor
from jaxdecomp._operators.dense import Dense
from jaxdecomp._options import Settings, check_k, make_settings
from jaxdecomp._pca.data import Data, as_data, as_weights, bessel, summarize
from jaxdecomp._pca.fit import check_rows, data_noise, decompose
from jaxdecomp._solve import describe
from jaxdecomp._solvers.routes import Route, Task, choose_route, uses_slabs
from jaxdecomp._transforms import compiled, is_traced, over_batch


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
        eps: added to each variance. Directions whose variance is within the rounding error of
            the largest come out as zero.

    Returns:
        The whitened rows, `(..., n, d)`.

    >>> x = jax.random.normal(jax.random.key(0), (100, 2)) @ jnp.array([[3.0, 1.0], [0.0, 2.0]])
    >>> bool(jnp.allclose(jnp.cov(jd.whiten(x).T), jnp.eye(2), atol=1e-4))
    True
    """
    data = as_data(x)
    operator = data.operator
    if not isinstance(operator, Dense):
        raise TypeError("whitened rows are dense; for sparse data use pca(x, k, whiten=True)")
    check_rows(operator)
    if jnp.ndim(eps) != 0 or (not is_traced(eps) and not 0 <= float(eps) < float("inf")):  # type: ignore[arg-type]
        raise ValueError(f"eps must be a finite number, at least 0, but got {eps!r}")
    task = describe(operator, check_k(None, operator.shape), False)
    settings, route = make_settings(operator.dtype, None, None, None), choose_route(task, "auto")
    weights = as_weights(weights, operator)
    return enforce(_whiten(data, weights, eps, settings, task=task, route=route), True).rows


@compiled
def _whiten(
    data: Data,
    weights: Array | None,
    eps: ArrayLike,
    settings: Settings,
    *,
    task: Task,
    route: Route,
) -> _Whitened:
    def member(data: Data, weights: Array | None) -> _Whitened:
        # For deviations Z = U S Vᴴ, Z (Zᴴ Z + eps)^(−1/2) is U g(S) Vᴴ with g(s) = s / √(s² + eps).
        # That never squares the condition number, as a route through C would.
        summary = summarize(data, weights, center=True, in_slabs=uses_slabs(task))
        found, scaling = decompose(summary, False, None, settings, task, route)
        softness = root(jnp.asarray(eps, found.S.dtype)) / scaling.size
        floor = 2 * rounding_floor(lax.stop_gradient(found.S[0]))
        floor += data_noise(summary.resolution[0], scaling, found._right)

        def gain(s: Array) -> Array:
            # Rounding error counts as zero, and has a slope only where eps is large enough.
            real = (s > floor) | (softness > floor)
            s = jnp.where(s > floor, s, s - lax.stop_gradient(s))
            return jnp.where(real, s / jnp.hypot(jnp.where(real, s, 1), softness), 0)

        row = summary.deviations.row.real * root(bessel(summary.concentration))
        whitened = found.reconstruct(gain)
        return _Whitened(whitened * reciprocal(row).astype(whitened.dtype), found.info)

    return over_batch(member, data.operator.batch_shape)(data, weights)
