"""From a problem and its plan to pairs: one fast path, its verification, and one fallback."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
from jax import Array

from jaxdecomp._backend import branch, on_host, when, xp
from jaxdecomp._jax.double import has_more_digits, in_double
from jaxdecomp._linalg.full import full_eigh
from jaxdecomp._linalg.masks import lower
from jaxdecomp._linalg.products import (
    everywhere,
    is_orthonormal,
    matmul,
    reduce_columns,
)
from jaxdecomp._linalg.scaling import epsilon, root
from jaxdecomp._operators.base import Scaled
from jaxdecomp._problems.base import Problem
from jaxdecomp._problems.records import Pairs
from jaxdecomp._problems.singular import Singular
from jaxdecomp._rounding import ONE_CHECK_FLOOR
from jaxdecomp._solvers.chebyshev import filtered_lanczos
from jaxdecomp._solvers.davidson import Seen, davidson
from jaxdecomp._solvers.lanczos import Estimates, Goal, Offset, lanczos
from jaxdecomp._solvers.plan import (
    TINY,
    Plan,
    Route,
    davidson_block,
    lanczos_sizes,
    restarts_before_dense,
)
from jaxdecomp._solvers.verify import is_complete, judged, may_lack_values, probe_count, small_end

Posed = TypeVar("Posed", bound=Problem)

# An estimate within this many eps of the norm has few digits. For Aᴴ A, it may be out of order too.
_RESOLVED = 100


def solve(plan: Plan, problem: Problem) -> Pairs:
    """The wanted pairs, or the best effort. It does no work unless `problem.usable`."""
    start = problem.start if plan.warm else None
    if plan.first in ("gram", "lanczos"):
        tried = _fast_path(plan, problem.prepared(), start)
    elif plan.first == plan.fallback:  # the dense solver, first in the input's precision
        tried = _dense(problem, last_resort=False)
    else:
        tried = _careful(plan, plan.first, problem, start)
    if plan.fallback is None:
        return tried
    return with_fallback(
        problem,
        tried,
        lambda rest: _careful(
            plan, plan.fallback, rest, tried.vectors[0], (tried.rounding, tried.width)
        ),
    )


def with_fallback(problem: Posed, tried: Pairs, careful: Callable[[Posed], Pairs]) -> Pairs:
    """`careful` takes over where the first solver has failed, with what is left of `max_iter`."""
    settings = problem.settings._replace(max_iter=problem.settings.max_iter - tried.restarts)
    left_out: dict[str, Any] = {"gram": None, "rounding": None}  # no branch need copy these

    def take_over() -> Pairs:
        found = careful(dataclasses.replace(problem, settings=settings))
        matvecs, dropped = tried.matvecs + found.matvecs, tried.dropped and found.dropped
        return found._replace(matvecs=matvecs, dropped=dropped, **left_out)

    # A `max_iter` so small that it has run out starts no fallback.
    needed = problem.usable & ~tried.converged & (settings.max_iter > 0)
    with jax.named_scope("fallback"):
        found = when(needed, take_over, tried._replace(**left_out))
    return found._replace(gram=tried.gram, rounding=tried.rounding)


def _careful(
    plan: Plan,
    route: Route | None,
    problem: Problem,
    start: Array | None,
    seen: Seen | None = None,
) -> Pairs:
    is_widened = plan.double and has_more_digits(problem)

    def run(point: tuple[Problem, Seen | None]) -> Pairs:
        problem, seen = point
        problem = problem.widened() if plan.double else problem
        if route == "dense":
            return _dense(problem, last_resort=True, is_widened=is_widened)
        preconditioned = getattr(problem, "preconditioner", None) is not None
        may_miss = preconditioned or start is not None or problem.target.which == "magnitude"
        block = davidson_block(problem.k, problem.lengths[0], problem.storage, preconditioned)
        block = max(block, probe_count(problem))
        if not (plan.double and plan.centred):
            return davidson(problem, block, problem.start, seen, may_miss)
        # Centring has spread an outlier's size over all rows, so the input's floor says too little.
        eps = xp.full_like(problem.shift, epsilon(problem.shift.dtype))
        finer = dataclasses.replace(problem, validation=problem.validation._replace(eps=eps))
        seen = seen and (seen[0]._replace(unit=eps, eps=eps), seen[1])
        found = davidson(finer, block, problem.start, seen, may_miss)
        sizes = found.rounding.sizes(found.vectors)
        return found._replace(errors=found.errors + problem.errors(found.values, sizes))

    point = dataclasses.replace(problem, start=start), seen
    is_function = route == "davidson" and problem.storage == "function"
    return in_double(run, point) if plan.double and not is_function else run(point)


def _dense(problem: Problem, last_resort: bool, is_widened: bool = False) -> Pairs:
    (found, ritz), k = problem.decompose(), problem.k
    if not (is_widened or problem.has_mass):  # those have digits to spare, or are quotients already
        ritz = ritz.with_quotients()
    values, errors = ritz.values, problem.errors(ritz.values, found.sizes)
    every = values, errors, ritz.residual_norms, *ritz.vectors
    if problem.target.which == "smallest":
        every = tuple(x[..., ::-1] for x in every)

    def in_order() -> tuple[Array, ...]:
        order = problem.best_first(*every[:2])
        return tuple(x[..., order] for x in every)

    # They mostly are in order already. A branch costs kernels, but spares a large batch the sort.
    if on_host() or len(values) <= TINY:
        priority = problem.priority(*every[:2])
        is_sorted = everywhere(xp.append(priority[1:] <= priority[:-1], True))
        values, errors, residuals, *vectors = branch(~is_sorted, in_order, lambda: every)
    else:
        values, errors, residuals, *vectors = in_order()
    highest, lowest = (x[0] for x in reduce_columns(maxima=(values[:, None], -values[:, None])))
    is_finite = xp.isfinite(values[0] - values[-1])  # NaN sorts last
    next_value = values[k] if k < len(values) else xp.full_like(highest, xp.nan)
    kept, has_digits = small_end(problem, values[:k], errors[:k], 0.0, 0.0, next_value, False)
    return Pairs(
        kept,
        tuple(x[:, :k] for x in vectors),
        residuals[:k],
        errors[:k] + xp.abs(kept - values[:k]),
        next_value=next_value,
        width=highest + lowest,
        rounding=problem.flat_rounding(xp.maximum(highest, lowest)),
        converged=~found.rough & is_finite & (last_resort or everywhere(has_digits)),
        matvecs=xp.int32(len(values)),
        restarts=xp.int32(0),
        dropped=(values[k:], vectors[0][:, k:]),
        slack=xp.zeros_like(kept),
    )


def _fast_path(plan: Plan, problem: Problem, start: Array | None) -> Pairs:
    """Ritz pairs of the Hermitian form of the problem, verified on the problem itself."""
    k, n, operator, gram, dropped = problem.k, problem.lengths[0], problem.operator, None, None
    if plan.formed or plan.first == "gram":
        assert isinstance(operator, Scaled)
        gram = operator.base.gram(operator.factor, operator.flipped)
    if plan.first == "gram":
        assert gram is not None
        (values, vectors), block = full_eigh(gram), n
        found = Estimates(
            values, vectors[:, :k], values[0], values[-1], xp.bool_(True), xp.int32(0), xp.int32(0)
        )
        dropped = root(values[k:]), vectors[:, k:]
    else:
        sizes = lanczos_sizes(k, n, problem.storage, plan.block, plan.filtered)
        assert sizes is not None
        patience = restarts_before_dense(n) if plan.fallback == "dense" else 60
        restarts = problem.settings.max_iter
        restarts = xp.minimum(restarts, patience) if plan.fallback else restarts
        product = problem.hermitian_form if gram is None else partial(matmul, gram)
        block = sizes.block
        if plan.filtered:
            found = filtered_lanczos(problem, sizes, restarts)
        elif (offset := problem.validation.offset) is not None:
            goal = Offset(problem, offset)
            found = lanczos(goal, goal.product, sizes, start, restarts)
        else:
            found = lanczos(Goal(problem), product, sizes, start, restarts)
    pairs = _verified(problem, found)
    doubtful = may_lack_values(problem, pairs, block) | (start is not None)
    matvecs = len(problem.lengths) * (k + (found.matvecs if gram is None else 0)) + n * (
        gram is not None
    )
    pairs = pairs._replace(
        matvecs=xp.int32(matvecs),
        restarts=found.restarts,
        dropped=dropped,
        gram=None if dropped else gram,
    )
    # The fallback settles a doubt, unless that is common and would take a dense decomposition.
    is_rare = block >= min(k, 4) and problem.target.which != "magnitude"
    if start is None and (is_rare or plan.fallback == "davidson"):
        return pairs._replace(converged=pairs.converged & ~doubtful)
    needed = pairs.converged & doubtful
    complete, matvecs = is_complete(problem, pairs, needed, problem.settings.seed(6))
    return pairs._replace(converged=pairs.converged & complete, matvecs=pairs.matvecs + matvecs)


def _verified(problem: Problem, found: Estimates) -> Pairs:
    k, is_svd = problem.k, isinstance(problem, Singular)
    norm = xp.maximum(found.highest, -found.lowest)
    is_resolved = xp.abs(found.values[:k]) > _RESOLVED * problem.flat_rounding().eps * norm
    sound = is_resolved[-1] | (not is_svd)
    if is_svd:
        values, lowest = root(found.values), root(found.lowest)
        found, norm = found._replace(values=values, highest=values[0], lowest=lowest), values[0]
    # Correcting an estimate that is rounding error would leave eps times that in the quotient.
    estimates = xp.where(is_resolved, found.values[:k], 0)
    ritz = problem.from_hermitian_form(estimates, found.vectors).with_quotients()
    # The quotients differ from the estimates by rounding, which must not change their order.
    # Each takes the least priority so far. At one end the bracket is zero, so that is exact.
    priority, side = problem.priority(ritz.values), problem.side(ritz.values)
    (least,) = reduce_columns(maxima=[xp.where(lower(k).T, -priority[:, None], -xp.inf)])
    ritz = ritz._replace(values=(ritz.values - side * priority) - side * least)
    # The norm of the Hermitian form of a pencil is not that of A.
    rounding = problem.flat_rounding(None if problem.has_mass else norm)
    coarse = rounding.is_too_coarse(xp.abs(ritz.values + problem.shift)) | problem.has_mass
    coarse |= ~found.converged
    rounding = problem.seeing(problem.equilibrated(rounding, coarse), ritz.values, ritz.vectors)
    verdict = judged(
        problem, ritz, rounding, found.values[k], found.highest - found.lowest, ONE_CHECK_FLOOR
    )
    sound &= is_orthonormal(found.vectors, 2 * rounding.default_tol)
    return verdict.pairs._replace(converged=verdict.pairs.converged & sound)
