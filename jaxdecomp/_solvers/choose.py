"""Which solver runs, and what stands behind it. The choice depends on shapes and storage alone."""

import functools
import math
from dataclasses import replace

from jaxdecomp._jax.platform import on_cpu
from jaxdecomp._kernels.svd import JACOBI_SVD
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.outline import Outline
from jaxdecomp._problems.base import Problem, Target
from jaxdecomp._problems.general import General
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.least import Least
from jaxdecomp._problems.pencil import Pencil
from jaxdecomp._solvers.base import ByPlatform, Fallback, Solver
from jaxdecomp._solvers.costs import ACCELERATOR, CPU
from jaxdecomp._solvers.direct import Direct
from jaxdecomp._solvers.direct_eig import DirectEig
from jaxdecomp._solvers.gram import ViaGram
from jaxdecomp._solvers.lanczos import Lanczos
from jaxdecomp._solvers.newton import GUARDS, Newton
from jaxdecomp._solvers.plans import Case, Start
from jaxdecomp._solvers.reduced import Reduced, Whitened

# Sparse and matrix-free input is never turned into an array with more entries than this.
MAX_DENSIFIED = 25_000_000
# XLA reserves a fallback's memory whether or not it runs. So input that is not an array, and an
# array that it would gather from several devices, has a direct one only up to these many entries.
_MAX_FALLBACK = 2**20
_MAX_GATHERED = 2**26
# Up to this size, no iteration with a preconditioner or a B is as fast as a full decomposition.
_SMALL = 256

# Up to this size, a full decomposition of a general matrix takes under a second.
_DENSE_EIG = 1024

# From this length on, a function's fallback is chosen for its memory. It may be a model's Hessian.
_LONG_VECTORS = 2**18

_ALL_THE_PATIENCE = 2**31 - 1
# A filter that needs more cycles than this has mostly stalled, on its own rounding in a huge tie.
_FILTER_PATIENCE = 200


def choose(
    kind: type[Problem],
    operator: Operator | Outline,
    target: Target,
    method: str | Solver = "auto",
    *,
    start: Start = None,
    left_wanted: bool = True,
    oversample: int | None = None,
    guided: bool = False,
) -> Solver:
    """The solver for `method`. Tests and benchmarks may name one by value."""
    if isinstance(method, Solver):
        return method
    short, long = sorted(operator.shape)
    case = Case(
        kind,
        target,
        short,
        long,
        wide=operator.shape[0] < operator.shape[1],
        count=max(math.prod(operator.batch_shape), 1),
        words=operator.dtype.itemsize // 4,
        storage=operator.storage,
        sharded=operator.sharded,
        start=start,
        left_wanted=left_wanted,
        oversample=oversample,
        costs=CPU if on_cpu() else ACCELERATOR,
        guided=guided,
    )
    solver = _for_any_platform(case, method)
    if (
        isinstance(solver.expected, Direct | DirectEig)
        and operator.storage != "array"
        and short * long > MAX_DENSIFIED
    ):
        cause = 'method="dense"' if method == "dense" else f"k={target.k}"
        raise ValueError(
            f"{cause} would turn this {operator.shape[0]} x {operator.shape[1]} "
            f"{operator.storage} operator into an array, which is refused above "
            f'{MAX_DENSIFIED:,} entries; ask for a small k with method="auto"'
        )
    return solver


@functools.lru_cache(1024)
def _for_any_platform(case: Case, method: str) -> Solver:
    for_cpu = case.costs is CPU
    other = replace(case, costs=ACCELERATOR if for_cpu else CPU)
    return ByPlatform(_chosen(case, method), _chosen(other, method), for_cpu)


def _chosen(case: Case, method: str) -> Solver:
    if case.kind is General:
        return _for_general(case, method)
    if case.kind is Pencil:
        return _for_pencil(replace(case, kind=Hermitian), method)
    if case.kind is Least:
        return _for_least(case, method)
    if (
        case.guided
        and method != "dense"
        and (method != "auto" or case.short > _SMALL)
        and (first := case.davidson())
    ):
        return Fallback(first, _careful(replace(case, start=None)))
    named = {"randomized": _randomized, "lanczos": _iterative, "dense": Case.direct}
    return named.get(method, _fastest)(case)


def _for_general(case: Case, method: str) -> Solver:
    """A narrow block is quickest. One of k columns misses no copy, and takes over in doubt."""
    k, direct = case.target.k, DirectEig()
    narrow, wide = case.arnoldi(), case.arnoldi(block=k)
    if narrow is None or method == "dense" or (method == "auto" and case.short <= 96 + 4 * k):
        return direct
    at_hand = method == "auto" and _may_fall_back(case)
    if at_hand and case.short <= _DENSE_EIG:
        return Fallback(replace(narrow, patience=case.patience), direct)
    solver = Fallback(narrow, wide) if wide and narrow.block < k else narrow
    if at_hand:
        rest = (
            Fallback(replace(wide, patience=case.patience), direct)
            if wide and narrow.block < k
            else direct
        )
        solver = Fallback(replace(narrow, patience=case.patience), rest)
    return solver


def _for_pencil(case: Case, method: str) -> Solver:
    """B is factored if both are arrays, or small. Otherwise it is only ever multiplied."""
    one_end = replace(case, target=case.target._replace(which="largest"))
    careful, direct = one_end.preconditioned(), Reduced()
    if careful is None or method == "dense" or (method == "auto" and case.short <= _SMALL):
        return direct
    if method == "auto" and case.storage == "array" and not (case.sharded or case.guided):
        quick = case.lanczos() if case.iterative_time < case.direct_time else None
        return Fallback(Whitened(quick), direct) if quick else direct
    careful = replace(careful, audited=case.start is not None or case.target.which == "magnitude")
    rest: Solver = careful
    if method == "auto" and _may_fall_back(case):
        rest = Fallback(replace(careful, patience=case.patience), direct)
    first = case.davidson() if case.guided or case.target.which == "smallest" else None
    return Fallback(first, rest) if first else rest


def _for_least(case: Case, method: str) -> Solver:
    """Products need about as many steps as the condition number, so an array is decomposed."""
    target = case.target._replace(k=case.target.k + GUARDS)
    normal = replace(
        case, kind=Hermitian, target=target, long=case.short, storage="function", start=None
    )
    at_hand = (case.storage == "array" and not case.sharded) or _may_fall_back(case)
    if method == "dense" or (method == "auto" and at_hand) or not normal.preconditioned():
        return case.direct()
    filtered = normal.krylov()
    if method == "auto" and filtered and case.short * case.long <= MAX_DENSIFIED:
        return Fallback(Newton(replace(filtered, patience=30)), case.direct())
    return Newton(_iterative(normal))


def _fastest(case: Case) -> Solver:
    times = {"direct": case.direct_time, "products": case.iterative_time}
    if _may_form_gram(case) and _gram_may_resolve(case):
        square = case.formed
        solving = min(square.direct_time, square.iterative_time)
        solving /= 2 if square.subspace_iteration() else 1
        times["formed"] = case.costs.gram * case.product_time(case.short) + solving
    if (case.sharded or not _may_fall_back(case)) and (case.krylov() or "formed" in times):
        del times["direct"]
    best, quick = min(times, key=times.__getitem__), case.normal.lanczos()
    if best == "direct":
        return case.direct()
    if case.start == "relied on" and case.iterative_time < case.direct_time and case.krylov():
        return _careful(case)
    if best == "formed":
        return _from_gram(case, _on_formed_gram(case), formed=True)
    if quick is None:
        return _careful(case)
    if case.kind is Hermitian:
        return Fallback(quick, _last_resort(case))
    return _from_gram(case, quick, formed=False)


def _on_formed_gram(case: Case) -> Solver:
    square, costs = case.formed, case.costs
    quick, direct = square.lanczos(), square.direct_time
    if quick and costs.quiet_cores and quick.size <= costs.quiet_cores[0] < case.short:
        direct += case.product_time(case.short) / 2  # woken threads slow the next large products
    iterate = quick if square.iterative_time < direct else None
    return square.subspace_iteration() or iterate or square.direct()


def _from_gram(case: Case, inner: Solver, formed: bool) -> Solver:
    """Triplets from `inner`'s eigenpairs of Aᴴ A, refined on A where they fall short."""
    inner = inner.without_fallbacks()
    inner = replace(inner, checked=False) if isinstance(inner, Lanczos) else inner
    rest, refinement = _last_resort(case), case.refinement()
    if refinement and case.direct_time * case.count > case.costs.worth_refining:
        rest = Fallback(refinement, rest)
    return Fallback(_via_gram(case, inner, formed), rest)


def _via_gram(case: Case, inner: Solver, formed: bool) -> ViaGram:
    # The derivative's solve takes about 60 products with k vectors, which Aᴴ A makes cheaper.
    k = case.target.k
    saved = 60 * (case.product_time(k) - case.formed.product_time(k) / 2)
    stored = _may_form_gram(case) and case.product_time(case.short) < saved
    return ViaGram(inner, formed, stored, recheck=case.left_wanted or not formed)


def _last_resort(case: Case) -> Solver:
    if (
        case.storage == "function"
        and case.short >= _LONG_VECTORS
        and (lean := case.preconditioned(narrow=True))
    ):
        return lean
    bearable = (
        case.storage == "array"
        and not case.sharded
        and case.direct_time < case.costs.worth_iterating
    )
    return case.direct() if bearable else _careful(replace(case, start=None))


def _careful(case: Case) -> Solver:
    """The solvers that take any matrix: graded, packed or tied."""
    krylov = case.krylov()
    if krylov and _may_fall_back(case):
        return Fallback(replace(krylov, patience=case.patience), case.direct())
    return _iterative(case)


def _iterative(case: Case) -> Solver:
    krylov, preconditioned = case.krylov(), case.preconditioned()
    if krylov and preconditioned:
        patience = _FILTER_PATIENCE if case.filters else _ALL_THE_PATIENCE
        return Fallback(replace(krylov, patience=patience), preconditioned)
    return krylov or case.direct()


def _randomized(case: Case) -> Solver:
    inner = case.normal.krylov()
    refinement = replace(case, start="relied on", oversample=None).krylov()
    if inner is None or refinement is None:
        return _iterative(case)
    inner = replace(inner, first_floor=0.5)  # on A, it is σ₁ / σ times as much
    # The refinement starts from pairs that are known to be the leading ones, so it needs no audit.
    return Fallback(_via_gram(case, inner, formed=False), replace(refinement, audited=False))


def _may_fall_back(case: Case) -> bool:
    entries = case.short * case.long
    if case.storage != "array":
        return entries <= _MAX_FALLBACK
    return not case.sharded or entries <= _MAX_GATHERED or case.direct().by_range


def _may_form_gram(case: Case) -> bool:
    # The Gram matrix of a wide, row-sharded matrix would gather its shards.
    gathers = case.sharded and case.wide
    return case.kind is not Hermitian and case.storage == "array" and not gathers


def _gram_may_resolve(case: Case) -> bool:
    """Not the least values of a nearly square matrix. And tiny ones have Jacobi's rotations."""
    tiny = case.long <= JACOBI_SVD[0] and case.short <= JACOBI_SVD[1]
    return not tiny and (case.long >= 1.5 * case.short or case.target.k <= 0.7 * case.short)
