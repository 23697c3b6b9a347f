"""Profiles: which experts a workload uses most. The file form is the Strata engine's STRP, version 1."""

import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError
from strata_compile.formats.files import read_file

_MAGIC = b"STRP"
_HEADER = struct.Struct("<4s5I")
_PAIR_BYTES = 4
_TABLE_ENTRY_BYTES = 4


@dataclass(frozen=True, eq=False)
class Profile:
    origin: str  # what messages call it
    layers: int  # either the model's MoE layers or all of its layers
    experts: int
    pairs: NDArray[np.int64]  # [ranks, 2] of (layer, expert), hottest first; a pair may repeat


def read_profile(path: Path) -> Profile:
    return parse_profile(read_file(path, "profile"), path)


def parse_profile(data: bytes, origin: Path) -> Profile:
    """The ranks of an STRP file. Its closing table only restates them as slots, and is not read."""
    layers, experts, ranks = _shape(data, origin)
    pairs = np.frombuffer(data, "<u2", 2 * ranks, _HEADER.size).reshape(ranks, 2).astype(np.int64)
    outside = np.flatnonzero((pairs >= (layers, experts)).any(axis=1))
    if outside.size:
        layer, expert = pairs[outside[0]]
        raise _damaged(
            origin,
            f"rank {outside[0]} names expert {expert} of layer {layer}, "
            f"outside its {layers} layers × {experts} experts",
        )
    return Profile(str(origin), layers, experts, pairs)


def _shape(data: bytes, origin: Path) -> tuple[int, int, int]:
    """The header's layers, experts and ranks, once the file's length bears them out."""
    if not data.startswith(_MAGIC):
        raise InputError(f"{origin} is not a profile: it does not start with STRP. Give a Strata profile.")
    if len(data) < _HEADER.size:
        raise _damaged(origin, "it is cut short inside its header")
    _, version, layers, experts, slots, ranks = _HEADER.unpack_from(data)
    if version != 1:
        raise InputError(f"{origin} is an STRP profile of version {version}. Only version 1 can be read.")
    if ranks > slots:
        raise _damaged(origin, f"it has {ranks:,} ranks for {slots:,} slots")
    expected_bytes = _HEADER.size + ranks * _PAIR_BYTES + layers * experts * _TABLE_ENTRY_BYTES
    if len(data) != expected_bytes:
        fault = "cut short" if len(data) < expected_bytes else "too long"
        raise _damaged(origin, f"it is {fault}, with {len(data):,} bytes instead of {expected_bytes:,}")
    return layers, experts, ranks


def _damaged(origin: Path, fault: str) -> InputError:
    return InputError(f"{origin}: the profile is damaged: {fault}. Copy or record it again.")
