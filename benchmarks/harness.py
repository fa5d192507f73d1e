"""Timing at equal accuracy: each contestant runs at its cheapest sufficient setting."""

import dataclasses
import importlib.util
import os
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from threadpoolctl import threadpool_limits

ON_CPU = jax.default_backend() == "cpu"
Call = Callable[[], Any]
# Settings by rising cost, each with its label. Only the first that is accurate enough is timed.
Ladder = Iterable[tuple[str, Call]]


@dataclasses.dataclass
class Entry:
    name: str
    setting: str
    seconds: float
    error: float
    megabytes: float | None = None
    compile_seconds: float | None = None
    output: Any = None


@dataclasses.dataclass
class Outcome:
    title: str
    target: float | None  # the ratio to the best peer that we aim at
    ours: Entry
    default: Entry
    peers: list[Entry]
    product_share: float | None = None

    @property
    def best_peer(self) -> Entry:
        return min(self.peers, key=lambda entry: entry.seconds)

    @property
    def ratio(self) -> float:
        return self.best_peer.seconds / self.ours.seconds


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def installed(module: str) -> bool:
    found = importlib.util.find_spec(module) is not None
    if not found:
        say(f"  skipped: {module} is not installed")
    return found


def finish(call: Call) -> Any:
    result = jax.block_until_ready(call())
    if not ON_CPU:
        if "torch" in sys.modules and sys.modules["torch"].cuda.is_available():
            sys.modules["torch"].cuda.synchronize()
        if "cupy" in sys.modules:
            sys.modules["cupy"].cuda.Device().synchronize()
    return result


def seconds(call: Call, budget: float = 1.5) -> float:
    """The median of as many calls as fit the budget: at least 3, or 1 if it takes over 5 s."""
    time.sleep(0.2)  # lets the last contestant's threads stop spinning
    times: list[float] = []
    while sum(times) < 5 and (len(times) < 3 or (sum(times) < budget and len(times) < 25)):
        start = time.perf_counter()
        finish(call)
        times.append(time.perf_counter() - start)
    return float(np.median(times))


class Compiled:
    """A jitted call that compiles on first use, and remembers what that cost."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments
        self.executable: Any = None

    def __call__(self) -> Any:
        if self.executable is None:
            jax.clear_caches()
            start = time.perf_counter()
            self.executable = jax.jit(self.function).lower(*self.arguments).compile()
            self.compile_seconds = time.perf_counter() - start
        return self.executable(*self.arguments)

    @property
    def megabytes(self) -> float:
        memory = self.executable.memory_analysis()
        return (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 1e6


def _seconds_at_best_threads(call: Call) -> tuple[float, int]:
    timings = []
    cores = os.cpu_count() or 1
    for threads in sorted({1, cores}) if ON_CPU else [cores]:
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(threads)
        with threadpool_limits(threads):
            timings.append((seconds(call), threads))
    return min(timings)


@dataclasses.dataclass
class Race:
    """One problem. `error` scores a contestant's output, and `bound` is the accuracy to reach."""

    title: str
    error: Callable[[Any], float]
    bound: float
    target: float | None = None
    peers: list[Entry] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        say(f"{self.title}, to {self.bound:g}")

    def _first_sufficient(self, name: str, ladder: Ladder, is_peer: bool) -> Entry | None:
        error = float("nan")
        for setting, call in ladder:
            traced = name.startswith(("SciPy", "scikit-learn"))  # NumPy reports its memory
            if traced:
                tracemalloc.start()
            output = finish(call)
            peak = tracemalloc.get_traced_memory()[1] / 1e6 if traced else None
            tracemalloc.stop()
            error = self.error(output)
            if error <= self.bound:
                entry = Entry(name, setting, 0.0, error, peak, output=None if is_peer else output)
                if is_peer:
                    entry.seconds, threads = _seconds_at_best_threads(call)
                    entry.setting = f"{setting}, {threads} thr.".lstrip(", ")
                else:
                    entry.seconds = seconds(call)
                if isinstance(call, Compiled):
                    entry.megabytes, entry.compile_seconds = call.megabytes, call.compile_seconds
                return entry
        say(f"  {name}: no setting is accurate enough (last error {error:.1e})")
        return None

    def peer(self, name: str, *ladders: Ladder) -> None:
        """Enter a peer at the fastest of its ladders."""
        found = [entry for x in ladders if (entry := self._first_sufficient(name, x, True))]
        if found:
            self.peers.append(_show(min(found, key=lambda entry: entry.seconds)))

    def finish(
        self, default: Call, ladder: Ladder = (), products: Callable[[Any], float] | None = None
    ) -> Outcome:
        """Time our default and cheapest settings. `products` times a result's products alone."""
        plain = self._first_sufficient("jaxdecomp", [("default", default)], False)
        if plain is None:
            raise AssertionError(f"the default settings miss the accuracy of: {self.title}")
        tuned = self._first_sufficient("jaxdecomp", ladder, False) if ladder else None
        best = _show(tuned) if tuned and tuned.seconds < plain.seconds else plain
        share = min(products(best.output) / best.seconds, 1) if products else None
        best.output = plain.output = None
        outcome = Outcome(self.title, self.target, best, _show(plain), self.peers, share)
        say(f"  => {outcome.ratio:.2f}x {outcome.best_peer.name}")
        return outcome


def _show(entry: Entry) -> Entry:
    memory = "" if entry.megabytes is None else f", {entry.megabytes:.0f} MB"
    compiling = (
        "" if entry.compile_seconds is None else f", compiled in {entry.compile_seconds:.1f} s"
    )
    say(
        f"  {entry.name:28}{1e3 * entry.seconds:10.1f} ms  error {entry.error:.0e}"
        f"  ({entry.setting}{memory}{compiling})"
    )
    return entry


def to_host(x: Any) -> np.ndarray:
    if hasattr(x, "detach"):
        x = x.detach().cpu()
    return np.asarray(x.get() if type(x).__module__.startswith("cupy") else x, np.float64)


def value_error(reference: np.ndarray) -> Callable[[Any], float]:
    """The largest relative error of values, in any order, against a descending `reference`."""
    return lambda values: float(np.max(np.abs(-np.sort(-to_host(values)) / reference - 1)))
