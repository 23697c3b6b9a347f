"""Model files spelled byte by byte, so that they can say what no writer would. Weights are holes."""

import json
import math
import struct
from typing import NamedTuple

from support.checkpoints import EXPERTS, FFN, HIDDEN, TOP_K

F32, Q8_0 = 0, 8  # GGUF's ids


class Raw(NamedTuple):
    """A GGUF value that is already encoded, with its type."""

    data: bytes


def gguf_string(text):
    data = text.encode(errors="surrogatepass")
    return struct.pack("<Q", len(data)) + data


def gguf_array(kind, count, data=b""):
    return Raw(struct.pack("<IIQ", 9, kind, count) + data)


def _typed(value):
    if isinstance(value, str):
        return 8, gguf_string(value)
    if isinstance(value, list):
        kinds, parts = zip(*map(_typed, value or [0]), strict=True)
        return 9, struct.pack("<IQ", kinds[0], len(value)) + b"".join(parts[: len(value)])
    if isinstance(value, bool | float):
        return (7, bytes([value])) if isinstance(value, bool) else (12, struct.pack("<d", value))
    if isinstance(value, int):
        return 11 if value < 0 else 10, struct.pack("<Q", value % 2**64)
    return 99, b""


def gguf_keys(architecture="qwen3moe", **changes):
    own = {"block_count": 2, "embedding_length": HIDDEN, "expert_count": EXPERTS, "expert_used_count": TOP_K}
    return {"general.architecture": architecture} | {
        f"{architecture}.{key}": value for key, value in (own | changes).items()
    }


def gguf_experts(layer, experts=EXPERTS, ffn=FFN, hidden=HIDDEN):
    shapes = {"gate": [experts, ffn, hidden], "up": [experts, ffn, hidden], "down": [experts, hidden, ffn]}
    return {f"blk.{layer}.ffn_{role}_exps.weight": [Q8_0, shape] for role, shape in shapes.items()}


def write_raw_gguf(path, keys, tensors, most_bytes=1 << 40):
    """`tensors` gives [type id, shape] by name, and each gets the room of F32, up to `most_bytes`."""
    parts, offset = [struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(keys))], 0
    for key, value in keys.items():
        kind, data = (None, value.data) if isinstance(value, Raw) else _typed(value)
        parts += [gguf_string(key), b"" if kind is None else struct.pack("<I", kind), data]
    for name, (type_id, shape) in tensors.items():
        parts += [
            gguf_string(name),
            struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_id, offset),
        ]
        offset += -(-min(4 * math.prod(shape), most_bytes) // 32) * 32
    return _with_hole(path, b"".join(parts), offset + 32)


def write_raw_safetensors(path, tensors, most_bytes=1 << 40):
    """`tensors` gives [type, shape] by name."""
    table, offset = {}, 0
    for name, (dtype, shape) in tensors.items():
        end = offset + min(math.prod(shape) * {"F32": 4, "F16": 2, "BF16": 2}.get(dtype, 1), most_bytes)
        table[name], offset = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}, end
    return write_safetensors_text(path, json.dumps(table).encode(), offset)


def write_safetensors_text(path, header, data_bytes=0):
    return _with_hole(path, struct.pack("<Q", len(header)) + header, data_bytes)


def _with_hole(path, header, hole_bytes):
    with path.open("wb") as file:
        file.write(header)
        file.truncate(len(header) + hole_bytes)
    return path
