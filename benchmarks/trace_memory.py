"""The peak memory of each command that reads a long trace, and of `plan` for each of a trace's formats."""

import json
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from benchmarks.command import Run, run

_TOKENS, _LAYERS, _EXPERTS, _TOP_K = 500_000, 48, 128, 8
_HIDDEN, _FFN = 2048, 768
_DISTINCT_TOKENS = 2_500  # repeated, since drawing and formatting them all takes longer than the benchmark
_TARGET_MIB = 1024


def _write_model(path: Path) -> None:
    """Qwen3-30B-A3B's experts in Q4_K. Planning needs only the header."""
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_block_count(_LAYERS)
    writer.add_embedding_length(_HIDDEN)
    writer.add_expert_count(_EXPERTS)
    writer.add_expert_used_count(_TOP_K)
    kind, total_bytes = gguf.GGMLQuantizationType.Q4_K, 0
    for layer in range(_LAYERS):
        for role, matrix in (("gate", (_FFN, _HIDDEN)), ("up", (_FFN, _HIDDEN)), ("down", (_HIDDEN, _FFN))):
            shape = gguf.quant_shape_to_byte_shape((_EXPERTS, *matrix), kind)
            size_bytes = int(np.prod(shape))
            writer.add_tensor_info(f"blk.{layer}.ffn_{role}_exps.weight", shape, np.uint8, size_bytes, kind)
            total_bytes += size_bytes
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(
            gguf.GGUFWriter.ggml_pad(path.stat().st_size, gguf.GGUF_DEFAULT_ALIGNMENT) + total_bytes
        )


def _skewed_ids() -> np.ndarray:
    """[tokens, layers, top_k]. Adding Gumbel noise and taking the largest draws without replacement."""
    random = np.random.default_rng(0)
    liking = -np.log([random.permutation(_EXPERTS) + 10 for _ in range(_LAYERS)])
    scores = liking + random.gumbel(size=(_DISTINCT_TOKENS, _LAYERS, _EXPERTS))
    return np.argpartition(scores, -_TOP_K)[..., -_TOP_K:].astype(np.uint8)


def _npy(ids: np.ndarray, copies: int) -> Iterator[bytes]:
    header = {"descr": "|u1", "fortran_order": False, "shape": (len(ids) * copies, _LAYERS, _TOP_K)}
    yield b"\x93NUMPY\1\0" + struct.pack("<H", 118) + f"{header!r:117}\n".encode()
    yield from [ids.tobytes()] * copies


def _records(ids: np.ndarray, *head: int) -> np.ndarray:
    layer = np.tile(np.arange(_LAYERS), len(ids))
    return np.column_stack([layer, np.tile(head, (len(layer), 1)), ids.reshape(-1, _TOP_K)]).astype("<i4")


def _dump(ids: np.ndarray, copies: int) -> Iterator[bytes]:
    yield from [np.pad(_records(ids, _TOP_K), ((0, 0), (0, _TOP_K))).tobytes()] * copies


def _mct(ids: np.ndarray, copies: int) -> Iterator[bytes]:
    yield struct.pack("<4s6I40xI", b"MCT1", _LAYERS, _TOP_K, 1, 0, _EXPERTS, 0, 0)
    yield from [_records(ids, _TOP_K, _TOP_K).tobytes()] * copies


def _csv(header: str, cells: np.ndarray, copies: int) -> Iterator[bytes]:
    rows = [",".join(map(str, row)) + "\n" for row in cells.tolist()]
    yield f"seq,{header}\n".encode()
    for seq in range(copies):
        yield f"{seq},".join(["", *rows]).encode()


def _wide_csv(ids: np.ndarray, copies: int) -> Iterator[bytes]:
    cells = np.column_stack([*np.indices(ids.shape[:2]).reshape(2, -1), ids.reshape(-1, _TOP_K)])
    return _csv("pos,layer," + ",".join(f"e{slot}" for slot in range(_TOP_K)), cells, copies)


def _long_csv(ids: np.ndarray, copies: int) -> Iterator[bytes]:
    cells = np.column_stack([*np.indices(ids.shape).reshape(3, -1)[:2], ids.ravel()])
    return _csv("pos,layer,expert", cells, copies)


# With as many tokens as stay within the limit of 1 GiB for a file.
_FORMATS = {
    "vLLM's `.npy`": (_npy, _TOKENS),
    "llama.cpp's trace": (_mct, _TOKENS),
    "wide CSV": (_wide_csv, _TOKENS),
    "`--dump-routing`": (_dump, 300_000),
    "long CSV": (_long_csv, 150_000),
}


def _succeeded(*arguments: str | Path) -> Run:
    done = run(*arguments)
    if done.status:
        raise RuntimeError(done.errors)
    return done


def report() -> Iterator[str]:
    yield f"The target is {_TARGET_MIB:,} MiB for `plan` on {_TOKENS:,} tokens.\n"
    yield "| command | trace | tokens | file MiB | seconds | peak MiB |"
    yield "|---|---|--:|--:|--:|--:|"
    ids = _skewed_ids()
    uses = np.array([np.bincount(layer.ravel(), minlength=_EXPERTS) for layer in ids.swapaxes(0, 1)])
    with tempfile.TemporaryDirectory() as scratch:
        model, trace, manifest, merged = (Path(scratch, name) for name in ("a.gguf", "t", "m.json", "c.json"))
        _write_model(model)
        plan = ("plan", model, "--gpu", "RTX 3060", "-o", manifest)
        done = _succeeded(*plan)
        yield f"| `plan` | none | | | {done.seconds:.0f} | {done.peak_mib:.0f} |"
        for name, (write, tokens) in _FORMATS.items():
            with trace.open("wb") as file:
                file.writelines(write(ids, tokens // _DISTINCT_TOKENS))
            commands = {"plan": (*plan, "--profile", trace)}
            if write is _npy:
                commands["simulate"] = ("simulate", manifest, "--trace", trace)
                commands["profile show"] = ("profile", "show", trace)
                commands["profile merge"] = ("profile", "merge", trace, "-o", merged)
            for command, arguments in commands.items():
                done = _succeeded(*arguments)
                heat = np.array(json.loads(manifest.read_text())["heat"])
                np.testing.assert_allclose(heat / heat.sum(), uses / uses.sum(), atol=1 / heat.sum())
                sizes = f"{tokens:,} | {trace.stat().st_size / 2**20:,.0f}"
                yield f"| `{command}` | {name} | {sizes} | {done.seconds:.0f} | {done.peak_mib:.0f} |"
