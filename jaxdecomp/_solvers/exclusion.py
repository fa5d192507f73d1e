"""The chance that Arnoldi's method has missed a better value, for any matrix.

Let w be a unit left eigenvector for λ. A cycle that starts from the block S = Q X and ends with
A Q = Q H + R C has

    wᴴ S = wᴴ R C (λ − H)⁻¹ X.

Its R starts the next cycle, so a product of such factors bounds ‖wᴴ S‖ for the random first block.
For p columns, that is below δ / √n with a chance of at most δᵖ. The bound peaks only at Ritz
values, so it is enough to look along the edge of the region of better values.
"""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxdecomp._backend import loop, select, xp
from jaxdecomp._linalg.general import inverse
from jaxdecomp._linalg.products import inner, largest, matmul, reduce_columns, squared
from jaxdecomp._linalg.scaling import reciprocal
from jaxdecomp._problems.general import General

# The chance that is left for a given better value to be hidden.
MISSED = 1e-4
_POINTS, _MAX_PROBES = 512, 4


class Cycle(NamedTuple):
    """One factor, by the eigenvectors Y of H."""

    values: Array
    entering: Array  # Y⁻¹ X
    leaving: Array  # C Y
    gram: Array  # Rᴴ R

    @classmethod
    def of(
        cls, values: Array, vectors: Array, start: Array, coupling: Array, rest: Array
    ) -> "Cycle":
        gram = inner(rest, rest).astype(values.dtype)
        return cls(values, matmul(inverse(vectors), start), matmul(coupling, vectors), gram)


def edge(problem: General, values: Array, margins: Array, is_found: Array) -> Array:
    """Points that beat the last wanted value by its margin: a grid, and one by each Ritz value.

    Right beside a value that `is_found`, another hides more easily, and matters less. So points
    there move further out.
    """
    margin, tol = margins[problem.k - 1], problem.settings.tol + problem.working_eps
    radii = xp.where(is_found, xp.minimum(margins / xp.sqrt(tol), xp.abs(values) / 100), 0)
    last, shares = values[problem.k - 1], np.linspace(-1, 1, _POINTS, dtype=margin.dtype)
    if problem.sigma is not None:  # the values are those of an inverse
        offsets = problem.from_sigma(values)
        distance = xp.abs(offsets[problem.k - 1])
        distance /= 1 + margin / (xp.abs(last) ** 2 * distance + xp.finfo(margin.dtype).tiny)
        points = problem.at_offsets(
            distance * xp.exp(1j * xp.append(np.pi * shares, xp.angle(offsets)))
        )
        outward = points / xp.abs(points)
    elif problem.target.which == "magnitude":
        outward = xp.exp(1j * xp.append(np.pi * shares, xp.angle(values)))
        points = (xp.abs(last) + margin) * outward
    else:
        high, low = reduce_columns(maxima=(values.imag[:, None], -values.imag[:, None]))
        heights, outward = (high - low + (high + low) * shares) / 2, problem.side(margin)
        points = last.real + outward * margin + 1j * xp.append(heights, values.imag)
    is_near = xp.abs(points - values[:, None]) < radii[:, None]
    return points + outward * reduce_columns(maxima=[is_near * radii[:, None]], joint=True)[0]


def doubt(
    points: Array, past: Cycle, restarts: Array, current: Cycle, spread: float
) -> tuple[Array, Array]:
    """The bound over what it may be, at the worst of the `points`, and that point.

    `past` has a row for each of the `restarts`. The start's random entries have this `spread`.
    """
    block, count = len(current.gram), len(points)
    probes = min(block, _MAX_PROBES)
    State = tuple[Array, Array, Array]

    def through(index: Array, state: State) -> State:
        product, logs, least = state
        row = jax.tree.map(lambda x: x[xp.minimum(index, len(x) - 1)], past)
        cycle = select(index < restarts, row, current)
        along = matmul(cycle.entering, product).reshape(-1, probes, count)
        along *= reciprocal(points - cycle.values[:, None, None])
        product = matmul(cycle.leaving, along.reshape(len(along), -1))
        terms = squared(product), (product.conj() * matmul(cycle.gram, product)).real
        size, bound = reduce_columns([x.reshape(-1, count) for x in terms], joint=True)
        # Rounding can make the Gram matrix indefinite.
        bound = xp.abs(bound) + xp.finfo(size.dtype).eps * size * largest(xp.abs(cycle.gram))
        product *= xp.tile(reciprocal(xp.sqrt(size)), probes)
        return product, logs + xp.log(size), xp.fmin(least, logs + xp.log(bound))

    first = xp.repeat(xp.eye(block, probes, dtype=points.dtype), count, axis=1)
    zeros = xp.zeros(count, points.real.dtype)
    least = loop(restarts + 1, through, (first, zeros, zeros))[2]
    return xp.exp(largest(least) / 2) / (spread * MISSED ** (1 / probes)), points[xp.argmax(least)]
