"""From rows to scores and back."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxdecomp._backend import barrier, constant, loop, on_host, when, xp
from jaxdecomp._jax.dispatch import dispatched
from jaxdecomp._jax.double import differentiable_in_double
from jaxdecomp._jax.transforms import is_traced, over_batch
from jaxdecomp._linalg.products import adjoint, inner, matmul, real_diagonal, squared
from jaxdecomp._linalg.scaling import epsilon, root
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.centred import Centred
from jaxdecomp._operators.convert import as_array, as_numbers
from jaxdecomp._operators.dense import Dense
from jaxdecomp._pca.data import Data, as_data, as_weights, is_array_like, shifted
from jaxdecomp._pca.holes import holes_as_nan
from jaxdecomp._pca.likelihood import Gaussian, log_density, posterior
from jaxdecomp._rounding import CANCELLED
from jaxdecomp._subspace.matrix_function import Curve, hermitian_function

_COLUMNS_AT_ONCE = 32


class Variances(NamedTuple):
    """The part of a fitted PCA that makes it a Gaussian, in standardised units."""

    basis: Array
    core: Array  # the covariance in that basis. Unlike single components, it is smooth at ties.
    noise: Array

    @property
    def least(self) -> Array:
        """The variance that stands for any below it, which are rounding error."""
        info, mean = (
            xp.finfo(self.noise.dtype),
            xp.sum(real_diagonal(self.core)) / len(self.basis),
        )
        return constant(xp.maximum(info.eps**2 * mean, info.tiny))

    @property
    def resolved_noise(self) -> Array:
        """With all components, any share of the least variance may be called noise."""
        (d, k), variances = self.basis.shape, constant(real_diagonal(self.core))
        return xp.maximum(self.noise if k < d else variances[-1] / 2, self.least)

    def of_core(self, f: Callable[[Array, Array], Array]) -> Array:
        """The matrix function f(noise, core), with no variance below the noise."""
        if not self.core.size:
            return self.core
        errors = epsilon(self.core.dtype) / 4 * xp.abs(real_diagonal(self.core))
        curve = Curve.of(Partial(partial(_above_noise, f), self.resolved_noise), self.core, errors)
        return hermitian_function(curve, self.core)

    def gaussian(self) -> Gaussian:
        loadings = matmul(self.of_core(lambda noise, w: root(w - noise)), adjoint(self.basis))
        return Gaussian(loadings, xp.zeros_like(self.noise), xp.sqrt(self.resolved_noise))


def _above_noise(f: Callable[[Array, Array], Array], noise: Array, variances: Array) -> Array:
    return f(noise, xp.where(variances >= noise, variances, noise))


class Coding(NamedTuple):
    """The part of a fitted PCA that acts on data."""

    mean: Array
    mean_low: Array  # the rounding error of `mean`
    scale: Array
    encoder: Array  # (d, k), from standardised rows to scores
    decoder: Array  # (k, d), back again

    def encode(self, x: Any, variances: Variances | None) -> Array:
        """With `variances`, the rows may have holes."""
        return self._by_row(_transform, x, variances, 1)

    def filled(self, x: Any, variances: Variances) -> Array:
        if not is_array_like(x):
            raise TypeError("impute takes a dense table, with NaN for its holes")
        return self._by_row(_filled, x, variances, 1)

    def log_densities(self, x: Any, variances: Variances) -> Array:
        return self._by_row(_log_densities, x, variances, 0)

    def _by_row(self, program: Any, x: Any, variances: Variances | None, axes: int) -> Array:
        """`program` gives each row so many `axes`."""
        is_dense = variances is not None and is_array_like(x)
        x = holes_as_nan(x) if is_dense else x
        holes = is_dense and (is_traced(x) or bool(np.isnan(jax.device_get(x)).any()))
        data, is_vector = self._rows(x)
        found = program((self, variances), data, holes=holes)
        return xp.squeeze(found, -1 - axes) if is_vector else found

    def decode(self, scores: Any) -> Array:
        scores = as_array(scores) if is_array_like(scores) else as_data(scores).operator
        k = self.decoder.shape[-2]
        if scores.shape[-1:] != (k,):
            raise ValueError(f"expected {k} scores per row, but got shape {scores.shape}")
        if not isinstance(scores, Operator) and scores.ndim == 1:
            return xp.squeeze(_inverse_transform(self, Dense(scores[None])), -2)
        return _inverse_transform(self, scores if isinstance(scores, Operator) else Dense(scores))

    def error(self, x: Any, weights: Any, basis: Array) -> Array:
        """The summed squared distances of the rows from the span of an orthonormal `basis`."""
        data, projection = self._rows(x)[0], self._replace(encoder=basis)
        return _reconstruction_error(projection, data, as_weights(weights, data.operator))

    def _rows(self, x: Any) -> tuple[Data, bool]:
        is_vector = False
        if is_array_like(x):
            x = as_numbers(x)
            is_vector = x.ndim == 1
        data = as_data(x[None] if is_vector else x)
        if data.operator.shape[1] != self.mean.shape[-1]:
            raise ValueError(
                f"the model was fitted to {self.mean.shape[-1]} features, "
                f"but these rows have {data.operator.shape[1]}"
            )
        return data, is_vector


def _paired(apply: Any, model: Any, rows: Any, row_batch: tuple[int, ...]) -> Array:
    """`apply(model, rows)` for each batch member of the model, of the rows, or of both."""
    model_batch = jax.tree.leaves(model)[0].shape[:-1]  # of the mean
    if not model_batch:
        return over_batch(lambda rows: apply(model, rows), row_batch)(rows)
    if not row_batch:
        return over_batch(lambda model: apply(model, rows), model_batch)(model)
    if row_batch != model_batch:
        raise ValueError(f"the models have batch shape {model_batch}, but the rows {row_batch}")
    return over_batch(apply, model_batch)(model, rows)


def _standardized(model: Coding, data: Data, live: Array | None) -> Centred:
    dtype = xp.promote_types(model.mean.dtype, data.operator.dtype)
    # Constants that XLA could see would be added to each other first, and the low part lost.
    mean, low = barrier((model.mean[None], model.mean_low[None]))
    centred = shifted(data, mean.astype(dtype), low.astype(dtype), live)
    return dataclasses.replace(centred, column=(1 / model.scale[None]).astype(dtype))


Model = tuple[Coding, Variances]


def _expected(model: Model, data: Data) -> Array:
    """The standardised rows, with each hole at its expected value."""
    rows, gaussian = _with_holes(model[0], data), model[1].gaussian()
    return xp.where(
        xp.isnan(rows), matmul(posterior(gaussian, rows).latent.T, gaussian.loadings), rows
    )


def _by_member(member: Any, model: Model, data: Data, holes: bool) -> Array:
    """Filling a row squares the range of the deviations, so that takes double precision."""

    def in_double(*point: Any) -> Array:
        return differentiable_in_double(lambda x: member(*x), point)

    return _paired(in_double if holes else member, model, data, data.operator.batch_shape)


def _with_holes(model: Coding, data: Data) -> Array:
    holes = xp.isnan(data.operator.entries())
    # A NaN in any product would reach the gradient.
    whole = jax.tree.map(lambda x: xp.where(holes, 0, x), data)
    return xp.where(holes, xp.nan, _standardized(model, whole, None).entries())


@dispatched
def _transform(model: Model, data: Data, *, holes: bool) -> Array:
    def member(model: Model, data: Data) -> Array:
        if holes:
            return matmul(_expected(model, data), model[0].encoder)
        return _standardized(model[0], data, None).matmul(model[0].encoder)

    return _by_member(member, model, data, holes)


@dispatched
def _filled(model: Model, data: Data, *, holes: bool) -> Array:
    def member(model: Model, data: Data) -> Array:
        rows, coding = data.operator.entries(), model[0]
        return (
            xp.where(xp.isnan(rows), _expected(model, data) * coding.scale + coding.mean, rows)
            if holes
            else rows
        )

    return _by_member(member, model, data, holes)


@dispatched
def _log_densities(model: Model, data: Data, *, holes: bool) -> Array:
    def member(model: Model, data: Data) -> Array:
        (coding, variances), (d, k) = model, model[1].basis.shape
        is_complex = xp.iscomplexobj(variances.basis)
        stretch = xp.log(coding.scale) * (1 + is_complex)
        if holes:
            rows = _with_holes(coding, data)
            return posterior(variances.gaussian(), rows).log_density - xp.sum(
                xp.where(xp.isnan(rows), 0, stretch), axis=1
            )
        centred, noise = _standardized(coding, data, None), variances.resolved_noise
        scores = centred.matmul(variances.basis)
        whitened = matmul(scores, variances.of_core(lambda _, w: w**-0.5))
        distance = xp.sum(squared(whitened), axis=1)
        if k < d:
            distance += _squares_outside(centred, scores, variances.basis) / noise
        log_determinant = xp.trace(variances.of_core(lambda _, w: xp.log(w))).real + (
            d - k
        ) * xp.log(noise)
        return log_density(d, log_determinant, distance, is_complex) - xp.sum(stretch)

    return _by_member(member, model, data, holes)


def _squares_outside(centred: Centred, scores: Array, basis: Array) -> Array:
    """Each row's squared distance from the span of the basis."""
    if isinstance(centred, Dense):
        return xp.sum(squared(centred.entries() - matmul(scores, adjoint(basis))), axis=1)
    d, whole = len(basis), centred.row_squares()
    rest = xp.maximum(whole - xp.sum(squared(scores), axis=1), 0)

    def of_columns(first: Array) -> Array:
        picks = (xp.arange(d)[:, None] == first + xp.arange(_COLUMNS_AT_ONCE)).astype(basis.dtype)
        errors = centred.matmul(picks) - matmul(scores, inner(basis, picks))
        return xp.sum(squared(errors), axis=1)

    def measured() -> Array:
        part = of_columns if on_host() else jax.checkpoint(of_columns)
        steps = -(-d // _COLUMNS_AT_ONCE)
        return loop(steps, lambda i, total: total + part(i * _COLUMNS_AT_ONCE), xp.zeros_like(rest))

    return when(xp.sum(rest) < 8 * CANCELLED * epsilon(rest.dtype) * xp.sum(whole), measured, rest)


@dispatched
def _inverse_transform(model: Coding, scores: Any) -> Array:
    def member(model: Coding, scores: Any) -> Array:
        return scores.matmul(model.decoder) * model.scale.astype(model.mean.dtype) + model.mean

    return _paired(member, model, scores, scores.batch_shape)


@dispatched
def _reconstruction_error(model: Coding, data: Data, weights: Array | None) -> Array:
    def member(model: Coding, rows: tuple[Data, Array | None]) -> Array:
        data, weights = rows
        w = xp.ones(data.operator.shape[0], model.scale.dtype) if weights is None else weights
        centred = _standardized(model, data, None if weights is None else w[:, None] != 0)
        rest = _squares_outside(centred, centred.matmul(model.encoder), model.encoder)
        return xp.sum(xp.where(w != 0, w * rest, 0))

    return _paired(member, model, (data, weights), data.operator.batch_shape)
