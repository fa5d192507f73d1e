"""From rows to scores and back."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.transforms import compiled, over_batch
from jaxdecomp._kernels.products import adjoint, matmul, squared
from jaxdecomp._operators.centred import Centred
from jaxdecomp._operators.convert import as_array, as_numbers
from jaxdecomp._operators.dense import Dense
from jaxdecomp._pca.data import Data, as_data, as_weights, is_array_like, shifted


class Coding(NamedTuple):
    """The part of a fitted PCA that acts on data."""

    mean: Array
    mean_low: Array  # the rounding error of `mean`
    scale: Array
    encoder: Array  # (d, k), from standardised rows to scores
    decoder: Array  # (k, d), back again

    def encode(self, x: Any) -> Array:
        data, is_vector = self._rows(x)
        scores = _transform(self, data)
        return jnp.squeeze(scores, -2) if is_vector else scores

    def decode(self, scores: Any) -> Array:
        scores = as_array(scores) if is_array_like(scores) else as_data(scores).operator
        k = self.decoder.shape[-2]
        if scores.shape[-1:] != (k,):
            raise ValueError(f"expected {k} scores per row, but got shape {scores.shape}")
        if isinstance(scores, Array) and scores.ndim == 1:
            return jnp.squeeze(_inverse_transform(self, Dense(scores[None])), -2)
        return _inverse_transform(self, Dense(scores) if isinstance(scores, Array) else scores)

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


def _paired(apply: Any, model: Coding, rows: Any, row_batch: tuple[int, ...]) -> Array:
    """`apply(model, rows)` for each batch member of the model, of the rows, or of both."""
    model_batch = model.mean.shape[:-1]
    if not model_batch:
        return over_batch(lambda rows: apply(model, rows), row_batch)(rows)
    if not row_batch:
        return over_batch(lambda model: apply(model, rows), model_batch)(model)
    if row_batch != model_batch:
        raise ValueError(f"the models have batch shape {model_batch}, but the rows {row_batch}")
    return over_batch(apply, model_batch)(model, rows)


def _standardized(model: Coding, data: Data, live: Array | None) -> Centred:
    dtype = jnp.promote_types(model.mean.dtype, data.operator.dtype)
    # Constants that XLA could see would be added to each other first, and the low part lost.
    mean, low = lax.optimization_barrier((model.mean[None], model.mean_low[None]))
    centred = shifted(data, mean.astype(dtype), low.astype(dtype), live)
    return dataclasses.replace(centred, column=(1 / model.scale[None]).astype(dtype))


@compiled
def _transform(model: Coding, data: Data) -> Array:
    def member(model: Coding, data: Data) -> Array:
        return _standardized(model, data, None).prepared().matmul(model.encoder)

    return _paired(member, model, data, data.operator.batch_shape)


@compiled
def _inverse_transform(model: Coding, scores: Any) -> Array:
    def member(model: Coding, scores: Any) -> Array:
        return scores.matmul(model.decoder) * model.scale.astype(model.mean.dtype) + model.mean

    return _paired(member, model, scores, scores.batch_shape)


@compiled
def _reconstruction_error(model: Coding, data: Data, weights: Array | None) -> Array:
    def member(model: Coding, rows: tuple[Data, Array | None]) -> Array:
        data, weights = rows
        w = jnp.ones(data.operator.shape[0], model.scale.dtype) if weights is None else weights
        centred = _standardized(model, data, None if weights is None else w[:, None] != 0)
        scores = centred.matmul(model.encoder)
        if isinstance(centred, Dense):
            errors = centred.entries() - matmul(scores, adjoint(model.encoder))
            return jnp.sum(w[:, None] * squared(errors))
        total = jnp.sum(centred.column_sums(w[:, None], squared))
        return jnp.maximum(total - jnp.sum(w[:, None] * squared(scores)), 0)

    return _paired(member, model, (data, weights), data.operator.batch_shape)
