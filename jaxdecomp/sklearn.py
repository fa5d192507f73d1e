"""A scikit-learn estimator around `jaxdecomp.pca`. It needs the `sklearn` extra."""

import numbers
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

import jaxdecomp as jd
from jaxdecomp._jax.platform import platform
from jaxdecomp._operators.convert import refuse_hidden_holes
from jaxdecomp._pca.coding import Coding
from jaxdecomp._pca.names import Names, names_of, with_columns

_INPUT: dict[str, Any] = {"accept_sparse": ["csr", "csc"], "dtype": [np.float64, np.float32]}
_FITTED = (
    "components",
    "explained_variance",
    "explained_variance_ratio",
    "singular_values",
    "mean",
    "scale",
)


class PCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """PCA of `(n_samples, n_features)` data, dense or sparse, with NumPy results.

    As in scikit-learn, float32 data is computed in float32 and all else in float64, whatever
    JAX's x64 setting is. A TPU computes all in float32.
    `n_components` is `pca`'s `k`, and the other parameters are its own.

    Attributes:
        components_, explained_variance_, explained_variance_ratio_, singular_values_, mean_,
            scale_: as in `PCAResult`.
        n_components_, n_samples_seen_, n_features_in_, feature_names_in_: as in scikit-learn.

    >>> from jaxdecomp.sklearn import PCA
    >>> PCA(2).fit_transform(np.random.default_rng(0).normal(size=(20, 5))).shape
    (20, 2)
    """

    components_: np.ndarray
    explained_variance_: np.ndarray
    mean_: np.ndarray
    scale_: np.ndarray
    _columns: Names = None

    def __init__(
        self,
        n_components: int | float | None = None,
        *,
        standardize: bool = False,
        whiten: bool = False,
        method: str = "auto",
        tol: float | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.standardize = standardize
        self.whiten = whiten
        self.method = method
        self.tol = tol
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to `X` alone, forgetting all earlier data."""
        X = self._validated(X, ensure_min_samples=2)
        with _precision_of(X):
            self._solve(X, self.n_components, X.dtype)
            # Keeping the moments lets `partial_fit` go on, where they are no larger than the data.
            self._moments: Any = (
                jax.device_get(jd.moments(X)) if X.shape[1] ** 2 <= X.size else None
            )
        self.n_samples_seen_ = X.shape[0]
        return self

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Add the rows of `X`. The result is that of `fit` on all rows so far, in O(d²) memory."""
        first = not hasattr(self, "_moments")
        if not first and self._moments is None:
            raise ValueError(
                "fit keeps no covariance when that would be larger than the data, so partial_fit "
                "cannot go on from it; use partial_fit for every batch"
            )
        X = self._validated(X, reset=first)
        X = X if first else X.astype(self.mean_.dtype, copy=False)
        with _precision_of(X):
            moments = jd.moments(X) if first else self._moments.merge(jd.moments(X))
            seen = X.shape[0] + (0 if first else self.n_samples_seen_)
            k = min(seen, X.shape[1]) if self.n_components is None else self.n_components
            self._solve(moments, k, X.dtype)
        self._moments, self.n_samples_seen_ = jax.device_get(moments), seen
        return self

    def _validated(self, X: Any, reset: bool = True, **options: Any) -> Any:
        if reset:
            self._columns = names_of(X)
        elif not hasattr(self, "feature_names_in_"):  # scikit-learn checks only names that are text
            X = with_columns(X, self._columns)
        refuse_hidden_holes(X)
        return validate_data(self, X, reset=reset, **options, **_INPUT)

    def _solve(self, data: Any, k: int | float | None, dtype: np.dtype) -> None:
        seed = 0 if self.random_state is None else self.random_state
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31)
        model = jd.pca(
            data,
            k,
            standardize=self.standardize,
            whiten=True,  # which marks the variances that are rounding error
            method=self.method,
            tol=self.tol,
            key=jax.random.key(int(seed)),
        )
        self._model = jax.device_get(model)
        for name in _FITTED:
            setattr(self, f"{name}_", np.array(getattr(model, name), dtype))
        self.n_components_ = self._n_features_out = len(model.components)

    def _coding(self) -> Coding:
        """From the public attributes, which a user may have changed since the fit."""
        model, decoder = self._model, np.asarray(self.components_)
        encoder = decoder.T
        if self.whiten:
            variances = self.explained_variance_[: len(decoder)]
            null = np.isin(variances, model.explained_variance[~model._encoder.any(axis=0)])
            deviations = np.sqrt(np.where(null, 0, variances))
            encoder = encoder / np.where(deviations > 0, deviations, np.inf)
            decoder = decoder * deviations[:, None]
        low = np.where(self.mean_ == model.mean, model._mean_low, 0)
        return Coding(*map(jnp.asarray, (self.mean_, low, self.scale_, encoder, decoder)))

    def transform(self, X: Any) -> np.ndarray:
        """The scores of `X`, `(n_samples, n_components)`."""
        check_is_fitted(self)
        X = self._validated(X, reset=False)
        with _precision_of(X, self.mean_):
            return np.array(self._coding().encode(X), np.result_type(X.dtype, self.mean_))

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The rows that have the scores `X`, `(n_samples, n_features)`."""
        check_is_fitted(self)
        refuse_hidden_holes(X)
        X = check_array(X, **_INPUT)
        with _precision_of(X, self.mean_):
            return np.array(self._coding().decode(X), np.result_type(X.dtype, self.mean_))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _precision_of(*arrays: Any) -> Any:
    return jax.enable_x64(platform() != "tpu" and any(x.dtype == np.float64 for x in arrays))
