"""Making the small pairs of a full decomposition as accurate as the entries allow.

A library decomposition errs by eps·‖A‖ everywhere, which swamps the small values of a graded
matrix. But T = Uᴴ A V, computed from its vectors, is accurate entry by entry. So T is split into
groups of strongly coupled values, and each group is decomposed again at its own scale, while the
weak couplings between groups are taken out to first order. This follows the idea of Ogita and
Aishima, "Iterative refinement for symmetric eigenvalue decomposition II" (2019).
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._jax.control import select, when
from jaxdecomp._jax.platform import on_cpu
from jaxdecomp._kernels.orthonormal import orthonormalize
from jaxdecomp._kernels.products import (
    adjoint,
    column_dots,
    column_norms,
    hermitian_part,
    inner,
    is_orthonormal,
    matmul,
)
from jaxdecomp._kernels.scaling import epsilon, power_of_two, reciprocal
from jaxdecomp._problems.base import Problem
from jaxdecomp._rounding import Sides, direct_floor


def quotients(matrix: Array, vectors: Sides) -> Array:
    return column_dots(vectors[-1], matmul(matrix, vectors[0]))


def polish(problem: Problem, matrix: Array, vectors: Sides) -> Sides:
    """One pass over all the vectors of `matrix`, which gains several digits. It reorders them."""
    seed, image = problem.settings.seed(3), matmul(matrix, vectors[0])
    order = jnp.argsort(jnp.abs(column_dots(vectors[-1], image)))
    vectors, image = tuple(x[:, order] for x in vectors), image[:, order]
    if matrix.shape[0] > matrix.shape[1]:  # U may lack part of the range
        vectors = vectors[0], orthonormalize(image[:, ::-1], seed)[:, ::-1]
    core = inner(vectors[-1], image)
    values = jnp.diagonal(core).real
    group = _groups(core, values)
    together = group[:, None] == group

    # Each vector is cleared of the larger ones. Orthonormalising, the smallest first, then turns
    # those back by as much, and adds nothing large to a small one.
    gaps = reciprocal(jnp.where(group[:, None] > group, values - values[:, None], 0))
    gaps = gaps.astype(core.dtype)
    share = (values * reciprocal(values + values[:, None])).astype(core.dtype)
    couplings = (core, adjoint(core))[: len(vectors)]
    steps = [
        (own + (other - own) * share) * gaps
        for own, other in zip(couplings, couplings[::-1], strict=True)
    ]
    cleared = (x + matmul(x, step) for x, step in zip(vectors, steps, strict=True))
    vectors = tuple(orthonormalize(x, seed) for x in cleared)

    blocks = jnp.where(together, core + matmul(core, steps[0]), 0)
    sizes = jnp.max(jnp.where(together, jnp.max(jnp.abs(blocks), axis=0), 0), axis=1)
    blocks = blocks / power_of_two(sizes).astype(core.dtype) + jnp.diag(sizes == 0).astype(
        core.dtype
    )
    return tuple(map(matmul, vectors, _of_blocks(problem, blocks, group)))


def _of_blocks(problem: Problem, blocks: Array, group: Array) -> Sides:
    """A reduction to tridiagonal form keeps blocks apart exactly, so one call serves them all.

    A library that mixes them, or that is not accurate, gives way to Jacobi's rotations.
    """
    values, turns = problem.decompose(blocks)
    if len(blocks) == 1:
        return tuple(turn / jnp.abs(turn) for turn in turns)
    home = group[jnp.argmax(jnp.abs(turns[0]), axis=0)]
    sound = jnp.all((turns[0] == 0) | (group[:, None] == home)) & is_accurate(blocks, values, turns)
    rotated = when(~sound, lambda: problem.rotate(blocks), turns)
    return select(jnp.all(jnp.isfinite(rotated[-1])), rotated, turns)


def is_accurate(square: Array, values: Array, turns: Sides) -> Array:
    """Whether a library's decomposition is as good as LAPACK's usually is."""
    floor = direct_floor(len(square)) / 2
    square = hermitian_part(square) if len(turns) == 1 else square
    residuals = column_norms(matmul(square, turns[0]) - turns[-1] * values.astype(square.dtype))
    small = jnp.max(residuals) <= floor * epsilon(square.dtype) * jnp.max(jnp.abs(values))
    return small if on_cpu() else small & is_orthonormal(turns[0], floor)


def _groups(core: Array, values: Array) -> Array:
    """A rising number for each value, which changes where no strong coupling reaches across."""
    index = jnp.arange(len(values), dtype=jnp.int32)
    weak = epsilon(core.dtype) ** (1 / 3) * jnp.abs(values - values[:, None])
    strong = jnp.maximum(jnp.abs(core), jnp.abs(core.T)) > weak
    reach = lax.cummax(jnp.max(jnp.where(strong, index, index[:, None]), axis=1))
    ends = (reach == index).astype(jnp.int32)
    return jnp.cumsum(ends) - ends
