"""ZCA whitening."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxdecomp._api.options import check_k, make_settings
from jaxdecomp._failure import Info, make_info
from jaxdecomp._jax.control import batch_max
from jaxdecomp._jax.rules import deferred, unchanged, vanishing, with_tangent
from jaxdecomp._jax.transforms import beside, compiled, is_traced, over_batch
from jaxdecomp._kernels.diagonal import scaled
from jaxdecomp._kernels.products import adjoint, hermitian_part, inner, matmul
from jaxdecomp._kernels.scaling import reciprocal, root
from jaxdecomp._operators.dense import Dense
from jaxdecomp._operators.survey import Survey
from jaxdecomp._pca.data import Data, Summary, as_data, as_weights, bessel, summarize
from jaxdecomp._pca.fit import (
    check_rows,
    data_noise,
    null_deviations,
    pose_deviations,
    scaled_deviations,
)
from jaxdecomp._pipeline import decompose, run
from jaxdecomp._problems.base import Pairs, Settings, Target
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.singular import Singular
from jaxdecomp._rounding import MAX_FLOOR, NULL
from jaxdecomp._solvers.base import Fallback, Solver
from jaxdecomp._solvers.choose import choose
from jaxdecomp._solvers.direct import Direct
from jaxdecomp._status import Status
from jaxdecomp._subspace.matrix_function import Curve, hermitian_function, two_sided_product

# A variance errs by 2·eps·σ₁², so up to this σ₁ / σ a deviation stays within half of the floor.
_MAX_CONDITION = MAX_FLOOR / 2
_ON_COVARIANCE = Direct(max_polishes=0)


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
    eps, solver = (
        beside(data, eps, jnp.finfo(operator.dtype).dtype),
        choose(Singular, operator, target),
    )
    tall = operator.shape[0] > operator.shape[1]
    solver = Fallback(_ON_COVARIANCE, solver) if tall else solver
    arguments = data, as_weights(weights, operator), eps, make_settings(operator)
    return run(partial(_whiten, tall=tall), *arguments, solver=solver, strict=True).rows


@compiled
def _whiten(
    data: Data, weights: Array | None, eps: Array, settings: Settings, *, tall: bool, solver: Solver
) -> _Whitened:
    def member(data: Data, weights: Array | None) -> _Whitened:
        summary = summarize(data, weights, center=True)
        if not tall:
            return _by_svd(summary, eps, settings, solver)
        pairs, info = _of_covariance(*lax.stop_gradient((summary, settings)))

        def by_covariance() -> _Whitened:
            return _Whitened(_by_covariance(summary, eps, pairs), info)

        if not isinstance(solver, Fallback):
            return by_covariance()
        failed = batch_max(info.status == Status.NOT_CONVERGED)
        return lax.cond(
            failed, partial(_by_svd, summary, eps, settings, solver.second), by_covariance
        )

    return over_batch(member, data.operator.batch_shape)(data, weights)


def _of_covariance(summary: Summary, settings: Settings) -> tuple[Pairs, Info]:
    """Its pairs, which count as converged only if they are as accurate as an SVD's must be."""
    (matrix, scaling), one = scaled_deviations(summary, False), jnp.ones_like(settings.tol)
    covariance, survey = Dense(matrix.gram(one, False)), Survey(one, 0 * one, summary.status, 0)
    problem = Hermitian(
        covariance, covariance, 0 * one, survey, settings, None, Target(matrix.shape[1])
    )
    pairs = deferred(_ON_COVARIANCE.solve, problem)
    deviations, noise = (
        root(pairs.values),
        data_noise(summary.resolution[0], scaling, pairs.vectors[0]),
    )
    resolved = jnp.all(deviations > jnp.maximum(2 * noise, deviations[0] / _MAX_CONDITION))
    return pairs, make_info(
        summary.status, pairs.converged & resolved, pairs.residuals, pairs.matvecs
    )


def _by_covariance(summary: Summary, eps: Array, pairs: Pairs) -> Array:
    """For deviations Z, the rows Z (Zᴴ Z + eps)^(−1/2)."""
    (matrix, scaling), (basis,) = scaled_deviations(summary, False), pairs.vectors
    z = matrix.entries()
    core = jnp.diag(pairs.values).astype(z.dtype) + vanishing(inner(basis, matmul(_gram(z), basis)))
    curve = Curve.of(Partial(_inverse_root, root(eps) / scaling.size), core, pairs.errors)
    factor = matmul(scaled(basis, hermitian_function(curve, core)), adjoint(basis))
    return _unweighted(summary, matmul(z, factor))


def _inverse_root(softness: Array, variance: Array) -> Array:
    return 1 / jnp.hypot(jnp.sqrt(variance), softness)


@with_tangent(lambda along, _, z: 2 * hermitian_part(inner(z, unchanged(along))))
def _gram(z: Array) -> Array:
    return inner(z, z)


def _by_svd(summary: Summary, eps: Array, settings: Settings, solver: Solver) -> _Whitened:
    """For Z = U S Vᴴ they are U g(S) Vᴴ, with g(s) = s / √(s² + eps). That squares nothing."""
    target = Target(min(summary.deviations.shape))
    problem, scaling = pose_deviations(summary, False, None, settings, target, by_entries=True)
    subspace, info = decompose(problem, solver)
    (core, spill, _), floor = subspace.unscaled(), null_deviations(summary, scaling, subspace)
    curve = Curve.of(Partial(_gain, root(eps) / scaling.size, floor), core, floor / NULL)
    return _Whitened(
        _unweighted(summary, two_sided_product(curve, subspace.bases, core, spill)), info
    )


def _gain(softness: Array, floor: Array, s: Array) -> Array:
    # Rounding error arrives as zero, and has a slope only where eps is large enough.
    real = (s > floor) | (softness > floor)
    return jnp.where(real, s / jnp.hypot(jnp.where(real, s, 1), softness), 0)


def _unweighted(summary: Summary, rows: Array) -> Array:
    weight = summary.deviations.row.real * root(bessel(summary.concentration))
    return rows * reciprocal(weight).astype(rows.dtype)
