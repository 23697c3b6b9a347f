"""strata-compile export"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import typer

from strata_compile.cli.common.inputs import ManifestArgument
from strata_compile.cli.common.output import JsonOption, note, print_json
from strata_compile.formats.errors import InputError
from strata_compile.formats.exports.command_line import join_arguments
from strata_compile.formats.exports.placement_csv import dump_placement_csv
from strata_compile.formats.file_kinds import Kind
from strata_compile.formats.files import destination
from strata_compile.formats.manifest import Manifest
from strata_compile.formats.manifest_file import read_manifest
from strata_compile.formats.overwrite import check_output, write_output


@dataclass(frozen=True)
class _File:
    path: Path
    kind: Kind
    data: bytes


@dataclass(frozen=True)
class _Export:
    text: str  # for stdout
    details: dict[str, object] = field(default_factory=dict)  # what --json prints in its place
    files: Sequence[_File] = ()
    notes: Sequence[str] = ()


def _csv(manifest: Manifest, output: Path | None) -> _Export:
    data = dump_placement_csv(manifest)
    if output is None:
        return _Export(data.decode(), {"csv": data.decode()})
    return _Export("", files=[_File(output, "placement CSV", data)])


def _strata(manifest: Manifest, output: Path | None) -> _Export:
    from strata_compile.formats.exports.strata_files import dump_strata_config, dump_strp
    from strata_compile.planner.engines.strata import plan_for_strata

    folder = output or Path("strata-export")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and this export is a profile and a config. Give -o a folder.")
    plan, model = plan_for_strata(manifest), manifest.model
    files, args = [], plan.args
    if plan.pairs is not None:
        path = folder / "planned-profile.bin"
        files.append(_File(path, "Strata profile", dump_strp(plan.pairs, len(model.layers), model.experts)))
        args = ("--expert-profile", str(destination(path).absolute()), *args)
    config = dump_strata_config(plan.gpus, plan.layer_split, args, plan.env)
    files.append(_File(folder / "planned-config.json", "planned Strata config", config))
    usage = "Merge these keys into the engine's config. In args, replace the same flags and keep the others."
    return _Export(config.decode(), {"config": json.loads(config)}, files, (usage, *plan.notes))


def _llama_cpp(manifest: Manifest, output: Path | None) -> _Export:
    from strata_compile.planner.engines.llama_cpp import plan_for_llama_cpp

    plan, system = plan_for_llama_cpp(manifest), manifest.machine.host.system
    line, notes = f"{join_arguments(plan.flags, system)}\n", list(plan.notes)
    if plan.flags_without_cache is not None:
        notes.append(
            f"For a build without --moe-cache-mib: {join_arguments(plan.flags_without_cache, system)}"
        )
    files = [] if output is None else [_File(output, "line of llama.cpp flags", line.encode())]
    return _Export(line, {"flags": plan.flags, "flags_without_cache": plan.flags_without_cache}, files, notes)


def _ktransformers(manifest: Manifest, output: Path | None) -> _Export:
    from strata_compile.formats.exports.ktransformers_file import dump_logical_count
    from strata_compile.planner.engines.ktransformers import plan_for_ktransformers

    path = output or Path("planned-experts.pt")
    if path.suffix != ".pt":
        raise InputError(f"{path}: KTransformers ignores a file unless its name ends in .pt. Give -o one.")
    plan = plan_for_ktransformers(manifest)
    flags = plan.flags(str(destination(path).absolute()))
    line = f"{join_arguments(flags, manifest.machine.host.system)}\n"
    file = _File(path, "planned KTransformers file", dump_logical_count(plan.counts))
    return _Export(line, {"flags": flags, "gpu": plan.gpu}, [file], plan.notes)


_FORMATS: dict[str, Callable[[Manifest, Path | None], _Export]] = {
    "csv": _csv,
    "strata": _strata,
    "llama.cpp": _llama_cpp,
    "ktransformers": _ktransformers,
}


def export(
    manifest: ManifestArgument,
    to: Annotated[str, typer.Option("--to", metavar="FORMAT", help=f"One of: {', '.join(_FORMATS)}.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="PATH", help="The file to write; for strata, the folder."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a plan as CSV, or for another engine."""
    if to not in _FORMATS:
        raise InputError(f"There is no export format {to!r}. Choose from: {', '.join(_FORMATS)}.")
    plan = read_manifest(manifest)
    if plan.part is not None and len(plan.part.hosts) > 1:
        raise InputError(f"{manifest} is one host's part of a cluster's plan. Export a plan for one machine.")
    result = _FORMATS[to](plan.trunk, output)
    for file in result.files:  # all of them first, so that a refusal leaves nothing half done
        check_output(file.path, file.kind)
    for file in result.files:
        write_output(file.path, file.kind, file.data)
    paths = [str(file.path) for file in result.files]
    if as_json:
        print_json({"to": to, **result.details, "files": paths, "notes": result.notes})
        return
    print(result.text, end="", flush=True)
    for message in (*result.notes, *(f"Wrote {path}" for path in paths)):
        note(message)
