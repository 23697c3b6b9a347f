"""The artifact: a manifest, each architecture's source, cubin and launch table, and their checksums."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from strata_compile.formats.errors import InputError, StrataError
from strata_compile.formats.files import read_file, sibling_of, write_file
from strata_compile.formats.launch import LaunchTable
from strata_compile.formats.manifest import Manifest
from strata_compile.formats.manifest_file import MANIFEST_NAME, dump_manifest, parse_manifest

_FORMAT = "strata-artifact"
_VERSION = 1
_INDEX = "artifact.json"
_REBUILD = "Build it again with `strata-compile build`."

_T = TypeVar("_T")


@dataclass(frozen=True)
class Target:
    """The code for one architecture."""

    launches: LaunchTable
    source: str
    cubin: bytes


@dataclass(frozen=True)
class Artifact:
    manifest: Manifest
    targets: tuple[Target, ...]


@dataclass(frozen=True)
class _Stamp:
    format: str
    version: int


@dataclass(frozen=True)
class _Index(_Stamp):
    sha256: dict[str, str]  # by file name


def write_artifact(folder: Path, artifact: Artifact) -> None:
    """The folder appears by one rename, in place of an earlier artifact if there is one."""
    files = {MANIFEST_NAME: dump_manifest(artifact.manifest)}
    for target in artifact.targets:
        names = _target_files(target.launches.arch)
        files |= zip(names, (_dump(target.launches), target.source.encode(), target.cubin), strict=True)
    files[_INDEX] = _dump(_Index(_FORMAT, _VERSION, {name: _sha256(data) for name, data in files.items()}))

    require_replaceable(folder)
    final = folder.resolve()
    draft, earlier = sibling_of(final), sibling_of(final)
    try:
        for name, data in files.items():
            write_file(draft / name, data)
        if final.exists():
            final.rename(earlier)
        draft.rename(final)
    except OSError as error:
        raise StrataError(f"{folder}: cannot write the artifact: {error.strerror}.") from error
    finally:
        if earlier.exists() and not final.exists():
            earlier.rename(final)
        shutil.rmtree(draft, ignore_errors=True)
        shutil.rmtree(earlier, ignore_errors=True)


def require_replaceable(folder: Path) -> None:
    """Refuses a path where an artifact would take the place of anything that is not an artifact's own."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a new folder for the artifact.")
    if folder.resolve() == Path.cwd().resolve():
        raise InputError(f"{folder} is the current folder, which cannot be replaced. Name a new one.")
    own = {_INDEX, *_read_index(folder).sha256} if (folder / _INDEX).is_file() else set()
    if others := sorted(entry.name for entry in folder.iterdir() if entry.name not in own):
        raise InputError(
            f"{folder} holds {others[0]}, which is no part of an artifact, so it is left alone.\n"
            "Name a new or an empty folder."
        )


def read_artifact(folder: Path) -> Artifact:
    """Reads every file, and refuses one whose checksum is wrong."""
    if not (folder / _INDEX).is_file():
        found = f"it has no {_INDEX}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder} is not an artifact: {found}.\nMake one with `strata-compile build`.")
    checksums = _read_index(folder).sha256

    def checked(name: str) -> bytes:
        data = read_file(folder / name, "artifact's file")
        if _sha256(data) != checksums.get(name):
            raise InputError(
                f"{folder / name} has changed since the build: its checksum is wrong.\n{_REBUILD}"
            )
        return data

    manifest = parse_manifest(checked(MANIFEST_NAME), folder / MANIFEST_NAME)
    targets = []
    for arch in architectures(manifest):
        table, source, cubin = _target_files(arch)
        launches = _parse(LaunchTable, checked(table), folder / table)
        targets.append(Target(launches, checked(source).decode(), checked(cubin)))
    return Artifact(manifest, tuple(targets))


def architectures(manifest: Manifest) -> Sequence[str]:
    """Those that an artifact of this manifest has code for: each one in the machine."""
    return sorted({gpu.arch for gpu in manifest.machine.gpus})


def _target_files(arch: str) -> tuple[str, str, str]:
    return f"{arch}.launch.json", f"{arch}.cu", f"{arch}.cubin"


def _read_index(folder: Path) -> _Index:
    path = folder / _INDEX
    data = read_file(path, "artifact's index")
    stamp = _parse(_Stamp, data, path)
    if stamp.format != _FORMAT:
        raise InputError(f'{path} is not an artifact\'s index: its format is "{stamp.format}".')
    if stamp.version != _VERSION:
        raise InputError(
            f"{path} has format version {stamp.version}, and this release reads version {_VERSION}.\n"
            "Upgrade strata-compile."
        )
    return _parse(_Index, data, path)


def _parse(kind: type[_T], data: bytes, path: Path) -> _T:
    try:
        return TypeAdapter(kind).validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        cause = " ".join([*map(str, first["loc"]), first["msg"]])
        raise InputError(f"{path} is damaged: {cause}.\nRemove the folder. {_REBUILD}") from error


def _dump(record: Any) -> bytes:
    return (json.dumps(asdict(record), indent=1) + "\n").encode()


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
