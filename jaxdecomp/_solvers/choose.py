"""Which solver runs, and with what sizes. The choice depends on shapes and storage alone."""

import dataclasses
import functools
import math
from typing import Literal

from jaxdecomp._kernels.full import JACOBI_SVD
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
from jaxdecomp._solvers.lanczos import Lanczos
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
# A direct fallback that takes longer than this many microseconds has an iterative one before it.
_BEARABLE = 200e3

# What an `init` is for. Proving that no value has overtaken it costs as much as a quick solve from
# nothing, so it is "offered", unless the caller limits the work and "relies" on it.
Start = Literal["offered", "relied on"] | None


def choose(
    kind: type[Problem],
    operator: Operator,
    target: Target,
    method: str | Solver = "auto",
    *,
    start: Start = None,
    left_wanted: bool = True,
    oversample: int | None = None,
) -> Solver:
    """The solver for `method`. Tests and benchmarks may name one by value."""
    if isinstance(method, Solver):
        return method
    short, long = sorted(operator.shape)
    case = _Case(
        kind,
        target,
        short,
        long,
        wide=operator.shape[0] < operator.shape[1],
        count=math.prod(operator.batch_shape),
        words=operator.dtype.itemsize // 4,
        storage=operator.storage,
        sharded=operator.sharded,
        start=start,
        left_wanted=left_wanted,
        oversample=oversample,
        costs=current_costs(),
    )
    solver = _chosen(case, method)
    if isinstance(solver, Direct) and operator.storage != "array" and short * long > MAX_DENSIFIED:
        cause = 'method="dense"' if method == "dense" else f"k={target.k}"
        raise ValueError(
            f"{cause} would turn this {operator.shape[0]} x {operator.shape[1]} "
            f"{operator.storage} operator into an array, which is refused above "
            f'{MAX_DENSIFIED:,} entries; ask for a small k with method="auto"'
        )
    return solver


@functools.lru_cache(1024)
def _chosen(case: "_Case", method: str) -> Solver:
    named = {"randomized": case.randomized, "lanczos": case.iterative, "dense": case.direct}
    return named.get(method, case.fastest)()


def uses_slabs(operator: Operator) -> bool:
    return current_costs().slabs and not operator.sharded


@dataclasses.dataclass(frozen=True)
class _Case:
    """All that is known of a problem before its values are."""

    kind: type[Problem]
    target: Target
    short: int
    long: int
    wide: bool
    count: int  # of the batch's members, as far as they can be seen
    words: int  # of 32 bits, in an entry
    storage: str
    sharded: bool
    start: Start
    left_wanted: bool
    oversample: int | None
    costs: Costs
    squared: bool = False  # the operator is Aᴴ A, whose products are not cheap

    @property
    def warm(self) -> bool:
        return self.start is not None

    def fastest(self) -> Solver:
        quick, costs = self._squared._quick(), self.costs
        if self.start == "relied on" and self._krylov() and self._by_products < self._directly:
            return self._careful()
        if self.kind is Hermitian:
            direct_wins = (
                self._may_fall_back and not self.sharded and self._directly < self._by_products
            )
            if direct_wins or self._krylov() is None:
                return self.direct()
            return Fallback(quick, self._after_quick()) if quick else self._careful()
        square = dataclasses.replace(self._squared, storage="array", sharded=False)
        forming = 0.8 * costs.product(self.long * self.short, self.short, self.words)
        times = {
            "formed": forming
            + min(square._directly, square._by_products) / (2 if square._by_subspace else 1),
            "products": self._by_products,
            "direct": self._directly,
        }
        if (
            not self._can_form_gram
            or self._nearly_square_and_whole
            or self.short <= JACOBI_SVD[1]
            and self.long <= JACOBI_SVD[0]
        ):
            del times["formed"]
        if not self._may_fall_back or (self.sharded and len(times) > 2):
            del times["direct"]
        best = min(times, key=times.__getitem__)
        if best == "formed":
            return self._from_gram(square._by_subspace or square.fastest(), formed=True)
        if best == "direct" or quick is None:
            return self.direct() if best == "direct" or not self._krylov() else self._careful()
        return self._from_gram(quick, formed=False)

    @property
    def _by_subspace(self) -> Krylov | None:
        """In a batch of small Gram matrices, products cost less than the calls for a basis."""
        block = 4 * math.ceil(self.target.k / 2)
        if self.count < 16 or not 5 * block <= self.short <= 200:
            return None
        growth = Chebyshev(semidefinite=True)
        return Krylov(block, block, block, growth, audited=False, patience=40, first_floor=0.5)

    @property
    def _nearly_square_and_whole(self) -> bool:
        """Then the least values are mostly too small for Aᴴ A to resolve."""
        return self.long < 1.5 * self.short and self.target.k > 0.7 * self.short

    @property
    def _directly(self) -> float:
        """The time of the direct solver, with its check."""
        costs, passes = self.costs, 1 if self.kind is Hermitian else 6
        library = costs.eigh(self.short) * (1 if self.kind is Hermitian else costs.svd)
        products = passes * costs.product(self.long * self.short, self.short, self.words)
        return 1.3 * library * self.words**0.7 + products

    @property
    def _by_products(self) -> float:
        """The time of the quick solver, on a typical spectrum."""
        quick, costs = self._squared._quick(), self.costs
        if quick is None:
            return math.inf if self._krylov() is None else costs.eigh(96 + 6 * self.target.k)
        steps, sides = 14 + 2 * self.target.k / quick.block, 1 if self.kind is Hermitian else 2
        products = sides * costs.product(self.long * self.short, quick.block, self.words)
        basis = 8 * costs.product(self.short * quick.size, quick.block, self.words)
        tests = 2 * costs.eigh(quick.size) * self.words**0.7
        return steps * (costs.step / min(self.count, 4) + products + basis) + 1.5 * tests

    def _quick(self) -> Lanczos | None:
        """The sizes of a plain Lanczos run, or None if another method must run from the start."""
        k, costs = self.target.k, self.costs
        if self._filters and (self.storage == "sparse" or k > 1):
            return None
        if self.storage == "array":
            outsized = 4 * self.words * self.short**2 > costs.cache and k > 12
            block = costs.free_width * (2 if k > 32 or outsized else 1)
        else:
            block = 2 if k <= 12 else 4 if k <= 24 else 8
        block = 1 if k == 1 else block
        keep = block * math.ceil((1.125 * k + 4) / block)
        size = keep + block * max(
            math.ceil(0.8 * keep / block),
            12 if k == 1 or self.storage == "array" and self.count < 16 else 6,
        )
        if costs.quiet_cores and keep + 4 * block <= costs.quiet_cores[0]:
            size = min(size, costs.quiet_cores[0] // block * block)
        size = min(size, self.short // 2 // block * block)
        if size < keep + 3 * block:
            return None
        step = costs.step + costs.product(self.short**2, block, self.words)
        stride = 1 if self.storage != "array" else math.ceil(costs.eigh(size) / step)
        patience = self._patience if self._may_fall_back else 100
        return Lanczos(block, keep, size, patience, stride, audited=block < min(k, 4))

    def _after_quick(self) -> Solver:
        bearable = self.storage == "array" and self._directly < _BEARABLE and not self.sharded
        return self.direct() if bearable else dataclasses.replace(self, start=None)._careful()

    def _careful(self) -> Solver:
        krylov = self._krylov()
        return self._rescued(krylov) if krylov and self._may_fall_back else self.iterative()

    def _from_gram(self, inner: Solver, formed: bool) -> Solver:
        """Triplets from `inner`'s eigenpairs of Aᴴ A, refined on A where they fall short."""
        if isinstance(inner, Fallback):  # the refinement is fallback enough
            inner = inner.first
        if isinstance(inner, Lanczos):
            inner = dataclasses.replace(inner, checked=False)
        inner = inner.without_fallbacks() if self._directly < _BEARABLE else inner
        block = max(self.target.k, 4)
        rest: Solver = self.direct()
        if self._directly > _BEARABLE or self.storage != "array" or self.sharded:
            rest = (
                rest if self._krylov() is None else dataclasses.replace(self, start=None)._careful()
            )
        if 8 * block <= self.short and self._directly > 50 * self.costs.step:
            rest = Fallback(
                Lanczos(block, block, block * max(4, 40 // block), 20, refines=True), rest
            )
        return Fallback(self._via_gram(inner, formed), rest)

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

    def randomized(self) -> Solver:
        inner, refinement = self._squared._krylov(), self._refinement()
        if inner is None or refinement is None:
            return self.iterative()
        inner = dataclasses.replace(inner, first_floor=0.5)  # on A, it is σ₁ / σ times as much
        return Fallback(self._via_gram(inner, formed=False), refinement)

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
        if self.kind is Hermitian:
            return self
        return dataclasses.replace(self, kind=Hermitian, long=self.short, wide=False, squared=True)

    @property
    def _can_form_gram(self) -> bool:
        # The Gram matrix of a wide, row-sharded matrix would gather its shards.
        return self.storage == "array" and not (self.sharded and self.wide)

    @property
    def _filters(self) -> bool:
        """Filters pay where products are cheap beside orthogonalisation, and many are needed."""
        which = self.target.which
        cheap = self.storage == "sparse" or (self.storage == "function" and which == "smallest")
        return cheap and self.kind is Hermitian and which != "magnitude" and not self.squared

    def _via_gram(self, inner: Solver, formed: bool) -> ViaGram:
        costs, entries = self.costs, self.long * self.short
        # The derivative's solve takes about 60 products with k vectors.
        solving = 60 * costs.product(entries - self.short**2 // 2, self.target.k, self.words)
        stored = self._can_form_gram and costs.product(entries, self.short, self.words) < solving
        in_slabs = costs.slabs and not self.sharded
        return ViaGram(inner, formed, stored, in_slabs, recheck=self.left_wanted or not formed)

    def _refinement(self) -> Krylov | None:
        """It starts from pairs that are known to be the leading ones, so it needs no audit."""
        krylov = dataclasses.replace(self, start="relied on", oversample=None)._krylov()
        return krylov and dataclasses.replace(krylov, audited=False)

    def _krylov(self) -> Krylov | None:
        """The sizes of a Krylov run, or None if no useful basis is smaller than the matrix."""
        (k, which), costs = self.target, self.costs
        filtered = self._filters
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
        k, streamed = self.target.k, self.storage == "array" and self.short >= 256
        return self.costs.free_width * (2 if k <= 24 else 4) if streamed else 4 if k <= 16 else 8
