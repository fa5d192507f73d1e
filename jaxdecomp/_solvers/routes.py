"""Which solver runs, and with what sizes. Every choice here depends on shapes alone.

The thresholds come from the benchmark's sweep, on a CPU.
"""

import dataclasses
import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxdecomp._numerics.control import when
from jaxdecomp._numerics.full import QUIET_EIGH, QUIET_SVD
from jaxdecomp._numerics.pairs import Pairs, Which
from jaxdecomp._solvers.dense import solve_dense
from jaxdecomp._solvers.gram import GramPlan, solve_gram
from jaxdecomp._solvers.krylov import Plan, solve_krylov
from jaxdecomp._solvers.problem import Problem

# Sparse and matrix-free input is never turned into an array with more entries than this.
MAX_DENSIFIED = 25_000_000
# XLA reserves a fallback's memory whether or not it runs, so larger arrays go without one.
_MAX_RESCUED = 2**20
_CYCLES_BEFORE_RESCUE = 40


class Task(NamedTuple):
    """All that is known of a problem before its values are."""

    shape: tuple[int, int]
    k: int
    hermitian: bool
    storage: Literal["array", "sparse", "function"]
    which: Which = "largest"
    warm: bool = False
    sharded: bool = False
    left_wanted: bool = True
    oversample: int | None = None


class Route(NamedTuple):
    """Krylov if there is a `plan`, else dense. With `gram`, that is how Aᴴ A is solved first."""

    plan: Plan | None = None
    rescue: bool = False  # decompose densely if the Krylov run does not converge
    gram: GramPlan | None = None

    @property
    def dense(self) -> bool:
        return self.plan is None and self.gram is None


def choose_route(task: Task, method: str) -> Route:
    if method == "auto":
        route = _fastest(task)
    elif method == "randomized":
        route = _through_gram(task, formed=False, rescue=False)
    else:
        route = Route(_plan(task) if method == "lanczos" else None)
    if route.dense and task.storage != "array" and math.prod(task.shape) > MAX_DENSIFIED:
        cause = 'method="dense"' if method == "dense" else f"k={task.k}"
        raise ValueError(
            f"{cause} would turn this {task.shape[0]} x {task.shape[1]} {task.storage} operator "
            f"into an array, which is refused above {MAX_DENSIFIED:,} entries; "
            'ask for a small k with method="auto"'
        )
    return route


def uses_slabs(task: Task) -> bool:
    """Whether a Gram matrix is better summed over slabs of rows than taken as one product."""
    return not task.sharded and _on_cpu()


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _fastest(task: Task) -> Route:
    short, long = sorted(task.shape)
    plan, is_array = _plan(task), task.storage == "array"
    may_densify = not task.sharded and (is_array or short * long <= _MAX_RESCUED)
    if not task.hermitian:
        if _can_form_gram(task) and _forming_pays(task, plan):
            return _through_gram(task, formed=True, rescue=True)
        # One basis is faster than two, unless products dwarf both and the check's are one more.
        one_sided = long >= 2 * short or (is_array and task.k <= 24 and short <= 2000)
        if one_sided and plan is not None and not (may_densify and _dense_pays(task)):
            return _through_gram(task, formed=False, rescue=may_densify)
    if plan is None or (may_densify and _dense_pays(task)):
        return Route()
    return Route(plan, may_densify and (short * long <= _MAX_RESCUED or task.which == "smallest"))


def _dense_pays(task: Task) -> bool:
    return min(task.shape) <= 96 + 6 * task.k


def _can_form_gram(task: Task) -> bool:
    # The Gram matrix of a wide, row-sharded matrix would gather its shards.
    return task.storage == "array" and not (task.sharded and task.shape[0] < task.shape[1])


def _forming_pays(task: Task, plan: Plan | None) -> bool:
    short, long = sorted(task.shape)
    widest = (400 + 16 * task.k) // (1 if long >= 8 * short else 2)
    pays = long >= 2 * short and short <= widest
    return (pays or plan is None) if task.sharded else (pays and short * long > 2048)


def _through_gram(task: Task, formed: bool, rescue: bool) -> Route:
    short, long = sorted(task.shape)
    square = task._replace(shape=(short, short), hermitian=True)
    if formed:
        plan, rescue, _ = _fastest(square._replace(sharded=False))
        block = 8 * math.ceil(task.k / 4)
        if not task.warm and 6 * block <= short <= 200 and short >= 96:
            # Products with so small a matrix cost less than the library calls of a Krylov basis.
            plan, rescue = Plan(block, block, block, filtered=True, audited=False), True
    elif (plan := _plan(square)) is None:
        return Route()
    # Refinement starts from pairs that are known to be the leading ones, so it needs no audit.
    refinement = _plan(task._replace(warm=True, oversample=None))
    if refinement is None and not formed:
        return Route(_plan(task))
    if refinement is not None:
        refinement = None if formed and short <= 128 else refinement._replace(audited=False)
    stored = _can_form_gram(task) and long >= 2 * short and short <= 1000 + 64 * task.k
    gram = GramPlan(formed, stored, uses_slabs(task), formed and task.left_wanted, refinement)
    return Route(plan, rescue and short * (short if formed else long) <= _MAX_RESCUED, gram)


def _plan(task: Task) -> Plan | None:
    """The sizes of a Krylov run, or None if no useful basis is smaller than the matrix."""
    k, length = task.k, min(task.shape)
    # Filters pay where products are cheap beside orthogonalisation, and very many are needed.
    cheap = task.storage == "sparse" or (task.storage == "function" and task.which == "smallest")
    filtered = cheap and task.hermitian and task.which != "magnitude"
    # Each candidate is a block width, the blocks to keep, and the blocks to add per cycle.
    if task.oversample is not None:
        candidates = [(max(k + task.oversample, 4), 1, 4, False)]
    elif task.warm and not filtered:
        candidates = [(max(k, 4), 2, max(3, 64 // max(k, 4)), False)]
    else:
        candidates = [(8 * math.ceil(1.5 * k / 8), 1, 1, True)] if filtered else []
        for block in (_narrow_block(task), 4):
            kept = math.ceil((1.125 * k + 6) / block)
            candidates += [] if task.warm else [(block, kept, max(8, kept), False)]

    for block, kept, added, filtered in candidates:
        if (length - 1) // block < kept + min(added, 2):
            continue
        added = min(added, max(2, 2 * length // (3 * block) - kept))
        quiet = (QUIET_EIGH if task.hermitian else QUIET_SVD) // block - kept
        if _on_cpu() and quiet >= 2:
            added = min(added, quiet)
        return Plan(block, kept * block, (kept + added) * block, filtered, task.warm or block < k)
    return None


def _narrow_block(task: Task) -> int:
    """Narrow blocks need fewer products in all, but an array is read once per block."""
    if task.storage != "array" or min(task.shape) < 256:
        return 4 if task.k <= 16 else 8
    if not _on_cpu():
        return 16 if task.k <= 16 else 32
    return 8 if task.k <= 24 else 16


def solve(problem: Problem, route: Route, may_rescue: jax.Array) -> Pairs:
    """Run `route`. `may_rescue` is false where the user has capped the work with `max_iter`."""
    if route.gram is not None:
        square = route._replace(gram=None)
        return solve_gram(problem, route.gram, lambda squared: solve(squared, square, may_rescue))
    if route.plan is None:
        return solve_dense(problem)
    if not route.rescue:
        return solve_krylov(problem, route.plan)
    max_iter = jnp.where(may_rescue, _CYCLES_BEFORE_RESCUE, problem.max_iter)
    pairs = solve_krylov(dataclasses.replace(problem, max_iter=max_iter), route.plan)

    def rescue() -> Pairs:
        direct = solve_dense(problem)
        return direct._replace(matvecs=pairs.matvecs + direct.matvecs, dropped=None)

    return when(may_rescue & problem.usable & ~pairs.converged, rescue, pairs)
