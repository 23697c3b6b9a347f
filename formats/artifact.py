"""The artifact: a manifest, each architecture's source, cubin and launch table, and their checksums."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from strata_compile.formats.errors import InputError
from strata_compile.formats.files import destination, read_file
from strata_compile.formats.folders import standing
from strata_compile.formats.launch import LaunchTable
from strata_compile.formats.limits import MOST_CODE_BYTES, MOST_MANIFEST_BYTES, MOST_TABLE_BYTES
from strata_compile.formats.manifest import Manifest
from strata_compile.formats.manifest_file import (
    INDEX_NAME,
    MANIFEST_NAME,
    dump_manifest,
    parse_manifest,
    read_manifest,
    refuse_folder_of_artifacts,
)
from strata_compile.formats.nesting import check_nesting
from strata_compile.formats.overwrite import FolderKind, check_folder, write_folder
from strata_compile.formats.program import Program

_FORMAT = "strata-compile artifact"
_VERSION = 1
_MOST_RECORDS = 1 << 13  # in a table, where each that is wrong costs the validator some 20 errors
_LISTED_NAME = re.compile(r"manifest\.json|sm_[0-9]+\.(cu|cubin|launch\.json)")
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
    targets: tuple[Target, ...]
    written_ns: int = field(default=0, compare=False)  # the date of its files, if it was read from a folder


@dataclass(frozen=True)
class _Stamp:
    format: str
    version: int


@dataclass(frozen=True)
class _Index(_Stamp):
    sha256: dict[str, str]  # by file name


def write_artifact(folder: Path, artifact: Artifact) -> None:
    """In place of an earlier artifact, if there is one."""
    _keep_cluster_whole(folder, artifact.manifest)
    write_folder(folder, ARTIFACT, artifact_files(artifact))


def artifact_files(artifact: Artifact) -> dict[str, bytes]:
    files = {MANIFEST_NAME: dump_manifest(artifact.manifest)}
    for target in artifact.targets:
        names = _target_files(target.launches.arch)
        files |= zip(names, (_dump(target.launches), target.source.encode(), target.cubin), strict=True)
    checksums = {name: _sha256(data) for name, data in files.items()}
    return files | {INDEX_NAME: _dump(_Index(_FORMAT, _VERSION, checksums))}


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
    def checked(name: str, most_bytes: int) -> bytes:
        data = _read_inside(folder, name, most_bytes)
        if _sha256(data) != index.sha256.get(name):
            fault = _manifest_fault(data) if name == MANIFEST_NAME else ""
            raise InputError(
                f"{folder / name} has changed since the build: its checksum is wrong.\n{fault}{_REBUILD}"
            )
        return data

    manifest = parse_manifest(checked(MANIFEST_NAME, MOST_MANIFEST_BYTES), folder / MANIFEST_NAME)
    targets, code_bytes = [], 0
    for arch in architectures(manifest):
        table, *code = _target_files(arch)
        launches = _parse(LaunchTable, checked(table, MOST_TABLE_BYTES), folder / table)
        if fault := launches.misfit(manifest.model, arch):
            raise InputError(f"{folder / table} does not fit the manifest: {fault}.\n{_REBUILD}")
        source, cubin = (checked(name, MOST_CODE_BYTES) for name in code)
        if (code_bytes := code_bytes + len(source) + len(cubin)) > MOST_CODE_BYTES:
            raise InputError(f"{folder} holds more than {MOST_CODE_BYTES >> 20} MiB of code, the limit.")
        targets.append(Target(launches, source.decode(errors="replace"), cubin))
    try:
        return Artifact(manifest, tuple(targets), (folder / INDEX_NAME).stat().st_mtime_ns)
    except OSError as error:
        raise InputError(f"{folder}: cannot read the artifact: {error.strerror}.") from error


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


def _target_files(arch: str) -> tuple[str, str, str]:
    return f"{arch}.launch.json", f"{arch}.cu", f"{arch}.cubin"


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
    stamp = _parse(_Stamp, data, path)
    if stamp.format != _FORMAT:
        raise InputError(f"{path} is not an artifact's index: its format is {stamp.format[:40]!r}.")
    if stamp.version != _VERSION:
        raise InputError(
            f"{path} has format version {stamp.version}, and this release reads version {_VERSION}.\n"
            "Upgrade strata-compile."
        )
    index = _parse(_Index, data, path)
    if stray := [name for name in index.sha256 if not _LISTED_NAME.fullmatch(name)]:
        raise _damaged(path, f"it lists {stray[0][:80]!r}, a path that is not one of the artifact's own")
    return index


def _parse(kind: type[_T], data: bytes, path: Path) -> _T:
    check_nesting(data, path)
    if data.count(b"{") > _MOST_RECORDS:
        raise _damaged(path, f"it has more than {_MOST_RECORDS:,} records, the limit")
    try:
        return TypeAdapter(kind).validate_json(data, strict=True)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        raise _damaged(path, " ".join([*map(str, first["loc"]), first["msg"]])[:200]) from error


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}.\n{_REBUILD} Name a new or an empty folder.")


def _dump(record: Any) -> bytes:
    return (json.dumps(asdict(record), indent=1) + "\n").encode()


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
