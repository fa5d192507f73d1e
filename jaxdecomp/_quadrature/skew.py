"""What a skew part S of the input could do to a function of its Hermitian part H.

S may be small beside ‖A‖ and not beside the scale on which f varies, as the drift is in advection
and diffusion. To first order it moves f(A) by f[λᵢ, λⱼ] Sᵢⱼ, in the eigenvectors of H.
"""

from jax import Array

from jaxdecomp._backend import xp
from jaxdecomp._linalg.full import finite
from jaxdecomp._linalg.products import largest, totals
from jaxdecomp._quadrature.heights import Heights
from jaxdecomp._status import Status, fault


def skew_fault(skew: Array, moved: Array, allowed: Array) -> Array:
    return fault((skew > 0) & (moved > allowed), Status.SKEW_MATTERS)


def moves_vector(f: Heights, values: Array, skew: Array) -> Array:
    """For a unit vector. The steepest f[λᵢ, λⱼ] is that of two neighbours among sorted `values`."""
    heights, beside = f(xp.stack([values, values + skew]))
    before, gaps = xp.roll(heights, 1, -1), xp.abs(values - xp.roll(values, 1, -1))
    between = xp.abs(heights - before) * (skew / xp.maximum(gaps, skew))
    return largest(finite(xp.maximum(xp.abs(beside - heights), between)))


def moves_trace(f: Heights, values: Array, weights: Array, skew: Array, is_real: bool) -> Array:
    """For a real matrix, the first order cancels."""
    heights, above, below = f(xp.stack([values, values + skew, values - skew]))
    rise = xp.abs(above - heights)
    bend = xp.abs(above - heights + (below - heights)) / 2
    return totals(weights * finite(xp.where(is_real & xp.isfinite(bend), bend, rise)))[0]
