"""A cluster's folder: an artifact for each host, under the host's name."""

from collections.abc import Mapping
from pathlib import Path

from strata_compile.formats.artifact import Artifact, artifact_files, entries_to_replace, require_replaceable
from strata_compile.formats.cluster import Part
from strata_compile.formats.errors import InputError
from strata_compile.formats.files import destination
from strata_compile.formats.folders import replace_folder, standing
from strata_compile.formats.manifest_file import manifests_below, read_manifest


def host_artifacts(folder: Path) -> dict[Path, Part]:
    """Empty for any other kind of folder."""
    parts = {file.parent: read_manifest(file).part for file in manifests_below(standing(folder))}
    return {path: part for path, part in parts.items() if part and part.host == path.name}


def write_hosts(folder: Path, artifacts: Mapping[str, Artifact]) -> None:
    """All at once, since artifacts of two builds do not run together."""
    files = {
        f"{host}/{name}": data
        for host, each in artifacts.items()
        for name, data in artifact_files(each).items()
    }
    require_replaceable_hosts(folder)
    replace_folder(folder, files)


def require_replaceable_hosts(folder: Path) -> None:
    """Refuses a folder that holds anything but the artifacts of an earlier build."""
    folder = destination(folder)
    entries = entries_to_replace(folder)
    earlier = host_artifacts(folder)
    for entry in entries:
        if entry not in earlier or entry.is_symlink():
            raise InputError(
                f"{folder} holds {entry.name}, which is no host's artifact, so it is left alone.\n"
                "Name a new or an empty folder."
            )
        require_replaceable(entry)
