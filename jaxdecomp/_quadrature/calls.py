"""The Lanczos tridiagonalisation itself, and spectral densities by quadrature on it."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._api.options import check_count, make_settings, square_operator
from jaxdecomp._backend import constant, mapped, when, xp
from jaxdecomp._failure import brief, refuse_bad_input
from jaxdecomp._jax.dispatch import dispatched
from jaxdecomp._jax.double import differentiable_in_double, has_more_digits
from jaxdecomp._jax.pytree import pytree
from jaxdecomp._jax.transforms import beside, is_traced, over_batch
from jaxdecomp._linalg.products import column_norms, largest
from jaxdecomp._linalg.random import random_block, random_signs
from jaxdecomp._linalg.scaling import epsilon, power_of_two
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.convert import as_array
from jaxdecomp._problems.base import Problem
from jaxdecomp._problems.records import Settings
from jaxdecomp._quadrature.gauss import exact_rule, gauss_rule
from jaxdecomp._quadrature.plan import enforced, may_fall_back, posed
from jaxdecomp._quadrature.recurrence import tridiagonalize
from jaxdecomp._quadrature.tangent import differentiable_lanczos
from jaxdecomp._status import Status, fault, first_fault

_MAX_PROBES = 2**20
_MAX_SMALL_ENTRIES = 2**27
_MAX_BASIS_ENTRIES = 2**35
# A run is blurred if such a share of the rows is below so many of its rounding errors. The second
# pair is for input that has no finer precision to go on in.
_BLURRED, _LOST = (0.02, 256), (0.5, 4)
_ADVICE = (
    "many rows are smaller than the rounding error of the largest; use float64, or lower a penalty"
)


class LanczosResult(NamedTuple):
    """T = Qᴴ A Q, which is real and tridiagonal.

    Attributes:
        diagonal: `(..., steps)`.
        off_diagonal: `(..., steps - 1)`, never negative.
        basis: Q, `(..., n, steps)`, or a pytree with a last axis of `steps`.

    >>> alpha, beta, Q = jd.lanczos(jnp.eye(5), 3)
    >>> alpha.round().tolist(), beta.tolist()
    ([1.0, 1.0, 1.0], [0.0, 0.0])
    """

    diagonal: Array
    off_diagonal: Array
    basis: Any


@pytree
class SpectralDensity:
    """A discrete estimate of the distribution of eigenvalues.

    `sum(weights * f(nodes))` estimates the mean of f over the eigenvalues, trace(f(A)) / n.

    Attributes:
        nodes: `(..., probes * steps)`.
        weights: the same shape; they sum to 1.

    >>> density = jd.spectral_density(jnp.diag(jnp.arange(101.0)), steps=10, probes=2)
    >>> round(float(density.weights @ density.nodes), 2)
    50.0
    """

    nodes: Array
    weights: Array

    def smooth(self, grid: ArrayLike, width: ArrayLike | None = None) -> Array:
        """The density at the points of `grid`, blurred by a Gaussian: shape `(..., len(grid))`.

        `width` is the Gaussian's standard deviation, by default 2% of the nodes' range.

        >>> grid = jnp.linspace(-1, 2, 301)
        >>> curve = jd.spectral_density(jnp.diag(jnp.linspace(0, 1, 200))).smooth(grid)
        >>> round(float(jnp.trapezoid(curve, grid)), 3)
        1.0
        """
        width = None if width is None else beside(self, width, self.nodes.dtype)
        return _smooth(self, as_array(grid), width)

    def __repr__(self) -> str:
        return f"SpectralDensity(nodes={brief(self.nodes)}, weights={brief(self.weights)})"


@dispatched
def _smooth(density: SpectralDensity, grid: Array, width: Array | None) -> Array:
    nodes, weights = density.nodes[..., None, :], density.weights[..., None, :]
    if width is None:
        size = xp.max(xp.abs(nodes), axis=-1, keepdims=True)
        extent = xp.ptp(nodes, axis=-1, keepdims=True)
        # A spectrum of one value has no range to go by.
        width = 0.02 * xp.where(extent > 1e-4 * size, extent, xp.where(size > 0, size, 1))
    distances = (grid.astype(nodes.dtype).reshape(-1, 1) - nodes) / width
    heights = xp.exp(-(distances**2) / 2) / (width * (2 * np.pi) ** 0.5)
    return xp.sum(weights * heights, axis=-1)


def _check_size(operator: Operator, steps: int, probes: int) -> None:
    for name, entries, limit in (
        ("probes · steps²", probes * steps**2, _MAX_SMALL_ENTRIES),
        ("probes · steps · n", probes * steps * operator.shape[0], _MAX_BASIS_ENTRIES),
    ):
        if entries > limit:
            raise ValueError(
                f"{steps:,} steps from {probes:,} probes would hold {name} = {entries:,} numbers "
                f"at once, and the limit is {limit:,}; ask for fewer"
            )


def lanczos(a: Any, steps: int, *, start: Any = None, key: Array | None = None) -> LanczosResult:
    """`steps` steps of the Lanczos process, with full reorthogonalisation. Differentiable.

    At a breakdown the off-diagonal entry is 0, and the basis goes on in a random direction.

    Args:
        a: a Hermitian array or sparse matrix of shape `(..., n, n)`, or an `Operator`.
        steps: the size of T, from 1 to n.
        start: the first vector, `(n,)`, `(..., n)` or a pytree, of any length. Random by default.
        key: a PRNG key for the random vectors. `None` means a fixed one.

    >>> a = jnp.array([[2.0, 1.0], [1.0, 3.0]])
    >>> T = jd.lanczos(a, 2, start=jnp.array([1.0, 0.0]))
    >>> T.diagonal.round().tolist(), T.off_diagonal.round().tolist()
    ([2.0, 3.0], [1.0])
    """
    operator = square_operator(a)
    steps = check_count("steps", steps, 1, operator.shape[0])
    _check_size(operator, steps, 1)
    start = None if start is None else _checked_start(operator, start)
    settings = make_settings(operator, key=key)
    return refuse_bad_input(*_lanczos(operator, start, settings, steps=steps))


def _checked_start(operator: Operator, start: Any) -> Any:
    is_tree = operator.storage == "function"
    start = jax.tree.map(as_array, start) if is_tree else as_array(start)
    length, found = operator.shape[0], jax.eval_shape(_as_column, operator, start)
    if found.shape[:-1] not in ((length,), (*operator.batch_shape, length)):
        raise ValueError(
            f"start must be a vector of length {length}, but got shape {found.shape[:-1]}"
        )
    if found.dtype.kind == "c" and operator.dtype.kind != "c":
        raise TypeError("start is complex, so the matrix must have a complex dtype too")
    if not is_traced(usable := _is_usable(operator, start)) and not jax.device_get(usable):
        raise ValueError("start must be finite and not zero")
    return start


def _as_column(operator: Operator, start: Any) -> Array:
    return operator.flatten(jax.tree.map(lambda x: xp.expand_dims(x, -1), start), 1)


@dispatched
def _is_usable(operator: Operator, start: Any) -> Array:
    column = _as_column(operator, start)
    return xp.all(xp.isfinite(column)) & xp.all(xp.any(column != 0, axis=-2))


@dispatched
def _lanczos(
    operator: Operator, start: Any, settings: Settings, *, steps: int
) -> tuple[LanczosResult, Array]:
    def member(operator: Operator, start: Array | None) -> tuple[LanczosResult, Array]:
        problem = posed(operator, settings)
        if start is None:
            start = random_block(settings.seed(4), (operator.shape[0], 1), operator.dtype)
        first = start / power_of_two(xp.max(xp.abs(start))).astype(start.dtype)
        first = first / column_norms(first).astype(first.dtype)
        found = tuple(x[0] for x in tridiagonalize(problem, constant(first), steps))
        alpha, beta, basis = differentiable_lanczos(problem.source, first, found)  # type: ignore[arg-type]
        validation = problem.validation.refusing(~xp.all(xp.isfinite(first)), Status.NOT_FINITE)
        basis, scale = operator.unflatten(basis, 1), validation.scale
        return LanczosResult(alpha * scale, beta * scale, basis), validation.status

    if start is not None:
        start = _as_column(operator, start).astype(operator.dtype)
        start = xp.broadcast_to(start, (*operator.batch_shape, *start.shape[-2:]))
    return over_batch(member, operator.batch_shape)(operator, start)


def spectral_density(
    a: Any, *, steps: int = 64, probes: int = 16, key: Array | None = None
) -> SpectralDensity:
    """The distribution of all eigenvalues, by stochastic Lanczos quadrature. Differentiable.

    Each probe, a vector of random signs, gives a Gauss rule that is exact for polynomials of
    degree below `2 * steps`. The probes run as one batch, in memory for `probes * steps` vectors.

    Args:
        a: a Hermitian array or sparse matrix of shape `(..., n, n)`, or an `Operator`.
        steps: Lanczos steps per probe, cut to n. More resolve finer detail.
        probes: random vectors to average over. The noise falls as 1 / √probes.
        key: a PRNG key for the probes. `None` means a fixed one.

    >>> density = jd.spectral_density(jnp.diag(jnp.linspace(1, 2, 500)), steps=20, probes=4)
    >>> round(float(500 * density.weights @ jnp.log(density.nodes)), 1)  # the log-determinant
    193.1
    """
    operator = square_operator(a)
    steps = min(check_count("steps", steps, 1), operator.shape[0])
    probes = check_count("probes", probes, 1, _MAX_PROBES)
    _check_size(operator, steps, probes)
    settings = make_settings(operator, key=key)
    return enforced(*_density(operator, settings, steps=steps, probes=probes), _ADVICE)


@dispatched
def _density(
    operator: Operator, settings: Settings, *, steps: int, probes: int
) -> tuple[SpectralDensity, Array]:
    def member(operator: Operator) -> tuple[SpectralDensity, Array]:
        problem = posed(operator, settings)
        rule, finer = partial(_sampled_rule, steps, probes), None
        if may_fall_back(operator):
            finer = partial(exact_rule, problem, probes * steps)
        elif operator.storage != "function" and has_more_digits(problem):
            finer = partial(differentiable_in_double, partial(rule, _BLURRED), problem)
        found = rule(_BLURRED if finer else _LOST, problem)
        found = when(found[2] != 0, finer, found) if finer else found
        density = SpectralDensity(found[0] * problem.validation.scale, found[1])
        return density, first_fault(problem.validation.status, found[2])

    return over_batch(member, operator.batch_shape)(operator)


def _sampled_rule(
    steps: int, probes: int, limit: tuple[float, int], problem: Problem
) -> tuple[Array, Array, Array]:
    """The nodes and weights from all probes, and the status."""
    (length,), dtype = problem.lengths, problem.dtype
    validation = problem.validation._replace(eps=xp.full_like(problem.shift, epsilon(dtype)))
    problem = dataclasses.replace(problem, validation=validation)
    starts = random_signs(problem.settings.seed(4), (length, probes), dtype) / length**0.5
    found = tridiagonalize(problem, starts, steps)
    nodes, weights = mapped(partial(gauss_rule, problem))(starts.T[..., None], found)
    status = fault(_is_blurred(problem, nodes, *limit), Status.NOT_CONVERGED)
    return nodes.ravel(), weights.ravel() / probes, status


def _is_blurred(problem: Problem, nodes: Array, share: float, roundings: int) -> Array:
    """Each step mixes the largest rows into the others, which then keep no digit of their own."""
    problem, nodes = constant((problem, nodes))
    (rows,) = problem.row_sizes(problem.flat_rounding().weights)
    noise = roundings * problem.validation.eps * largest(xp.abs(nodes))
    is_below = (rows > 0) & (rows + xp.abs(problem.shift) < noise)
    return problem.usable & (xp.mean(is_below) > share)
