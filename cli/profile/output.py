"""Where a new profile may be written."""

import os
from pathlib import Path

from strata_compile.formats.errors import InputError


def check_profile_output(path: Path) -> None:
    """Call it before any long work."""
    from strata_compile.formats.profiles.writing import is_written_here

    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")
    if path.is_file() and not is_written_here(path):
        raise InputError(
            f"{path} exists and is not a recorded or merged profile, so it is left as it is.\n"
            "Give another name, or remove the file first."
        )
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not path.exists() and not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"{path}: cannot write there, as {folder} is not a folder that you may write to.")
