"""The sizes of each solver for a given case, and an estimate of its time in microseconds."""

import dataclasses
import math
from typing import Literal

from jaxdecomp._problems.base import Problem, Target
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._solvers.arnoldi import Arnoldi
from jaxdecomp._solvers.chebyshev import Chebyshev
from jaxdecomp._solvers.costs import Costs
from jaxdecomp._solvers.davidson import Davidson
from jaxdecomp._solvers.direct import Direct
from jaxdecomp._solvers.krylov import Krylov
from jaxdecomp._solvers.lanczos import Lanczos
from jaxdecomp._solvers.preconditioned import Preconditioned
from jaxdecomp._solvers.unbroken import Unbroken

# What an `init` is for. Proving that no value has overtaken it costs as much as a quick solve from
# nothing, so it is only "offered", unless the caller limits the work and has "relied on" it.
Start = Literal["offered", "relied on"] | None

# LAPACK's sums down a column longer than this can lose a hundred eps on repeated values.
_LONG = 10_000
# From this many members on, a batch is bound by its library calls and its memory.
_LARGE_BATCH = 16


@dataclasses.dataclass(frozen=True)
class Case:
    """All that is known of a problem before its values are."""

    kind: type[Problem]
    target: Target
    short: int
    long: int
    wide: bool
    count: int  # of the batch's members; those of an enclosing `vmap` cannot be seen
    words: int  # of 32 bits, in an entry
    storage: str
    sharded: bool
    start: Start
    left_wanted: bool
    oversample: int | None
    costs: Costs
    guided: bool = False  # the user gave a preconditioner
    is_normal: bool = False  # the operator is Aᴴ A, so a product reads A twice

    @property
    def normal(self) -> "Case":
        """The eigenproblem that an iteration solves: for singular values, that of Aᴴ A."""
        if self.kind is Hermitian:
            return self
        return dataclasses.replace(self, kind=Hermitian, wide=False, is_normal=True)

    @property
    def formed(self) -> "Case":
        """The same, with Aᴴ A as an array."""
        square = dataclasses.replace(self.normal, long=self.short, is_normal=False)
        return dataclasses.replace(square, storage="array", sharded=False)

    def product_time(self, width: int) -> float:
        return self.costs.product(self.long * self.short, width, self.words)

    def step_time(self, width: int) -> float:
        """Of the products in one step of an iteration."""
        streamed = 4 * self.words * self.long * self.short > self.costs.cache
        adjoint = self.costs.streamed_adjoint if streamed else 1
        return (1 + self.is_normal * adjoint) * self.product_time(width)

    @property
    def direct_time(self) -> float:
        """With its check. An SVD also reduces the matrix to a square, and checks two sides."""
        slowness, products = (1, 1) if self.kind is Hermitian else (self.costs.svd, 6)
        library = slowness * self.costs.eigh(self.short, self.words, self.count)
        return 1.3 * library + products * self.product_time(self.short)

    @property
    def iterative_time(self) -> float:
        """On a typical spectrum, whose values fall as a power of their rank."""
        plan, costs, k = self.normal.lanczos(), self.costs, self.target.k
        if plan is None:  # a filter is level with the direct solver at about this size
            filters = self.normal.filters and self.krylov()
            return 1.5 * costs.eigh(96 + 6 * k, self.words, self.count) if filters else math.inf
        products = self.normal.step_time(plan.block)
        basis = 8 * costs.product(self.short * plan.size, plan.block, self.words)
        step = costs.step / min(self.count, costs.side_by_side) + products + basis
        tests = (1.5 if costs.host_waits else 4) * costs.eigh(plan.size, self.words, self.count)
        return (14 + 2 * k / plan.block) * step + tests

    @property
    def patience(self) -> int:
        """Cycles that take about as long as the direct solver."""
        return min(max(40, self.short // 12), 400)

    @property
    def filters(self) -> bool:
        """Filters pay where products are cheap beside orthogonalisation, and many are needed."""
        which = self.target.which
        cheap = self.storage == "sparse" or (self.storage == "function" and which == "smallest")
        return cheap and self.kind is Hermitian and which != "magnitude" and not self.is_normal

    def direct(self) -> Direct:
        very_tall = self.long > max(_LONG, 8 * self.short)
        return Direct(by_range=very_tall or (self.sharded and self.long >= 2 * self.short))

    def lanczos(self) -> Lanczos | None:
        """None if no useful basis is much smaller than the matrix, or if a filter is faster."""
        k, costs, is_array = self.target.k, self.costs, self.storage == "array"
        if self.filters and (self.storage == "sparse" or k > 1):
            return None
        if costs.host_waits:
            return self._unbroken()
        # Narrow blocks need fewer products in all. An array is read once for a whole block.
        if is_array:
            streamed = 4 * self.words * self.long * self.short > costs.cache
            block = costs.free_width * (2 if k > (12 if streamed else 32) else 1)
        else:
            block = 1 if k == 1 else 2 if k <= 12 else 4 if k <= 24 else 8
        keep = block * math.ceil((1.125 * k + 4) / block)
        roomy = k == 1 or (is_array and self.count < _LARGE_BATCH)
        size = keep + block * max(math.ceil(0.8 * keep / block), 12 if roomy else 6)
        if costs.quiet_cores and keep + 2 * block <= costs.quiet_cores[0]:
            size = min(size, costs.quiet_cores[0] // block * block)
        size = min(size, self.short // 2 // block * block)
        if size < max(keep + 2 * block, 0 if size < 64 else 1.6 * keep):
            return None
        step = costs.step + self.step_time(block)
        stride = math.ceil(costs.eigh(size, self.words) / step) if is_array else 1
        # Two close values fill a block of two, so there a doubt about copies is common.
        audited = block < min(k, 4) or self.target.which == "magnitude"
        return Lanczos(block, keep, size, self.patience, stride, audited)

    def _unbroken(self) -> Lanczos | None:
        """Few, wide steps, and as many in a cycle as a typical spectrum needs."""
        k, widest = self.target.k, self.costs.free_width
        if self.storage == "function":  # its products cost by the vector, and may fill the memory
            block, steps = (1, 12) if k == 1 else (min(k, 4), 8)
        else:
            block, steps = (
                widest // 2 if k <= widest // 4 else widest * math.ceil(k / (4 * widest)),
                10,
            )
        keep = block * math.ceil((1.125 * k + 4) / block)
        steps = min(max(steps, keep // block + 1), (self.short // 2 - keep) // block)
        if steps <= max(keep // block, 4):
            return None
        audited = block < min(k, 4) or self.target.which == "magnitude"
        size, patience = keep + steps * block, self.patience
        if self.storage == "array":  # the direct solver is never far off
            cycle = steps * self.costs.step + self.costs.eigh(size, self.words)
            patience = min(patience, 4 + math.ceil(self.direct_time / cycle))
        return Unbroken(block, keep, size, patience, audited=audited)

    def arnoldi(self, block: int | None = None) -> Arnoldi | None:
        """None if no useful basis is much smaller than the matrix."""
        k = self.target.k
        streamed = self.storage == "array" and self.product_time(1) > self.costs.step
        block = block or (4 if streamed else min(k, 2))
        # On a disc of values, a smaller basis can settle on the second best.
        keep = block * math.ceil((1.25 * k + 19) / block)
        size = min(
            keep + block * max(36 // block, 8, keep // block), 2 * self.short // 3 // block * block
        )
        if self.costs.quiet_cores and keep + 6 * block <= self.costs.quiet_cores[0]:
            size = min(size, self.costs.quiet_cores[0] // block * block)
        return (
            Arnoldi(block, keep, size, patience=2**31 - 1, stride=4)
            if size >= keep + 3 * block
            else None
        )

    def refinement(self) -> Lanczos | None:
        """From k pairs that are known to be the leading ones."""
        block = max(self.target.k, 4)
        plan = Lanczos(block, block, block * max(4, 40 // block), patience=20, refines=True)
        return plan if 2 * plan.size <= self.short else None

    def subspace_iteration(self) -> Krylov | None:
        """For a batch of small Gram matrices, where products cost less than a basis does."""
        block = 4 * math.ceil(self.target.k / 2)
        # It has no audit, so it must not be handed a start.
        if (
            self.start
            or self.costs.host_waits
            or self.count < _LARGE_BATCH
            or not 5 * block <= self.short <= 200
        ):
            return None
        growth = Chebyshev(semidefinite=True)
        return Krylov(block, block, block, growth, False, self.patience, first_floor=0.5)

    def preconditioned(self, narrow: bool = False) -> Krylov | None:
        """Only at one end of a Hermitian spectrum can the large values be unwanted."""
        block = self.target.k + 1 if narrow else 4 * math.ceil(self.target.k / 4 + 1)
        one_end = self.kind is Hermitian and self.target.which != "magnitude"
        plan = Krylov(block, block, 2 * block, Preconditioned(), audited=narrow)
        return plan if one_end and 3 * block <= self.short else None

    def davidson(self) -> Krylov | None:
        """Each cycle applies the preconditioner once, to the residuals that are worst."""
        k = self.target.k
        # A narrow block wastes fewest products, and a wide one takes fewest cycles.
        block = 4 * math.ceil(k / (20 if self.guided and not self.start else 4))
        keep = block * max(2, math.ceil((1.5 * k + 4) / block) * self.guided)
        audited = self.guided or self.start is not None
        plan = Krylov(block, keep, keep + block, Davidson(self.guided), audited, 50 * keep // block)
        return (
            dataclasses.replace(plan, rebuild_every=32) if keep + 2 * block <= self.short else None
        )

    def krylov(self) -> Krylov | None:
        """None if no useful basis is smaller than the matrix."""
        (k, which), costs, warm = self.target, self.costs, self.start is not None
        # Each candidate is a block width, the blocks to keep, and the blocks to add per cycle.
        if self.oversample is not None:
            candidates = [(max(k + self.oversample, 4), 1, 4, False)]
        elif warm and not self.filters:
            candidates = [(max(k, 4), 2, max(3, 64 // max(k, 4)), False)]
        else:
            shares = (3, 1.5) if costs.host_waits and self.storage == "sparse" else (1.5,)
            candidates = [(8 * math.ceil(x * k / 8), 1, 1, True) for x in shares if self.filters]
            streamed = self.storage == "array" and self.short >= 256
            narrow = (
                min(costs.free_width, 8) * (2 if k <= 24 else 4)
                if streamed
                else 4
                if k <= 16
                else 8
            )
            for block in () if warm else (narrow, 4):
                kept = math.ceil((1.125 * k + 6) / block)
                candidates.append((block, kept, max(8, kept), False))

        for block, kept, added, filtered in candidates:
            if (self.short - 1) // block < kept + min(added, 2):
                continue
            added = min(added, max(2, 2 * self.short // (3 * block) - kept))
            if costs.quiet_cores is not None:
                quiet = costs.quiet_cores[self.kind is not Hermitian] // block - kept
                added = min(added, quiet) if quiet >= 4 else added
            audited = warm or block < k or which == "magnitude"
            krylov = Krylov(block, kept * block, (kept + added) * block, audited=audited)
            growth = (
                Chebyshev(first_degree=128, max_gain=1e7, stride=16)
                if costs.host_waits
                else Chebyshev()
            )
            return dataclasses.replace(krylov, growth=growth) if filtered else krylov
        return None
