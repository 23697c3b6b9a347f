"""Qwen3-Next and Qwen3-Coder-Next: most layers have a gated delta net, and the others gated attention."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from strata_compile.families.blocks import attention, gated_delta_net, head_with_draft, shared_expert
from strata_compile.families.builder import Builder, Layer, Node
from strata_compile.families.family import Family, ModelType, mlp_names, require_experts_in_every_layer
from strata_compile.families.keys import Keys
from strata_compile.families.rope import partial_rotation
from strata_compile.families.tensors import Rewrite


def hybrid(g: Builder, keys: Keys, *, tiled: bool, merged: bool) -> Node:
    """Qwen3.5 is the same, but for how it stores its delta nets. `tiled` is for a file that does not say."""
    tiled, normalise = keys.flag("ssm.v_head_reordered", tiled), keys.flag("expert_weights_norm", True)
    x, rotation = g.embed(), partial_rotation(g, keys)

    def block(layer: Layer, x: Node, *, recurrent: bool) -> Node:
        h = layer.norm(x, "attn_norm")
        if recurrent:
            x += gated_delta_net(layer, keys, h, tiled=tiled, merged=merged)
        else:
            x += attention(layer, h, rotation, head_norms=True, gated=True)
        h = layer.norm(x, "post_attention_norm")
        routing = layer.route(h, normalise=normalise)
        x += shared_expert(layer, h, keys.count("expert_shared_feed_forward_length"), gated=True)
        return x + layer.experts(h, routing)

    for layer in g.layers():
        x = block(layer, x, recurrent=keys.is_recurrent(layer.index))
    return head_with_draft(g, x, partial(block, recurrent=False))


def build(g: Builder, keys: Keys) -> Node:
    return hybrid(g, keys, tiled=False, merged=True)


def hybrid_keys(config: Keys, *more_layer_types: str) -> Mapping[str, object]:
    config.require_usual("hidden_act", "silu", "swish")
    config.require_usual("layer_types", "linear_attention", "full_attention", *more_layer_types)
    kinds = config.values.get("layer_types")
    return {
        "ssm.inner_size": config.count("linear_num_value_heads") * config.count("linear_value_head_dim"),
        "attention.recurrent_layers": (
            [kind == "linear_attention" for kind in kinds] if isinstance(kinds, list) else kinds
        ),
    }


def _with_experts_in_every_layer(config: Keys) -> Mapping[str, object]:
    require_experts_in_every_layer(config)
    return hybrid_keys(config)


def zero_centred(*norms: str) -> Mapping[str, Rewrite]:
    """For `rewrites`. A checkpoint has these norms' weights less one."""
    return {f"{norm}.weight": lambda weight: weight + np.float32(1) for norm in norms}


HYBRID = ModelType(
    defaults={
        "num_key_value_heads": 2,
        "head_dim": 256,
        "rms_norm_eps": 1e-6,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "shared_expert_intermediate_size": 512,
    },
    names={
        "attn_q_norm": ("self_attn.q_norm",),
        "attn_k_norm": ("self_attn.k_norm",),
        "ssm_conv1d": ("linear_attn.conv1d",),
        "ssm_a": ("linear_attn.A_log",),
        "ssm_dt.bias": ("linear_attn.dt_bias",),
        "ssm_norm": ("linear_attn.norm",),
        "ssm_out": ("linear_attn.out_proj",),
        "post_attention_norm": ("post_attention_layernorm",),
        "ffn_gate_inp": ("mlp.gate",),
        "ffn_gate_inp_shexp": ("mlp.shared_expert_gate",),
        **mlp_names("_shexp", "mlp.shared_expert"),
    },
    keys={
        "attention.recurrent_layers": "layer_types",
        "full_attention_interval": "full_attention_interval",
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    },
    derived=hybrid_keys,
    rewrites={
        "ssm_a": lambda logarithms: -np.exp(logarithms),
        **zero_centred("attn_norm", "attn_q_norm", "attn_k_norm", "post_attention_norm", "output_norm"),
    },
)
_MODEL_TYPE = replace(
    HYBRID,
    names={**HYBRID.names, "ssm_in": ("linear_attn.in_proj_qkvz",), "ssm_ba": ("linear_attn.in_proj_ba",)},
    keys={**HYBRID.keys, "expert_weights_norm": "norm_topk_prob"},
    derived=_with_experts_in_every_layer,
)
FAMILY = Family("qwen3next", build, {"qwen3_next": _MODEL_TYPE}, drafts=True)
