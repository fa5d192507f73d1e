"""The eigenpairs and invariant subspaces of a whole matrix that need not be Hermitian."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._backend import repeat, select, when
from jaxdecomp._jax.platform import platform, runs_on
from jaxdecomp._linalg.full import finite, inverse_cholesky
from jaxdecomp._linalg.products import column_norms, column_sums, inner, matmul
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


def full_eig(matrix: Array, left: bool = False, mixed: Array | None = None) -> list[Array]:
    """The values, the left vectors if asked for, and the right ones. All vectors have length 1.

    The library first balances the rows against the columns. That suits mixed units, but spoils the
    vectors where a row is rounding error. A reflection of the `mixed` rows leaves it nothing to do.
    """
    refuse_tpu()

    def reflected(block: Array) -> Array:
        if mixed is None:
            return block
        noise = random_block(jnp.uint32(1), (len(block), 1), block.real.dtype)
        normal = jnp.where(mixed[:, None], noise + jnp.sign(noise) / len(block) ** 0.5, 0)
        normal *= reciprocal(column_norms(normal))
        return block - 2 * normal * column_sums(normal * block)

    call = partial(lax.linalg.eig, compute_left_eigenvectors=left)
    decompose = on_whole_batch(
        lambda stack: library_call(call, finite(stack), 25 * len(matrix) ** 3)
    )
    values, *vectors = decompose(reflected(reflected(matrix).T).T)
    return [values, *map(reflected, vectors)]


def untied(matrix: Array, values: Array, vectors: Array, widths: Array) -> tuple[Array, Array]:
    """Orthonormal vectors for each repeated value that has a full set, and which pairs those are.

    The library's may be nearly parallel. `widths` are the distances and residuals that count as 0.
    """
    identity = jnp.eye(len(values), dtype=bool)
    tied = jnp.abs(values - values[:, None]) <= jnp.minimum(widths, widths[:, None])

    def orthonormal() -> tuple[Array, Array]:
        def one_pass(_: Array, block: Array) -> Array:
            gram = (
                jnp.where(tied, inner(block, block), 0)
                + 4 * len(values) * epsilon(block.dtype) * identity
            )
            block = matmul(block, inverse_cholesky(gram))
            return block * reciprocal(column_norms(block))

        block = lax.fori_loop(0, 3, one_pass, vectors)
        fits = (
            column_norms(matmul(matrix.astype(block.dtype), block) - block * values) <= 2 * widths
        )
        fits &= column_norms(jnp.where(tied, inner(block, block), 0) - identity) < 0.1
        whole = jnp.all(fits | ~tied, axis=1)
        return jnp.where(whole, block, vectors), (tied & whole & whole[:, None]) | identity

    return when(jnp.any(tied & ~identity), orthonormal, (vectors, identity))


@on_whole_batch
def inverse(matrices: Array) -> Array:
    return library_call(jnp.linalg.inv, matrices, 2 * matrices.shape[-1] ** 3)


@on_whole_batch
def _completed(matrices: Array) -> Array:
    """A square, orthonormal matrix whose leading columns span those given, however many."""
    return library_call(
        lambda stack: lax.linalg.qr(stack)[0], matrices, 2 * matrices.shape[-2] ** 3
    )


def ranked_eig(matrix: Array, used: Array, rank: Ranker) -> tuple[Array, Array]:
    """The pairs of the `used` rows and columns, the most wanted first. The others follow."""
    matrix = jnp.where(used & used[:, None], matrix, 0)
    values, vectors = full_eig(matrix, mixed=used)  # rows of zeros are split off exactly
    order = rank(values, column_norms(jnp.where(used[:, None], vectors, 0)) > 0.5)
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
    size, is_real = len(matrix), not jnp.iscomplexobj(matrix)
    matrix, index = jnp.where(used & used[:, None], matrix, 0), jnp.arange(count)
    bound = floor * epsilon(matrix.dtype) * jnp.max(column_norms(matrix))
    State = tuple[Array, Array, Array, Array]

    def extend(state: State) -> State:
        basis, done, goal, passes = state

        def of_the_rest() -> tuple[Array, Array]:
            rest = (jnp.arange(size) >= done) & (
                column_norms(jnp.where(used[:, None], basis, 0)) > 0.5
            )
            return ranked_eig(inner(basis, matmul(matrix, basis)), rest, rank)

        values, new = lax.cond(
            passes == 0,
            lambda: (pairs[0], matmul(basis.T.astype(pairs[1].dtype), pairs[1])),
            of_the_rest,
        )
        new, whole = (
            _real_columns(values[:count], new[:, :count])
            if is_real
            else (new[:, :count], index >= 0)
        )
        new, ends = jnp.roll(new, done, axis=1), jnp.roll(whole, done) & (index >= done)
        turned = matmul(
            basis, _completed(jnp.where(index < done, jnp.eye(size, count, dtype=new.dtype), new))
        )
        # leak[j]: the most that the columns up to j send outside their span.
        core = jnp.pad(jnp.abs(inner(turned, matmul(matrix, turned[:, :count]))), ((0, 1), (0, 0)))
        leak = jnp.diagonal(lax.cummax(lax.cummax(core, 0, reverse=True), 1), -1)
        goal = jnp.max(jnp.where(ends, index + 1, done))
        closed = jnp.max(jnp.where(ends & (leak <= bound), index + 1, 0))
        closed = jnp.maximum(closed, jnp.min(jnp.where(ends, index + 1, goal)))
        new_state = turned, closed.astype(jnp.int32), goal.astype(jnp.int32)
        return *select(done < state[2], new_state, state[:3]), passes + 1

    # The unused rows go last, where no reflection touches them.
    basis = jnp.eye(size, dtype=matrix.dtype)[:, jnp.argsort(~used)]
    start = basis, jnp.int32(0), jnp.int32(count), jnp.int32(0)
    basis, _, goal, _ = repeat(
        lambda state: (state[1] < state[2]) & (state[3] < _MAX_PASSES), extend, start
    )
    return jnp.where(index < goal, basis[:, :count], 0)


def _real_columns(values: Array, vectors: Array) -> tuple[Array, Array]:
    """Real columns with the same span, and for each whether no conjugate pair is split after it."""
    twins = (values[:, None] == values.conj()) & (values.imag != 0)
    # The library lists each pair together, so their copies match in order.
    before, after = (jnp.sum(jnp.tril(x, -1), axis=1) for x in (values[:, None] == values, twins))
    is_second = after > before
    opened = jnp.cumsum(jnp.where(is_second, -1, values.imag != 0))
    return jnp.where(is_second, vectors.imag, vectors.real), opened == 0


def solved(matrix: Array, block: Array) -> Array:
    """matrix⁻¹ block."""
    n = len(matrix)

    def solve(stack: Array) -> Array:
        return jnp.linalg.solve(stack[..., :n], stack[..., n:])

    return on_whole_batch(lambda stack: library_call(solve, stack, n**3))(
        jnp.hstack([matrix, block])
    )
