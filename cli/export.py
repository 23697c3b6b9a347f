"""strata-compile export"""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from strata_compile.cli.inputs import ManifestArgument
from strata_compile.cli.output import note
from strata_compile.cli.overwrite import Kind, check_output
from strata_compile.formats.errors import InputError
from strata_compile.formats.files import write_file
from strata_compile.formats.manifest import Manifest
from strata_compile.formats.manifest_file import read_manifest
from strata_compile.formats.placement_csv import dump_placement_csv

_WRITERS: dict[str, tuple[Kind, Callable[[Manifest], bytes]]] = {"csv": ("placement CSV", dump_placement_csv)}


def export(
    manifest: ManifestArgument,
    to: Annotated[str, typer.Option("--to", metavar="FORMAT", help=f"One of: {', '.join(_WRITERS)}.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="PATH", help="Write here instead of to stdout.")
    ] = None,
) -> None:
    """Write a plan in a form that other tools read."""
    if to not in _WRITERS:
        raise InputError(f"There is no export format {to!r}. Choose from: {', '.join(_WRITERS)}.")
    kind, dump = _WRITERS[to]
    check_output(output, kind)
    data = dump(read_manifest(manifest))
    if output is None:
        print(data.decode(), end="")
    else:
        write_file(output, data)
        note(f"Wrote {output}")
