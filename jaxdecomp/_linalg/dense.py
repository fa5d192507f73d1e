"""All pairs of an array, with the small ones as accurate as the entries allow.

A library errs by eps·‖A‖ everywhere, which swamps the small values of a graded matrix. But with its
vectors, T = Uᴴ A V is accurate entry by entry: rounding changes Tᵢⱼ by about eps·(|U|ᵀ |A| |V|)ᵢⱼ.
So one loop is the error bound, the test and the repair. Where a coupling Tᵢⱼ is above its bound,

    V ← V (I + E),    Eᵢⱼ = (T − Vᴴ B V Λ)ᵢⱼ / (λⱼ − λᵢ)

removes it to first order if the gap allows. Values with stronger couplings are decomposed again, at
their own scale. See Ogita and Aishima, "Iterative refinement for symmetric eigenvalue
decomposition" (2018), and its second part (2019) for clusters.
"""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from jaxdecomp._backend import branch, for_members, lazy_select, on_host, repeat, xp
from jaxdecomp._jax.double import in_double
from jaxdecomp._jax.platform import on_cpu
from jaxdecomp._linalg.full import full_eigh, inverse_cholesky, is_rotated, partial_eigh
from jaxdecomp._linalg.masks import identity, lower, triu
from jaxdecomp._linalg.orthonormal import orthonormalize
from jaxdecomp._linalg.products import (
    adjoint,
    column_maxima,
    column_squares,
    column_sums,
    everywhere,
    fused_matmul,
    hermitian_part,
    inner,
    largest,
    matmul,
    real_diagonal,
    reduce_columns,
    running_count,
)
from jaxdecomp._linalg.scaling import epsilon, reciprocal
from jaxdecomp._linalg.svd import MAX_ROTATED, full_svd, suits_library

_MAX_PASSES = 20
# From this pass on, values that are rounding error need not be in order among finer ones.
_LENIENT_PASS = 5
# A coupling is weak below this share of its gap.
_WEAK = 0.02
# Rows are graded if their sizes differ by more than this factor.
_GRADED = 32
# The rounding error that a column of T may have, in units of its bounds.
_FLOOR = 20


class Decomposition(NamedTuple):
    """Its values descend, but for any that refinement has moved."""

    values: Array
    vectors: tuple[Array, ...]  # (V,) or (V, U)
    sizes: Array  # the part of ‖A‖ that each pair feels, |u|ᵀ |A| |v|
    rough: Array  # whether it needs refining, or at the end, whether that failed
    passes: Array
    merits: Array  # between passes, higher for a vector whose value should come out larger


def direct_floor(length: int) -> float:
    """The backward error of a direct method, in eps."""
    return 4 * (8 + length**0.5)


def _underflow(values: Array) -> float:
    """What an entry of T may lose to terms below the normal range."""
    return 4 * len(values) * float(xp.finfo(values.dtype).tiny)


def dense_eigh(
    a: Array,
    b: Array | None,
    tol: Array,
    eps: Array | float,
    usable: Array | None,
    whitener: Array | None = None,
) -> Decomposition:
    """A V = B V Λ, with Vᴴ B V = I, for Hermitian arrays whose entries were rounded to `eps`.

    `whitener` is W with Wᴴ B W = I, if that is at hand.
    No work is spent on refining unless the input is `usable`, and none is traced if that is `None`.
    """
    rows = column_maxima(xp.abs(a))
    rotated = is_rotated(a) if b is None else None
    if b is None:
        values, vectors = full_eigh(a)
    else:
        whitener = inverse_cholesky(b) if whitener is None else whitener
        values, vectors = full_eigh(inner(whitener, matmul(a, whitener)))
        vectors = matmul(whitener, vectors)
    first, norm, finest, _ = _start(a, rows, values, (vectors,), rotated, tol, eps)

    def one_pass(state: Decomposition) -> Decomposition:
        (v,), magnitudes = state.vectors, xp.abs(state.vectors[0])
        projected = hermitian_part(inner(v, matmul(a, v)))
        overlap = hermitian_part(inner(v, v if b is None else matmul(b, v)))
        bounds, spread = inner(magnitudes, matmul(xp.abs(a), magnitudes)), xp.ones((), norm.dtype)
        if b is None:
            bounds = xp.minimum(bounds, norm)
        else:
            spread = xp.maximum(inner(magnitudes, matmul(xp.abs(b), magnitudes)), 1)
        values = real_diagonal(projected) / real_diagonal(overlap)
        sizes = real_diagonal(bounds) + finest
        if b is not None:
            sizes += xp.abs(values) * real_diagonal(spread)
        test = _Test(values, sizes, projected, bounds, overlap, spread)

        def redecomposed(basis: Array, active: Array, level: Array) -> Array:
            return partial_eigh(inner(basis, matmul(projected, basis)) / level, active)[1]

        coupling = projected - overlap * values
        v, rough, merits = test.improved(v, coupling, redecomposed, tol, state.passes)
        return Decomposition(values, (v,), sizes, rough, state.passes + 1, merits)

    if isinstance(rotated, Array):  # the size of the batch decides this, so XLA drops one side
        return branch(~rotated, lambda: _refined(one_pass, first, usable), lambda: first)
    return _refined(one_pass, first, usable)


def dense_svd(a: Array, tol: Array, eps: Array | float, usable: Array | None) -> Decomposition:
    """A V = U S for an array that is not wide.

    Each pass takes U from the QR factors of A V, so that T is triangular. The start may then be as
    rough as the eigenvectors of Aᴴ A.
    """
    if suits_library(*a.shape):
        left, values, right, rotated = full_svd(a)
    else:
        # On a CPU the wider solver costs less than the second pass that it mostly spares.
        gram = inner(a, a)
        squares, right = in_double(full_eigh, gram) if on_cpu() else full_eigh(gram)
        left, values, rotated = xp.zeros_like(a), xp.sqrt(xp.abs(squares)), None
    rows = xp.concatenate([column_maxima(xp.abs(a)), xp.max(xp.abs(a), axis=1)])
    first, norm, finest, is_graded = _start(a, rows, values, (right, left), rotated, tol, eps)

    def one_pass(state: Decomposition) -> Decomposition:
        v, image = state.vectors[0], matmul(a, state.vectors[0])
        # Column pivoting: a null column that came first would take a share of the others' images.
        # Rounding in the largest rows can drown an image, so later passes go by the last one.
        merits = xp.where(state.passes == 0, column_squares(image), state.merits)

        def pivoted() -> tuple[Array, Array]:
            order = xp.argsort(-merits, stable=True)
            return v[:, order], image[:, order]

        is_sorted = everywhere(
            xp.append(merits[1:] - merits[:-1] <= 0.01 * xp.maximum(merits[1:], 0), True)
        )
        v, image = lazy_select(~is_sorted, pivoted, (v, image))
        u = orthonormalize(image, xp.uint32(0))
        projected, overlap = triu(inner(u, image)), hermitian_part(inner(v, v))
        bounds = branch(
            is_graded,
            lambda: xp.minimum(inner(xp.abs(u), matmul(xp.abs(a), xp.abs(v))), norm),
            lambda: xp.full(projected.shape, norm),
        )
        values = real_diagonal(xp.abs(projected)) / xp.sqrt(real_diagonal(overlap))
        sizes = real_diagonal(bounds) + finest
        # Both sides' couplings count, and that of V is their mean, weighted by the values.
        both, share = projected + adjoint(projected), values * reciprocal(values + values[:, None])
        coupling = projected * share.T + (adjoint(projected) - overlap * values) * share
        bounds = xp.where(lower(len(bounds)), bounds.T, bounds)
        test = _Test(values, sizes, both, bounds, overlap, xp.ones((), norm.dtype))

        def redecomposed(basis: Array, active: Array, level: Array) -> Array:
            # Far larger rows of T hold only rounding error. Nearby ones hold part of the block.
            block = xp.where(values[:, None] <= 2 * level, matmul(projected, basis) / level, 0)
            return partial_eigh(inner(block, block), active)[1]

        v, rough, merits = test.improved(v, coupling, redecomposed, tol, state.passes)
        return Decomposition(values, (v, u), sizes, rough, state.passes + 1, merits)

    return _refined(one_pass, first, usable)


def _start(
    a: Array,
    rows: Array,
    values: Array,
    vectors: tuple[Array, ...],
    rotated: Array | None,
    tol: Array,
    eps: Array | float,
) -> tuple[Decomposition, Array, Array, Array]:
    """The library's answer, ‖A‖, a least size by which zeros converge, and whether A is graded.

    LAPACK's answer for A itself needs a test only if its `rows` are graded and a value is small.
    That of Jacobi rotations needs none. With no word on whether it was `rotated`, it always does.
    """
    rows, magnitudes = rows[:, None], xp.abs(values)[:, None]
    norm, lowest = (x[0] for x in reduce_columns(maxima=(magnitudes, -magnitudes)))
    most, least, filled = reduce_columns(maxima=(rows, -rows, xp.where(rows > 0, -rows, -xp.inf)))
    finest = epsilon(rows.dtype) * filled * (filled / most)
    finest = xp.where(most > 0, finest + _underflow(values) / epsilon(rows.dtype), 0)[0]
    is_graded = ((most > -_GRADED * least) & (8 * eps * norm > -tol * lowest))[0]
    sizes, rough = xp.broadcast_to(norm, values.shape), xp.bool_(True)
    if rotated is not None:
        rough = (is_graded | (not on_cpu())) & ~rotated
        if len(a) <= MAX_ROTATED and not on_host():
            felt = xp.abs(vectors[-1]) * fused_matmul(xp.abs(a), xp.abs(vectors[0]))
            sizes = xp.where(is_graded, xp.minimum(column_sums(felt) + finest, norm), norm)
    return (
        Decomposition(values, vectors, sizes, rough, xp.int32(0), values),
        norm,
        finest,
        is_graded,
    )


def _refined(
    one_pass: Callable[[Decomposition], Decomposition], first: Decomposition, usable: Array | None
) -> Decomposition:
    """A batch member that is done takes the others' passes too, which leave its vectors alone."""
    if usable is None:
        return first
    return repeat(lambda x: usable & x.rough & (x.passes < _MAX_PASSES), one_pass, first)


class _Test(NamedTuple):
    """T and Vᴴ B V, with what rounding may do to each entry, in eps."""

    values: Array
    sizes: Array
    projected: Array
    bounds: Array
    overlap: Array
    overlap_bounds: Array

    def improved(
        self,
        vectors: Array,
        coupling: Array,
        redecomposed: Callable[[Array, Array, Array], Array],
        tol: Array,
        passes: Array,
    ) -> tuple[Array, Array, Array]:
        """The vectors after one step, if they need it, whether they did, and their merits."""
        n, eps, magnitudes = len(self.values), epsilon(self.values.dtype), xp.abs(self.values)
        eye, floor = identity(n), direct_floor(n) * eps
        allowed = self._allowed(tol, passes)
        ratios = xp.where(eye, 0, xp.abs(self.projected) / allowed)
        excess = xp.where(eye, self.overlap - 1, self.overlap)
        drift = xp.abs(excess) / (floor / 2 * self.overlap_bounds)
        squares, worst_drift = reduce_columns([ratios**2], [drift], joint=True)
        rough = ~everywhere((squares <= 1) & (worst_drift <= 1))

        def corrected() -> tuple[Array, Array]:
            gaps = self.values - self.values[:, None]
            steps = (xp.abs(coupling) + xp.abs(coupling.T)) / xp.abs(2 * gaps)
            wrong = (n * ratios**2 > 1) & (xp.maximum(squares, squares[:, None]) > 1)
            # Within a tie, all of Tᵢⱼ may come from the overlap.
            least = xp.minimum(xp.abs(coupling), xp.abs(coupling.T))
            strong = wrong & ~(steps < _WEAK) & (2 * n**0.5 * least > allowed)
            level = largest(xp.where(strong, xp.maximum(magnitudes, xp.abs(self.projected)), 0))
            active = (magnitudes <= 1.01 * level) & (level > 0)  # so as not to split a cluster
            # A long step after a coupling that is rounding error would only cost orthogonality.
            taken = (steps < xp.where(wrong, _WEAK, eps**0.5)) & ~(active & active[:, None])
            step = xp.where(taken, coupling / gaps, -excess / 2)
            step = xp.where(eye, step + 1, step) + matmul(step, step) / 2

            ranks = running_count(active)

            def rotated() -> Array:
                rotation = redecomposed(step, active, xp.where(level > 0, level, 1))
                rotation = rotation[:, xp.maximum(ranks - 1, 0)]
                return matmul(step, xp.where(active & active[:, None], rotation, eye))

            turned = matmul(vectors, branch(level > 0, rotated, lambda: step))
            merits = xp.where(active, -ranks.astype(level.dtype), magnitudes)
            return for_members(rough, (turned, merits), (vectors, magnitudes))

        vectors, merits = branch(rough, corrected, lambda: (vectors, magnitudes))
        return vectors, rough, merits

    def _allowed(self, tol: Array, passes: Array) -> Array:
        n, eps, magnitudes = len(self.values), epsilon(self.values.dtype), xp.abs(self.values)
        errors, roots = eps * self.sizes, xp.sqrt(self.sizes)
        # Values below their error bound cannot be ordered, and may lie among finer ones near zero.
        blur = largest(xp.where(magnitudes <= 6 * errors, 6 * errors, 0))
        lenient = passes >= _LENIENT_PASS
        floor = xp.where(lenient, direct_floor(n), xp.asarray(_FLOOR, errors.dtype)) * eps
        # The first pass goes by each entry's own bound, which the derivative needs.
        allowed = floor * xp.maximum(self.bounds, (passes > 0) * roots * roots[:, None])
        allowed += xp.maximum(tol, direct_floor(n) * eps) * xp.minimum(
            magnitudes, magnitudes[:, None]
        )
        is_blurred = lenient & (xp.maximum(magnitudes, magnitudes[:, None]) <= 4 * blur)
        return allowed + xp.where(is_blurred, 4 * blur, _underflow(self.values))
