"""The eigenpairs and invariant subspaces of a whole matrix that need not be Hermitian."""

from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.linalg
from jax import Array, lax

from jaxdecomp._backend import branch, loop, on_host, repeat, select, when, xp
from jaxdecomp._jax.platform import platform, runs_on
from jaxdecomp._linalg.full import finite, inverse_cholesky
from jaxdecomp._linalg.masks import lower
from jaxdecomp._linalg.products import (
    column_lengths,
    everywhere,
    inner,
    largest,
    matmul,
    reduce_columns,
    running_count,
)
from jaxdecomp._linalg.random import random_block
from jaxdecomp._linalg.scaling import epsilon, reciprocal
from jaxdecomp._linalg.stacks import library_call, on_whole_batch

# From values to the order in which they are wanted. The second argument marks those that count.
Ranker = Callable[[Array, Array], Array]
_MAX_PASSES = 32


def refuse_tpu() -> None:
    if "tpu" in (platform(), runs_on()):
        raise ValueError(
            "JAX has no eigenvalues of general matrices on a TPU, not even of small ones; "
            "run eig on a CPU or a GPU"
        )


def _reflection(rows: Array, like: Array) -> Callable[[Array], Array]:
    """A Householder reflection that mixes all the marked `rows`, and no others."""
    normal = random_block(xp.uint32(1), (len(like), 1), like.real.dtype)
    normal = xp.where(rows[:, None], normal + xp.sign(normal) / len(like) ** 0.5, 0)
    normal *= reciprocal(column_lengths(normal))
    return lambda block: block - 2 * normal * matmul(normal.T.astype(block.dtype), block)


def full_eig(matrix: Array, left: bool = False, mixed: Array | None = None) -> list[Array]:
    """The values, the left vectors if asked for, and the right ones. All vectors have length 1.

    The library first balances the rows against the columns. That suits mixed units, but spoils the
    vectors where a row is rounding error. A reflection of the `mixed` rows leaves it nothing to do.
    """
    refuse_tpu()

    reflected = (lambda block: block) if mixed is None else _reflection(mixed, matrix)
    matrix = finite(reflected(reflected(matrix).T).T)
    if on_host():  # NumPy has no left vectors
        found = scipy.linalg.eig(matrix, left=left, check_finite=False)
        values, *vectors = (x.astype(np.promote_types(matrix.dtype, np.complex64)) for x in found)
    else:
        # We rely on LAPACK's exact conjugates. cuSOLVER is slower too, up to about 1000 rows.
        library = lax.linalg.EigImplementation.LAPACK
        call = partial(lax.linalg.eig, compute_left_eigenvectors=left, implementation=library)
        cost = 25 * len(matrix) ** 3
        values, *vectors = on_whole_batch(lambda stack: library_call(call, stack, cost))(matrix)
    return [values, *map(reflected, vectors)]


def untied(matrix: Array, values: Array, vectors: Array, widths: Array) -> tuple[Array, Array]:
    """Orthonormal vectors for each repeated value that has a full set, and which pairs those are.

    The library's may be nearly parallel. `widths` are the distances and residuals that count as 0.
    """
    identity = xp.eye(len(values), dtype=bool)
    tied = xp.abs(values - values[:, None]) <= xp.minimum(widths, widths[:, None])

    def orthonormal() -> tuple[Array, Array]:
        def one_pass(_: Array, block: Array) -> Array:
            ridge = 4 * len(values) * epsilon(block.dtype) * identity.astype(block.dtype)
            gram = xp.where(tied, inner(block, block), 0) + ridge
            block = matmul(block, inverse_cholesky(gram))
            return block * reciprocal(column_lengths(block))

        block = loop(3, one_pass, vectors)
        fits = (
            column_lengths(matmul(matrix.astype(block.dtype), block) - block * values) <= 2 * widths
        )
        fits &= column_lengths(xp.where(tied, inner(block, block), 0) - identity) < 0.1
        whole = reduce_columns([~fits[:, None] & tied])[0] == 0
        return xp.where(whole, block, vectors), tied & whole & whole[:, None]

    found = when(~everywhere(identity | ~tied), orthonormal, (vectors, identity))
    return found[0], found[1] | identity


def inverse(matrix: Array) -> Array:
    """It is not finite if the matrix is singular. XLA would apply LU's pivots in a slow loop."""
    if on_host():
        return solved(matrix, xp.eye(len(matrix), dtype=matrix.dtype))

    def by_reflections(stack: Array) -> Array:
        q, r = xp.linalg.qr(stack)
        return lax.linalg.triangular_solve(r, q.mT.conj(), left_side=True)

    cost = 4 * len(matrix) ** 3
    return on_whole_batch(lambda stack: library_call(by_reflections, stack, cost))(matrix)


def _completed(matrix: Array) -> Array:
    """A square, orthonormal matrix whose leading columns span those given, however many."""

    def factor(stack: Array) -> Array:
        return xp.linalg.qr(stack, mode="complete")[0]

    if on_host():
        return factor(matrix)
    return on_whole_batch(lambda stack: library_call(factor, stack, 2 * len(matrix) ** 3))(matrix)


def _leaks(core: Array) -> Array:
    """For each j, the largest entry below row j in the columns up to j."""
    size, count = core.shape
    if on_host():
        below = np.maximum.accumulate(np.pad(core, ((0, 1), (0, 0)))[::-1])[::-1]
        return np.diagonal(np.maximum.accumulate(below, axis=1), -1)  # type: ignore[return-value]
    (rows, columns), index = xp.indices(core.shape, xp.int32)[..., None], np.arange(count)
    corners = xp.where((rows > index) & (columns <= index), core[..., None], 0)
    return reduce_columns(maxima=[corners.reshape(size * count, count)], joint=True)[0]


def ranked_eig(matrix: Array, used: Array, rank: Ranker) -> tuple[Array, Array]:
    """The pairs of the `used` rows and columns, the most wanted first. The others follow."""
    matrix = xp.where(used & used[:, None], matrix, 0)
    values, vectors = full_eig(matrix, mixed=used)  # rows of zeros are split off exactly
    order = rank(values, column_lengths(xp.where(used[:, None], vectors, 0)) > 0.5)
    return values[order], vectors[:, order]


def invariant_basis(
    matrix: Array,
    used: Array,
    rank: Ranker,
    pairs: tuple[Array, Array],
    count: int,
    floor: Array | float,
) -> Array:
    """An orthonormal basis for the first `count` of the ranked `pairs`, to `floor` eps.

    A real matrix gets a real one, whose last column is zero if it would split a conjugate pair.
    Where eigenvectors are nearly parallel they lose their span. So the columns that are invariant
    are split off, and the rest of the matrix is decomposed again.
    """
    size, is_real = len(matrix), not xp.iscomplexobj(matrix)
    matrix, index = xp.where(used & used[:, None], matrix, 0), xp.arange(count)
    bound = floor * epsilon(matrix.dtype) * largest(column_lengths(matrix))
    rows = xp.argsort(~used, stable=True)  # the unused go last, where no reflection touches them
    State = tuple[Array, Array, Array, Array]

    def extend(state: State) -> State:
        basis, done, goal, passes = state

        def of_the_rest() -> tuple[Array, Array]:
            rest = (xp.arange(size) >= done) & (
                column_lengths(xp.where(used[:, None], basis, 0)) > 0.5
            )
            return ranked_eig(inner(basis, matmul(matrix, basis)), rest, rank)

        values, new = branch(passes > 0, of_the_rest, lambda: (pairs[0], pairs[1][rows]))
        new, whole = (
            _real_columns(values[:count], new[:, :count])
            if is_real
            else (new[:, :count], index >= 0)
        )
        new, ends = xp.roll(new, done, axis=1), xp.roll(whole, done) & (index >= done)
        turned = matmul(
            basis, _completed(xp.where(index < done, xp.eye(size, count, dtype=new.dtype), new))
        )
        # leak[j]: the most that the columns up to j send outside their span.
        leak = _leaks(xp.abs(inner(turned, matmul(matrix, turned[:, :count]))))
        counts = (index + 1)[:, None].astype(leak.dtype)
        is_closed = ends & (leak <= bound)
        goal, closed, least = reduce_columns(
            maxima=[
                xp.where(x[:, None], y, z)
                for x, y, z in ((ends, counts, 0), (is_closed, counts, 0), (ends, -counts, -count))
            ]
        )
        goal = xp.maximum(goal[0].astype(xp.int32), done)
        closed = xp.maximum(
            closed[0].astype(xp.int32), xp.minimum(-least[0].astype(xp.int32), goal)
        )
        new_state = turned, closed, goal
        return *select(done < state[2], new_state, state[:3]), passes + 1

    basis = (xp.arange(size)[:, None] == rows).astype(matrix.dtype)
    start = basis, xp.int32(0), xp.int32(count), xp.int32(0)
    basis, _, goal, _ = repeat(
        lambda state: (state[1] < state[2]) & (state[3] < _MAX_PASSES), extend, start
    )
    return xp.where(index < goal, basis[:, :count], 0)


def _real_columns(values: Array, vectors: Array) -> tuple[Array, Array]:
    """Real columns with the same span, and for each whether no conjugate pair is split after it."""
    twins = (values[:, None] == values.conj()) & (values.imag != 0)
    # The library lists each pair together, so their copies match in order.
    before, after = reduce_columns([x & ~lower(len(x)) for x in (values[:, None] == values, twins)])
    is_second = after > before
    is_whole = running_count(values.imag != 0) == 2 * running_count(is_second)
    return xp.where(is_second, vectors.imag, vectors.real), is_whole


def solved(matrix: Array, block: Array) -> Array:
    """matrix⁻¹ block. It is not finite if the matrix is singular."""
    n = len(matrix)
    if on_host():
        try:
            return xp.linalg.solve(matrix, block)
        except np.linalg.LinAlgError:
            return xp.full_like(block, np.nan)

    def solve(stack: Array) -> Array:
        return xp.linalg.solve(stack[..., :n], stack[..., n:])

    return on_whole_batch(lambda stack: library_call(solve, stack, n**3))(
        xp.hstack([matrix, block])
    )
