"""The measured part of the performance page. Each device and version of JAX has its own section."""

import os
import platform
import re
import statistics
import textwrap
from importlib import metadata
from pathlib import Path

import jax

from benchmarks.harness import ON_CPU, Outcome

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"


def _heading() -> str:
    cores = f"{os.cpu_count()} {platform.machine()} CPU cores"
    version = ".".join(jax.__version__.split(".")[:2])
    return f"## JAX {version} on {cores if ON_CPU else jax.devices()[0].device_kind}"


def _setup(seed: int) -> str:
    present = {package.name.lower(): package.version for package in metadata.distributions()}
    names = ("jax", "numpy", "scipy", "scikit-learn", "torch")
    versions = ", ".join(f"{name} {present[name]}" for name in names if name in present)
    text = f"Seed {seed}, with Python {platform.python_version()}, {versions}."
    return f"{text} {_blas()}" if ON_CPU else text


def _blas() -> str:
    from threadpoolctl import threadpool_info

    kernels = {
        f"{library['internal_api']} for {library.get('architecture', 'this CPU')}"
        for library in threadpool_info()
        if library["user_api"] == "blas"
    }
    return f"BLAS ran as {' and '.join(sorted(kernels))}."


def _summary(outcomes: list[Outcome]) -> str:
    ratios = [outcome.ratio for outcome in outcomes if outcome.peers]
    text = (
        f"The geometric mean of the {len(ratios)} speed-ups is "
        f"**{statistics.geometric_mean(ratios):.2f}×**. The worst is {min(ratios):.2f}× and the "
        f"best {max(ratios):.1f}×, and {sum(ratio < 1 for ratio in ratios)} are below 1."
    )
    for name, eager in (("eager", True), ("under `jit`", False)):
        if firsts := [x.first_call for x in outcomes if ("eager" in x.title) == eager]:
            text += (
                f" A first call, {name}, takes a median of {statistics.median(firsts):.1f} s and "
                f"at most {max(firsts):.1f} s."
            )
    return text


def _ms(seconds: float) -> str:
    return f"{1e3 * seconds:,.0f}" if seconds > 0.01 else f"{1e3 * seconds:.2g}"


def _table(outcomes: list[Outcome], with_plain: bool) -> str:
    rows = [
        [
            "Workload",
            "Speed-up",
            "Ours, ms",
            "Best peer",
            "Its ms",
            "First call, s",
            "`jnp.linalg`, ms",
        ]
    ]
    rows.append(["---"] * 7)
    for x in outcomes:
        ratio, best = (f"{x.ratio:.2f}×", _ms(x.peers[x.best_peer])) if x.peers else ("", "")
        plain = _ms(x.peers["plain"]) if "plain" in x.peers else ""
        rows.append(
            [x.title, ratio, _ms(x.seconds), x.best_peer, best, f"{x.first_call:.1f}", plain]
        )
    return "\n".join(f"| {' | '.join(row[: 6 + with_plain])} |" for row in rows)


def markdown(outcomes: list[Outcome], studies: list[str], seed: int, suffix: str = "") -> str:
    """`suffix` goes on the heading."""
    opening = " ".join(
        [_setup(seed), *([_summary(outcomes)] if any(x.peers for x in outcomes) else [])]
    )
    first, *rest = (textwrap.fill(x, 100, break_on_hyphens=False) for x in (opening, *studies))
    table = [_table(outcomes, with_plain=not ON_CPU)] if outcomes else []
    return "\n\n".join([_heading() + suffix, first, *table, *rest])


def write_page(section: str, page: Path = PAGE) -> None:
    page.touch()
    heading = re.escape(section.partition("\n")[0])
    others = re.sub(rf"(?ms)^{heading}$.*?(?=^## |\Z)", "", page.read_text("utf-8"))
    page.write_text(f"{others.rstrip()}\n\n{section}\n", "utf-8")
