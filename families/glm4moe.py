"""GLM-4.5 to 4.7, and their Air: plain layers first, then a router by sigmoids with a shared expert."""

from collections.abc import Mapping

from strata_compile.families import deepseek2
from strata_compile.families.blocks import attention, head_with_draft, mixture
from strata_compile.families.builder import Builder, Layer, Node
from strata_compile.families.family import Family, ModelType
from strata_compile.families.keys import Keys
from strata_compile.families.rope import partial_rotation


def build(g: Builder, keys: Keys) -> Node:
    x, rotation = g.embed(), partial_rotation(g, keys)
    head_norms = keys.flag("attention.head_norms", g.tensors.in_some_layer("attn_q_norm.weight"))
    shared_ffn = keys.count("expert_feed_forward_length") * keys.count("expert_shared_count", 0)

    def block(layer: Layer, x: Node) -> Node:
        x += attention(layer, layer.norm(x, "attn_norm"), rotation, head_norms=head_norms)
        return mixture(layer, x, layer.norm(x, "post_attention_norm"), shared_ffn=shared_ffn)

    for layer in g.layers():
        x = block(layer, x)
    return head_with_draft(g, x, block)


def _restated(config: Keys) -> Mapping[str, object]:
    config.require_usual("hidden_act", "silu", "swish")
    usual = config.count("hidden_size") // config.count("num_attention_heads")
    return {"head_dim": config.count("head_dim", usual)}


_MODEL_TYPE = ModelType(
    defaults={
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "norm_topk_prob": True,
        "use_qk_norm": False,
    },
    names={
        "attn_q_norm": ("self_attn.q_norm",),
        "attn_k_norm": ("self_attn.k_norm",),
        "post_attention_norm": ("post_attention_layernorm",),
        **deepseek2.MIXTURE_NAMES,
    },
    keys={
        "attention.head_norms": "use_qk_norm",
        **deepseek2.MIXTURE_KEYS,
    },
    restated=_restated,
    derived=lambda _: {"attention.output_bias": False},
)
FAMILY = Family("glm4moe", build, {"glm4_moe": _MODEL_TYPE}, plain_layers=True, drafts=True)
