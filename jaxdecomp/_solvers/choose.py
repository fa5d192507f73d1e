"""Which solver runs, and with what sizes. The choice depends on shapes and storage alone."""

import dataclasses
import math

from jaxdecomp._operators.base import Operator
from jaxdecomp._problems.base import Problem, Target
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.singular import Singular
from jaxdecomp._solvers.base import Fallback, Solver
from jaxdecomp._solvers.chebyshev import Chebyshev
from jaxdecomp._solvers.costs import Costs, current_costs
from jaxdecomp._solvers.direct import Direct
from jaxdecomp._solvers.gram import ViaGram
from jaxdecomp._solvers.krylov import Krylov
from jaxdecomp._solvers.preconditioned import Preconditioned

# Sparse and matrix-free input is never turned into an array with more entries than this.
MAX_DENSIFIED = 25_000_000
# XLA reserves a fallback's memory whether or not it runs. So input that is not an array, and an
# array that it would gather from several devices, has a direct one only up to these many entries.
_MAX_FALLBACK = 2**20
_MAX_GATHERED = 2**26
# LAPACK's sums down a column longer than this can lose a hundred eps on repeated values.
_LONG = 10_000
_ALL_THE_PATIENCE = 2**31 - 1


def choose(
    kind: type[Problem],
    operator: Operator,
    target: Target,
    method: str | Solver = "auto",
    *,
    warm: bool = False,
    left_wanted: bool = True,
    oversample: int | None = None,
) -> Solver:
    """The solver for `method`. Tests and benchmarks may name one by value."""
    if isinstance(method, Solver):
        return method
    short, long = sorted(operator.shape)
    wide = operator.shape[0] < operator.shape[1]
    case = _Case(
        kind, short, long, wide, target, operator.storage, operator.sharded, warm, left_wanted
    )
    case = dataclasses.replace(case, oversample=oversample)
    solver = {
        "auto": case.fastest,
        "randomized": case.randomized,
        "lanczos": case.iterative,
        "dense": case.direct,
    }[method]()
    if isinstance(solver, Direct) and operator.storage != "array" and short * long > MAX_DENSIFIED:
        cause = 'method="dense"' if method == "dense" else f"k={target.k}"
        raise ValueError(
            f"{cause} would turn this {operator.shape[0]} x {operator.shape[1]} "
            f"{operator.storage} operator into an array, which is refused above "
            f'{MAX_DENSIFIED:,} entries; ask for a small k with method="auto"'
        )
    return solver


def uses_slabs(operator: Operator) -> bool:
    return current_costs().slabs and not operator.sharded


@dataclasses.dataclass(frozen=True)
class _Case:
    """All that is known of a problem before its values are."""

    kind: type[Problem]
    short: int
    long: int
    wide: bool
    target: Target
    storage: str
    sharded: bool
    warm: bool
    left_wanted: bool
    oversample: int | None = None
    costs: Costs = dataclasses.field(default_factory=current_costs)

    def fastest(self) -> Solver:
        costs, k, krylov = self.costs, self.target.k, self._krylov()
        small = self.short <= costs.direct_base + costs.direct_per_pair * k
        direct_wins = krylov is None or (small and self._may_fall_back and not self.sharded)
        if self.kind is Singular and self._forming_pays(krylov is None):
            return self._via_formed_gram()
        if krylov is None or direct_wins:
            return self.direct()
        if self.kind is Singular:
            # Lanczos on Aᴴ A keeps one basis, and Golub–Kahan two. Prefer it unless products
            # dominate, because checking its answer on A costs one more pass.
            modest = k <= costs.one_sided_pairs and self.short <= costs.one_sided_size
            if self.long >= 2 * self.short or (self.storage == "array" and modest):
                return self.randomized(rescued=True)
        return self._rescued(krylov) if self._may_fall_back else self.iterative()

    def direct(self) -> Direct:
        very_tall = self.long > max(_LONG, 8 * self.short)
        return Direct(by_range=very_tall or (self.sharded and self.long >= 2 * self.short))

    def iterative(self) -> Solver:
        krylov = self._krylov()
        if krylov is None:
            return self.direct()
        block = 4 * math.ceil(self.target.k / 4 + 1)
        # Only at one end of a Hermitian spectrum can the large values be unwanted.
        if self.kind is Singular or self.target.which == "magnitude" or 3 * block > self.short:
            return krylov
        preconditioned = Krylov(block, block, 2 * block, Preconditioned(), audited=False)
        return Fallback(dataclasses.replace(krylov, patience=_ALL_THE_PATIENCE), preconditioned)

    def randomized(self, rescued: bool = False) -> Solver:
        inner, refinement = self._squared._krylov(), self._refinement()
        rescued &= self._may_fall_back
        if inner is None or refinement is None:
            krylov = self._krylov()
            return self._rescued(krylov) if rescued and krylov else self.iterative()
        inner = dataclasses.replace(inner, first_floor=0.5)  # on A, it is σ₁ / σ times as much
        if not rescued:
            return Fallback(self._via_gram(inner, formed=False), refinement)
        inner = dataclasses.replace(inner, patience=self._patience)
        return Fallback(self._via_gram(inner, formed=False), self._rescued(refinement))

    @property
    def _may_fall_back(self) -> bool:
        entries = self.short * self.long
        if self.storage != "array":
            return entries <= _MAX_FALLBACK
        return not self.sharded or entries <= _MAX_GATHERED or self.direct().by_range

    @property
    def _patience(self) -> int:
        """Cycles that take about as long as the direct solver."""
        return min(max(40, self.short // 12), 400)

    def _rescued(self, krylov: Krylov) -> Solver:
        return Fallback(dataclasses.replace(krylov, patience=self._patience), self.direct())

    @property
    def _squared(self) -> "_Case":
        return dataclasses.replace(self, kind=Hermitian, long=self.short, wide=False)

    @property
    def _can_form_gram(self) -> bool:
        # The Gram matrix of a wide, row-sharded matrix would gather its shards.
        return self.storage == "array" and not (self.sharded and self.wide)

    def _forming_pays(self, only_direct: bool) -> bool:
        costs = self.costs
        widest = costs.gram_base + costs.gram_per_pair * self.target.k
        widest //= 1 if self.long >= 8 * self.short else 2
        pays = self.long >= 2 * self.short and self.short <= widest
        if self.sharded:
            return self._can_form_gram and (pays or only_direct)
        return self._can_form_gram and pays and self.short * self.long > costs.least_gram_entries

    def _via_formed_gram(self) -> Solver:
        square = dataclasses.replace(self._squared, sharded=False)
        inner, block = square.fastest(), 8 * math.ceil(self.target.k / 4)
        least, most = self.costs.subspace_iteration_sizes
        if not self.warm and max(6 * block, least) <= self.short <= most:
            growth = Chebyshev(semidefinite=True)
            inner = square._rescued(Krylov(block, block, block, growth, audited=False))
        if isinstance(inner, Fallback) and isinstance(inner.first, Krylov):
            inner = Fallback(dataclasses.replace(inner.first, first_floor=0.5), inner.second)
        refinement, direct = self._refinement(), Direct(by_range=True)
        if refinement is None or self.short <= self.costs.direct_refinement:
            return Fallback(self._via_gram(inner, formed=True), direct)
        refinement = dataclasses.replace(refinement, patience=self._patience)
        return Fallback(self._via_gram(inner, formed=True), Fallback(refinement, direct))

    def _via_gram(self, inner: Solver, formed: bool) -> ViaGram:
        costs = self.costs
        widest = costs.stored_gram_base + costs.stored_gram_per_pair * self.target.k
        stored = self._can_form_gram and self.long >= 2 * self.short and self.short <= widest
        in_slabs = costs.slabs and not self.sharded
        return ViaGram(inner, formed, stored, in_slabs, recheck=formed and self.left_wanted)

    def _refinement(self) -> Krylov | None:
        """It starts from pairs that are known to be the leading ones, so it needs no audit."""
        krylov = dataclasses.replace(self, warm=True, oversample=None)._krylov()
        return krylov and dataclasses.replace(krylov, audited=False)

    def _krylov(self) -> Krylov | None:
        """The sizes of a Krylov run, or None if no useful basis is smaller than the matrix."""
        (k, which), costs = self.target, self.costs
        # Filters pay where products are cheap beside orthogonalisation, and very many are needed.
        cheap = self.storage == "sparse" or (self.storage == "function" and which == "smallest")
        filtered = cheap and self.kind is Hermitian and which != "magnitude"
        # Each candidate is a block width, the blocks to keep, and the blocks to add per cycle.
        if self.oversample is not None:
            candidates = [(max(k + self.oversample, 4), 1, 4, False)]
        elif self.warm and not filtered:
            candidates = [(max(k, 4), 2, max(3, 64 // max(k, 4)), False)]
        else:
            candidates = [(8 * math.ceil(1.5 * k / 8), 1, 1, True)] if filtered else []
            for block in (self._narrow_block, 4):
                kept = math.ceil((1.125 * k + 6) / block)
                candidates += [] if self.warm else [(block, kept, max(8, kept), False)]

        for block, kept, added, filtered in candidates:
            if (self.short - 1) // block < kept + min(added, 2):
                continue
            added = min(added, max(2, 2 * self.short // (3 * block) - kept))
            if costs.quiet_cores is not None:
                quiet = costs.quiet_cores[self.kind is Singular] // block - kept
                added = min(added, quiet) if quiet >= 2 else added
            audited = self.warm or block < k or which == "magnitude"
            krylov = Krylov(block, kept * block, (kept + added) * block, audited=audited)
            return dataclasses.replace(krylov, growth=Chebyshev()) if filtered else krylov
        return None

    @property
    def _narrow_block(self) -> int:
        k, costs = self.target.k, self.costs
        if self.storage != "array" or self.short < costs.streamed_size:
            return 4 if k <= 16 else 8
        return costs.array_blocks[k > costs.array_wide_from]
