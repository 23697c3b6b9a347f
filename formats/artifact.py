"""The artifact: a manifest, each architecture's kernels and launches, and their checksums."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from strata_compile.formats.disk.files import destination, read_file
from strata_compile.formats.disk.folders import standing
from strata_compile.formats.disk.overwrite import FolderKind, check_folder, write_folder
from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.operators import ModelGraph
from strata_compile.formats.kernels.abi import kernel_abi
from strata_compile.formats.kernels.launch import LaunchTable
from strata_compile.formats.kernels.program import Program
from strata_compile.formats.kernels.program_checks import program_misfit
from strata_compile.formats.limits import (
    MOST_CODE_BYTES,
    MOST_LISTED_FAULTS,
    MOST_MANIFEST_BYTES,
    MOST_PROGRAM_BYTES,
    MOST_PROGRAM_VALUES,
    MOST_TABLE_BYTES,
)
from strata_compile.formats.manifest import Manifest
from strata_compile.formats.manifest_file import (
    INDEX_NAME,
    MANIFEST_NAME,
    dump_manifest,
    parse_manifest,
    read_manifest,
    refuse_folder_of_artifacts,
)
from strata_compile.formats.model import Model

_FORMAT = "strata-compile artifact"
_VERSION = 2
_MOST_RECORDS = 1 << 13  # in a table, where each that is wrong costs the validator some 20 errors
_LISTED_NAME = re.compile(r"manifest\.json|sm_[0-9]+\.((\w+\.)?(cu|cubin)|(launch|program)\.json)", re.ASCII)
_REBUILD = "Build it again with `strata-compile build`."

_T = TypeVar("_T")


@dataclass(frozen=True)
class Target:
    """The code for one architecture."""

    launches: LaunchTable
    source: str
    cubin: bytes
    program: Program | None = None  # where the model has a graph


@dataclass(frozen=True)
class Artifact:
    manifest: Manifest
    targets: tuple[Target, ...]  # none where its cubins have another ABI: those are never handed out
    written_ns: int = field(default=0, compare=False)  # the date of its files, if it was read from a folder
    folder: Path | None = field(default=None, compare=False)


@dataclass(frozen=True)
class _Stamp:
    format: str
    version: int


@dataclass(frozen=True)
class _Index(_Stamp):
    sha256: dict[str, str]  # by file name
    abi: str | None = None  # version 1 has no stamp


def write_artifact(folder: Path, artifact: Artifact) -> None:
    """In place of an earlier artifact, if there is one."""
    _keep_cluster_whole(folder, artifact.manifest)
    write_folder(folder, ARTIFACT, artifact_files(artifact))


def artifact_files(artifact: Artifact) -> dict[str, bytes]:
    return _indexed({MANIFEST_NAME: dump_manifest(artifact.manifest)} | _code_files(artifact.targets))


def _code_files(targets: Sequence[Target]) -> dict[str, bytes]:
    """A program's table gives the names of the files that hold its sources and cubins."""
    files: dict[str, bytes] = {}
    for target in targets:
        arch = target.launches.arch
        files[f"{arch}.launch.json"] = _dump(target.launches)
        code = {arch: (target.source, target.cubin)}
        if program := target.program:
            kernels = {f"{arch}.{each.name}": (each.source, each.cubin) for each in program.kernels}
            table = _with_code(program, [(f"{stem}.cu", f"{stem}.cubin".encode()) for stem in kernels])
            files[f"{arch}.program.json"] = TypeAdapter(Program).dump_json(table) + b"\n"
            code |= kernels
        for stem, (source, cubin) in code.items():
            files |= {f"{stem}.cu": source.encode(), f"{stem}.cubin": cubin}
    return files


def _indexed(files: dict[str, bytes]) -> dict[str, bytes]:
    checksums = {name: _sha256(data) for name, data in files.items()}
    return files | {INDEX_NAME: _dump(_Index(_FORMAT, _VERSION, checksums, kernel_abi()))}


def require_replaceable(folder: Path, manifest: Manifest) -> None:
    """Refuses now what `write_artifact` would refuse after the compiling."""
    _keep_cluster_whole(folder, manifest)
    check_folder(folder, ARTIFACT)


def _own_files(folder: Path) -> list[Path]:
    if not (folder / INDEX_NAME).exists():
        return []
    return [
        path for name in (INDEX_NAME, *_read_index(folder).sha256) if not (path := folder / name).is_dir()
    ]


ARTIFACT = FolderKind("an artifact", _own_files)


def _keep_cluster_whole(folder: Path, manifest: Manifest) -> None:
    """Beside the other hosts' artifacts, a host's may only be built again for the same part."""
    final, part = destination(folder).resolve(), None
    with suppress(InputError, OSError):  # there is none, or it would not run anyway
        part = read_manifest(final).part if (final / INDEX_NAME).exists() else None
    if part is None or part == manifest.part or part.host != final.name:
        return
    if any((final.with_name(host) / INDEX_NAME).exists() for host in part.hosts if host != part.host):
        raise InputError(
            f"{folder} is one host's part of a cluster, which would no longer run.\n"
            "Name another folder, or replace all the hosts with `strata-compile build --cluster`."
        )


def read_artifact(folder: Path) -> Artifact:
    """Reads every file, and refuses one whose checksum is wrong."""
    index = _read_index(standing(folder))
    while True:
        try:
            return _read_listed(standing(folder), index)
        except InputError:
            earlier, index = index, _read_index(standing(folder))
            if index == earlier:  # else a build has just replaced it
                raise


def _read_listed(folder: Path, index: _Index) -> Artifact:
    files = _Files(folder, index)
    manifest = parse_manifest(files.read(MANIFEST_NAME, MOST_MANIFEST_BYTES), folder / MANIFEST_NAME)
    if index.abi == kernel_abi():
        targets = files.targets(manifest)
    else:
        targets = ()
        files.check_all()
    try:
        return Artifact(manifest, targets, (folder / INDEX_NAME).stat().st_mtime_ns, folder)
    except OSError as error:
        raise InputError(f"{folder}: cannot read the artifact: {error.strerror}.") from error


def target_files(targets: Sequence[Target]) -> dict[str, bytes]:
    """An entry of the cache: an artifact without its manifest."""
    return _indexed(_code_files(targets))


def read_targets(folder: Path, manifest: Manifest) -> tuple[Target, ...]:
    index = _read_index(folder)
    if index.abi != kernel_abi():
        raise InputError(f"{folder} has the kernels of another release.")
    return _Files(folder, index).targets(manifest)


class _Files:
    """Those that an index lists."""

    def __init__(self, folder: Path, index: _Index) -> None:
        self._folder, self._index, self._code_bytes = folder, index, 0

    def read(self, name: str, most_bytes: int) -> bytes:
        data = _read_inside(self._folder, name, most_bytes)
        if _sha256(data) != self._index.sha256.get(name):
            fault = _manifest_fault(data) if name == MANIFEST_NAME else ""
            path = self._folder / name
            raise InputError(f"{path} has changed since the build: its checksum is wrong.\n{fault}{_REBUILD}")
        return data

    def check_all(self) -> None:
        for name in self._index.sha256:
            self._read_code(name)

    def targets(self, manifest: Manifest) -> tuple[Target, ...]:
        return tuple(self._target(manifest.model, arch) for arch in architectures(manifest))

    def _target(self, model: Model, arch: str) -> Target:
        name = f"{arch}.launch.json"
        launches = _parse_table(LaunchTable, self.read(name, MOST_TABLE_BYTES), self._folder / name)
        self._require_fit(name, launches.misfit(model, arch))
        program = self._program(model, model.graph, arch) if model.graph else None
        return Target(launches, *self._code(arch), program)

    def _program(self, model: Model, graph: ModelGraph, arch: str) -> Program:
        name = f"{arch}.program.json"
        data = self.read(name, MOST_PROGRAM_BYTES)
        if data.count(b",") > MOST_PROGRAM_VALUES:
            raise _damaged(self._folder / name, f"it has more than {MOST_PROGRAM_VALUES:,} values, the limit")
        program = _parse(Program, data, self._folder / name)
        self._require_fit(name, program_misfit(program, model, graph))
        code = [self._code(f"{arch}.{kernel.name}") for kernel in program.kernels]
        return _with_code(program, code)

    def _code(self, stem: str) -> tuple[str, bytes]:
        return self._read_code(f"{stem}.cu").decode(errors="replace"), self._read_code(f"{stem}.cubin")

    def _read_code(self, name: str) -> bytes:
        data = self.read(name, MOST_CODE_BYTES)
        self._code_bytes += len(data)
        if self._code_bytes > MOST_CODE_BYTES:
            raise InputError(
                f"{self._folder} holds more than {MOST_CODE_BYTES >> 20} MiB of code, the limit."
            )
        return data

    def _require_fit(self, name: str, fault: str | None) -> None:
        if fault:
            raise InputError(f"{self._folder / name} does not fit the manifest: {fault}.\n{_REBUILD}")


def _with_code(program: Program, code: Sequence[tuple[str, bytes]]) -> Program:
    kernels = (
        replace(kernel, source=source, cubin=cubin)
        for kernel, (source, cubin) in zip(program.kernels, code, strict=True)
    )
    return replace(program, kernels=tuple(kernels))


def _read_inside(folder: Path, name: str, most_bytes: int) -> bytes:
    path = folder / name
    if path.is_symlink() and path.exists() and path.resolve().parent != folder.resolve():
        raise InputError(f"{path} is a link that leaves the artifact.\nCopy the files themselves.")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not an ordinary file.\n{_REBUILD}")
    return read_file(path, "artifact's file", most_bytes)


def _manifest_fault(data: bytes) -> str:
    """A line on what else is wrong with an edited manifest, if anything is."""
    try:
        parse_manifest(data, Path(MANIFEST_NAME))
    except InputError as error:
        return str(error).partition("\n")[0] + "\n"
    return ""


def architectures(manifest: Manifest) -> Sequence[str]:
    """Those that an artifact of this manifest has code for: those of the cards that the plan uses."""
    return sorted({manifest.machine.gpus[card.gpu].arch for card in manifest.cards})


def _read_index(folder: Path) -> _Index:
    path = folder / INDEX_NAME
    try:
        if not path.exists():
            refuse_folder_of_artifacts(folder)
            if folder.is_file():
                raise InputError(
                    f"{folder} is a file, and an artifact is a folder.\n"
                    f"If it is a model or a plan, make one with `strata-compile build {folder} -o DIR`."
                )
            found = f"it has no {INDEX_NAME}" if folder.is_dir() else "there is no such folder"
            raise InputError(f"{folder} is not an artifact: {found}.\nMake one with `strata-compile build`.")
    except OSError as error:
        raise InputError(f"{folder}: cannot read the artifact: {error.strerror}.") from error
    data = _read_inside(folder, INDEX_NAME, MOST_TABLE_BYTES)
    stamp = _parse_table(_Stamp, data, path)
    if stamp.format != _FORMAT:
        raise InputError(f"{path} is not an artifact's index: its format is {stamp.format[:40]!r}.")
    if not 1 <= stamp.version <= _VERSION:
        raise InputError(
            f"{path} has format version {stamp.version}, and this release reads versions 1 to {_VERSION}.\n"
            "Upgrade strata-compile."
        )
    index = _parse_table(_Index, data, path)
    if stray := [name for name in index.sha256 if not _LISTED_NAME.fullmatch(name)]:
        raise _damaged(path, f"it lists {stray[0][:80]!r}, a path that is not one of the artifact's own")
    return index


def _parse_table(kind: type[_T], data: bytes, path: Path) -> _T:
    if data.count(b"{") > _MOST_RECORDS:
        raise _damaged(path, f"it has more than {_MOST_RECORDS:,} records, the limit")
    return _parse(kind, data, path)


def _parse(kind: type[_T], data: bytes, path: Path) -> _T:
    try:
        return TypeAdapter(kind).validate_json(data, strict=True)
    except ValidationError as error:
        if error.error_count() > MOST_LISTED_FAULTS:
            raise _damaged(path, f"it has {error.error_count():,} faults") from None
        first = error.errors(include_url=False, include_input=False)[0]
        raise _damaged(path, " ".join([*map(str, first["loc"]), first["msg"]])[:200]) from error


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}.\n{_REBUILD} Name a new or an empty folder.")


def _dump(record: Any) -> bytes:
    return (json.dumps(asdict(record), indent=1) + "\n").encode()


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
