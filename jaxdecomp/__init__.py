"""Randomized SVD, Lanczos eigensolvers and PCA in JAX, with exact derivatives.

>>> U, S, Vh = jd.svd(jnp.diag(jnp.array([1.0, 3.0, 2.0])), 2)
>>> S.tolist()
[3.0, 2.0]
"""

from jaxdecomp._api.eig import eig
from jaxdecomp._api.eigh import eigh
from jaxdecomp._api.funm import funm
from jaxdecomp._api.polar import polar
from jaxdecomp._api.svd import randomized_svd, svd
from jaxdecomp._api.trace import Estimate, logdet, trace
from jaxdecomp._failure import ConvergenceError, Info
from jaxdecomp._operators.function import hessian_operator, operator
from jaxdecomp._operators.public import Operator
from jaxdecomp._pca.fit import pca
from jaxdecomp._pca.moments import Moments, moments
from jaxdecomp._pca.result import PCAResult
from jaxdecomp._pca.whitening import whiten
from jaxdecomp._quadrature import LanczosResult, SpectralDensity, lanczos, spectral_density
from jaxdecomp._results import EighResult, EigResult, SVDResult, SVDWithin
from jaxdecomp._status import Status

__all__ = [
    "ConvergenceError",
    "EigResult",
    "EighResult",
    "Estimate",
    "Info",
    "LanczosResult",
    "Moments",
    "Operator",
    "PCAResult",
    "SVDResult",
    "SVDWithin",
    "SpectralDensity",
    "Status",
    "eig",
    "eigh",
    "funm",
    "hessian_operator",
    "lanczos",
    "logdet",
    "moments",
    "operator",
    "pca",
    "polar",
    "randomized_svd",
    "spectral_density",
    "svd",
    "trace",
    "whiten",
]
