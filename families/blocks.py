"""Runs of operators that several families share."""

from strata_compile.families.builder import Layer, Node
from strata_compile.families.keys import Keys
from strata_compile.formats.graph.operators import Rotation

_QKV_BIASES = ("attn_q.bias", "attn_k.bias", "attn_v.bias", "attn_qkv.bias")


def attention(
    layer: Layer,
    keys: Keys,
    x: Node,
    rotation: Rotation,
    *,
    scale: float | None = None,
    window: int | None = None,
    head_norms: bool = False,
    sinks: bool = False,
    biased: bool = False,
) -> Node:
    """Grouped-query attention with its projections. Unless the model says, a bias in one layer is in all."""
    builder, head_dim, kv_rows = layer.builder, keys.head_dim, keys.kv_heads * keys.head_dim
    keys.require_usual("attention.value_length", head_dim)

    def has_bias(*names: str) -> bool:
        return keys.flag("attention.bias", biased or builder.tensors.in_some_layer(*names))

    rows = {"attn_q": keys.heads * head_dim, "attn_k": kv_rows, "attn_v": kv_rows}
    q, k, v = layer.linears(x, rows, merged="attn_qkv", bias=has_bias(*_QKV_BIASES))
    if head_norms:
        q, k = layer.norm(q, "attn_q_norm", head_dim), layer.norm(k, "attn_k_norm", head_dim)
    q, k = builder.rope(q, head_dim, rotation), builder.rope(k, head_dim, rotation)
    attended = layer.attend(q, k, v, scale=scale or head_dim**-0.5, window=window, sinks=sinks)
    return layer.linear(attended, "attn_output", x.width, bias=has_bias("attn_output.bias"))


def shared_expert(layer: Layer, x: Node, ffn: int) -> Node:
    """SwiGLU."""
    gate, up = layer.linears(x, {"ffn_gate_shexp": ffn, "ffn_up_shexp": ffn}, merged="ffn_gate_up_shexp")
    return layer.linear(gate.map("silu") * up, "ffn_down_shexp", x.width)
