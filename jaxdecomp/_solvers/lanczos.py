"""Thick-restart block Lanczos (Wu and Simon, 2000), the fast path for a few pairs.

For a Hermitian M it keeps an orthonormal basis Q, the projected matrix T = Qᴴ M Q, and the part R
of the last block's image that lies outside Q:

    M Q = Q T + R Eᴴ,    where E picks the last block.

A Ritz pair (θ, Q y) then has the residual ‖R Eᴴ y‖. The loop trusts that recurrence, and has no
safety code: the verifier measures its pairs, and a fallback takes over where they fall short.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._backend import (
    batch_max,
    get_rows,
    in_use,
    lazy_select,
    loop,
    repeat,
    select,
    set_rows,
    xp,
)
from jaxdecomp._jax.platform import on_cpu
from jaxdecomp._linalg.full import partial_eigh
from jaxdecomp._linalg.masks import identity, lower
from jaxdecomp._linalg.orthonormal import (
    Attempt,
    Columns,
    Weighted,
    reorthogonalize,
    until_smooth,
    unweighted,
)
from jaxdecomp._linalg.products import (
    adjoint,
    along_rows,
    from_rows,
    largest,
    matmul,
    reduce_columns,
)
from jaxdecomp._linalg.random import fill_block, fold, random_block
from jaxdecomp._problems.base import Problem
from jaxdecomp._rounding import cluster_width
from jaxdecomp._solvers.plan import Sizes

Product = Callable[[Array], Array]
Ends = tuple[Array, Array]  # the highest value seen, and minus the lowest

# The recurrence aims at this share of `tol`, and leaves the rest to rounding. A value a few `tol`
# beyond the last hides if the start barely touches it, so blocks of one or two go on for longer.
_TOL_SHARE = 0.8
_NARROW_SHARES = {1: 0.01, 2: 0.1}
# So it does among many copies of the last value, which share the start between them.
_TIED_SHARE = 0.01


class Krylov(NamedTuple):
    basis: Array  # the vectors, as rows; those not in use are zero
    projected: Array  # T, whose upper triangle is filled in only for new blocks
    remainder: Columns  # R
    filled: Array
    retry: Attempt | None = None  # on an accelerator, a block that needs another pass

    @classmethod
    def starting(cls, first: Columns, size: int) -> "Krylov":
        basis, projected = (
            xp.zeros((size, n), first.block.dtype) for n in (len(first.block), size)
        )
        retry = None if on_cpu() else Attempt.of(first)
        return cls(basis, projected, first, xp.int32(0), retry)

    @property
    def hermitian(self) -> Array:
        return xp.where(lower(len(self.basis)), self.projected, adjoint(self.projected))


class _State(NamedTuple):
    krylov: Krylov
    values: Array  # Ritz values, the most wanted first
    turn: Array | None  # see `Goal.leading`
    ends: Ends
    ratio: Array  # the largest of a wanted pair's residual to what it may be
    matvecs: Array  # until that fell below 1
    # Common to the batch:
    steps: Array  # blocks to add before the next test; none once the run is over
    restarts: Array


class Estimates(NamedTuple):
    values: Array  # more than k
    vectors: Array
    highest: Array
    lowest: Array
    converged: Array  # by the recurrence
    matvecs: Array
    restarts: Array
    blend: Array | None = None  # a block of random sums of the kept Ritz vectors


@dataclasses.dataclass
class Goal:
    """Which values of M are wanted, and how accurately. Subclasses serve a function of A."""

    problem: Problem

    turns: ClassVar[bool] = False  # whether `leading` gives a matrix

    @property
    def count(self) -> int:
        return self.problem.k

    @property
    def weighted(self) -> Weighted:
        """M is Hermitian in this inner product."""
        return unweighted

    @property
    def has_costly_steps(self) -> bool:
        """Whether a test after each step costs less than a step too many."""
        return False

    def unfiltered(self, values: Array) -> tuple[Array, ArrayLike]:
        """The problem's values, and the factor by which M has magnified their residuals."""
        return values, 1.0

    @property
    def end(self) -> int:
        """+1 if the highest values of M are wanted, −1 if the lowest, and 0 to go by `priority`."""
        return {"largest": 1, "smallest": -1}.get(self.problem.target.which, 0)

    def priority(self, values: Array) -> Array:
        return self.problem.priority(self.unfiltered(values)[0])

    def leading(self, values: Array, last: Array, remainder: Columns) -> Array | None:
        """The wanted vectors as sums of the kept Ritz vectors, if they are not just the first."""
        return None

    def allowed(self, values: Array, ends: Ends, restarts: Array, block: int) -> Array:
        """The residual for each of the first `count` of these values of M."""
        problem, k = self.problem, self.count
        plain, scales = (xp.broadcast_to(x, values.shape)[:k] for x in self.unfiltered(values))
        # Rounding can hold the estimates at about eps·‖M‖ / 4, so a long run settles for more.
        noise = problem.flat_rounding().eps * xp.maximum(*ends)
        noise = noise * (xp.minimum(restarts + 1, 8).astype(noise.dtype) / 8)
        noise += xp.finfo(noise.dtype).tiny
        tolerances = problem.tolerances(plain, ends[0] + ends[1])
        if block < k:  # under a loose `tol`, distinct values must not pass for a block of copies
            priority = problem.priority(plain)
            spreads = priority[: k + 1 - block] - priority[block - 1 :]
            spreads = xp.pad(spreads, (0, block - 1), constant_values=xp.inf)
            tolerances = problem.resolving(tolerances, spreads / (3 * cluster_width(block)))
        is_cut_tied = xp.abs(values[k - 1] - values[k]) <= (scales * (tolerances + noise))[-1]
        is_cut_tied &= restarts < 2  # rounding adds copies without end
        share = _NARROW_SHARES.get(block, _TOL_SHARE) * xp.where(is_cut_tied, _TIED_SHARE, 1.0)
        return (share.astype(noise.dtype) * tolerances + noise) * scales


@dataclasses.dataclass
class Offset(Goal):
    """For M = A − offset·I. On A itself, T would err by the offset times ‖Qᴴ Q − I‖."""

    offset: Array

    def product(self, block: Array) -> Array:
        return self.problem.hermitian_form(block) - self.offset * block

    def unfiltered(self, values: Array) -> tuple[Array, ArrayLike]:
        return values + self.offset, 1.0


def expand(
    product: Product,
    seed: Array,
    krylov: Krylov,
    usable: ArrayLike = True,
    weighted: Weighted = unweighted,
) -> Krylov:
    """One Lanczos step, with full reorthogonalisation. M x is `product(weighted(x))`."""
    basis, projected, remainder, filled, retry = krylov
    one_pass = partial(reorthogonalize, seed, in_use(basis, filled), weighted)
    if retry is None:
        new, added = until_smooth(one_pass, Attempt.of(remainder)), xp.bool_(True)
    else:  # the host would wait at a test, so a rough block adds nothing, and is taken again
        retry = one_pass(retry._replace(columns=select(retry.again, retry.columns, remainder)))
        retry = retry._replace(again=batch_max(retry.again & usable))
        added = ~retry.again
        new = jax.tree.map(lambda x: xp.where(added, x, 0), retry.columns)
    image, basis = product(new.weighted), set_rows(basis, filled, new.block.T)
    grown = in_use(basis, filled + image.shape[1])
    column = along_rows(grown, weighted(image))
    remainder = select(added, Columns.of(image - from_rows(grown, column), weighted), remainder)
    projected = set_rows(projected, filled, adjoint(column))
    return Krylov(basis, projected, remainder, filled + added * xp.int32(image.shape[1]), retry)


def residual_norms(remainder: Columns, last: Array) -> Array:
    """‖R y‖ for each column y of `last`, the Ritz coefficients along the last block."""
    images = matmul(remainder.gram, last)
    return xp.sqrt(xp.abs(reduce_columns([(last.conj() * images).real])[0]))


def steps_needed(before: Array, ratio: Array, taken: ArrayLike, least: int, most: int) -> Array:
    """For a residual ratio to reach 1. Convergence speeds up, so aim at just over half the way."""
    rate = 1.6 * xp.log(before / ratio) / xp.asarray(taken, ratio.dtype)
    needed = xp.where(rate > 0, xp.minimum(xp.ceil(xp.log(ratio) / rate), most), most)
    return batch_max(xp.maximum(xp.where(ratio > 1, needed, 0), least).astype(xp.int32))


def krylov_space(problem: Problem, block: int, size: int) -> Krylov:
    """A full basis from a random block, with no test and no restart."""
    seed, product = problem.settings.seed(4), problem.prepared().hermitian_form
    start = random_block(seed, (problem.lengths[0], block), problem.dtype)
    first = Krylov.starting(Columns(start, None), size)
    steps = size // block
    return loop(steps, lambda i, x: expand(product, fold(seed, i), x), first._replace(retry=None))


def _ritz_pairs(goal: Goal, krylov: Krylov, keep: int, seen: Ends) -> tuple[Array, Array, Ends]:
    """The most wanted values of T, their vectors, and the ends `seen`, with its own."""
    used, sign = xp.arange(len(krylov.basis)) < krylov.filled, goal.end or 1
    values, vectors = partial_eigh(sign * krylov.hermitian, used)
    values = sign * values
    plain = goal.unfiltered(values)[0]
    both = zip((plain, -plain), seen, strict=True)
    ends = reduce_columns(maxima=[xp.where(used & ~(x < old), x, old)[:, None] for x, old in both])
    best: Any = slice(keep)
    if not goal.end:
        best = xp.argsort(xp.where(used, -goal.priority(values), xp.inf), stable=True)[:keep]
    return values[best], vectors[:, best], (ends[0][0], ends[1][0])


def _restarted(krylov: Krylov, values: Array, coefficients: Array) -> Krylov:
    """With the Ritz vectors for a basis, so that T is diagonal."""
    (size, keep), filled = coefficients.shape, krylov.filled
    kept = from_rows(in_use(krylov.basis, filled), in_use(coefficients, filled))
    basis = xp.concatenate([kept.T, xp.zeros((size - keep, len(kept)), kept.dtype)])
    projected = identity(size, kept.dtype) * xp.pad(values, (0, size - keep))
    return krylov._replace(basis=basis, projected=projected, filled=xp.int32(keep))


def lanczos(
    goal: Goal, product: Product, sizes: Sizes, start: Array | None, max_restarts: Array
) -> Estimates:
    """The pairs that the `goal` wants, from the Hermitian map `product`."""
    (block, keep, size), problem, k = sizes, goal.problem, goal.count
    n, real, seed = problem.lengths[0], problem.shift.dtype, problem.settings.seed(4)

    def cycle(state: _State) -> _State:
        def step(_: Array, krylov: Krylov) -> Krylov:
            stream = fold(seed, state.matvecs + krylov.filled)
            return expand(product, stream, krylov, problem.usable, goal.weighted)

        # An accelerator's host would wait at each test, so every cycle there is a whole one.
        steps: Any = state.steps if on_cpu() else (size - keep) // block
        krylov = loop(steps, step, state.krylov)
        values, coefficients, ends = _ritz_pairs(goal, krylov, keep, state.ends)
        last = get_rows(coefficients, xp.maximum(krylov.filled - block, 0), block)
        turn = goal.leading(values, last, krylov.remainder)
        residuals = residual_norms(krylov.remainder, _turned(last, turn, k))
        ratio = largest(residuals / goal.allowed(values, ends, state.restarts, block))
        ratio = xp.where(krylov.filled < keep, xp.inf, ratio)
        matvecs = state.matvecs + (problem.usable & (state.ratio > 1)) * xp.int32(block) * steps

        is_full = krylov.filled >= (size if on_cpu() else keep)
        # On an accelerator, a first cycle that adds too little must not go on for ever.
        is_spent = state.restarts >= max_restarts + 4 * ~is_full
        goes_on = batch_max(problem.usable & (ratio > 1) & ~is_spent)
        restarts = state.restarts + (goes_on & (is_full | (not on_cpu())))
        krylov = lazy_select(
            is_full | ~goes_on, partial(_restarted, krylov, values, coefficients), krylov
        )
        # A test takes about as long as a step for every so many vectors.
        least, most = (1, 1) if goal.has_costly_steps else (1 + size // (6 * block), size)
        steps = steps_needed(state.ratio, ratio, steps, least, most)
        steps = goes_on * xp.minimum(steps, (size - krylov.filled) // block)
        return _State(krylov, values, turn, ends, ratio, matvecs, steps, restarts)

    start = xp.zeros((n, 0), problem.dtype) if start is None else start
    first = _State(
        Krylov.starting(Columns.of(fill_block(start, block, seed), goal.weighted), size),
        values=xp.zeros(keep, real),
        turn=xp.zeros((keep, k), problem.dtype) if goal.turns else None,
        ends=(xp.asarray(-xp.inf, real), xp.asarray(-xp.inf, real)),
        ratio=1 / (problem.settings.tol + problem.flat_rounding().eps),
        matvecs=xp.int32(0),
        steps=batch_max(problem.usable) * xp.int32(keep // block + 2 * (start.shape[1] == 0)),
        restarts=xp.int32(1),
    )
    end = repeat(lambda state: state.steps > 0, cycle, first)
    kept = end.krylov.basis[:keep]
    return Estimates(
        goal.unfiltered(end.values)[0],
        _turned(kept.T, end.turn, k),
        end.ends[0],
        -end.ends[1],
        end.ratio <= 1,
        end.matvecs,
        end.restarts,
        from_rows(kept, random_block(seed, (keep, block), problem.dtype)),
    )


def _turned(columns: Array, turn: Array | None, k: int) -> Array:
    return columns[:, :k] if turn is None else matmul(columns, turn)
