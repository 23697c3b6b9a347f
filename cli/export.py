"""strata-compile export"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from strata_compile.cli.common import inputs
from strata_compile.cli.common.output import JsonOption, note, print_json
from strata_compile.formats.disk.file_kinds import Kind
from strata_compile.formats.disk.files import destination
from strata_compile.formats.disk.overwrite import check_output, write_output
from strata_compile.formats.errors import InputError
from strata_compile.formats.exports.command_line import join_arguments
from strata_compile.formats.exports.placement_csv import dump_placement_csv
from strata_compile.formats.manifest import Manifest
from strata_compile.formats.manifest_file import read_manifest

if TYPE_CHECKING:
    from strata_compile.planner.engines.room import Premises


@dataclass(frozen=True)
class _ExportedFile:
    path: Path
    kind: Kind
    data: bytes


@dataclass(frozen=True)
class _Export:
    text: str  # for stdout
    details: dict[str, object] = field(default_factory=dict)  # what --json prints in its place
    files: Sequence[_ExportedFile] = ()
    notes: Sequence[str] = ()


def _csv(manifest: Manifest, output: Path | None) -> _Export:
    data = dump_placement_csv(manifest)
    if output is None:
        return _Export(data.decode(), {"csv": data.decode()})
    return _Export("", files=[_ExportedFile(output, "placement CSV", data)])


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
        files.append(
            _ExportedFile(path, "Strata profile", dump_strp(plan.pairs, len(model.layers), model.experts))
        )
        args = ("--expert-profile", str(destination(path).absolute()), *args)
    config = dump_strata_config(plan.gpus, plan.layer_split, args, plan.env)
    files.append(_ExportedFile(folder / "planned-config.json", "planned Strata config", config))
    usage = "Merge these keys into the engine's config. In args, replace the same flags and keep the others."
    return _Export(config.decode(), {"config": json.loads(config)}, files, (usage, *plan.notes))


def _llama_cpp(premises: "Premises", output: Path | None) -> _Export:
    from strata_compile.planner.engines.llama_cpp import plan_for_llama_cpp

    plan, system = plan_for_llama_cpp(premises), premises.machine.host.system
    line, notes = f"{join_arguments(plan.flags, system)}\n", list(plan.notes)
    if plan.flags_without_cache is not None:
        notes.append(
            f"For a build without --moe-cache-mib: {join_arguments(plan.flags_without_cache, system)}"
        )
    files = [] if output is None else [_ExportedFile(output, "line of llama.cpp flags", line.encode())]
    return _Export(line, {"flags": plan.flags, "flags_without_cache": plan.flags_without_cache}, files, notes)


def _ktransformers(premises: "Premises", output: Path | None) -> _Export:
    from strata_compile.formats.exports.ktransformers_file import dump_logical_count
    from strata_compile.planner.engines.ktransformers import plan_for_ktransformers

    path = output or Path("planned-experts.pt")
    if path.suffix != ".pt":
        raise InputError(f"{path}: KTransformers ignores a file unless its name ends in .pt. Give -o one.")
    plan = plan_for_ktransformers(premises)
    flags = plan.flags(str(destination(path).absolute()))
    line = f"{join_arguments(flags, premises.machine.host.system)}\n"
    file = _ExportedFile(path, "planned KTransformers file", dump_logical_count(plan.counts))
    return _Export(line, {"flags": flags, "gpu": plan.gpu}, [file], plan.notes)


# The first follow this planner's placement, and the others place the experts in their own way.
_OF_A_PLAN: dict[str, Callable[[Manifest, Path | None], _Export]] = {"csv": _csv, "strata": _strata}
_OF_PREMISES: dict[str, Callable[["Premises", Path | None], _Export]] = {
    "llama.cpp": _llama_cpp,
    "ktransformers": _ktransformers,
}
_FORMATS = (*_OF_A_PLAN, *_OF_PREMISES)
_FOR_ANY_ENGINE = (
    "machine", "gpus", "ram", "ignore_in_use", "max_experts", "profiles", "context", "kv_type",
    "vram_reserve_mib", "reserves",
)  # fmt: skip


@inputs.with_inputs
def export(
    source: Annotated[
        str, typer.Argument(metavar="MODEL|MANIFEST|DIR", help="A model, a manifest or an artifact's folder.")
    ],
    to: Annotated[str, typer.Option("--to", metavar="FORMAT", help=f"One of: {', '.join(_FORMATS)}.")],
    given: inputs.Given,
    parallel: Annotated[
        int,
        typer.Option(
            "--parallel",
            "-np",
            metavar="N",
            min=1,
            max=256,
            help="Sequences at once, each with the whole context.",
        ),
    ] = 1,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="PATH", help="The file to write; for strata, the folder."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a plan as CSV, or plan for another engine."""
    if to not in _FORMATS:
        raise InputError(f"There is no export format {to!r}. Choose from: {', '.join(_FORMATS)}.")
    if to in _OF_PREMISES:
        result = _OF_PREMISES[to](replace(_premises(source, given, to), sequences=parallel), output)
    elif parallel > 1:
        raise InputError(f"--parallel is for {' and '.join(_OF_PREMISES)}. Drop it.")
    else:
        result = _OF_A_PLAN[to](
            _stored(source, given) or inputs.plan_from_inputs(source, **given).trunk, output
        )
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


def _premises(source: str, given: inputs.Given, engine: str) -> "Premises":
    """A model is not planned for this runtime first, whose needs may be greater than the engine's."""
    from strata_compile.families.described import described
    from strata_compile.formats.models.source import read_model
    from strata_compile.formats.profiles.profile import read_profile
    from strata_compile.planner.engines.room import Premises

    if plan := _stored(source, given):
        return Premises.of(plan)
    if flags := inputs.flags_of({name: given[name] for name in given if name not in _FOR_ANY_ENGINE}):
        raise InputError(f"{engine} places experts in its own way, so it does not take {' or '.join(flags)}.")
    options, machine = (
        inputs.plan_options(given),
        inputs.described_machine(given.get("machine"), given.get("gpus")),
    )
    model = described(read_model(source))
    profiles = [read_profile(path, model.experts) for path in given.get("profiles", ())]
    return Premises.unplanned(
        model, inputs.adjusted(machine or inputs.known_machine(), model, given), profiles, options
    )


def _stored(source: str, given: inputs.Given) -> Manifest | None:
    """None for a model. Without inputs, what is neither was meant as a plan, and its error says so."""
    from strata_compile.cli.common.source import is_artifact

    if not is_artifact(source) and (given or _is_model(source)):
        return None
    if given:
        raise InputError(f"{source} is a finished plan, so it takes no inputs. Drop them, or name the model.")
    plan = read_manifest(Path(source))
    if plan.part is not None and len(plan.part.hosts) > 1:
        raise InputError(f"{source} is one host's part of a cluster's plan. Export a plan for one machine.")
    return plan.trunk


def _is_model(source: str) -> bool:
    from strata_compile.formats.models.files.folder import LocalFolder
    from strata_compile.formats.models.generated.builtin import find_builtin
    from strata_compile.formats.models.gguf.header import is_gguf

    path = Path(source)
    with suppress(OSError, InputError):  # reading it will tell
        is_named_as_one = source.startswith("hf:") or path.suffix == ".gguf" or find_builtin(source)
        if is_named_as_one or (path / "config.json").is_file():
            return True
        return any(path.glob("*.gguf")) if path.is_dir() else is_gguf(LocalFolder(path.parent), path.name)
    return False
