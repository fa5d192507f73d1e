"""The Lanczos recurrence itself, its tangent, and Gauss quadrature on it."""

from jaxdecomp._quadrature.calls import LanczosResult, SpectralDensity, lanczos, spectral_density

__all__ = ["LanczosResult", "SpectralDensity", "lanczos", "spectral_density"]
