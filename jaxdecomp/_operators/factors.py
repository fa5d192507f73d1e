"""The LU factors of an array or of a SciPy matrix, as operators that solve."""

from functools import partial
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse.csgraph
import scipy.sparse.linalg
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxdecomp._backend import on_host, xp
from jaxdecomp._jax.pytree import pytree, static
from jaxdecomp._linalg.full import finite
from jaxdecomp._linalg.random import random_block
from jaxdecomp._linalg.stacks import member_by_member
from jaxdecomp._operators.base import Operator

# SuperLU takes half as long for each of this many columns as for one, and longer again for more.
_COLUMNS_AT_ONCE = 4
# Factors without pivoting are kept up to this backward error, which refinement soon removes.
_MAX_BACKWARD_ERROR = 1e-10
# Nothing is factored unasked beyond this many entries, which take about 1.6 GB.
MAX_FILL = 2**27


@pytree
class DenseFactors(Operator):
    packed: Array
    pivots: Array  # LAPACK's exchanges on the host, and otherwise the order of the rows

    @classmethod
    def of(cls, matrix: Array) -> "DenseFactors":
        if on_host():  # `lu_factor` would warn of a zero pivot, which shows as Inf anyway
            return cls(*scipy.linalg.get_lapack_funcs("getrf", (matrix,))(finite(matrix))[:2])
        packed, _, order = member_by_member(lax.linalg.lu)(finite(matrix))
        return cls(packed, order)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.packed), len(self.packed)

    @property
    def dtype(self) -> np.dtype:
        return self.packed.dtype

    def matmul(self, block: Array) -> Array:
        if on_host():
            return scipy.linalg.lu_solve((self.packed, self.pivots), block, check_finite=False)
        return self._triangle(self._triangle(block[self.pivots], lower=True), lower=False)

    def rmatmul(self, block: Array) -> Array:
        if on_host():
            return scipy.linalg.lu_solve((self.packed, self.pivots), block, 2, check_finite=False)
        block = self._triangle(self._triangle(block, lower=False, trans=2), lower=True, trans=2)
        return block[xp.argsort(self.pivots)]

    def _triangle(self, block: Array, lower: bool, trans: int = 0) -> Array:
        solve = partial(solve_triangular, trans=trans, lower=lower, unit_diagonal=lower)
        return member_by_member(solve)(self.packed, block)


@pytree
class SparseFactors(Operator):
    """Only on the host."""

    lu: Any = static()  # None if the matrix is singular
    length: int = static()
    kind: np.dtype = static()

    @classmethod
    def of(cls, matrix: Any) -> "SparseFactors":
        """Pivots on the diagonal allow a symmetric ordering, with half the fill on a mesh.

        Any other pivot can wreck that ordering. So if those lose too many digits, it starts again
        with partial pivoting.
        """
        matrix = scipy.sparse.csc_array(matrix)
        n, sizes = matrix.shape[0], abs(matrix)
        if np.all(sizes.diagonal() > _MAX_BACKWARD_ERROR * sizes.sum(axis=0)):
            options = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
            factors = cls(_splu(matrix, permc_spec="MMD_AT_PLUS_A", **options), n, matrix.dtype)
            x = factors.matmul(probe := random_block(xp.uint32(0), (n, 1), matrix.dtype))
            if np.all(abs(matrix @ x - probe) <= _MAX_BACKWARD_ERROR * (sizes @ abs(x))):
                return factors
            del factors
        return cls(_splu(matrix), n, matrix.dtype)

    @property
    def shape(self) -> tuple[int, int]:
        return self.length, self.length

    @property
    def dtype(self) -> np.dtype:
        return self.kind

    @property
    def is_definite(self) -> bool:
        """For a Hermitian matrix, by the signs of the pivots. This copies the factors."""
        is_symmetric = self.lu is not None and np.array_equal(self.lu.perm_r, self.lu.perm_c)
        return is_symmetric and bool(np.all(self.lu.U.diagonal().real > 0))

    def matmul(self, block: Array) -> Array:
        return self._solve(block, "N")

    def rmatmul(self, block: Array) -> Array:
        return self._solve(block, "H")

    def _solve(self, block: Any, trans: str) -> Any:
        solution = np.full(block.shape, np.nan, self.dtype)
        for first in range(0, block.shape[1] if self.lu else 0, _COLUMNS_AT_ONCE):
            group = np.s_[:, first : first + _COLUMNS_AT_ONCE]
            solution[group] = self.lu.solve(block[group], trans)
        return solution


def _splu(matrix: Any, **options: Any) -> Any:
    """Relaxed supernodes would add fill, and much time, under a symmetric ordering."""
    try:
        return scipy.sparse.linalg.splu(matrix, relax=1, panel_size=4, **options)
    except RuntimeError as error:
        if not any(words in str(error) for words in ("singular", "failed to factorize")):
            raise
        return None


class Fill:
    """An estimate of what factoring a matrix with a symmetric pattern would cost.

    In Cuthill and McKee's order, the width of the band is that of a cut through the graph: 1 for a
    chain, √n for a mesh in 2-D, n^⅔ in 3-D, and near n for a random graph.
    """

    def __init__(self, matrix: Any) -> None:
        order = scipy.sparse.csgraph.reverse_cuthill_mckee(matrix, symmetric_mode=True)
        self.rows, self.entries = matrix.shape[0], matrix.nnz
        places = np.empty_like(order)
        places[order] = np.arange(self.rows)
        filled = np.diff(matrix.indptr) > 0
        firsts = np.minimum.reduceat(places[matrix.indices], matrix.indptr[:-1][filled])
        self.width = np.linalg.norm(np.maximum(places[filled] - firsts, 0)) / self.rows**0.5

    @property
    def fits(self) -> bool:
        """The factors lie within the band. On meshes they have been below the second term."""
        fill = min(2 * self.rows * (self.width + 1), 40 * self.width**2 + 16 * self.entries)
        return bool(fill <= MAX_FILL)

    @property
    def is_modest(self) -> bool:
        """Whether the cut's width³ is below an iteration's work, which grows with the diameter."""
        products = max(400, 12 * self.rows / (self.width + 1))
        return self.fits and bool(self.width**3 <= products * self.entries)
