"""Timing: our default call against each peer at its cheapest setting that is as accurate."""

import dataclasses
import importlib.util
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

ON_CPU = jax.default_backend() == "cpu"
Call = Callable[[], Any]
# Settings by rising cost, each with its label. Only the first that is accurate enough is timed.
Ladder = Iterable[tuple[str, Call]]
# A peer that has no setting to raise may miss our accuracy by this factor.
LENIENCE = 100


@dataclasses.dataclass
class Row:
    """One workload. `error` scores an output, and 1 is the accuracy that we promise."""

    title: str
    ours: Call
    peers: dict[str, Call | Ladder]
    error: Callable[[Any], float]


@dataclasses.dataclass
class Outcome:
    title: str
    seconds: float
    first_call: float
    peers: dict[str, float]

    @property
    def best_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__, default="none is accurate enough")

    @property
    def ratio(self) -> float:
        return self.peers.get(self.best_peer, np.nan) / self.seconds


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def jitted(function: Callable[..., Any], *arguments: Any) -> Call:
    compiled, on_device = jax.jit(function), jax.device_put(arguments)
    return lambda: compiled(*on_device)


def timed(call: Call) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    if not ON_CPU:
        if "torch" in sys.modules and sys.modules["torch"].cuda.is_available():
            sys.modules["torch"].cuda.synchronize()
        if "cupy" in sys.modules:
            sys.modules["cupy"].cuda.Device().synchronize()
    return time.perf_counter() - start, result


def seconds(call: Call, budget: float = 0.6) -> float:
    """The median of as many calls as fit the budget: at least 3, or 1 if it takes over 2 s."""
    time.sleep(0.15)  # lets the last contestant's threads stop spinning
    times = [timed(call)[0]]
    while times[0] < 2 and (len(times) < 3 or (sum(times) < budget and len(times) < 300)):
        times.append(timed(call)[0])
    return float(np.median(times))


def _at_best_threads(call: Call) -> float:
    if not ON_CPU:
        return seconds(call, 0.3)
    from threadpoolctl import threadpool_limits

    timings = []
    for threads in sorted({1, os.cpu_count() or 1}):
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(threads)
        with threadpool_limits(threads):
            timings.append(seconds(call))
    return min(timings)


def time_peers(row: Row, ours: float) -> dict[str, float]:
    found: dict[str, float] = {}

    def climb(name: str, ladder: Ladder, bound: float) -> str:
        for setting, call in ladder:
            first, output = timed(call)
            if row.error(output) <= bound:
                label = f"{name.strip()}, {setting}" if setting else name
                hopeless = first > 3 + 3 * min(found.values(), default=np.inf) + ours
                found[label] = timed(call)[0] if hopeless else _at_best_threads(call)
                return f"{label:44}{1e3 * found[label]:10.2f} ms"
        return f"{name}: not accurate enough"

    for name, entry in row.peers.items():
        ladder, bound = ([("", entry)], LENIENCE) if callable(entry) else (entry, 1)
        try:
            with warnings.catch_warnings(action="ignore"):
                say(f"  {climb(name, ladder, bound)}")
        except Exception as error:
            say(f"  {name} failed: {error!r:.200}")
    return found


def checked_first_call(row: Row) -> float:
    first, output = timed(row.ours)
    if not (error := row.error(output)) <= 1:
        raise AssertionError(f"{row.title}: our error is {error:.2g} times the bound")
    return first


def time_ours(row: Row) -> tuple[float, float]:
    """The time of a call, and of the first, which compiles."""
    jax.clear_caches()
    first = checked_first_call(row)
    return seconds(row.ours, 1.2), first


def race(row: Row) -> Outcome:
    say(row.title)
    ours, first = time_ours(row)
    outcome = Outcome(row.title, ours, first, time_peers(row, ours))
    say(f"  {'jaxdecomp':44}{1e3 * ours:10.2f} ms, first {first:.1f} s => {outcome.ratio:.2f}x")
    return outcome
