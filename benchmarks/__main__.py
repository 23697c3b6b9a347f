"""Runs the benchmarks whose inputs are given, and prints Markdown. `make bench` makes and gives them all."""

import argparse
from pathlib import Path

from benchmarks import build_cost, decode, real_weights
from strata_compile.codegen.nvrtc import compiler_version
from strata_compile.runtime.cuda.cards import visible_cards


def show(title: str, lines: list[str]) -> None:
    print(f"\n## {title}\n", *lines, sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--peer", type=Path, metavar="DIR", help="what peer/build.sh made")
    parser.add_argument("--activations", type=Path, metavar="FILE", help="what granite/prepare.sh recorded")
    parser.add_argument("--granite", action="append", default=[], metavar="MODEL", help="repeatable")
    options = parser.parse_args()
    if options.granite and not options.activations:
        parser.error("--granite needs --activations")

    cards = ", ".join(card.name for card in visible_cards()) or "No GPU"
    print(f"{cards}, NVRTC {'.'.join(map(str, compiler_version()))}")
    show("Build", build_cost.report())
    if options.peer:
        show("One token, experts resident", decode.report(options.peer))
    for source in options.granite:
        show("Real weights", real_weights.report(source, options.activations))


main()
