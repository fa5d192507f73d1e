"""Threads for host work that NumPy and SciPy would do on one core.

BLAS threads spin for about 0.1 s after each call, and would take the other cores. So from the first
parallel step to the end of a `threads_at_hand` block, BLAS lends its threads and keeps only one.
"""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

import jax

Part = TypeVar("Part")
Result = TypeVar("Result")

# Work is cut into at most this many parts.
MAX_PARTS = 16

# BLAS's setting is global, so one call at a time borrows its threads. Others run in series.
_loan = threading.Lock()
# The helpers' pool and their number. The caller's own thread works too.
Helpers = tuple[ThreadPoolExecutor, int] | None
_helpers: ContextVar[Callable[[], Helpers]] = ContextVar("helpers", default=lambda: None)


@functools.cache
def _blas() -> Any:
    import threadpoolctl  # here, since a call on an accelerator never needs it

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def _borrowed(until: contextlib.ExitStack) -> Helpers:
    """As many threads as BLAS has, so that a user's limit on those holds here too."""
    count = min((library["num_threads"] for library in _blas().info()), default=1) - 1
    if not count or not _loan.acquire(blocking=False):
        return None
    until.callback(_loan.release)
    until.enter_context(_blas().limit(limits=1))
    return until.enter_context(ThreadPoolExecutor(count)), count


@contextlib.contextmanager
def threads_at_hand() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(_helpers.reset, _helpers.set(functools.cache(lambda: _borrowed(stack))))
        yield


def in_parallel(function: Callable[[Part], Result], parts: Sequence[Part]) -> list[Result]:
    """`function` of each part. So that results repeat, parts must not depend on the threads."""
    results: list[Any] = [None] * len(parts)
    pending, tasks = enumerate(parts), []

    def work() -> None:
        for index, part in pending:
            results[index] = function(part)

    if len(parts) > 1 and (helpers := _helpers.get()()):
        pool, count = helpers
        tasks = [pool.submit(copy_context().run, work) for _ in range(min(count, len(parts) - 1))]
    work()
    for task in tasks:
        task.result()
    return results


def parallel_sum(function: Callable[[Part], Result], parts: Sequence[Part]) -> Result:
    """The sum of `function` over the parts, which gives a pytree. Few terms are held at a time."""

    def total(terms: Iterable[Result]) -> Result:
        return functools.reduce(functools.partial(jax.tree.map, operator.add), terms)

    count = min(max(len(parts) // 2, 1), MAX_PARTS)
    shares = [parts[first::count] for first in range(count)]
    return total(in_parallel(lambda share: total(map(function, share)), shares))
