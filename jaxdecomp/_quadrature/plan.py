"""What `funm` and `trace` share: the user's f, the choice of route, and the failure policy."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdecomp._backend import batch_max
from jaxdecomp._failure import ConvergenceError, refuse_bad_input, worst_status
from jaxdecomp._jax.manual import varying_axes
from jaxdecomp._jax.program import Program, trace
from jaxdecomp._jax.rules import Moving, first_order, second_order
from jaxdecomp._jax.transforms import is_traced
from jaxdecomp._operators.base import Operator
from jaxdecomp._quadrature.recurrence import SLAB, Memory
from jaxdecomp._status import Status

Result = TypeVar("Result")

MAX_STEPS = 2048
# Input that is not an array may be made dense up to this size. XLA reserves the memory for it.
_MAX_DENSE = 2048
# A length that no f has by chance, to see what f does to the axis of the values.
_MARK = 7919


def elementwise(f: Callable[[Array], Array], operator: Operator) -> Program:
    """`f` on one value, as a pytree whose leaves are all that it closes over."""
    if not callable(f):
        raise TypeError(f"f must be a function of the eigenvalues, not a {type(f).__name__}")
    real = jnp.finfo(operator.dtype).dtype

    def heights(x: Array) -> Array:
        y = jnp.asarray(f(x))
        if y.shape not in (x.shape, ()):
            raise ValueError(
                f"f must act on each value alone, but it maps shape {x.shape} to {y.shape}"
            )
        return jnp.broadcast_to(
            y.astype(jnp.promote_types(real, jnp.complex64) if jnp.iscomplexobj(y) else real),
            x.shape,
        )

    axes = varying_axes(operator)
    if trace(heights, jax.ShapeDtypeStruct((_MARK,), real), axes)[0].mixes_along(_MARK):
        raise ValueError(
            "f must act on each value alone, since the values are never all known; "
            "for an f that reads the whole spectrum, use eigh(a).reconstruct(f)"
        )
    return trace(heights, jax.ShapeDtypeStruct((1,), real), axes)[0]


def memory_for(operator: Operator, columns: int, steps: int) -> Memory:
    """Keeping vectors orthogonal pays where it costs less than the products that it saves."""
    n = operator.shape[0]
    if operator.has_costly_products or n <= 512:
        kept = min(max(2**24 // (n * columns), SLAB), 512) // SLAB * SLAB
        if min(n, steps) <= kept:
            return Memory.whole(min(n, steps))
        return Memory(steps, kept, SLAB, orthogonal=True)
    ring = min(max(2**20 // (n * columns), 4), SLAB)
    return Memory(steps, ring * max(min(2**22 // (n * columns), 256) // ring, 1), ring, False)


def may_fall_back(operator: Operator) -> bool:
    return operator.shape[0] <= _MAX_DENSE or (operator.storage == "array" and not operator.sharded)


class Rule(NamedTuple):
    """The derivatives of a value that was computed without any."""

    forward: Callable[[Any, Moving, Any], Array]
    backward: Callable[[Any, Moving, Array], Any]
    dense: Callable[..., Array]  # the value again, from what is known and the arguments
    series: Callable[..., Array]

    def attached(self, value: Array, known: Any, failed: Array | None, *arguments: Any) -> Array:
        """Where the run `failed`, the first derivative is that of `dense`, as the value is."""

        def either(quick: Callable[..., Any], slow: Callable[..., Any]) -> Callable[..., Any]:
            def chosen(point: tuple[Any, Array | None], moving: Moving, linear: Any) -> Any:
                known, failed = point
                if failed is None:
                    return quick(known, moving, linear)
                return lax.cond(
                    batch_max(failed),
                    lambda: slow(moving, lambda *x: self.dense(known, *x), linear),
                    lambda: quick(known, moving, linear),
                )

            return chosen

        known = lax.stop_gradient(known)
        slopes = either(self.forward, Moving.push), either(self.backward, Moving.pull)
        small = failed is not None or arguments[0].shape[0] <= _MAX_DENSE
        linear = first_order(*slopes, value, (known, failed), *arguments)
        slow = self.dense if small else self.series

        def model(known: Any, *arguments: Any) -> Array:
            return slow(lax.stop_gradient(known), *arguments)

        return value + linear + second_order(model, value, known, *arguments)


def run(
    program: Callable[..., tuple[Result, Array]], *arguments: Any, fallback: bool, advice: str
) -> Result:
    """`program` gives a result and its status. A concrete call compiles a fallback on demand."""
    first = fallback and is_traced(arguments)
    result, status = program(*arguments, fallback=first)
    doubts = Status.NOT_CONVERGED, Status.OUT_OF_DOMAIN
    if fallback and not first and (is_traced(status) or worst_status(status)[0] in doubts):
        result, status = program(*arguments, fallback=True)
    result = refuse_bad_input(result, status, strict=True)
    if not is_traced(result) and (worst := worst_status(status))[0] == Status.NOT_CONVERGED:
        raise ConvergenceError(
            f"the iteration did not converge on {worst[1]}: {advice}. "
            "This error holds the best effort as .result",
            result,
        )
    return result
