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
from jaxdecomp._kernels.products import adjoint, hermitian_part, inner, matmul, real_diagonal
from jaxdecomp._kernels.scaling import power_of_two, reciprocal, root
from jaxdecomp._operators.dense import Dense
from jaxdecomp._operators.survey import Survey
from jaxdecomp._pca.data import Data, Summary, as_data, as_weights, bessel, summarize
from jaxdecomp._pca.fit import (
    check_rows,
    data_noise,
    decompose_deviations,
    null_deviations,
    scaled_deviations,
)
from jaxdecomp._pipeline import run
from jaxdecomp._problems.base import Settings, Target
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.singular import Singular
from jaxdecomp._rounding import MAX_FLOOR, NULL
from jaxdecomp._solvers.base import Fallback, Solver
from jaxdecomp._solvers.choose import choose
from jaxdecomp._solvers.direct import Direct
from jaxdecomp._status import Status
from jaxdecomp._subspace.matrix_function import Curve, hermitian_function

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
    check_rows(operator)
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


class _Axes(NamedTuple):
    """The decomposition of the scaled deviations Z, on its shorter side."""

    basis: Array
    deviations: Array
    floor: Array  # deviations below this are rounding error


@compiled
def _whiten(
    data: Data, weights: Array | None, eps: Array, settings: Settings, *, tall: bool, solver: Solver
) -> _Whitened:
    def member(data: Data, weights: Array | None) -> _Whitened:
        summary = summarize(data, weights, center=True)
        fixed = lax.stop_gradient((summary, eps, settings))
        if tall:
            fallback = solver.second if isinstance(solver, Fallback) else None
            rows, axes, info = _by_covariance(*fixed, fallback)
        else:
            rows, axes, info = _by_svd(*fixed, solver)
        return _Whitened(rows + vanishing(_formula(summary, eps, axes)), info)

    return over_batch(member, data.operator.batch_shape)(data, weights)


def _by_covariance(
    summary: Summary, eps: Array, settings: Settings, fallback: Solver | None
) -> tuple[Array, _Axes, Info]:
    matrix, scaling = scaled_deviations(summary, False)
    covariance = Dense(matrix.gram(jnp.ones_like(eps), False))
    survey = Survey(jnp.ones_like(eps), jnp.zeros_like(eps), summary.status, 0)
    target = Target(matrix.shape[1])
    problem = Hermitian(covariance, covariance, 0 * eps, survey, settings, None, target)
    pairs = deferred(_ON_COVARIANCE.solve, problem)
    (basis,), deviations = pairs.vectors, root(pairs.values)
    axes = _Axes(basis, deviations, data_noise(summary.resolution[0], scaling, basis))
    resolved = deviations > jnp.maximum(axes.floor, deviations[0] / _MAX_CONDITION)
    info = make_info(summary.status, pairs.converged & jnp.all(resolved), deviations, pairs.matvecs)

    def accept() -> tuple[Array, _Axes, Info]:
        return _formula(summary, eps, axes), axes, info

    if fallback is None:
        return accept()
    failed = batch_max(info.status == Status.NOT_CONVERGED)
    return lax.cond(failed, partial(_by_svd, summary, eps, settings, fallback), accept)


def _by_svd(
    summary: Summary, eps: Array, settings: Settings, solver: Solver
) -> tuple[Array, _Axes, Info]:
    """For Z = U S Vᴴ, the rows are U S h(S²) Vᴴ. That never squares the condition number."""
    target = Target(min(summary.deviations.shape))
    subspace, info, scaling = decompose_deviations(summary, False, None, settings, target, solver)
    (right, left), floor = subspace.bases, null_deviations(summary, scaling, subspace)
    deviations = real_diagonal(subspace.unscaled()[0])
    gain = deviations * reciprocal(
        jnp.hypot(deviations, root(eps) / scaling.size), deviations > floor
    )
    rows = _unweighted(summary, matmul(left * gain.astype(left.dtype), adjoint(right)))
    return rows, _Axes(right if len(right) < len(left) else left, deviations, floor), info


def _formula(summary: Summary, eps: Array, axes: _Axes) -> Array:
    """Z h(Zᴴ Z) with h(λ) = (λ + eps)^(−1/2), or for a wide Z, h(Z Zᴴ) Z.

    Given accurate axes, its derivatives lose digits to Z's condition number and not to its square.
    """
    (matrix, scaling), (basis, deviations, floor) = scaled_deviations(summary, False), axes
    tall, softness = matrix.shape[0] > matrix.shape[1], eps / scaling.size / scaling.size
    z = matrix.entries() if tall else adjoint(matrix.entries())
    core = jnp.diag(deviations**2).astype(z.dtype)
    core += vanishing(inner(basis, matmul(_gram(z), basis)))
    # In units of the least deviation, the slopes of h stay in range.
    least = power_of_two(jnp.sqrt(jnp.maximum(deviations[-1], floor[-1]) ** 2 + softness))
    curve = Curve.of(Partial(_gain, softness, floor**2, least), core, floor**2 / NULL)
    middle = hermitian_function(curve, core) / least.astype(z.dtype)
    whitened = matmul(z, matmul(scaled(basis, middle), adjoint(basis)))
    return _unweighted(summary, whitened if tall else adjoint(whitened))


def _gain(softness: Array, floor: Array, unit: Array, variance: Array) -> Array:
    # Rounding error arrives as zero, and has a gain only where eps is large enough.
    real = (variance > floor) | (softness > floor)
    return jnp.where(real, lax.rsqrt(jnp.where(real, variance + softness, 1) / unit / unit), 0)


@with_tangent(lambda along, _, z: 2 * hermitian_part(inner(z, unchanged(along))))
def _gram(z: Array) -> Array:
    return inner(z, z)


def _unweighted(summary: Summary, rows: Array) -> Array:
    weight = summary.deviations.row.real * root(bessel(summary.concentration))
    return rows * reciprocal(weight).astype(rows.dtype)
