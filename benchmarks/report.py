"""The measured part of the performance page: one table, one chart, and the studies."""

import os
import platform
import re
import textwrap
from importlib import metadata
from pathlib import Path

import jax

from benchmarks.harness import ON_CPU, Entry, Outcome

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"


def hardware() -> str:
    return (
        f"{os.cpu_count()} {platform.machine()} CPU cores"
        if ON_CPU
        else jax.devices()[0].device_kind
    )


def _setup() -> str:
    present = {package.name.lower(): package.version for package in metadata.distributions()}
    names = ("jax", "numpy", "scipy", "scikit-learn", "torch", "matfree")
    versions = ", ".join(f"{name} {present[name]}" for name in names if name in present)
    return f"Measured on {hardware()}, with Python {platform.python_version()}, {versions}."


def _ms(entry: Entry) -> str:
    return f"{1e3 * entry.seconds:,.0f}" if entry.seconds > 0.01 else f"{1e3 * entry.seconds:.2g}"


def _row(outcome: Outcome) -> str:
    best, default = outcome.best_peer, outcome.default
    others = "; ".join(f"{peer.name} {_ms(peer)}" for peer in outcome.peers if peer is not best)
    goal = "" if outcome.target is None else f"{outcome.target:g}×"
    missed = outcome.target is not None and outcome.ratio < outcome.target
    cost = (
        ""
        if default.megabytes is None
        else f"{default.compile_seconds:.1f} s, {default.megabytes:.0f} MB"
    )
    cells = (
        outcome.title,
        f"**{outcome.ratio:.2f}×**",
        goal + (", missed" if missed else ""),
        f"{_ms(outcome.ours)} ({outcome.ours.setting})",
        _ms(default),
        f"{best.name} {_ms(best)} ({best.setting})",
        others,
        "" if outcome.product_share is None else f"{outcome.product_share:.0%}",
        cost,
    )
    return f"| {' | '.join(cells)} |"


def markdown(outcomes: list[Outcome], studies: list[str]) -> str:
    header = (
        "| Problem | Speed-up | Goal | Ours, ms | Our default, ms | Best peer, ms "
        "| Other peers, ms | In products | Compile, memory |"
    )
    table = "\n".join([header, "|---" * 9 + "|", *map(_row, outcomes)])
    paragraphs = [textwrap.fill(text, 100, break_on_hyphens=False) for text in [_setup(), *studies]]
    return "\n\n".join([paragraphs[0], *([table] if outcomes else []), *paragraphs[1:]])


def write_page(outcomes: list[Outcome], studies: list[str]) -> None:
    marked = re.compile(r"(?<=<!-- measured -->\n).*(?=<!-- end -->)", re.DOTALL)
    text = markdown(outcomes, studies) + "\n"
    PAGE.write_text(marked.sub(lambda _: text, PAGE.read_text("utf-8")), "utf-8")
    _draw(outcomes, PAGE.with_suffix(".png"))


def _draw(outcomes: list[Outcome], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    figure = Figure((8.5, 1.3 + 0.36 * len(outcomes)), layout="constrained")
    ax, rows = figure.subplots(), range(len(outcomes))
    ratios = [outcome.ratio for outcome in outcomes]
    colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios]
    ax.barh(rows, [ratio - 1 for ratio in ratios], 0.6, left=1, color=colours)
    defaults = [outcome.best_peer.seconds / outcome.default.seconds for outcome in outcomes]
    ax.plot(defaults, rows, "k.", label="with our default tolerance")
    for row, ratio in zip(rows, ratios, strict=True):
        ax.annotate(f"{ratio:.1f}×", (max(ratio, 1), row), (5, -3), textcoords="offset points")
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set_xscale("log")
    ax.margins(x=0.13)
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.xaxis.set_major_formatter("{x:g}×")
    ax.xaxis.set_minor_formatter("")
    ax.set_yticks(rows, [outcome.title for outcome in outcomes])
    ax.invert_yaxis()
    ax.set_xlabel(f"speed-up over the best peer at equal accuracy ({hardware()})")
    ax.legend(loc="upper right")
    figure.savefig(path, dpi=100)
