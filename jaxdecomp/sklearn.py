"""A scikit-learn estimator around `jaxdecomp.pca`. It needs the `sklearn` extra."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, Literal, Self

import jax
import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import assert_all_finite, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

import jaxdecomp as jd
from jaxdecomp._api.options import check_choice, check_count
from jaxdecomp._jax.platform import platform
from jaxdecomp._operators.convert import refuse_hidden_holes, working_dtype
from jaxdecomp._pca.evidence import most_probable_rank
from jaxdecomp._pca.holes import holes_as_nan, marked_holes, refuse_holes
from jaxdecomp._pca.names import Names, names_of, with_columns
from jaxdecomp._pca.result import first_components

_INPUT: dict[str, Any] = {"accept_sparse": ["csr", "csc"], "dtype": [np.float64, np.float32]}
_SOLVERS = "auto", "full", "covariance_eigh", "arpack", "randomized"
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

    It takes all arguments of scikit-learn's `PCA`. Every solver here runs to a tolerance, so
    `svd_solver`, `iterated_power`, `n_oversamples`, `power_iteration_normalizer` and `copy` change
    nothing, and a `tol` of 0 means the default. `n_components` is `pca`'s `k`, or `"mle"` for
    Minka's choice. `standardize`, `missing` and `method` are those of `pca`.

    Attributes:
        components_, explained_variance_, explained_variance_ratio_, singular_values_, mean_,
            scale_: as in `PCAResult`.
        noise_variance_: the mean of the other min(n_samples, n_features) − n_components variances.
        n_components_, n_samples_, n_samples_seen_, n_features_in_, feature_names_in_: as in
            scikit-learn.

    >>> from jaxdecomp.sklearn import PCA
    >>> PCA(2).fit_transform(np.random.default_rng(0).normal(size=(20, 5))).shape
    (20, 2)
    """

    components_: np.ndarray
    explained_variance_: np.ndarray
    mean_: np.ndarray
    scale_: np.ndarray
    noise_variance_: np.floating
    _columns: Names = None

    def __init__(
        self,
        n_components: int | float | str | None = None,
        *,
        copy: bool = True,
        whiten: bool = False,
        svd_solver: str = "auto",
        tol: float | None = 0.0,
        iterated_power: int | str = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Any = None,
        standardize: bool = False,
        missing: Literal["error", "fit"] = "error",
        method: str = "auto",
    ) -> None:
        self.n_components = n_components
        self.copy = copy
        self.whiten = whiten
        self.svd_solver = svd_solver
        self.tol = tol
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state
        self.standardize = standardize
        self.missing = missing
        self.method = method

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(PCA().get_params() | state)  # format 1 has fewer parameters
        if "_model" in state and "noise_variance_" not in state:
            self._set_noise(self.n_samples_seen_, self._model.noise_variance)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to `X` alone, forgetting all earlier data."""
        check_choice("svd_solver", self.svd_solver, _SOLVERS)
        X = self._validated(X, ensure_min_samples=2)
        with _precision_of(X):
            # ARPACK cannot find all components, and so scikit-learn leaves out the last.
            self._solve(X, X.shape[0], min(X.shape) - (self.svd_solver == "arpack"), X.dtype)
            # Keeping the moments lets `partial_fit` go on, where they are no larger than the data.
            keeps = X.shape[1] ** 2 <= X.size and self.missing == "error"
            self._moments: Any = jax.device_get(jd.moments(X)) if keeps else None
        return self

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Add the rows of `X`. The result is that of `fit` on all rows so far, in O(d²) memory."""
        first = not hasattr(self, "_moments")
        if self.missing != "error":
            raise ValueError('partial_fit needs whole rows, so it cannot go with missing="fit"')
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
            self._solve(moments, seen, min(seen, X.shape[1]), X.dtype)
        self._moments = jax.device_get(moments)
        return self

    def _validated(self, X: Any, reset: bool = True, holes: bool = False, **options: Any) -> Any:
        if reset:
            self._columns = names_of(X)
        elif not hasattr(self, "feature_names_in_"):  # scikit-learn checks only names that are text
            X = with_columns(X, self._columns)
        if _may_hide_holes(X):
            table = holes_as_nan(X)
            X = type(X)(table, X.index, X.columns) if hasattr(X, "iloc") else table
        X = validate_data(self, X, reset=reset, ensure_all_finite="allow-nan", **options, **_INPUT)
        if scipy.sparse.issparse(X):
            assert_all_finite(X)
        elif not holes and self.missing != "fit":
            refuse_holes(X, None, self._columns)
        return X

    def _solve(self, data: Any, samples: int, most: int, dtype: np.dtype) -> None:
        """`most` is what `n_components=None` stands for."""
        seed, k = 0 if self.random_state is None else self.random_state, self.n_components
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31)
        if isinstance(k, str):
            check_choice("n_components", k, ("mle",))
            if samples < self.n_features_in_:
                raise ValueError("n_components='mle' is only supported if n_samples >= n_features")
        elif isinstance(k, numbers.Integral):
            check_count(
                "n_components",
                k,
                0,
                min(samples, self.n_features_in_) if not isinstance(data, jd.Moments) else None,
            )
        model = jd.pca(
            data,
            None if isinstance(k, str) else max(most, 1) if k is None else k or 1,
            standardize=self.standardize,
            whiten=True,  # which marks the variances that are rounding error
            missing=self.missing,
            method=self.method,
            tol=self.tol or None,
            key=jax.device_put(np.array([0, int(seed) % 2**32], np.uint32)),
        )
        if isinstance(k, str):
            variances = np.where(np.any(model._encoder, axis=0), model.explained_variance, 0)
            k = most_probable_rank(variances, samples)
        self._model = jax.device_get(
            first_components(model, int(k)) if isinstance(k, numbers.Integral) else model
        )
        for name in _FITTED:
            setattr(self, f"{name}_", np.array(getattr(self._model, name), dtype))
        self.n_components_ = self._n_features_out = len(self.components_)
        self._set_noise(samples, self._model.noise_variance)

    def _set_noise(self, samples: int, over_features: np.ndarray) -> None:
        """scikit-learn shares what is left among no more directions than there are samples."""
        (k, d), self.n_samples_, self.n_samples_seen_ = self.components_.shape, samples, samples
        directions = (d if self.missing == "fit" else min(samples, d)) - k
        self.noise_variance_ = self.mean_.dtype.type(
            over_features * (d - k) / directions if directions > 0 else 0
        )

    def _fitted(self) -> jd.PCAResult:
        """From the public attributes, which a user may have changed since the fit."""
        model, components = self._model, np.asarray(self.components_)
        encoder, decoder, variances = (
            components.T,
            components,
            self.explained_variance_[: len(components)],
        )
        if self.whiten:
            null = np.isin(variances, model.explained_variance[~model._encoder.any(axis=0)])
            deviations = np.sqrt(np.where(null, 0, variances))
            encoder = encoder / np.where(deviations > 0, deviations, np.inf)
            decoder = decoder * deviations[:, None]
        fields = {
            "components": components,
            "explained_variance": variances,
            "_basis": components.T,
            "_core": np.diag(variances),
            "noise_variance": self.noise_variance_,
            "mean": self.mean_,
            "scale": self.scale_,
            "_mean_low": np.where(self.mean_ == model.mean, model._mean_low, 0),
            "_encoder": encoder,
            "_decoder": decoder,
        }
        dtype = working_dtype(self.mean_.dtype)
        arrays: Any = {name: np.asarray(x, dtype) for name, x in fields.items()}
        return dataclasses.replace(model, **arrays, feature_names=None)

    def _as_result(self) -> jd.PCAResult:
        """For the plots."""
        check_is_fitted(self)
        return dataclasses.replace(self._fitted(), feature_names=self._columns)

    def _apply(self, method: Callable[[jd.PCAResult, Any], jax.Array], X: Any) -> np.ndarray:
        with _precision_of(X, self.mean_):
            return np.array(method(self._fitted(), X), np.result_type(X.dtype, self.mean_))

    def transform(self, X: Any) -> np.ndarray:
        """The scores of `X`, `(n_samples, n_components)`."""
        check_is_fitted(self)
        return self._apply(jd.PCAResult.transform, self._validated(X, reset=False))

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The rows that have the scores `X`, `(n_samples, n_features)`."""
        check_is_fitted(self)
        refuse_hidden_holes(X)
        return self._apply(
            jd.PCAResult.inverse_transform, check_array(X, ensure_min_features=0, **_INPUT)
        )

    def impute(self, X: Any) -> Any:
        """`X`, with each hole at its expected value given the rest of its row.

        It is an array, or the container that `set_output` asks for.
        """
        check_is_fitted(self)
        filled = self._apply(jd.PCAResult.impute, self._validated(X, reset=False, holes=True))
        names = getattr(self, "feature_names_in_", [f"x{i}" for i in range(filled.shape[1])])
        wrapper = FunctionTransformer(lambda _: filled, feature_names_out=lambda *_: names)
        container = getattr(self, "_sklearn_output_config", {}).get("transform")
        return (wrapper.set_output(transform=container) if container else wrapper).fit_transform(X)

    def score_samples(self, X: Any) -> np.ndarray:
        """The log-likelihood of each row of `X` under probabilistic PCA, `(n_samples,)`."""
        check_is_fitted(self)
        return self._apply(jd.PCAResult.score_samples, self._validated(X, reset=False))

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `score_samples`."""
        return float(np.mean(self.score_samples(X)))

    def get_covariance(self) -> np.ndarray:
        """The model's covariance of the features, in their own units."""
        return self._power(1)

    def get_precision(self) -> np.ndarray:
        """The inverse of `get_covariance()`. A variance of zero counts as rounding error."""
        return self._power(-1)

    def _power(self, exponent: int) -> np.ndarray:
        check_is_fitted(self)
        with _precision_of(self.mean_):
            least = float(self._fitted()._variances.least)
        (k, d), axes, scale = (
            self.components_.shape,
            self.components_.astype(float),
            self.scale_**exponent,
        )
        noise = max(float(self.noise_variance_), least)
        along, noise = (
            np.maximum(self.explained_variance_[:k].astype(float), noise) ** exponent,
            noise**exponent,
        )
        noise = noise * (k < d)
        matrix = axes.T * (along - noise) @ axes + noise * np.eye(d)
        return (matrix * scale * scale[:, None]).astype(self.mean_.dtype)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self.missing != "fit"
        tags.input_tags.allow_nan = self.missing == "fit"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _precision_of(*arrays: Any) -> Any:
    return jax.enable_x64(platform() != "tpu" and any(x.dtype == np.float64 for x in arrays))


def _may_hide_holes(X: Any) -> bool:
    """Whether a table has cells that scikit-learn would take for numbers, or would not name."""
    if hasattr(X, "iloc"):
        return X.ndim == 2 and any(dtype.kind not in "biufc" for dtype in X.dtypes)
    if type(X) is np.ndarray:
        return X.dtype.kind == "m" or (X.dtype == object and bool(marked_holes(X).any()))
    return isinstance(X, list | tuple | np.ma.MaskedArray)
