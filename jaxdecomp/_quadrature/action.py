"""f(A) x ≈ Q f(T) e₁, run until the bound of `remainder.py` is within a tolerance."""

from typing import NamedTuple

from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._backend import batch_max, repeat, xp
from jaxdecomp._linalg.full import finite
from jaxdecomp._linalg.products import everywhere, largest, reduce_columns, squared
from jaxdecomp._linalg.scaling import reciprocal
from jaxdecomp._quadrature.heights import Family, Heights
from jaxdecomp._quadrature.nodes import Nodes, coefficients, nodes_of
from jaxdecomp._quadrature.recurrence import Recurrence, Run
from jaxdecomp._quadrature.remainder import fitted, outposts, with_inside

_FIRST_TEST = 12
# An f that has been zero at every node may yet have a narrow peak between them.
_SURELY_ZERO = 256


def images(recurrence: Recurrence, run: Run, nodes: Nodes, heights: Array) -> Array:
    """g(A) on the start vectors, (n, columns, c), given (nodes, columns, c) heights of g."""
    return recurrence.combined(run, coefficients(run, nodes, heights)) * run.lengths[:, None]


class Action(NamedTuple):
    run: Run
    nodes: Nodes
    status: Array  # of f at the nodes
    # For each column, with a unit start vector:
    excess: Array  # the error bound, over what it may be
    length: Array  # of the image under the first function
    rounding: Array  # the relative error that rounding T may have caused in that
    felt: Array  # the size of the entries of T that cause it

    def images(self, recurrence: Recurrence, heights: Array) -> Array:
        return images(recurrence, self.run, self.nodes, heights)

    def or_nan(self, slack: ArrayLike) -> "Action":
        """For a derivative, which has no status: NaN where the bound is over `slack` too large."""
        failed = (~(self.excess <= slack) | (self.status != 0)) & (self.run.lengths != 0)
        lengths = xp.where(failed, xp.nan, self.run.lengths)
        return self._replace(run=self.run._replace(lengths=lengths))


def _judged(run: Run, f: Heights, family: Family, tol: Array, eps: Array) -> Action:
    nodes, (_, columns) = nodes_of(run, f), run.alpha.shape
    points = with_inside(outposts(nodes, f.shift), nodes, run.depth)
    fit = fitted(family, nodes, points, f.shift, eps, run.depth)

    def over_rows(sums: tuple[Array, ...], maxima: tuple[Array, ...]) -> list[Array]:
        arrays = xp.broadcast_arrays(*sums, *maxima)
        flat = [x.reshape(len(x), -1) for x in arrays]
        found = reduce_columns(flat[: len(sums)], flat[len(sums) :], joint=True)
        return [x.reshape(columns, -1) for x in found]

    weighted, moved = nodes.weighted(fit.heights / fit.unit), nodes.weighted(fit.moved) ** 2
    squares, noise, felt, is_undefined, residual = over_rows(
        (squared(finite(weighted)), moved, moved * nodes.sizes[..., None]),
        (~xp.isfinite(weighted), xp.abs(nodes.last)[..., None]),
    )
    length, rounding = xp.sqrt(squares), xp.sqrt(noise)
    # Near a node the weight is at most 1.
    (error,) = over_rows((), (fit.remainders / xp.maximum(fit.inverse, 1),))
    excess = xp.where(error == 0, 0, xp.minimum(error / (tol * length + rounding / 4), 1 / eps))
    is_unseen = (xp.arange(length.shape[1]) == 0) & (length == 0) & (run.depth < _SURELY_ZERO)
    excess = xp.where(((is_undefined > 0) | is_unseen) & (residual > 0), 1 / eps, excess)
    return Action(
        run,
        nodes,
        nodes.status(f, fit.heights[..., 0]),
        reduce_columns(maxima=[excess.T])[0],
        (length * fit.unit)[:, 0],
        (rounding * reciprocal(length))[:, 0],
        (felt * reciprocal(noise))[:, 0],
    )


class _State(NamedTuple):
    found: Action
    goal: Array  # the depth of the next test
    is_open: Array


def converge(
    recurrence: Recurrence, block: Array, f: Heights, family: Family, tol: Array, needed: Array
) -> Action:
    """A run from `block`, until each of the `family` is within its `tol`, or to its last step."""
    steps, run = recurrence.memory.steps, recurrence.begin(block)

    def stretch(state: _State) -> _State:
        old, goal = state.found, state.goal
        run = recurrence.advance(old.run.ended(old.excess <= 1), goal)
        found = _judged(run, f, family, tol, recurrence.eps)
        # Convergence speeds up as it goes, so aim a little short.
        taken, depth = (x.astype(tol.dtype) for x in (run.depth - old.run.depth, goal))
        rate = 1.2 * xp.log(old.excess / found.excess) / taken
        more = xp.where(rate > 0, xp.log(found.excess) / rate + 1, xp.inf)
        more = xp.clip(largest(xp.where(found.excess > 1, more, 0)), 2 + depth / 8, depth)
        is_open = needed & (found.status == 0) & ~everywhere(found.excess <= 1) & (goal < steps)
        return _State(found, xp.minimum(goal + batch_max(more.astype(xp.int32)), steps), is_open)

    zeros = xp.zeros_like(run.lengths)
    blank = Action(run, Nodes.blank(run), xp.int32(0), zeros + 1 / recurrence.eps, *[zeros] * 3)
    first = _State(blank, xp.int32(min(_FIRST_TEST, steps)), needed)
    return repeat(lambda state: state.is_open, stretch, first).found
