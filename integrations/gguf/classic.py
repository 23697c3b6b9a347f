"""granitemoe, qwen3moe and gpt-oss, whose layers are a norm and attention, then a norm and experts."""

from typing import Any

import torch

from strata_compile.integrations.gguf.architecture import (
    ATTENTION_NAMES,
    EMBEDDING_NAMES,
    QK_NORM_NAMES,
    Architecture,
    common_settings,
)
from strata_compile.integrations.gguf.file import GgufFile

_OUTER_NAMES = EMBEDDING_NAMES | {"output_norm": "model.norm"}
_LAYER_NAMES = ATTENTION_NAMES | {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_FUSED_QKV = {"attn_qkv": ("attn_q", "attn_k", "attn_v")}


def _granite_settings(file: GgufFile) -> dict[str, Any]:
    keys, common = file.keys, common_settings(file)
    shared = keys.get(".expert_shared_feed_forward_length", int, 0)
    return {
        **common,
        "model_type": "granitemoeshared" if shared else "granitemoe",
        **({"shared_intermediate_size": shared} if shared else {}),
        "intermediate_size": keys.count(".feed_forward_length"),
        "num_local_experts": file.model.experts,
        "attention_multiplier": keys.get(".attention.scale", float),
        "embedding_multiplier": keys.get(".embedding_scale", float),
        "residual_multiplier": keys.get(".residual_scale", float),
        "logits_scaling": keys.get(".logit_scale", float),
    }


def _pairs_to_halves(tensor: torch.Tensor, heads: int) -> torch.Tensor:
    """llama.cpp rotates neighbouring rows of a head together, and transformers a row from each half."""
    return torch.unflatten(tensor, 0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)


GRANITE = Architecture(
    settings=_granite_settings,
    layer_names={
        **_LAYER_NAMES,
        "ffn_gate_inp": "block_sparse_moe.router",
        "ffn_gate_shexp": "shared_mlp.input_linear",
        "ffn_up_shexp": "shared_mlp.input_linear",
        "ffn_down_shexp": "shared_mlp.output_linear",
    },
    outer_names=_OUTER_NAMES,
    undo={
        "attn_q": lambda tensor, config: _pairs_to_halves(tensor, config.num_attention_heads),
        "attn_k": lambda tensor, config: _pairs_to_halves(tensor, config.num_key_value_heads),
    },
    merged=_FUSED_QKV,
)


def _qwen3_settings(file: GgufFile) -> dict[str, Any]:
    return {
        **common_settings(file),
        "model_type": "qwen3_moe",
        "moe_intermediate_size": file.keys.count(".expert_feed_forward_length"),
        "num_experts": file.model.experts,
        "norm_topk_prob": True,  # in llama.cpp's code, not in the file
    }


QWEN3 = Architecture(
    settings=_qwen3_settings,
    layer_names=_LAYER_NAMES | QK_NORM_NAMES | {"ffn_gate_inp": "mlp.gate"},
    outer_names=_OUTER_NAMES,
    merged=_FUSED_QKV,
)


def _gpt_oss_settings(file: GgufFile) -> dict[str, Any]:
    return {
        **common_settings(file, truncates_yarn=False),
        "model_type": "gpt_oss",
        "intermediate_size": file.keys.count(".expert_feed_forward_length"),
        "num_local_experts": file.model.experts,
        "sliding_window": file.keys.count(".attention.sliding_window"),
        "layer_types": [
            "sliding_attention" if layer.window_tokens else "full_attention" for layer in file.model.attention
        ],
    }


GPT_OSS = Architecture(
    settings=_gpt_oss_settings,
    layer_names={
        **ATTENTION_NAMES,
        "attn_norm": "input_layernorm",
        "post_attention_norm": "post_attention_layernorm",
        "attn_sinks.weight": "self_attn.sinks",
        "ffn_gate_inp": "mlp.router",
    },
    outer_names=_OUTER_NAMES,
    merged=_FUSED_QKV,
)
