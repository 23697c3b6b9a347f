"""The time and memory of refusing a file that is past a limit, and shows that late."""

import gzip
import json
import struct
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.command import run
from strata_compile.formats import limits
from strata_compile.formats.units import MIB

_RUNS = 3
_PLAN = ("plan", "--gpu", "RTX 3090")
_MACHINE = ("plan", "qwen3.8-flash-next-q2_0", "--machine")
_PROFILE = ("profile", "show")
_CONFIG = {"model_type": "qwen3_moe", "num_hidden_layers": 2, "num_experts": 8, "num_experts_per_tok": 2}
_CSV_HEADER = b"seq,pos,layer,e0,e1,e2,e3\n"
_GGUF_ARRAY, _GGUF_STRING = 9, 8


@dataclass(frozen=True)
class Case:
    title: str
    command: tuple[str, ...]
    file_name: str
    contents: Callable[[], bytes]
    cause: str  # which the error must name


def _gguf_strings() -> bytes:
    def array(key: bytes, count: int) -> bytes:
        start = struct.pack("<Q", len(key)) + key + struct.pack("<IIQ", _GGUF_ARRAY, _GGUF_STRING, count)
        return start + struct.pack("<Q16s", 16, b"a" * 16) * count

    return struct.pack("<4sIQQ", b"GGUF", 3, 0, 2) + array(b"a", limits.MOST_GGUF_VALUES) + array(b"b", 1)


def _json(size_bytes: int, values: int) -> bytes:
    """Nearly that long, with a few more values than that."""
    return b'{"layers": [' + b"0,".rjust(size_bytes // values - 1) * values + b"0]}"


def _manifest() -> bytes:
    body = _json(limits.MOST_MANIFEST_BYTES, limits.MOST_MANIFEST_VALUES + limits.MOST_PAIRS)
    return b'{"format": "strata-compile manifest", "version": 1, ' + body[1:]


def _safetensors() -> bytes:
    header = _json(limits.MOST_MODEL_JSON_BYTES, limits.MOST_MODEL_JSON_VALUES)
    return struct.pack("<Q", len(header)) + header


def _rows(count: int) -> bytes:
    return b"".join(b"0,%d,%d,1,2,3,%d\n" % (*divmod(row, 32), 4 + row % 59) for row in range(count))


def _long_gzip(members: int) -> bytes:
    """Only the last member's size stands at the end, so that of several must be found by unzipping."""
    rows = _rows(50_000)
    copies = limits.MOST_PROFILE_BYTES // len(rows) + 1
    return gzip.compress(_CSV_HEADER + rows * -(-copies // members), 1) * members


CASES = (
    Case("GGUF header, one string too many", _PLAN, "a.gguf", _gguf_strings, "strings"),
    Case("safetensors header, too many values", _PLAN, "a.safetensors", _safetensors, "values"),
    Case("manifest, too many values", ("explain",), "a.json", _manifest, "values"),
    Case(
        "machine file, 10,000 cards", _MACHINE, "a.toml", lambda: b'[[gpu]]\nname = "T4"\n' * 10**4, "cards"
    ),
    Case(
        "nvidia-smi's XML, too many tags",
        _MACHINE,
        "a.xml",
        lambda: b"<nvidia_smi_log>" + b"<a>text</a>" * (limits.MOST_SMI_TAGS + 1) + b"</nvidia_smi_log>",
        "tags",
    ),
    Case(
        "JSON profile, too many values",
        _PROFILE,
        "a.json",
        lambda: _json(limits.MOST_ENCODED_PROFILE_BYTES, limits.MOST_PROFILE_VALUES),
        "values",
    ),
    Case(
        "gzip of 4 GiB of zeros", _PROFILE, "a.gz", lambda: gzip.compress(bytes(MIB)) * 4096, "times its size"
    ),
    Case("gzip of a trace over 1 GiB", _PROFILE, "a.gz", lambda: _long_gzip(1), "unzips to more"),
    Case("the same, as joined gzip files", _PROFILE, "a.gz", lambda: _long_gzip(64), "unzips to more"),
    Case(
        "CSV trace, a layer too high after a million rows",
        _PROFILE,
        "a.csv",
        lambda: _CSV_HEADER + _rows(10**6) + b"1,0,%d,1,2,3,4\n" % limits.MOST_LAYERS,
        "outside 0 to",
    ),
)


def report() -> Iterator[str]:
    yield "| input | its MiB | seconds | peak MiB |\n|---|--:|--:|--:|"
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(_CONFIG), encoding="utf-8")
            size_bytes = (path := Path(folder, case.file_name)).write_bytes(case.contents())
            runs = sorted((run(*case.command, path) for _ in range(_RUNS)), key=lambda done: done.seconds)
        done = runs[_RUNS // 2]
        if not done.status or "Traceback" in done.errors or case.cause not in " ".join(done.errors.split()):
            raise RuntimeError(f"{case.title}: it was not refused for its {case.cause!r}: {done.errors}")
        yield f"| {case.title} | {size_bytes / MIB:.1f} | {done.seconds:.1f} | {done.peak_mib:.0f} |"
