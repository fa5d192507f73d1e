"""A fitted PCA."""

import dataclasses
from typing import Any

from jax import Array

from jaxdecomp._failure import Info, brief
from jaxdecomp._jax.pytree import pytree, static
from jaxdecomp._jax.transforms import compiled
from jaxdecomp._pca.coding import Coding
from jaxdecomp._pca.names import Names, with_columns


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
        feature_names: the column names of the fitted data frame, or `None`. The methods find a
            frame's columns by these names.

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
    feature_names: Names = static(default=None)

    @property
    def _coding(self) -> Coding:
        return Coding(self.mean, self._mean_low, self.scale, self._encoder, self._decoder)

    def transform(self, x: Any) -> Array:
        """The scores `(..., k)` of rows `(..., d)`, dense or sparse.

        A batch of models takes `(*batch, n, d)`, or `(n, d)` for the same rows in each.

        >>> x = jnp.array([[0.0, 1.0], [2.0, 1.0], [4.0, 1.0]])
        >>> jd.pca(x, 1).transform(jnp.array([5.0, 1.0])).round().tolist()
        [3.0]
        """
        return self._coding.encode(with_columns(x, self.feature_names))

    def inverse_transform(self, scores: Any) -> Array:
        """The rows `(..., d)` that have the given scores `(..., k)`.

        >>> x = jnp.array([[0.0, 1.0], [2.0, 1.0], [4.0, 1.0]])
        >>> jd.pca(x, 1).inverse_transform(jnp.array([3.0])).round().tolist()
        [5.0, 1.0]
        """
        return self._coding.decode(scores)

    def reconstruction_error(self, x: Any, *, weights: Any = None) -> Array:
        """The squared distances of rows `(..., n, d)` from the fitted subspace, summed over rows.

        Distances are in standardised units. On the training data the sum is that of the dropped
        eigenvalues of the scatter matrix. `weights` multiply the rows' terms, and 0 drops a row.

        >>> x = jnp.array([[-2.0, 0.0], [2.0, 0.0], [0.0, -1.0], [0.0, 1.0]])
        >>> round(float(jd.pca(x, 1).reconstruction_error(x)), 3)
        2.0
        """
        return self._coding.error(with_columns(x, self.feature_names), weights, self._basis)

    def __repr__(self) -> str:
        return (
            f"PCAResult(components={brief(self.components)}, "
            f"explained_variance_ratio={brief(self.explained_variance_ratio)}, "
            f"converged={brief(self.info.converged)})"
        )


@compiled
def first_components(model: PCAResult, *, k: int) -> PCAResult:
    columns = (
        "explained_variance",
        "explained_variance_ratio",
        "singular_values",
        "_encoder",
        "_basis",
    )
    return dataclasses.replace(
        model,
        **{name: getattr(model, name)[..., :k] for name in columns},
        **{name: getattr(model, name)[..., :k, :] for name in ("components", "_decoder")},
        info=dataclasses.replace(model.info, residuals=model.info.residuals[..., :k]),
    )
