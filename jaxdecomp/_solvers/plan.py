"""Which solver runs, and what stands behind it. The choice depends on shapes and storage alone."""

import math
from typing import Literal, NamedTuple

from jaxdecomp._backend import on_host
from jaxdecomp._jax.platform import on_cpu
from jaxdecomp._jax.transforms import is_traced
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.outline import Outline
from jaxdecomp._problems.base import Problem
from jaxdecomp._problems.records import Target
from jaxdecomp._problems.singular import Singular

# Sparse and matrix-free input is never turned into an array with more entries than this.
MAX_DENSIFIED = 25_000_000
# XLA reserves a fallback's memory whether or not it runs. So input that is not an array has a dense
# one only up to the first of these many entries, and a sharded array up to the second.
_MAX_FALLBACK = 2**20
_MAX_COPIED = 2**26
# An iteration copies an array only up to this many entries.
_MAX_WIDENED = 2**22
# Up to this short side, a dense SVD mends a steep spectrum about as soon as an iteration.
_MAX_DENSE_SVD = 1024
# Up to this size, no iteration with a preconditioner or a B is as fast as a dense decomposition.
_SMALL = 256
# Matrices up to this size come in large batches, where double precision is several times as slow.
TINY = 32
# The largest projected matrix whose eigenpairs leave a CPU's BLAS threads asleep. Once awake, they
# spin against XLA's for about 0.1 s.
QUIET_SIZE = 63

Route = Literal["dense", "gram", "lanczos", "davidson", "arnoldi", "inverse"]
# Where (A − σB)⁻¹ comes from.
Factors = Literal["array", "sparse", "given"]


class Plan(NamedTuple):
    first: Route = "dense"
    fallback: Route | None = None
    formed: bool = False  # Aᴴ A, or the inverse, is taken as an array and not by products
    double: bool = False  # the dense solver and Davidson's work in double precision
    warm: bool = False  # the first solver starts from `init`
    block: int | None = None  # for Arnoldi, and for Lanczos where the user has set it
    filtered: bool = False  # Lanczos runs on a Chebyshev polynomial of A
    factors: Factors | None = None  # with a shift; without, the host may factor if that pays
    centred: bool = False  # the operator is centred data


class Sizes(NamedTuple):
    """Of a restarted block Krylov basis. All are multiples of `block`."""

    block: int
    keep: int  # vectors that survive a restart
    size: int


def lanczos_sizes(
    k: int, n: int, storage: str, block: int | None = None, filtered: bool = False
) -> Sizes | None:
    """None if no useful basis is much smaller than the matrix.

    Narrow blocks need fewer products in all. But an array is read once for a whole block, and an
    accelerator wants few, wide steps.
    """
    if block is not None:
        steps = 4
    elif filtered:
        block, steps = 4 if k <= (16 if on_host() else 4) else 8 if k <= 32 else 16, 8
    elif storage != "array" and (on_cpu() or storage == "function"):
        block, steps = (1, 12) if k == 1 else (2 if k <= 12 else 4 if k <= 24 else 8, 8)
    elif on_host() and k <= 2:  # narrow blocks are multiplied column by column there
        block, steps = k, 16
    elif on_cpu():
        # On the host, a step costs more in Python than in products.
        most_narrow = 5 if on_host() and n >= _SMALL else 12 if n > 2400 else 32
        block, steps = 8 if k > most_narrow else 4, 11
    else:
        block, steps = min(16 if k <= 8 else 32 * math.ceil(k / 128), max(n // 16, 1)), 10
    kept = math.ceil((1.125 * k + 4) / block)
    steps = min(max(steps, math.ceil(0.8 * kept)), 2 * n // (3 * block) - kept)
    is_near_xla = on_cpu() and not (on_host() and storage == "array")
    if is_near_xla and (kept + 3) * block <= QUIET_SIZE and 2 * kept * block <= QUIET_SIZE + 16:
        steps = min(steps, QUIET_SIZE // block - kept)
    return Sizes(block, kept * block, (kept + steps) * block) if steps >= max(2, kept / 2) else None


def inverse_sizes(k: int, n: int) -> Sizes | None:
    """For Lanczos on an inverse. Four columns cost two solves, and hold a square's double modes."""
    block = (2 if k <= 2 else 4) if on_cpu() else 16
    kept = math.ceil((1.125 * k + 5) / block)
    steps = min(max(10, 2 * kept) if on_cpu() else max(4, kept), 2 * n // (3 * block) - kept)
    return Sizes(block, kept * block, (kept + steps) * block) if steps >= max(3, kept / 2) else None


def factors_for(a: Operator, b: Operator | None, solve: Operator | None) -> Factors:
    storages = {x.storage for x in (a, b) if x is not None}
    if solve is None and "function" in storages:
        raise ValueError(
            "an operator cannot be factored; pass solve, a function that applies (A − σB)⁻¹ to a "
            "vector, or for eig with no sigma, B⁻¹"
        )
    return "given" if solve is not None else "array" if "array" in storages else "sparse"


def choose_near(outline: Outline, k: int, method: str, factors: Factors, has_mass: bool) -> Plan:
    """For `eigh` with a shift. The dense solver needs a definite B, so it serves only without."""
    n = outline.shape[0]
    is_small = inverse_sizes(k, n) is None or method == "dense"
    if is_small:
        refuse_densifying(Plan(), outline, k, method)
    if not has_mass and (is_small or (method == "auto" and n <= _SMALL)):
        return Plan(double=outline.storage != "function")
    is_at_hand = method == "auto" and (factors == "array" or may_decompose(outline))
    fallback: Route | None = "dense" if is_at_hand else None
    return Plan("inverse", fallback, is_small, double=factors != "given", factors=factors)


def davidson_block(k: int, n: int, storage: str, preconditioned: bool = False) -> int:
    """Guard vectors widen the gap that each correction has to cross. A function may be huge."""
    if preconditioned or (storage == "function" and n >= 2**18):
        return k + 1 + k // 16
    return 4 * math.ceil((1.125 * k + 2) / 4)


def may_decompose(operator: Operator | Outline) -> bool:
    """Whether a dense decomposition may stand behind an iteration."""
    short, long = sorted(operator.shape)
    if operator.storage != "array":
        return short * long <= _MAX_FALLBACK
    return not operator.sharded or short * long <= _MAX_COPIED or long >= 8 * short


def restarts_before_dense(n: int) -> int:
    """By then, a dense decomposition would have taken about as long."""
    return min(max(40, n // 12), 400)


def choose(
    kind: type[Problem],
    operator: Operator | Outline,
    target: Target,
    method: str | Plan = "auto",
    *,
    warm: bool = False,
    oversample: int | None = None,
    preconditioned: bool = False,
    centred: bool = False,
    is_sparse: bool = False,
) -> Plan:
    """The plan for `method`. Tests and benchmarks may name one by value.

    `is_sparse` says that all the matrices are, so that the host may factor them.
    """
    if isinstance(method, Plan):
        return method
    (k, which), (short, long), storage = target, sorted(operator.shape), operator.storage
    is_svd, is_array, is_auto = issubclass(kind, Singular), storage == "array", method == "auto"
    # Rounding can cost the smallest values all their digits, and centring those beside an outlier.
    double = which == "smallest" or (centred and is_array)
    is_tiny = which == "smallest" and long <= TINY
    dense = Plan(fallback="dense" if is_tiny else None, double=double)
    at_hand = may_decompose(operator)
    block = None if oversample is None else k + oversample
    block = max(block or k, 4) if warm else block
    filtered = storage == "sparse" and not (is_svd or warm) and which != "magnitude"
    has_lanczos = lanczos_sizes(k, short, storage, block, filtered) is not None
    has_davidson = 3 * davidson_block(k, short, storage) <= short
    # From this size on, an iteration is quicker than a dense decomposition.
    # A batch shares the cost of each step.
    crossover = (
        (160 if math.prod(operator.batch_shape) < 16 else 56) + 4 * k if on_cpu() else 512 + 8 * k
    )
    gains = not is_auto or short >= crossover or not at_hand or operator.sharded

    careful: Route = "dense" if (is_auto and at_hand) or not has_davidson else "davidson"
    is_tall = long >= 2 * short or not operator.sharded
    may_form = is_svd and is_auto and is_array and is_tall and which == "largest"
    may_form &= not (operator.sharded and operator.shape[0] < operator.shape[1])
    if method == "dense":
        plan = dense
    elif is_svd and which == "smallest":  # products need as many steps as the condition number
        iterates = has_davidson and careful == "davidson"
        plan = Plan("davidson", "dense" if is_auto else None, double=True) if iterates else dense
    elif preconditioned or (kind.has_mass and not (is_array and is_auto)):
        iterates = has_davidson and (not is_auto or short > _SMALL)
        fallback: Route | None = "dense" if careful == "dense" else None
        plan = Plan("davidson", fallback, double=double, warm=warm) if iterates else dense
    elif may_form and short < crossover and short > 9 and 2 * k <= short:
        plan = Plan("gram", "dense", double=True)
    elif has_lanczos and gains and (short >= crossover or not may_form):
        if is_svd and short > _MAX_DENSE_SVD and has_davidson:
            careful = "davidson"
        # Forming Aᴴ A takes as long as about short / 20 products, and a large array's are slower.
        cheap = (300 + 10 * k) * (2.5 if short * long > 6e6 else 1) if on_cpu() else 2048
        cheap *= 1.5 if on_cpu() and not is_traced(operator) else 1  # NumPy forms one triangle
        # Beside stiff rows, deflation needs more digits. For those an array has to be copied.
        may_widen = not is_array or short * long <= _MAX_WIDENED
        double |= is_svd if careful == "dense" else may_widen
        plan = Plan("lanczos", careful, may_form and short <= cheap, double, warm, block, filtered)
    else:
        plan = dense
    if plan.fallback == "davidson" and is_array and short * long > _MAX_COPIED:
        plan = plan._replace(double=False)
    plan = plan._replace(centred=centred and is_array)
    is_plain = is_auto and not (warm or preconditioned) and plan.first != "dense"
    if is_sparse and which == "smallest" and is_plain:
        plan = plan._replace(factors="sparse")
    return refuse_densifying(plan, operator, k, method)


def refuse_densifying(plan: Plan, operator: Operator | Outline, k: int, method: str) -> Plan:
    rows, columns = operator.shape
    if operator.storage == "array" or rows * columns <= MAX_DENSIFIED:
        return plan
    if plan.first == "dense":
        cause = 'method="dense"' if method == "dense" else f"k={k}"
        raise ValueError(
            f"{cause} would turn this {rows} x {columns} {operator.storage} operator into an "
            f"array, which is refused above {MAX_DENSIFIED:,} entries; ask for a small k with "
            'method="auto"'
        )
    return plan._replace(fallback=None) if plan.fallback == "dense" else plan
