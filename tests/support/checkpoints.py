"""Tiny model files, written by the `gguf` and `safetensors` packages rather than by the code under test."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

HIDDEN, FFN, EXPERTS, TOP_K = 64, 32, 4, 2

# An array of floats, or raw rows of bytes with their type.
Tensors = dict[str, NDArray[Any] | tuple[NDArray[np.uint8], gguf.GGMLQuantizationType]]


class Typed(NamedTuple):
    """The bits of a safetensors type that NumPy lacks."""

    type: str
    array: NDArray[Any]


_random = np.random.default_rng(0)


def floats(*shape: int, dtype: type = np.float16) -> NDArray[Any]:
    return _random.standard_normal(shape).astype(dtype)


def blocks(quant: str, *shape: int) -> tuple[NDArray[np.uint8], gguf.GGMLQuantizationType]:
    kind = gguf.GGMLQuantizationType[quant]
    return _random.integers(0, 256, gguf.quant_shape_to_byte_shape(shape, kind), np.uint8), kind


def gguf_layer(layer: int, types: tuple[str, str, str] = ("Q8_0",) * 3, hidden: int = HIDDEN) -> Tensors:
    return {
        f"blk.{layer}.ffn_gate_exps.weight": blocks(types[0], EXPERTS, FFN, hidden),
        f"blk.{layer}.ffn_up_exps.weight": blocks(types[1], EXPERTS, FFN, hidden),
        f"blk.{layer}.ffn_down_exps.weight": blocks(types[2], EXPERTS, hidden, FFN),
    }


def gguf_writer(
    path: Path, architecture: str = "qwen3moe", keys: Mapping[str, object] | None = None, **options: Any
) -> gguf.GGUFWriter:
    """`keys` are the architecture's own, and change the defaults; None removes one."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_name("Tiny")
    usual = {
        "block_count": 2,
        "embedding_length": HIDDEN,
        "expert_count": EXPERTS,
        "expert_used_count": TOP_K,
    }
    for key, value in {**usual, **(keys or {})}.items():
        if value is not None:
            writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    return writer


def write_header_only(writer: gguf.GGUFWriter, tensors: list[tuple[str, list[int], int, int]]) -> None:
    """Writes (name, shape, type id, bytes) entries, and leaves a hole for their data."""
    for name, shape, type_id, size_bytes in tensors:
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size_bytes, type_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    assert writer.fout is not None
    sizes = [writer.fout[0].tell(), *(tensor[3] for tensor in tensors)]
    writer.fout[0].truncate(sum(writer.ggml_pad(size, 32) for size in sizes))
    writer.close()


def finish(writer: gguf.GGUFWriter, tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(
    path: Path, tensors: Tensors | None = None, architecture: str = "qwen3moe", **keys: object
) -> Path:
    finish(gguf_writer(path, architecture, keys), tensors or gguf_layer(0) | gguf_layer(1))
    return path


def write_split_gguf(folder: Path, tensors: Tensors, **keys: object) -> list[Path]:
    """Three tensors to a shard, after a first shard with none."""
    finish(gguf_writer(folder / "tiny.gguf", keys=keys, split_max_tensors=3, small_first_shard=True), tensors)
    return sorted(folder.glob("tiny-*.gguf"))


def separate_experts(
    layer: int, names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"), block: str = "mlp"
) -> dict[str, NDArray[Any]]:
    shapes = ((FFN, HIDDEN), (FFN, HIDDEN), (HIDDEN, FFN))
    return {
        f"model.layers.{layer}.{block}.experts.{expert}.{name}.weight": floats(*shape)
        for expert in range(EXPERTS)
        for name, shape in zip(names, shapes, strict=True)
    }


def hf_config(**changes: object) -> dict[str, object]:
    """None removes a key."""
    usual = {
        "model_type": "qwen3_moe",
        "hidden_act": "silu",
        "hidden_size": HIDDEN,
        "num_hidden_layers": 2,
        "num_experts": EXPERTS,
        "num_experts_per_tok": TOP_K,
    }
    return {key: value for key, value in {**usual, **changes}.items() if value is not None}


def write_safetensors(folder: Path, *shards: Mapping[str, NDArray[Any] | Typed], **config: object) -> Path:
    """One file, or several with an index."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(hf_config(**config)))
    if len(shards) == 1:
        _save(shards[0], folder / "model.safetensors")
        return folder
    files = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _save(shard, folder / name)
        files |= dict.fromkeys(shard, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def _save(tensors: Mapping[str, NDArray[Any] | Typed], file: Path) -> None:
    save_file({name: (t.array if isinstance(t, Typed) else t).copy() for name, t in tensors.items()}, file)
    if types := {name: t.type for name, t in tensors.items() if isinstance(t, Typed)}:
        content = file.read_bytes()
        end = 8 + int.from_bytes(content[:8], "little")
        table = json.loads(content[8:end])
        for name, type_name in types.items():
            table[name]["dtype"] = type_name
        header = json.dumps(table).encode()
        header += b" " * (-len(header) % 8)
        file.write_bytes(len(header).to_bytes(8, "little") + header + content[end:])
