"""The eigenpairs of a small matrix whose values differ greatly in size."""

import jax.numpy as jnp
from jax import Array

from jaxdecomp._backend import repeat
from jaxdecomp._linalg.full import full_eigh
from jaxdecomp._linalg.products import inner, matmul, real_diagonal
from jaxdecomp._linalg.scaling import power_of_two

# Values this many times below the largest are decomposed again, at their own scale.
_STEEP = 256
_MAX_PASSES = 4


def graded_eigh(matrix: Array) -> tuple[Array, Array]:
    """Eigenpairs in no order, with the small values as accurate as the entries allow.

    A library errs by eps·‖T‖, which would bias a logarithm. But Sᴴ T S is right entry by entry.
    """
    State = tuple[Array, Array, Array, Array, Array]
    in_place = jnp.diag(jnp.linspace(3, 2, len(matrix), dtype=matrix.real.dtype))

    def one_pass(state: State) -> State:
        core, vectors, small, _, passes = state
        block = jnp.where(small & small[:, None], core, 0)
        block /= power_of_two(2 * jnp.max(jnp.sum(jnp.abs(block), axis=0))) * 2
        values, turn = full_eigh(block + jnp.where(small, 0, in_place))
        values = jnp.abs(jnp.where(values < 1.5, values, jnp.nan))
        vectors = matmul(vectors, turn)
        core = inner(vectors, matmul(matrix, vectors))
        small = _STEEP * values < jnp.nanmax(values)
        return core, vectors, small, jnp.sum(small) > 1, passes + 1

    identity, yes = jnp.eye(len(matrix), dtype=matrix.dtype), jnp.bool_(True)
    start = matrix, identity, jnp.ones(len(matrix), bool), yes, jnp.int32(0)
    core, vectors, *_ = repeat(lambda state: state[3] & (state[4] < _MAX_PASSES), one_pass, start)
    return real_diagonal(core), vectors
