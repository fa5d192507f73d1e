"""A fitted PCA, and what it does with data."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._failure import Info, brief
from jaxdecomp._jax.pytree import pytree
from jaxdecomp._jax.transforms import compiled, over_batch
from jaxdecomp._kernels.products import adjoint, matmul
from jaxdecomp._operators.centred import Centred
from jaxdecomp._operators.convert import as_array, as_numbers
from jaxdecomp._operators.dense import Dense
from jaxdecomp._pca.data import Data, as_data, as_weights, is_array_like, shifted


@pytree
class PCAResult:
    """A fitted PCA, in scikit-learn's terms. Each field has the input's batch axes in front.

    Attributes:
        components: `(k, d)`, orthonormal rows, by falling variance.
        explained_variance: `(k,)`, divided by n − 1.
        explained_variance_ratio: `(k,)`, as shares of the total variance.
        singular_values: `(k,)`, of the centred (and standardised) data.
        mean: `(d,)`; zeros without `center`.
        scale: `(d,)`, the standard deviations with `standardize`, and otherwise ones.
        info: an `Info`.

    >>> jd.pca(jnp.array([[0.0, 1.0], [2.0, 1.0], [4.0, 1.0]]), 1)
    PCAResult(components=float32[1, 2], explained_variance_ratio=[1], converged=True)
    """

    components: Array
    explained_variance: Array
    explained_variance_ratio: Array
    singular_values: Array
    mean: Array
    scale: Array
    info: Info
    _mean_low: Array  # the rounding error of `mean`
    _encoder: Array  # (d, k), from standardised rows to scores
    _decoder: Array  # (k, d), back again
    _basis: Array  # (d, k), the components' span, which has a derivative at ties

    def transform(self, x: Any) -> Array:
        """The scores `(..., k)` of rows `(..., d)`, dense or sparse.

        A batch of models takes `(*batch, n, d)`, or `(n, d)` for the same rows in each.

        >>> x = jnp.array([[0.0, 1.0], [2.0, 1.0], [4.0, 1.0]])
        >>> jd.pca(x, 1).transform(jnp.array([5.0, 1.0])).round().tolist()
        [3.0]
        """
        data, is_vector = self._rows(x)
        scores = _transform(self, data)
        return scores[..., 0, :] if is_vector else scores

    def inverse_transform(self, scores: Any) -> Array:
        """The rows `(..., d)` that have the given scores `(..., k)`.

        >>> x = jnp.array([[0.0, 1.0], [2.0, 1.0], [4.0, 1.0]])
        >>> jd.pca(x, 1).inverse_transform(jnp.array([3.0])).round().tolist()
        [5.0, 1.0]
        """
        scores = as_array(scores) if is_array_like(scores) else as_data(scores).operator
        k = self.components.shape[-2]
        if scores.shape[-1:] != (k,):
            raise ValueError(f"expected {k} scores per row, but got shape {scores.shape}")
        if isinstance(scores, Array) and scores.ndim == 1:
            return _inverse_transform(self, Dense(scores[None]))[..., 0, :]
        return _inverse_transform(self, Dense(scores) if isinstance(scores, Array) else scores)

    def reconstruction_error(self, x: Any, *, weights: Any = None) -> Array:
        """The squared distances of rows `(..., n, d)` from the fitted subspace, summed over rows.

        Distances are in standardised units. On the training data the sum is that of the dropped
        eigenvalues of the scatter matrix. `weights` multiply the rows' terms, and 0 drops a row.

        >>> x = jnp.array([[-2.0, 0.0], [2.0, 0.0], [0.0, -1.0], [0.0, 1.0]])
        >>> round(float(jd.pca(x, 1).reconstruction_error(x)), 3)
        2.0
        """
        data, _ = self._rows(x)
        return _reconstruction_error(self, data, as_weights(weights, data.operator))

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

    def __repr__(self) -> str:
        return (
            f"PCAResult(components={brief(self.components)}, "
            f"explained_variance_ratio={brief(self.explained_variance_ratio)}, "
            f"converged={brief(self.info.converged)})"
        )


def _paired(apply: Any, model: PCAResult, rows: Any, row_batch: tuple[int, ...]) -> Array:
    """`apply(model, rows)` for each batch member of the model, of the rows, or of both."""
    model_batch = model.mean.shape[:-1]
    if not model_batch:
        return over_batch(lambda rows: apply(model, rows), row_batch)(rows)
    if not row_batch:
        return over_batch(lambda model: apply(model, rows), model_batch)(model)
    if row_batch != model_batch:
        raise ValueError(f"the models have batch shape {model_batch}, but the rows {row_batch}")
    return over_batch(apply, model_batch)(model, rows)


def _standardized(model: PCAResult, data: Data, live: Array) -> Centred:
    dtype = jnp.promote_types(model.mean.dtype, data.operator.dtype)
    # Constants that XLA could see would be added to each other first, and the low part lost.
    mean, low = lax.optimization_barrier((model.mean[None], model._mean_low[None]))
    centred = shifted(data, mean.astype(dtype), low.astype(dtype), live)
    return dataclasses.replace(centred, column=(1 / model.scale[None]).astype(dtype))


@compiled
def _transform(model: PCAResult, data: Data) -> Array:
    def member(model: PCAResult, data: Data) -> Array:
        live = jnp.ones((data.operator.shape[0], 1), bool)
        return _standardized(model, data, live).prepared().matmul(model._encoder)

    return _paired(member, model, data, data.operator.batch_shape)


@compiled
def _inverse_transform(model: PCAResult, scores: Any) -> Array:
    def member(model: PCAResult, scores: Any) -> Array:
        return scores.matmul(model._decoder) * model.scale.astype(model.mean.dtype) + model.mean

    return _paired(member, model, scores, scores.batch_shape)


@compiled
def _reconstruction_error(model: PCAResult, data: Data, weights: Array | None) -> Array:
    def square(z: Array) -> Array:
        return (z.conj() * z).real

    def member(model: PCAResult, rows: tuple[Data, Array | None]) -> Array:
        data, weights = rows
        w = jnp.ones(data.operator.shape[0], model.scale.dtype) if weights is None else weights
        centred = _standardized(model, data, w[:, None] != 0)
        scores = centred.matmul(model._basis)
        if isinstance(centred, Dense):
            errors = centred.entries() - matmul(scores, adjoint(model._basis))
            return jnp.sum(w[:, None] * square(errors))
        total = jnp.sum(centred.column_sums(w[:, None], square))
        return jnp.maximum(total - jnp.sum(w[:, None] * square(scores)), 0)

    return _paired(member, model, (data, weights), data.operator.batch_shape)
