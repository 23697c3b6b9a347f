"""Keeps a slip after -o from wasting long work, or destroying a file of another kind, such as the model."""

import codecs
import os
import re
from pathlib import Path
from typing import Literal

from strata_compile.formats.errors import InputError
from strata_compile.formats.files import destination
from strata_compile.formats.manifest_file import INDEX_NAME, MANIFEST_NAME

Kind = Literal[
    "recorded or merged profile",
    "plan page",
    "manifest",
    "machine file",
    "placement CSV",
    "Strata profile",
    "planned Strata config",
    "line of llama.cpp flags",
    "planned KTransformers file",
]

# Only the opening is read, as the file may be huge. A damaged or outdated one can thus be replaced too.
_OPENING_BYTES = 1 << 16
_SIGNS: dict[Kind, str] = {
    "plan page": r'(?s)\A\s*<!DOCTYPE html>.{0,200}<meta name="generator" content="strata-compile">',
    "manifest": r'(?s)\A\s*\{.*"format"\s*:\s*"strata-compile manifest"',
    "machine file": r"(?m)\A(\s*#.*$)*\s*\[+\s*(host|gpu)\s*\]",
    "placement CSV": r"\Alayer,expert,owner,",
    "Strata profile": r"\ASTRP\x01",
    # A config that names the engine or the weights is one that the user runs.
    "planned Strata config": r'(?s)\A(?!.*"(exe|--pack|--native)")\s*\{\s*"gpu":[^"]*"gpu_order"',
    "line of llama.cpp flags": r"\A(-m .* )?(-c \d+ )?-ngl 999\b.*\s*\Z",
    "planned KTransformers file": r"(?s)\APK.{,28}strata-compile/data\.pkl",
}


def check_output(path: Path | None, kind: Kind) -> None:
    """Allows a new file, an empty one, and one of that kind. Call it before any long work."""
    if path is None:
        return
    path = destination(path)
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file to write.")
        if path.is_file() and not _is_of_kind(path, kind):
            raise InputError(
                f"{path} exists and is not a {kind}, so it is left as it is.\n"
                "Give another name, or remove the file first."
            )
        if path.name == MANIFEST_NAME and path.with_name(INDEX_NAME).exists():
            raise InputError(
                f"{path} is part of an artifact, which would no longer load.\n"
                "Give another name, or replace the whole artifact with `strata-compile build`."
            )
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not path.exists() and not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise InputError(
                f"{path}: cannot write there, as {folder} is not a folder that you may write to."
            )
    except OSError as error:
        raise InputError(f"{path}: cannot tell whether it is a {kind}: {error.strerror}.") from error


def _is_of_kind(path: Path, kind: Kind) -> bool:
    if kind == "recorded or merged profile":
        from strata_compile.formats.profiles.writing import is_written_here

        return is_written_here(path)
    text = _opening(path)
    return not text.strip() or bool(re.search(_SIGNS[kind], text))


def opens_as_manifest(path: Path) -> bool:
    try:
        return path.is_file() and bool(re.search(_SIGNS["manifest"], _opening(path)))
    except OSError:  # reading it will tell
        return False


def _opening(path: Path) -> str:
    with path.open("rb") as file:
        opening = file.read(_OPENING_BYTES)
    utf_16 = opening.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell redirects
    return opening.decode("utf-16" if utf_16 else "utf-8-sig", errors="replace")
