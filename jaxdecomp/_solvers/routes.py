"""Which solver runs, and with what sizes. Every choice here depends on shapes alone."""

import dataclasses
import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxdecomp._numerics.control import when
from jaxdecomp._numerics.pairs import Pairs, Which
from jaxdecomp._solvers.dense import solve_dense
from jaxdecomp._solvers.gram import solve_gram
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
    """Krylov if there is a `plan`, else dense; with `gram`, that solves Aᴴ A first."""

    plan: Plan | None = None
    rescue: bool = False  # decompose densely if the Krylov run does not converge
    gram: "Route | None" = None
    in_slabs: bool = False
    left_wanted: bool = True

    @property
    def dense(self) -> bool:
        return self.plan is None and self.gram is None


def choose_route(task: Task, method: str) -> Route:
    if method == "auto":
        route = _fastest(task)
    else:
        route = Route(None if method == "dense" else _plan(task, method))
    if route.dense and task.storage != "array" and math.prod(task.shape) > MAX_DENSIFIED:
        cause = 'method="dense"' if method == "dense" else f"k={task.k}"
        raise ValueError(
            f"{cause} would turn this {task.shape[0]} x {task.shape[1]} {task.storage} operator "
            f"into an array, which is refused above {MAX_DENSIFIED:,} entries; "
            'ask for a small k with method="auto"'
        )
    return route


def _fastest(task: Task) -> Route:
    short, long = sorted(task.shape)
    plan, is_array = _plan(task, "lanczos"), task.storage == "array"
    if is_array and not task.hermitian and _gram_pays(task):
        square = task._replace(shape=(short, short), hermitian=True, sharded=False)
        refinement = _plan(task._replace(warm=True), "lanczos") if short > 128 else None
        return Route(refinement, False, _fastest(square), uses_slabs(task), task.left_wanted)
    may_densify = not task.sharded and (is_array or short * long <= _MAX_RESCUED)
    if plan is None or (may_densify and _dense_pays(task)):
        return Route()
    rescue = may_densify and (short * long <= _MAX_RESCUED or task.which == "smallest")
    return Route(plan, rescue)


def uses_slabs(task: Task) -> bool:
    """Whether a Gram matrix is better summed over slabs of rows than taken as one product."""
    return not task.sharded and jax.default_backend() == "cpu"


def _dense_pays(task: Task) -> bool:
    return min(task.shape) <= (96 if not task.hermitian else 160) + 6 * task.k


def _gram_pays(task: Task) -> bool:
    short, long = sorted(task.shape)
    if task.sharded:  # the Gram matrix of the short side would gather shards along that side
        return task.shape[0] >= task.shape[1] and (
            (long >= 2 * short and short <= 800 + 16 * task.k) or _plan(task, "lanczos") is None
        )
    return long >= 2 * short and short <= 800 + 16 * task.k and short * long > 2048


def _plan(task: Task, method: str) -> Plan | None:
    """The sizes of a Krylov run, or None if no useful basis is smaller than the matrix."""
    k, length = task.k, min(task.shape)
    filtered = (
        task.hermitian
        and task.which != "magnitude"
        and (task.storage == "sparse" or (task.storage == "function" and task.which == "smallest"))
    )
    if method == "randomized":
        block = k + (max(8, k // 4) if task.oversample is None else task.oversample)
        block, kept, added = max(block, 4), 1, 4
    elif filtered:
        block, kept, added = 8 * math.ceil(1.2 * k / 8), 2, 2
    elif task.warm:
        block, kept, added = max(k, 4), 2, max(3, 64 // max(k, 4))
    else:
        block = _narrow_block(task)
        kept = math.ceil(1.25 * k / block) + 1
        added = max(8, kept)
    while True:
        added_here = min(added, (length - 1) // block - kept)
        if added_here >= 2:
            added_here = min(added_here, max(2, 2 * length // (3 * block) - kept))
            return Plan(block, kept * block, (kept + added_here) * block, filtered)
        if method == "randomized" or task.warm or (block == 4 and not filtered):
            return None
        block, kept, added, filtered = 4, math.ceil(k / 4) + 1, 8, False


def _narrow_block(task: Task) -> int:
    """Narrow blocks need fewer products in all, but an array is read once per block."""
    if task.storage != "array" or min(task.shape) < 256:
        return 4 if task.k <= 16 else 8
    if jax.default_backend() != "cpu":
        return 16 if task.k <= 16 else 32
    return 8 if task.k <= 64 else 16


def solve(problem: Problem, route: Route, may_rescue: jax.Array) -> Pairs:
    """Run `route`. `may_rescue` is false where the user has capped the work with `max_iter`."""
    if route.gram is not None:
        square = route.gram
        return solve_gram(
            problem,
            lambda squared: solve(squared, square, may_rescue),
            route.plan,
            route.in_slabs,
            route.left_wanted,
        )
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
