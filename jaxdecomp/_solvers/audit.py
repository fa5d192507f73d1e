"""A search for wanted values that converged pairs have missed.

Small residuals prove that each pair is true, not that no better one exists. One can be missing
after a warm start, or where a value has more copies than the block has columns.

Let τ lie just beyond the last kept value. Nothing is missing exactly if τ − A is positive definite
outside the kept vectors. The conjugate residual method never shrinks a component of negative
curvature, so it cannot solve a random right-hand side while one exists: it stops at a residual
whose Rayleigh quotient is beyond τ, and that vector is what the basis lacks.
"""

import jax.numpy as jnp
from jax import Array

from jaxdecomp._numerics.conjugate_residual import conjugate_residual
from jaxdecomp._numerics.noise import noise
from jaxdecomp._numerics.pairs import Pairs, side
from jaxdecomp._numerics.products import project_out
from jaxdecomp._numerics.scaling import reciprocal
from jaxdecomp._operators.base import deflated_normal
from jaxdecomp._solvers.problem import Problem

# A probe's component along a missing vector is about 1/√n. It is below this share of that with
# probability 0.8%, so two probes both overlook the vector less than once in 10,000 times.
_SHARE = 0.01
_PROBES = 2


def may_hide_copies(values: Array, allowance: Array, block: int, problem: Problem) -> Array:
    """Whether a cluster fills the block, and more copies would displace the last value."""
    merit = side(values, problem.which) * values
    # The chance that a block overlooks one of a cluster w allowances wide falls as w^-block.
    width = max(1e6 ** (1 / block), 2.0)
    first, last = slice(None, 1 - block), slice(block - 1, None)
    clustered = merit[first] - merit[last] <= width * allowance[first]
    return jnp.any(clustered & (merit[first] - merit[-1] > allowance[first]))


def audit(
    problem: Problem, pairs: Pairs, margin: Array, needed: Array, seed: Array
) -> tuple[Array, Array, Array]:
    """Whether `pairs` are complete, vectors that they lack (else zeros), and the products spent."""
    operator, right = problem.operator, pairs.right
    last = pairs.values[-1]
    bar = side(last, problem.which) * last + margin
    ends = {"largest": [1], "smallest": [-1], "magnitude": [1, -1]}[problem.which] * _PROBES
    signs = jnp.array(ends, right.dtype)

    def shifted(block: Array) -> Array:
        if pairs.left is not None:
            normal = deflated_normal(operator, pairs.left, right, block)
            return block - normal * reciprocal(bar**2).astype(right.dtype)
        outside = project_out(right, block)
        image = bar.astype(right.dtype) * outside - signs * operator.matmul(outside)
        return project_out(right, image) / pairs.norm.astype(right.dtype) + (block - outside)

    probes = project_out(right, noise(seed, (len(right), len(ends)), right.dtype))
    probes = jnp.where(needed & (pairs.norm > 0), probes, 0)
    search = conjugate_residual(shifted, probes, _SHARE / len(right) ** 0.5, 0.0)
    matvecs = search.steps * len(ends) * (1 if problem.hermitian else 2)
    lacking = jnp.where(search.flat, search.residual, 0)
    return jnp.all(search.solved), lacking, jnp.where(needed, matvecs, 0)
