"""Time jaxdecomp at its defaults against what a user would write instead, and print Markdown."""

import argparse
import os

# Some hosts set these, which holds BLAS to older instructions. It reads them as it is imported.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

import jax

from benchmarks import (
    dense,
    functions,
    general,
    kernels,
    layers,
    missing,
    modes,
    once,
    pca,
    report,
    sparse,
    studies,
)
from benchmarks.harness import ON_CPU, race, say
from benchmarks.matrices import Draw

TOPICS = dense, layers, pca, sparse, modes, functions, missing, general, once, kernels, studies
WORKLOADS, STUDIES = (
    {name: entry for topic in TOPICS for name, entry in getattr(topic, kind, {}).items()}
    for kind in ("WORKLOADS", "STUDIES")
)


def main() -> None:
    known = [*WORKLOADS, *STUDIES]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; by default all")
    parser.add_argument("--seed", type=int, default=0, help="for shapes, k and spectra")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    parser.add_argument(
        "--generated",
        action=argparse.BooleanOptionalAction,
        default=not ON_CPU,
        help="use stand-ins for the distilgpt2 weights, and no network (default on accelerators)",
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"unknown benchmarks: {', '.join(sorted(unknown))}")
    names, outcomes, paragraphs = options.names or known, [], []
    for number, name in enumerate(names, 1):
        say(f"\n[{number}/{len(names)}] {name}")
        draw = Draw(options.seed, name, options.generated)
        if name in STUDIES:
            paragraphs.append(STUDIES[name](draw))
            continue
        with jax.enable_x64(name.endswith("double")):
            outcomes.append(race(WORKLOADS[name](draw)))
    text = report.markdown(outcomes, paragraphs, options.seed)
    print(text)
    if options.write:
        report.write_page(text)


if __name__ == "__main__":
    main()
