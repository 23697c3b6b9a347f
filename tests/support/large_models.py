"""Large models as GGUFs in Q4_K that hold only their headers."""

import os
from pathlib import Path

from strata_compile.formats.model import Model
from strata_compile.formats.models.source import read_model
from support.raw_models import gguf_keys, write_raw_gguf

_F32, _Q4_K, _VOCABULARY, _HEAD_DIM = 0, 12, 151_936, 128
_ALIGNMENT = 32


def qwen3_30b(folder: Path) -> Model:
    return _model(folder, "qwen3moe", layers=48, hidden=2048, experts=128, ffn=768, heads=(32, 4))


def glm_4_7(folder: Path) -> Model:
    shape = {"layers": 92, "hidden": 5120, "experts": 160, "ffn": 1536, "heads": (96, 8)}
    return _model(folder, "glm4moe", **shape, dense_ffns=[12_288] * 3, shared=True)


def _model(folder, architecture, *, layers, hidden, experts, ffn, heads, dense_ffns=(), shared=False):
    def feed_forward(suffix, width, *stack):
        sizes = {"gate": [width, hidden], "up": [width, hidden], "down": [hidden, width]}
        return {f"ffn_{role}{suffix}": [*stack, *size] for role, size in sizes.items()}

    queries, keys = (count * _HEAD_DIM for count in heads)
    shapes = {"token_embd": [_VOCABULARY, hidden], "output": [_VOCABULARY, hidden]}
    for layer in range(layers):
        own = {"attn_q": [queries, hidden], "attn_k": [keys, hidden], "attn_v": [keys, hidden]}
        own["attn_output"] = [hidden, queries]
        if layer < len(dense_ffns):
            own |= feed_forward("", dense_ffns[layer])
        else:
            own |= {"ffn_gate_inp": [experts, hidden]} | feed_forward("_exps", ffn, experts)
            own |= feed_forward("_shexp", ffn) if shared else {}
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}
    attention = {"head_count": heads[0], "head_count_kv": heads[1]}
    attention |= {"key_length": _HEAD_DIM, "value_length": _HEAD_DIM}
    metadata = gguf_keys(
        architecture,
        block_count=layers,
        embedding_length=hidden,
        expert_count=experts,
        expert_used_count=8,
        **{f"attention.{key}": value for key, value in attention.items()},
    )
    path = folder / f"{architecture}.gguf"
    shapes["output_norm"] = [hidden]  # a small tensor last, since each gets the room of F32
    tensors = {f"{name}.weight": [_Q4_K if shape[1:] else _F32, shape] for name, shape in shapes.items()}
    write_raw_gguf(path, metadata, tensors)
    os.truncate(path, path.stat().st_size // _ALIGNMENT * _ALIGNMENT)
    return read_model(str(path))
