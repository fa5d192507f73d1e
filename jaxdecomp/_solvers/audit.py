"""A search for wanted values that converged pairs have missed.

Small residuals prove that each pair is true, not that no better one exists. One can be missing
after a warm start, where a value has more copies than the block has columns, or at the slower end
of a spectrum whose two ends compete.

Let a bar lie just beyond the last kept value. Nothing is missing exactly if its `Gap` is positive
definite. The conjugate residual method never shrinks a component of negative curvature, so it
cannot solve a random right-hand side while one exists: it stops at a residual whose Rayleigh
quotient is beyond the bar, and that vector is what the basis lacks.
"""

import jax.numpy as jnp
from jax import Array

from jaxdecomp._kernels.conjugate_residual import conjugate_residual
from jaxdecomp._kernels.products import project_out
from jaxdecomp._kernels.random import random_block
from jaxdecomp._problems.base import Pairs, Problem
from jaxdecomp._rounding import OVERLOOKED

_PROBES = 2


def may_lack_values(problem: Problem, values: Array, allowed: Array, block: int) -> Array:
    """Whether a cold run could have missed a value. `allowed` is each wanted pair's residual."""
    merit, k = problem.merit(values), problem.k
    # One end of the spectrum can converge before the other has shown how far it reaches.
    if problem.target.which == "magnitude" or block >= k:
        return jnp.bool_(problem.target.which == "magnitude")
    # A cluster that fills the block may have more members, which would displace the last value.
    # The chance that a block overlooks one of a cluster w allowances wide falls as w^-block.
    width = max(1e6 ** (1 / block), 2.0)
    first, last, allowed = merit[: k + 1 - block], merit[block - 1 : k], allowed[: k + 1 - block]
    return jnp.any((first - last <= width * allowed) & (first - last[-1] > allowed))


def audit(
    problem: Problem, pairs: Pairs, margin: Array, needed: Array, seed: Array
) -> tuple[Array, Array, Array]:
    """Whether `pairs` are complete, vectors that they lack (else zeros), and the products spent."""
    last, kept = pairs.values[-1], pairs.vectors[0]
    side = problem.side(last)
    bars = [last + side * margin]
    if problem.target.which == "magnitude":
        # The mirror image of the last value, moved to where its merit starts to be higher.
        mirror = -last - 2 * problem.shift
        handicap = problem.merit(last, pairs.errors[-1]) - problem.merit(mirror, pairs.errors[-1])
        bars.append(mirror - side * jnp.where(side > 0, handicap + margin, handicap / 2))
    count = len(bars) * _PROBES
    gap = problem.gap(pairs, jnp.stack(bars * _PROBES), slice(-1, None))
    probes = random_block(seed, (len(kept), count), kept.dtype)
    probes = project_out(problem.weighted(kept), probes, kept)
    needed &= pairs.rounding.norm > 0
    probes, tol = jnp.where(needed, probes, 0), OVERLOOKED / len(kept) ** 0.5
    complete, lacking, steps = jnp.bool_(True), jnp.zeros_like(probes), jnp.int32(0)
    if gap.guided is not None:
        tried = gap.guided(probes, tol, 0.0)
        complete, lacking, steps = (
            ~jnp.any(tried.flat),
            jnp.where(tried.flat, tried.residual, 0),
            tried.steps,
        )
        probes = jnp.where(complete & ~tried.solved, probes, 0)
    search = conjugate_residual(gap.apply, probes, tol, 0)
    lacking = jnp.where(search.flat, gap.damping * search.residual, lacking)
    matvecs = (steps + search.steps) * count * len(problem.lengths)
    return complete & jnp.all(search.solved), lacking, jnp.where(needed, matvecs, 0)
