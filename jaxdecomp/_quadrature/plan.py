"""What the functions of a matrix share: a problem, a route, a derivative rule and failures."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from jax import Array

from jaxdecomp._backend import branch, constant, on_host
from jaxdecomp._failure import ConvergenceError, refuse_bad_input, worst_status
from jaxdecomp._jax.moving import Moving
from jaxdecomp._jax.transforms import is_traced
from jaxdecomp._jax.vanishing import first_order, second_order
from jaxdecomp._operators.base import Operator
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.records import Settings, Target
from jaxdecomp._quadrature.recurrence import SLAB, Memory
from jaxdecomp._status import Status

Result = TypeVar("Result")

MAX_STEPS = 2048
# Input that is not an array may be made dense up to this size. XLA reserves the memory for it.
_MAX_DENSE = 2048


def posed(operator: Operator, settings: Settings) -> Hermitian:
    """No pairs are wanted: the problem serves for its checks, its scale and its shift."""
    return Hermitian.pose(operator, Target(0), settings, None, by_entries=False)


def memory_for(operator: Operator, columns: int, steps: int) -> Memory:
    """Keeping vectors orthogonal pays where it costs less than the products that it saves."""
    n = operator.shape[0]
    if operator.has_costly_products or n <= 512:
        kept = min(max(2**24 // (n * columns), SLAB), 512) // SLAB * SLAB
        return (
            Memory.whole(min(n, steps))
            if min(n, steps) <= kept
            else Memory(steps, kept, SLAB, True)
        )
    slab = min(max(2**20 // (n * columns), 4), SLAB)
    return Memory(steps, slab * max(min(2**22 // (n * columns), 256) // slab, 1), slab, False)


def may_fall_back(operator: Operator) -> bool:
    return operator.shape[0] <= _MAX_DENSE or (operator.storage == "array" and not operator.sharded)


def is_in_doubt(status: Array) -> Array:
    """Whether the exact spectrum may tell otherwise than a run has."""
    return (
        (status == Status.NOT_CONVERGED)
        | (status == Status.OUT_OF_DOMAIN)
        | (status == Status.OVERFLOW)
    )


class Rule(NamedTuple):
    """The derivatives of a value that was computed without any."""

    forward: Callable[[Any, Moving, Any], Array]
    backward: Callable[[Any, Moving, Array], Any]
    dense: Callable[..., Array]  # the value again, from what is known and the arguments
    series: Callable[..., Array]

    def attached(self, value: Array, known: Any, failed: Array | None, *arguments: Any) -> Array:
        """Where the run `failed`, the first derivative is that of `dense`, as the value is."""
        if on_host():
            return value

        def either(quick: Callable[..., Any], slow: Callable[..., Any]) -> Callable[..., Any]:
            def chosen(point: tuple[Any, Array | None], moving: Moving, linear: Any) -> Any:
                known, failed = point
                if failed is None:
                    return quick(known, moving, linear)
                return branch(
                    failed,
                    lambda: slow(moving, lambda *x: self.dense(known, *x), linear),
                    lambda: quick(known, moving, linear),
                )

            return chosen

        known = constant(known)
        slopes = either(self.forward, Moving.push), either(self.backward, Moving.pull)
        linear = first_order(*slopes, value, (known, failed), *arguments)
        slow = (
            self.dense if failed is not None or arguments[0].shape[0] <= _MAX_DENSE else self.series
        )

        def model(known: Any, *arguments: Any) -> Array:
            return slow(constant(known), *arguments)

        return value + linear + second_order(model, value, known, *arguments)


def enforced(result: Result, status: Array, advice: str) -> Result:
    result = refuse_bad_input(result, status, strict=True)
    if not is_traced(result) and (worst := worst_status(status))[0] == Status.NOT_CONVERGED:
        raise ConvergenceError(
            f"the iteration did not converge on {worst[1]}: {advice}. "
            "This error holds the best effort as .result",
            result,
        )
    return result
