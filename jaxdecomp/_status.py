"""The outcome of a call, for one batch member."""

import enum

from jax import Array

from jaxdecomp._backend import xp


class Status(enum.IntEnum):
    """The outcome for one batch member, as stored in `result.info.status`.

    >>> jd.Status(int(jd.eigh(jnp.eye(3)).info.status)).name
    'CONVERGED'
    """

    CONVERGED = 0
    NOT_CONVERGED = 1
    NOT_FINITE = 2
    NOT_HERMITIAN = 3
    NOT_LINEAR = 4
    WRONG_ADJOINT = 5
    BAD_WEIGHTS = 6
    NOT_DEFINITE = 7
    OUT_OF_DOMAIN = 8
    EMPTY_COLUMN = 9
    OVERFLOW = 10
    SKEW_MATTERS = 11
    WRONG_SOLVE = 12


def fault(condition: Array, status: Status) -> Array:
    """`status` if `condition` holds, and otherwise zero, which stands for no fault."""
    return xp.where(condition, xp.int32(status), 0)


def first_fault(*faults: Array) -> Array:
    found = xp.int32(0)
    for status in reversed(faults):
        found = xp.where(status != 0, status, found)
    return found
