"""A tiny gpt-oss as Ollama's converter writes it, with the values that the file stands for."""

from enum import IntEnum

import gguf
import numpy as np

from support.checkpoints import finish

HIDDEN, FFN, LAYERS, EXPERTS, TOP_K, VOCABULARY, WINDOW = 128, 64, 2, 8, 2, 384, 8
HEADS, KV_HEADS, HEAD_DIM = 4, 2, 32
BLOB = "sha256-" + "0123456789abcdef" * 4
KEYS = {
    "block_count": LAYERS,
    "context_length": 131072,
    "embedding_length": HIDDEN,
    "expert_count": EXPERTS,
    "expert_used_count": TOP_K,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KV_HEADS,
    "attention.key_length": HEAD_DIM,
    "attention.value_length": HEAD_DIM,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.sliding_window": WINDOW,
    "rope.freq_base": 150000.0,
    "rope.scaling.factor": 32.0,
    "rope.scaling.original_context_length": 4096,
}
_Type = gguf.GGMLQuantizationType
_FirstType = IntEnum("_FirstType", {"MXFP4": 4})
_FP4 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
_QKV_ROWS = (HEADS + 2 * KV_HEADS) * HEAD_DIM
_DENSE = {"token_embd.weight": (VOCABULARY, HIDDEN), "output.weight": (VOCABULARY, HIDDEN)}
_DENSE["output_norm.weight"] = (HIDDEN,)
_IN_LAYER = {
    "attn_norm.weight": (HIDDEN,),
    "attn_qkv.weight": (_QKV_ROWS, HIDDEN),
    "attn_qkv.bias": (_QKV_ROWS,),
    "attn_out.weight": (HIDDEN, HEADS * HEAD_DIM),
    "attn_out.bias": (HIDDEN,),
    "attn_sinks": (HEADS,),
    "ffn_norm.weight": (HIDDEN,),
    "ffn_gate_inp.weight": (EXPERTS, HIDDEN),
    "ffn_gate_inp.bias": (EXPERTS,),
    "ffn_gate_up_exps.bias": (EXPERTS, 2 * FFN),
    "ffn_down_exps.bias": (EXPERTS, HIDDEN),
}
_MATRICES = {"ffn_gate_up_exps.weight": (2 * FFN, HIDDEN), "ffn_down_exps.weight": (HIDDEN, FFN)}


def write_blob(folder, *, first, tokenizer_keys=None):
    """The path, and float32 values by name, in which the rows of gate and up take turns.

    The `first` files hold them so too, with MXFP4 as type 4 and in the original's order of codes.
    """
    random, values, tensors = np.random.default_rng(0), {}, {}

    def add(name, rows, store):
        if "gate_up" in name and not first:
            tensors[name.replace("gate_up", "gate")] = store(rows[:, 0::2])
            tensors[name.replace("gate_up", "up")] = store(rows[:, 1::2])
        else:
            tensors[name] = store(rows)

    shapes = _DENSE | {f"blk.{n}.{name}": shape for n in range(LAYERS) for name, shape in _IN_LAYER.items()}
    for name, shape in shapes.items():
        noise = random.standard_normal(shape, np.float32) * 0.1 + ("norm" in name)
        values[name] = gguf.dequantize(gguf.quantize(noise, _Type.BF16), _Type.BF16)
        add(name, values[name], _as_bfloat16)
    for layer in range(LAYERS):
        for name, (rows, columns) in _MATRICES.items():
            blocks = random.integers(0, 16, (EXPERTS, rows, columns // 32, 33), np.uint8)
            blocks[..., 0] = 121 + blocks[..., 0] % 3  # the scale's exponent, before 32 codes
            floats = _FP4[blocks[..., 1:]] * np.exp2(blocks[..., :1] - np.float32(127))
            values[f"blk.{layer}.{name}"] = floats.reshape(EXPERTS, rows, columns)
            add(f"blk.{layer}.{name}", blocks, _as_first_mxfp4 if first else _as_mxfp4)

    writer = gguf.GGUFWriter(folder / BLOB, "gptoss")
    for key, value in (
        {f"gptoss.{key}": each for key, each in KEYS.items()} | (tokenizer_keys or {})
    ).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    finish(writer, tensors)
    for name, (_, kind) in tensors.items():
        if kind is _FirstType.MXFP4:
            _restate_columns(folder / BLOB, name)
    return folder / BLOB, values


def _as_bfloat16(values):
    return gguf.quantize(np.ascontiguousarray(values), _Type.BF16), _Type.BF16


def _packed(blocks, low, high):
    return np.concatenate([blocks[..., :1], low | high << 4], axis=-1).reshape(*blocks.shape[:2], -1)


def _as_mxfp4(blocks):
    return _packed(blocks, blocks[..., 1:17], blocks[..., 17:]), _Type.MXFP4


def _as_first_mxfp4(blocks):
    return _packed(blocks, blocks[..., 1::2], blocks[..., 2::2]).view(np.int8), _FirstType.MXFP4


def _restate_columns(path, name):
    """`gguf` does not know the type, so it wrote a row's bytes for its weights."""
    data = bytearray(path.read_bytes())
    at = data.index(name.encode()) + len(name) + 4
    data[at : at + 8] = (int.from_bytes(data[at : at + 8], "little") // 17 * 32).to_bytes(8, "little")
    path.write_bytes(data)
