"""strata-compile simulate"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from strata_compile.cli.common.inputs import ManifestArgument
from strata_compile.cli.common.output import JsonOption, new_table, print_json, stdout
from strata_compile.cli.reports.times import format_us, show_times, times_summary
from strata_compile.formats.manifest_file import read_manifest


def simulate(
    path: ManifestArgument,
    trace: Annotated[
        Path, typer.Option("--trace", metavar="FILE", help="From `profile record`, or from an engine.")
    ],
    as_json: JsonOption = False,
) -> None:
    """Replay a trace against a plan. Gives misses, load per card and time per token, and needs no GPU."""
    from strata_compile.formats.profiles.profile import read_trace
    from strata_compile.planner.simulate import simulate

    manifest = read_manifest(path)
    replay = simulate(manifest, read_trace(trace, manifest.model.experts))
    if as_json:
        cards, times = [asdict(load) for load in replay.loads], times_summary(replay.times)
        print_json({"tokens": replay.tokens, "miss_rate": replay.miss_rate, "cards": cards, "times": times})
        return
    table = new_table([""], ["hits", "misses", "on the CPU", "busy per token"])
    for load in replay.loads:
        name = f"gpu{load.gpu} ({manifest.machine.gpus[load.gpu].name})"
        table.add_row(
            name, *(f"{n:,}" for n in (load.hits, load.misses, load.cpu_misses)), format_us(load.busy_us)
        )
    residents = "fixed residents" if manifest.settings.static else "residents that swap"
    stdout.print(f"{replay.tokens:,} tokens against {residents}: miss rate {replay.miss_rate:.1%}")
    stdout.print(table)
    show_times(replay.times)
