"""A cluster's folder: an artifact for each host, under the host's name."""

from pathlib import Path

from strata_compile.formats.artifact import require_replaceable
from strata_compile.formats.cluster import Part
from strata_compile.formats.errors import InputError
from strata_compile.formats.manifest_file import MANIFEST_NAME, read_manifest


def host_artifacts(folder: Path) -> dict[Path, Part]:
    """Empty for any other kind of folder."""
    if (folder / MANIFEST_NAME).exists():
        return {}
    parts = {file.parent: read_manifest(file).part for file in sorted(folder.glob(f"*/{MANIFEST_NAME}"))}
    return {path: part for path, part in parts.items() if part and part.host == path.name}


def replaceable_hosts(folder: Path) -> list[Path]:
    """The artifacts of an earlier build. Refuses a folder that holds anything else."""
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a new folder for the hosts' artifacts.")
    earlier = host_artifacts(folder)
    for entry in sorted(folder.iterdir()):
        if entry not in earlier or entry.is_symlink():
            raise InputError(
                f"{folder} holds {entry.name}, which is no host's artifact, so it is left alone.\n"
                "Name a new or an empty folder."
            )
        require_replaceable(entry)
    return list(earlier)
