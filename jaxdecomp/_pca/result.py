"""A fitted PCA."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxdecomp._failure import Info, brief
from jaxdecomp._jax.dispatch import dispatched
from jaxdecomp._jax.pytree import pytree, static
from jaxdecomp._pca.coding import Coding, Variances
from jaxdecomp._pca.data import is_array_like
from jaxdecomp._pca.names import Names, with_columns

_PRINTED = 10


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
        noise_variance: the mean variance of the d − k directions that are left, or 0 for k = d.
        info: an `Info`.
        feature_names: the column names of the fitted data frame, or `None`. The methods find a
            frame's columns by these names.

    >>> jd.pca(jnp.array([[-2.0, 0.0], [2.0, 0.0], [0.0, -1.0], [0.0, 1.0]]), 1)
    PCAResult: 1 of 2 components
               variance    share  so far
            1     2.667    80.0%   80.0%
        noise    0.6667
    """

    components: Array
    explained_variance: Array
    explained_variance_ratio: Array
    singular_values: Array
    mean: Array
    scale: Array
    noise_variance: Array
    info: Info
    _mean_low: Array  # the rounding error of `mean`
    _encoder: Array  # (d, k), from standardised rows to scores
    _decoder: Array  # (k, d), back again
    _basis: Array  # (d, k), the components' span, which has a derivative at ties
    _core: Array  # (k, k), the covariance in that basis
    feature_names: Names = static(default=None)
    _fills: bool = static(default=False)  # whether `transform` takes rows with holes

    @property
    def _coding(self) -> Coding:
        return Coding(self.mean, self._mean_low, self.scale, self._encoder, self._decoder)

    @property
    def _variances(self) -> Variances:
        return Variances(self._basis, self._core, self.noise_variance)

    def transform(self, x: Any) -> Array:
        """The scores `(..., k)` of rows `(..., d)`, dense or sparse.

        A batch of models takes `(*batch, n, d)`, or `(n, d)` for the same rows in each. After
        `missing="fit"`, a row with holes gets its expected scores.

        >>> x = jnp.array([[0.0, 1.0], [2.0, 1.0], [4.0, 1.0]])
        >>> jd.pca(x, 1).transform(jnp.array([5.0, 1.0])).round().tolist()
        [3.0]
        """
        x = with_columns(x, self.feature_names)
        return self._coding.encode(x, self._variances if self._fills else None)

    def impute(self, x: Any) -> Array:
        """Dense rows `(..., d)`, with each hole at its expected value given the rest of its row.

        >>> x = jnp.array([[0.0, 0.0], [1.0, 2.0], [2.0, 4.0], [3.0, jnp.nan]])
        >>> jd.pca(x, 1, missing="fit").impute(x)[3].round(2).tolist()
        [3.0, 6.0]
        """
        return self._coding.filled(with_columns(x, self.feature_names), self._variances)

    def score_samples(self, x: Any) -> Array:
        """The log-density `(...)` of each row `(..., d)`, or of the cells that it has.

        The model is a Gaussian with the components' variances along them, and `noise_variance` in
        every other direction. A low score marks an anomaly, and held-out scores choose k.

        >>> x = jax.random.normal(jax.random.key(0), (5000, 3))
        >>> round(float(jd.pca(x, 1).score_samples(jnp.zeros(3))), 1)
        -2.8
        """
        return self._coding.log_densities(with_columns(x, self.feature_names), self._variances)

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
        x = with_columns(x, self.feature_names)
        return self._coding.error(
            self.impute(x) if self._fills and is_array_like(x) else x, weights, self._basis
        )

    def __repr__(self) -> str:
        variances = self.explained_variance
        if not isinstance(variances, Array | np.ndarray) or brief(variances)[0] != "[":
            components, converged = brief(self.components), brief(self.info.converged)
            return f"PCAResult(components={components}, converged={converged})"
        variances, shares, noise, converged = jax.device_get(
            (variances, self.explained_variance_ratio, self.noise_variance, self.info.converged)
        )
        k, d = self.components.shape
        rows = [
            f"{i + 1:9}{variances[i]:10.4g}{shares[i]:9.1%}{total:8.1%}"
            for i, total in enumerate(np.cumsum(shares))
        ]
        rows = rows if k <= _PRINTED else [*rows[: _PRINTED - 2], f"{'…':>9}", rows[-1]]
        title = f"PCAResult: {k} of {d} components" + ("" if converged else ", not converged")
        heads, last = f"{'variance':>19}{'share':>9}{'so far':>8}", f"{'noise':>9}{noise:10.4g}"
        return "\n".join([title, heads, *rows, *[last] * (k < d)])

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "noise_variance" not in state:  # format 1 lacks it, and the core
            k, d = state["components"].shape[-2:]
            kept, share = (state[f"explained_variance{x}"].sum(axis=-1) for x in ("", "_ratio"))
            rest = kept * (1 - share).clip(0) / (share + (share == 0))
            core = (
                state["explained_variance"][..., None]
                * np.eye(k, dtype=state["_basis"].dtype)[(None,) * kept.ndim]
            )
            state = state | {"noise_variance": rest * (k < d) / max(d - k, 1), "_core": core}
        vars(self).update(state)


def first_components(model: PCAResult, k: int) -> PCAResult:
    return model if k == model.components.shape[-2] else _first_components(model, k=k)


@dispatched
def _first_components(model: PCAResult, *, k: int) -> PCAResult:
    columns = (
        "explained_variance",
        "explained_variance_ratio",
        "singular_values",
        "_encoder",
        "_basis",
    )
    found, d = model.components.shape[-2:]
    rest = model.noise_variance * (d - found) + model.explained_variance[..., k:].sum(axis=-1)
    return dataclasses.replace(
        model,
        **{name: getattr(model, name)[..., :k] for name in columns},
        **{name: getattr(model, name)[..., :k, :] for name in ("components", "_decoder")},
        _core=model._core[..., :k, :k],
        noise_variance=rest / (d - k),
        info=dataclasses.replace(model.info, residuals=model.info.residuals[..., :k]),
    )
