"""Profiles: which experts a workload uses most, from the Strata engine's STRP ranks, counts or a trace."""

import gzip
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.counts import parse_counts
from strata_compile.formats.errors import InputError
from strata_compile.formats.files import read_file
from strata_compile.formats.trace import Trace, parse_trace

_GZIP_MAGIC = b"\x1f\x8b"
_MAGIC = b"STRP"
_HEADER = struct.Struct("<4s5I")
_PAIR_BYTES = 4
_TABLE_ENTRY_BYTES = 4


@dataclass(frozen=True, eq=False)
class Profile:
    """Ranks, and as much more as the file tells. Layers keep the file's numbers.

    A trace states no shape. Its `layers` and `experts` are one more than the highest numbers that it names,
    so the model may have more of either, and the keys of `trace` say which layers it covers.
    """

    origin: str  # what messages call it
    layers: int  # either the model's MoE layers or all of its layers
    experts: int
    pairs: NDArray[np.int64]  # [ranks, 2] of (layer, expert), hottest first; a pair may repeat
    counts: NDArray[np.float64] | None = None  # [layers, experts]: how often each was routed to
    trace: Trace | None = None  # by rising layer, ids [tokens, top_k] in token order; −1 is no expert

    @property
    def tokens(self) -> int:
        """The length of the trace, which is the same in every layer; zero without one."""
        return len(next(iter(self.trace.values()))) if self.trace else 0


def read_profile(path: Path, experts: int | None = None) -> Profile:
    """The profile or trace in a file, whatever its name.

    Give the model's `experts` where it is known: a Strata trace's ids beyond it are skipped, as the engine
    skips them. No other format depends on it.
    """
    return parse_profile(read_file(path, "profile"), path, experts)


def read_trace(path: Path, experts: int | None = None) -> Profile:
    """As `read_profile`, but the result's `trace` is never None."""
    profile = parse_profile(read_file(path, "trace"), path, experts)
    if profile.trace is None:
        raise InputError(
            f"{path}: this profile only ranks or counts the experts, and has no tokens to replay.\n"
            "Give a trace: a CSV of seq,pos,layer,e0,e1,… or the output of Strata's --dump-routing."
        )
    return profile


def parse_profile(data: bytes, origin: Path, experts: int | None = None) -> Profile:
    if data.startswith(_GZIP_MAGIC):
        data = _gunzip(data, origin)
    if data.startswith(_MAGIC):
        return _parse_ranks(data, origin)
    if (counts := parse_counts(data, origin)) is not None:
        return _profile_of_counts(str(origin), counts)
    if trace := parse_trace(data, origin, experts):
        return profile_of_trace(str(origin), trace)
    found = f"it starts with {data[:24]!r}" if data else "it is empty"
    raise InputError(
        f"{origin} is not a profile or a trace: {found}.\n"
        "Give an STRP profile, JSON counts, a CSV of seq,pos,layer,e0,e1,… or the output of Strata's "
        "--dump-routing."
    )


def profile_of_trace(origin: str, trace: Trace) -> Profile:
    """The trace with its counts and ranks."""
    layers, experts = max(trace) + 1, max(int(ids.max(initial=-1)) for ids in trace.values()) + 1
    counts = np.zeros((layers, experts))
    for layer, ids in trace.items():
        counts[layer] = np.bincount(ids[ids >= 0], minlength=experts)
    return _profile_of_counts(origin, counts, trace)


def _profile_of_counts(origin: str, counts: NDArray[np.float64], trace: Trace | None = None) -> Profile:
    """Ties go expert by expert, so that they spread over the layers."""
    layers, experts = counts.shape
    expert, layer_of = np.nonzero(counts.T)
    pairs = np.stack([layer_of, expert], axis=1)[np.argsort(-counts[layer_of, expert], kind="stable")]
    return Profile(origin, layers, experts, pairs.astype(np.int64), counts, trace)


def _gunzip(data: bytes, origin: Path) -> bytes:
    try:
        return gzip.decompress(data)
    except EOFError as error:
        raise _damaged(origin, "its gzip stream is cut short") from error
    except (OSError, zlib.error) as error:
        raise _damaged(origin, f"it cannot be unzipped ({error})") from error


def _parse_ranks(data: bytes, origin: Path) -> Profile:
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
