"""Check accuracy and time the peers on this machine's accelerator.

It needs no network and no install. On a CPU it rehearses an accelerator's plans.
"""

import argparse
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.accelerator import accuracy, rows
from benchmarks.harness import ON_CPU, Outcome, Row, checked_first_call, say, seconds, time_peers
from jaxdecomp._jax.platform import pretending


class Findings:
    """What is known so far. Each addition rewrites the page, so a crash loses nothing."""

    def __init__(self, page: Path, steps: list[str]) -> None:
        self.page, self.pending, self.lock = page, list(steps), threading.Lock()
        self.passed: list[str] = []
        self.failed: list[str] = []
        self.outcomes: list[Outcome] = []

    def attempt(self, name: str, work: Callable[[], Any], last: bool = True) -> Any:
        """`work()`, or None if it fails. The step is over then, or if this is its `last` part."""
        try:
            with pretending("gpu" if ON_CPU else None):
                return work()
        except Exception as error:
            say(f"FAILED {name}\n{traceback.format_exc(limit=-3)}")
            self.failed.append(f"{name} ({type(error).__name__})")
            last = True
            return None
        finally:
            if last:
                self.pending.remove(name)
            self.write()

    def write(self) -> str:
        notes = [f"**Accuracy.** {len(self.passed)} of {len(accuracy.CASES)} hard cases passed."]
        for heading, names in (("Failed", self.failed), ("Not reached", self.pending)):
            notes += [f"**{heading}:** {'; '.join(names)}."] * bool(names)
        notes.append("Programs were compiled side by side, which lengthens their first calls.")
        with self.lock:
            text = report.markdown(self.outcomes, notes, 0, " with an accelerator's plans" * ON_CPU)
            report.write_page(text, self.page)
        return text


def run(findings: Findings, cases: dict, workloads: dict, small: bool) -> None:
    def check(name: str) -> None:
        if not (score := cases[name](rows.DeviceDraw(name, small))) <= 1:
            raise AssertionError(f"the error is {score:.2g} times the bound")
        findings.passed.append(name)
        say(f"ok     {name}: {score:.2g} of the bound")

    def prepare(name: str) -> tuple[Row, float]:
        row = workloads[name](rows.DeviceDraw(name, small))
        first = checked_first_call(row)
        say(f"ready  {row.title}, after {first:.1f} s")
        return row, first

    def race(row: Row, first: float) -> None:
        ours = seconds(row.ours, 0.3)
        say(f"{row.title}\n  {'jaxdecomp':44}{1e3 * ours:10.2f} ms")
        findings.outcomes.append(Outcome(row.title, ours, first, time_peers(row, ours)))

    # Compiling takes most of the time, and runs on the host. Nothing is timed until it is over.
    with ThreadPoolExecutor(1 if ON_CPU else 8) as pool:
        for name in cases:
            pool.submit(findings.attempt, name, partial(check, name))
        ready = list(pool.map(lambda x: findings.attempt(x, partial(prepare, x), False), workloads))
    for name, prepared in zip(workloads, ready, strict=True):
        if prepared:
            findings.attempt(name, partial(race, *prepared))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--small", action="store_true", help="shrink every size, to rehearse")
    parser.add_argument("--page", type=Path, default=report.PAGE, help="the page to write to")
    parser.add_argument("--seconds", type=float, default=450, help="stop after this long")
    options = parser.parse_args(arguments)
    findings = Findings(options.page, [*accuracy.CASES, *rows.WORKLOADS])

    def give_up() -> None:
        print(findings.write(), flush=True)
        os._exit(1)  # a library call cannot be interrupted

    watch = threading.Timer(options.seconds, give_up)
    watch.daemon = True
    watch.start()
    run(findings, accuracy.CASES, rows.WORKLOADS, options.small)
    watch.cancel()
    print(findings.write())
    return int(bool(findings.failed))


if __name__ == "__main__":
    sys.exit(main())
