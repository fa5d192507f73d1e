"""Time jaxdecomp against other libraries at equal accuracy, and print the results as Markdown."""

import argparse
from functools import partial

from benchmarks import dense, pca, report, sparse, studies
from benchmarks.harness import ON_CPU, say

RACES = {
    "weight": dense.weight,
    "embeddings": dense.embeddings,
    "square": dense.square,
    "eigh": dense.eigh,
    "gradient": dense.gradient,
    "batch": dense.batch,
    "normals": dense.normals,
    "neighbours": sparse.neighbours,
    "power-law": sparse.power_law,
    "pca-tall": pca.tall,
    "pca-offset": pca.offset,
    "pca-wide": pca.wide,
    "pca-sparse": pca.sparse,
    "pca-batch": pca.small_fits,
}
STUDIES = {
    "warm-start": studies.warm_start,
    "backward-memory": studies.backward_memory,
    "sparse-scaling": studies.sparse_scaling,
    "sweep": studies.sweep,
    "compile-times": studies.compile_times,
}
if not ON_CPU:
    RACES["square-8192"] = partial(dense.square, n=8192)
    RACES["square-32768"] = partial(dense.square, n=32768)
    RACES["eigh-32768"] = partial(dense.eigh, n=32768)
    RACES["batch-512"] = partial(dense.batch, shape=(1024, 512, 512))
    STUDIES["batch-sizes"] = studies.batch_sizes


def main() -> None:
    known = [*RACES, *STUDIES]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; by default all")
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
        if name in STUDIES:
            paragraphs.append(STUDIES[name]())
        elif outcome := RACES[name](options.generated):
            outcomes.append(outcome)
    print(report.markdown(outcomes, paragraphs))
    if options.write:
        report.write_page(outcomes, paragraphs)


main()
