"""Which of the files that the product writes a file is.

Only the opening is read, as the file may be huge. One that is cut short or outdated thus keeps its kind.
"""

import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from strata_compile.formats.disk.text_file import loose_text
from strata_compile.formats.machines.toml_tables import GpuTable, HostTable
from strata_compile.formats.manifest_file import MANIFEST_FORMAT

Kind = Literal[
    "recorded trace",
    "profile of counts",
    "plan page",
    "manifest",
    "machine file",
    "cluster file",
    "placement CSV",
    "Strata profile",
    "planned Strata config",
    "line of llama.cpp flags",
    "planned KTransformers file",
]

_OPENING_BYTES = 1 << 16
_JSON_TOKEN = re.compile(rf'(?P<format>"format"\s*:\s*"{MANIFEST_FORMAT}")|"(?:\\.|[^"\\])*"?|[{{}}]')


def kind_of(path: Path) -> Kind | Literal["empty"] | None:
    """None for anything else, such as a model or another program's file."""
    with path.open("rb") as file:
        opening = file.read(_OPENING_BYTES)
    if len(opening) < _OPENING_BYTES and not loose_text(opening).strip():
        return "empty"
    with suppress(zlib.error):  # it is not gzipped
        opening = zlib.decompressobj(wbits=31).decompress(opening, _OPENING_BYTES)
    text = loose_text(opening)
    return next((kind for kind, sign in _SIGNS.items() if sign(text)), None)


def _is_manifest(text: str) -> bool:
    """Its keys may be in any order, but a document that merely holds a manifest is not one."""
    depth = 0
    for token in _JSON_TOKEN.finditer(text if text.lstrip().startswith("{") else ""):
        depth += (token[0] == "{") - (token[0] == "}")
        if token["format"] and depth == 1:
            return True
        if not depth:
            break
    return False


def _is_machine(text: str) -> bool:
    """Other programs have a [host] or a [gpu] too, so every table and key must be a machine's."""
    lines = [line for each in text.splitlines() if (line := "".join(each.partition("#")[0].split()))]
    tables = [line for line in lines if line.startswith("[") and line.endswith("]")]
    keys = {line.partition("=")[0] for line in lines if "=" in line}
    return (
        bool(tables)
        and lines[0] == tables[0]
        and set(tables) <= {"[host]", "[gpu]", "[[gpu]]"}
        and keys <= {*HostTable.known_keys(), *GpuTable.known_keys()}
    )


def _opens(pattern: str) -> Callable[[str], object]:
    return lambda text: re.match(pattern, text)


_SIGNS: dict[Kind, Callable[[str], object]] = {
    "recorded trace": _opens(r"\s*seq,pos,layer,e0\b"),
    "profile of counts": _opens(r'\s*\{\s*("layers":\s*\[\s*\{\s*"layer":\s*\d+,\s*"heat"|"\d+,\d+":\s*\d)'),
    "plan page": _opens(r'(?s)\s*<!DOCTYPE html>.{0,200}<meta name="generator" content="strata-compile">'),
    "manifest": _is_manifest,
    "machine file": _is_machine,
    "cluster file": _opens(r"(\s*#.*\n)*\s*(\[\[host\]\]|\[network\]\s*(#.*\s*)?(bandwidth|latency))"),
    "placement CSV": _opens(r"layer,expert,owner,offset,bytes\r?\n"),
    "Strata profile": _opens(r"STRP\x01"),
    # A config that names the engine or the weights is one that the user runs.
    "planned Strata config": _opens(r'(?s)(?!.*"(exe|--pack|--native)")\s*\{\s*"gpu":[^"]*"gpu_order"'),
    "line of llama.cpp flags": _opens(r"(-m .* )?(-c \d+ )?-ngl 999\b.*\s*\Z"),
    "planned KTransformers file": _opens(r"(?s)PK.{,28}strata-compile/data\.pkl"),
}
