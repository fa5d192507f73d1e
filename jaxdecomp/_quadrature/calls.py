"""The Lanczos tridiagonalisation itself, and spectral densities by quadrature on it."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdecomp._api.options import check_count, make_settings, square_operator
from jaxdecomp._failure import brief, refuse_bad_input
from jaxdecomp._jax.pytree import pytree
from jaxdecomp._jax.transforms import beside, compiled, is_traced, over_batch
from jaxdecomp._linalg.products import column_norms
from jaxdecomp._linalg.random import random_block
from jaxdecomp._linalg.scaling import power_of_two
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.convert import as_array
from jaxdecomp._problems.base import Settings, Target
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._quadrature.gauss import gauss_rule
from jaxdecomp._quadrature.recurrence import tridiagonalize
from jaxdecomp._quadrature.tangent import differentiable_lanczos
from jaxdecomp._status import Status, fault, first_fault

_MAX_PROBES = 2**20
_MAX_SMALL_ENTRIES = 2**27
_MAX_BASIS_ENTRIES = 2**35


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
        return _smooth(self, as_array(grid).astype(self.nodes.dtype), width)

    def __repr__(self) -> str:
        return f"SpectralDensity(nodes={brief(self.nodes)}, weights={brief(self.weights)})"


@compiled
def _smooth(density: SpectralDensity, grid: Array, width: Array | None) -> Array:
    nodes, weights = density.nodes[..., None, :], density.weights[..., None, :]
    if width is None:
        size = jnp.max(jnp.abs(nodes), axis=-1, keepdims=True)
        extent = jnp.ptp(nodes, axis=-1, keepdims=True)
        # A spectrum of one value has no range to go by.
        width = 0.02 * jnp.where(extent > 1e-4 * size, extent, jnp.where(size > 0, size, 1))
    heights = jax.scipy.stats.norm.pdf((grid.reshape(-1, 1) - nodes) / width) / width
    return jnp.sum(weights * heights, axis=-1)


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
    if start is not None:
        start = _start_vector(operator, start)
    settings = make_settings(operator, key=key)
    return refuse_bad_input(*_lanczos(operator, start, settings, steps=steps))


def _start_vector(operator: Operator, start: Any) -> Array:
    length, batch_shape = operator.shape[0], operator.batch_shape
    start = operator.flatten(
        jax.tree.map(lambda x: jnp.expand_dims(as_array(x), -1), start), 1
    ).squeeze(-1)
    if start.shape not in ((length,), (*batch_shape, length)):
        raise ValueError(f"start must be a vector of length {length}, but got shape {start.shape}")
    if jnp.iscomplexobj(start) and not jnp.issubdtype(operator.dtype, jnp.complexfloating):
        raise TypeError("start is complex, so the matrix must have a complex dtype too")
    usable = jnp.all(jnp.isfinite(start)) & jnp.all(jnp.any(start, axis=-1))
    if not is_traced(usable) and not jax.device_get(usable):
        raise ValueError("start must be finite and not zero")
    return jnp.broadcast_to(start.astype(operator.dtype), (*batch_shape, length))


def _posed(operator: Operator, settings: Settings) -> Hermitian:
    # No pairs are wanted: the problem serves for its checks, its scale and its shift.
    return Hermitian.pose(operator, Target(0), settings, None, by_entries=False)


@compiled
def _lanczos(
    operator: Operator, start: Array | None, settings: Settings, *, steps: int
) -> tuple[LanczosResult, Array]:
    def member(operator: Operator, start: Array | None) -> tuple[LanczosResult, Array]:
        problem = _posed(operator, settings)
        first = random_block(settings.seed(4), (operator.shape[0], 1), operator.dtype)
        if start is not None:
            first = start[:, None] / power_of_two(jnp.max(jnp.abs(start))).astype(start.dtype)
        first = first / column_norms(first).astype(first.dtype)
        found, validation = (
            tridiagonalize(problem, lax.stop_gradient(first), steps),
            problem.validation,
        )
        found = jax.tree.map(lambda x: x[0], found)
        alpha, beta, basis = differentiable_lanczos(problem.source, first, found)
        status = first_fault(
            validation.status, fault(~jnp.all(jnp.isfinite(first)), Status.NOT_FINITE)
        )
        basis = operator.unflatten(basis, 1)
        return LanczosResult(alpha * validation.scale, beta * validation.scale, basis), status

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
    return refuse_bad_input(*_density(operator, settings, steps=steps, probes=probes))


@compiled
def _density(
    operator: Operator, settings: Settings, *, steps: int, probes: int
) -> tuple[SpectralDensity, Array]:
    length = operator.shape[0]

    def member(operator: Operator) -> tuple[SpectralDensity, Array]:
        problem = _posed(operator, settings)
        negative = random_block(settings.seed(4), (length, probes), jnp.float32) < 0
        starts = jnp.where(negative, -1, 1).astype(operator.dtype) / length**0.5
        found = tridiagonalize(problem, starts, steps)
        nodes, weights = jax.vmap(partial(gauss_rule, problem))(starts.T[..., None], found)
        density = SpectralDensity(
            nodes.ravel() * problem.validation.scale, weights.ravel() / probes
        )
        return density, problem.validation.status

    return over_batch(member, operator.batch_shape)(operator)
