"""(A − σB)⁻¹, from its factors or from the user's solve, with iterative refinement."""

import dataclasses
from typing import NamedTuple

import numpy as np
import scipy.sparse
from jax import Array

from jaxdecomp._backend import repeat, xp
from jaxdecomp._jax.pytree import pytree
from jaxdecomp._linalg.products import column_lengths, largest, project_out
from jaxdecomp._linalg.random import random_block
from jaxdecomp._linalg.scaling import epsilon
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.factors import DenseFactors, SparseFactors
from jaxdecomp._operators.views import widened
from jaxdecomp._rounding import OVERLOOKED

# In roundings of each row, what a residual may always be.
_FLOOR = 8
_MAX_REFINEMENTS = 4


class _Refinement(NamedTuple):
    solution: Array
    residual: Array
    excess: Array  # of the worst column's residual over what it may be
    is_open: Array
    steps: Array


@pytree
class Inverse(Operator):
    a: Operator
    b: Operator | None  # the identity
    sigma: Array
    sizes: Array  # (n, 1), of the rows of |A| + |σ B|
    tol: Array  # of a residual, relative to the right-hand side
    rough: Operator
    locked: tuple[Array, Array] | None = None  # V and B V, for eigenvectors that are left out

    @classmethod
    def of(
        cls,
        a: Operator,
        b: Operator | None,
        sigma: Array,
        sizes: Array,
        tol: Array,
        solve: Operator | None,
        is_sparse: bool,
        nudge: float = 0.0,
    ) -> "Inverse":
        """The diagonal moves by `nudge` roundings. If it is singular even so, solves give NaN.

        It always moves a little, since SuperLU can crash where a pivot is not even stored.
        """
        sizes = xp.where(sizes > 0, sizes, 1)
        eps, n = epsilon(sizes.dtype), len(sizes)
        moves = max(nudge, eps**2) * eps * sizes[:, 0]
        if solve is None and is_sparse:
            mass = scipy.sparse.eye_array(n) if b is None else b.compressed()
            solve = SparseFactors.of(
                a.compressed() - sigma * mass + scipy.sparse.diags_array(moves)
            )
        elif solve is None:
            mass = xp.eye(n, dtype=sizes.dtype) if b is None else b.entries()
            solve = DenseFactors.of(a.entries() - sigma * mass + xp.diag(moves))
        return cls(a, b, sigma, sizes, tol, solve)

    @property
    def shape(self) -> tuple[int, int]:
        return self.a.shape

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(self.a.dtype, self.sigma.dtype, self.rough.dtype)

    def outside(self, vectors: Array, duals: Array) -> "Inverse":
        """For a Hermitian A and B. A value at σ magnifies the rounding error of every solve.

        So each one is projected on both sides, also within the refinement.
        """
        return dataclasses.replace(self, locked=(vectors, duals)) if vectors.shape[1] else self

    def matmul(self, block: Array) -> Array:
        return self._solve(block, adjoint=False).solution

    def rmatmul(self, block: Array) -> Array:
        return self._solve(block, adjoint=True).solution

    def _solve(self, rhs: Array, adjoint: bool) -> _Refinement:
        def times(operator: Operator | None, block: Array) -> Array:
            if operator is None:
                return block
            operator = widened(operator, self.dtype)
            return operator.rmatmul(block) if adjoint else operator.matmul(block)

        def unlocked(block: Array) -> Array:
            return project_out(self.locked[1], block, self.locked[0]) if self.locked else block

        sigma, roots = self.sigma.conj() if adjoint else self.sigma, xp.sqrt(self.sizes)
        wanted = self.tol * column_lengths(rhs / roots) + xp.finfo(roots.dtype).tiny

        def refine(state: _Refinement) -> _Refinement:
            step = times(self.rough, state.residual)
            x = state.solution + (
                project_out(self.locked[0], step, self.locked[1]) if self.locked else step
            )
            residual = unlocked(rhs - times(self.a, x) + sigma * times(self.b, x))
            allowed = wanted + _FLOOR * epsilon(roots.dtype) * column_lengths(x * roots)
            excess = largest(column_lengths(residual / roots) / allowed)
            is_open = (excess > 1) & (excess < state.excess / 4) & (state.steps < _MAX_REFINEMENTS)
            return _Refinement(x, residual, excess, is_open, state.steps + 1)

        rhs, infinite = unlocked(rhs.astype(self.dtype, copy=False)), xp.full_like(self.tol, xp.inf)
        first = _Refinement(xp.zeros_like(rhs), rhs, infinite, xp.bool_(True), xp.int32(0))
        return repeat(lambda state: state.is_open, refine, first)


def is_inverse(point: tuple[Operator, Operator, Operator | None, Array, Array]) -> Array:
    """Whether refinement turns the user's solve into (A − σB)⁻¹, along every direction.

    One that skips a direction, as a pseudo-inverse does, would hide that value.
    """
    solve, a, b, sigma, seed = point
    (n, _), dtype = a.shape, xp.result_type(a.dtype, sigma, solve.dtype)
    probes = random_block(seed, (n, 2), dtype)
    images = (widened(x, dtype).matmul(probes) if x else probes for x in (a, b))
    size = largest(xp.abs(next(images)) + xp.abs(sigma * next(images))) * n**0.5
    tol, sizes = xp.full_like(size, OVERLOOKED / n**0.5), xp.full((n, 1), size)
    return Inverse.of(a, b, sigma, sizes, tol, solve, False)._solve(probes, False).excess <= _FLOOR
