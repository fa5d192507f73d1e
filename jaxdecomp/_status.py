"""The outcome of a call, for one batch member."""

import enum

import jax.numpy as jnp
from jax import Array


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


def fault(condition: Array, status: Status) -> Array:
    """`status` if `condition` holds, and otherwise zero, which stands for no fault."""
    return jnp.where(condition, jnp.int32(status), 0)


def first_fault(*faults: Array) -> Array:
    found = jnp.int32(0)
    for status in reversed(faults):
        found = jnp.where(status != 0, status, found)
    return found
