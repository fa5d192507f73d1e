"""What a solver is asked for, what it works on, and what it answers."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxdecomp._backend import xp
from jaxdecomp._linalg.conjugate_residual import Descent
from jaxdecomp._linalg.products import column_squares, reduce_columns
from jaxdecomp._linalg.random import fold, seed_from
from jaxdecomp._rounding import Rounding, Sides

Which = Literal["largest", "smallest", "magnitude"]


class Target(NamedTuple):
    """Which pairs are wanted."""

    k: int
    which: Which | Literal["nearest"] = "largest"  # the last, to the problem's `sigma`


class Settings(NamedTuple):
    """The options that stay dynamic, so that a new value does not compile again."""

    tol: Array
    max_iter: Array
    key_words: Array

    def seed(self, stream: int) -> Array:
        return fold(seed_from(self.key_words), stream)


class Ritz(NamedTuple):
    """Approximate pairs, with the products that show how good they are."""

    values: Array
    vectors: Sides
    images: Sides  # A V, or Aᴴ U and A V: each lies on the same side as its `vectors`
    duals: Array | None = None  # B V, for A v = λ B v

    @property
    def residuals(self) -> Sides:
        along = self.vectors if self.duals is None else (self.duals,)
        return tuple(y - x * self.values for x, y in zip(along, self.images, strict=True))

    @property
    def residual_norms(self) -> Array:
        norms = [column_squares(residual) for residual in self.residuals]
        return xp.sqrt(xp.maximum(norms[0], norms[-1]))

    def with_quotients(self) -> "Ritz":
        """With Rayleigh quotients for values. As a small correction, they round only once."""
        sides = zip(self.vectors, self.residuals, strict=True)
        changes = [reduce_columns([(x.conj() * r).real])[0] for x, r in sides]
        return self._replace(values=self.values + sum(changes) / len(changes))

    def take(self, columns: Array | slice) -> "Ritz":
        return jax.tree.map(lambda x: x[..., columns], self)


class Pairs(NamedTuple):
    """A solver's answer: k pairs of the problem's operator, with the wanted end first."""

    values: Array
    vectors: Sides
    residuals: Array
    errors: Array  # how far each value may be off
    next_value: Array  # the best estimate of value k + 1; NaN if there is none
    width: Array  # of the spectrum, as far as it has been seen
    rounding: Rounding
    converged: Array
    matvecs: Array
    restarts: Array
    # By-products that make the derivative cheaper.
    dropped: tuple[Array, Array] | None = None  # all other values, and their vectors V
    gram: Array | None = None  # Aᴴ A
    # What each value may be off by beyond `errors`, if its vector mixes a cluster that went unseen.
    slack: Array | None = None
    conditions: Array | None = None  # of the values, where they may exceed 1


class Deflated(NamedTuple):
    """For each of some shifts, the system G = ±(shift·B − A) outside the kept vectors.

    G acts on the side of V, and is positive definite if no other value lies beyond the shift. The
    derivative solves with it, the check for missed values tests whether it is definite, and
    Davidson's method takes its corrections from it.
    """

    apply: Callable[[Array], Array]  # S G S, column by column, with a norm near 1
    damping: Array  # S, a diagonal preconditioner
    at: Callable[[Array], Array]  # from values of A to those of G
    # A solve by the user's preconditioner, given the right-hand side, `tol` and a least curvature.
    preconditioned: Callable[[Array, ArrayLike, ArrayLike], Descent] | None = None
