"""A v = λ B v for any square A and B, as C v = θ v.

With a shift, C = (A − pB)⁻¹ B and θ = 1 / (λ − p), for a pole p at or beside σ. Without, C = B⁻¹ A.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._backend import loop, repeat, when, xp
from jaxdecomp._jax.pytree import pytree
from jaxdecomp._linalg.orthonormal import orthonormalize
from jaxdecomp._linalg.products import column_lengths, column_sums, largest, reduce_columns
from jaxdecomp._linalg.random import random_block
from jaxdecomp._linalg.scaling import epsilon, power_of_two
from jaxdecomp._operators.base import Operator, Scaled
from jaxdecomp._operators.inverse import Inverse
from jaxdecomp._operators.views import widened
from jaxdecomp._problems.general import Found, General

# Rounding errors in proportion to ‖C‖ reach every pair. So ‖C‖ may be at most this power of eps
# times the last wanted θ, and that many roundings of A must not make A − pB singular.
_SWAMPED, _SINGULAR = -0.18, 1000
# Otherwise the pole moves by this share of that value's distance, at most so many times.
_MOVE, _MAX_MOVES = 0.03, 4
_POWER_STEPS = 3
# C is balanced if that lowers its norm by this factor.
_UNBALANCED = 1e4
# The share of `tol` for each solve. A value near zero needs far less than one near σ.
_SOLVE_SHARE = 1e-3


@pytree
class _Quotient(Operator):
    inverse: Inverse
    numerator: Operator | None
    units: Array  # a diagonal U, as a column: this is U⁻¹ C U

    @property
    def shape(self) -> tuple[int, int]:
        return self.inverse.shape

    @property
    def dtype(self) -> np.dtype:
        return self.inverse.dtype

    def _numerator(self, block: Array, adjoint: bool) -> Array:
        if self.numerator is None:
            return block
        numerator = widened(self.numerator, self.dtype)
        return numerator.rmatmul(block) if adjoint else numerator.matmul(block)

    def matmul(self, block: Array) -> Array:
        return self.inverse.matmul(self._numerator(block * self.units, False)) / self.units

    def rmatmul(self, block: Array) -> Array:
        return self._numerator(self.inverse.rmatmul(block / self.units), True) * self.units

    def balanced(self, seed: Array) -> "_Quotient":
        """With rows of one size, if that shrinks it greatly: the unknowns differ in units then."""
        probes = random_block(seed, (self.shape[0], 2), self.dtype)
        (rows,) = reduce_columns(maxima=[xp.abs(self.matmul(probes)).T])
        top = largest(rows)
        units = power_of_two(xp.maximum(rows / top, epsilon(top.dtype) ** 2))[:, None]
        even = dataclasses.replace(self, units=units)
        helps = _UNBALANCED * largest(xp.abs(even.matmul(probes))) < top
        return dataclasses.replace(self, units=xp.where(helps, units, 1))


class _Placing(NamedTuple):
    quotient: _Quotient
    is_open: Array
    moves: Array


@pytree
class Transformed(General):
    pencil: General = dataclasses.field(kw_only=True)
    norms: tuple[Array, Array] = dataclasses.field(kw_only=True)  # of A and B

    @classmethod
    def of(cls, pencil: General, is_sparse: bool) -> "Transformed":
        pencil, one = pencil.prepared(), xp.ones_like(pencil.shift)
        a, b = pencil.operator, pencil.mass.operator if pencil.mass else None
        rows, masses = (_row_sizes(x) if x else one for x in (pencil, pencil.mass))
        norms = largest(rows), largest(xp.atleast_1d(masses))
        tol, solve = _SOLVE_SHARE * pencil.settings.tol, pencil.inverse
        if pencil.sigma is None:
            assert b is not None
            quotient = _Quotient(
                Inverse.of(b, None, 0 * one, masses, tol, solve, is_sparse), a, one
            )
        else:
            sizes = rows + xp.abs(pencil.sigma) * masses
            inverse = Inverse.of(a, b, pencil.sigma, sizes, tol, solve, is_sparse)
            quotient = _Quotient(inverse, b, xp.ones((*pencil.lengths, 1), one.dtype))
            if solve is None:
                quotient = _well_placed(pencil, quotient, norms[1], is_sparse)
        plain = dataclasses.replace(
            pencil, operator=Scaled(quotient, one), storage="function", mass=None, inverse=None
        )
        return cls(**vars(plain), pencil=pencil, norms=norms)

    @property
    def quotient(self) -> _Quotient:
        assert isinstance(self.operator.base, _Quotient)
        return self.operator.base

    @property
    def solver(self) -> Inverse:
        return self.quotient.inverse

    def from_sigma(self, values: Array) -> Array:
        assert self.sigma is not None
        return (self.solver.sigma - self.sigma) + _inverted(values)

    def at_offsets(self, offsets: Array) -> Array:
        assert self.sigma is not None
        return _inverted(offsets - (self.solver.sigma - self.sigma))

    def tolerances(self, values: Array, width: ArrayLike) -> Array:
        """With a shift, one more solve makes a residual r on C one of r / θ² on A."""
        if self.sigma is None:
            return super().tolerances(values, width) / 4
        sizes, floor = xp.abs(values), self.working_eps * -largest(-self.solver.sizes)
        relative = xp.minimum(xp.abs(self.solver.sigma * values + 1), 1)
        return sizes * (self.settings.tol / 2 * relative + floor * sizes / self.norms[1])

    def untransformed(self, right: Found, left: Array) -> tuple[General, Found, Array]:
        k, right = self.k, right._replace(norm=self.norms[0], mass_norm=self.norms[1])
        left = widened(self.solver, left.dtype).rmatmul(left / self.quotient.units)
        if self.sigma is None:
            return self.pencil, right, left
        images = self.images((xp.hstack([right.vectors, right.basis]),))[0] * self.quotient.units
        vectors = images[:, :k] / right.values[:k]
        lengths = column_lengths(vectors)
        found = right._replace(
            values=self.solver.sigma + _inverted(right.values),
            vectors=vectors / lengths,
            basis=orthonormalize(images[:, k:], self.settings.seed(1)),
            matvecs=right.matvecs + 3 * k,
        )
        return self.pencil, found, left * (lengths / right.values[:k].conj())


def _row_sizes(problem: General) -> Array:
    return problem.row_sizes(problem.flat_rounding().weights)[0]


def _inverted(values: Array) -> Array:
    least = float(xp.finfo(values.dtype).tiny) ** 0.25
    return 1 / xp.where(xp.abs(values) < least, least, values)


def _well_placed(
    pencil: General, quotient: _Quotient, mass_norm: Array, is_sparse: bool
) -> _Quotient:
    """C, balanced, at σ, or if σ is too near an eigenvalue, at a pole beside it.

    Locking that value instead would take its left vectors, which a defective one lacks.
    """
    first = quotient.inverse
    k, eps, seed = pencil.k, epsilon(first.tol.dtype), pencil.settings.seed(3)
    rounding = eps / xp.mean(1 / first.sizes) / mass_norm  # of a value

    def test(state: _Placing) -> _Placing:
        even = dataclasses.replace(quotient, inverse=state.quotient.inverse).balanced(seed)
        old = even.inverse

        def power_step(_: Array, last: tuple[Array, Array]) -> tuple[Array, Array]:
            images = even.matmul(last[0])
            return orthonormalize(images, seed), images

        block = random_block(seed, (pencil.lengths[0], k), old.dtype)
        basis, images = loop(_POWER_STEPS, power_step, (block, block))
        norm, least = (
            largest(column_lengths(images)),
            xp.abs(column_sums(basis.conj() * images))[-1],
        )
        is_singular = ~(norm * _SINGULAR * rounding < 1)
        is_open = state.is_open & (is_singular | (norm > eps**_SWAMPED * least))
        # A defective value needs a far longer move than the rounding error.
        longer = 300 * xp.maximum(xp.abs(old.sigma - first.sigma), _SINGULAR * rounding)
        move = _MOVE * (1 + state.moves.astype(norm.dtype)) / least
        pole = first.sigma - xp.fmax(move, xp.where(is_singular, longer, 0))
        new = when(
            is_open,
            lambda: Inverse.of(old.a, old.b, pole, old.sizes, old.tol, None, is_sparse),
            old,
        )
        return _Placing(dataclasses.replace(even, inverse=new), is_open, state.moves + 1)

    start = _Placing(quotient, pencil.usable, xp.int32(0))
    return repeat(lambda state: state.is_open & (state.moves < _MAX_MOVES), test, start).quotient
