"""Runs of operators that several families share."""

from strata_compile.families.builder import Chosen, Gating, Layer, Node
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
    gated: bool = False,
    chosen: Chosen | None = None,
) -> Node:
    """Grouped-query attention with its projections. Unless the model says, a bias in one layer is in all."""
    builder, head_dim, kv_rows = layer.builder, keys.head_dim, keys.kv_heads * keys.head_dim
    keys.require_usual("attention.value_length", head_dim)

    def has_bias(*names: str) -> bool:
        return keys.flag("attention.bias", biased or builder.tensors.in_some_layer(*names))

    q_rows, bias = keys.heads * head_dim, has_bias(*_QKV_BIASES)
    rows = {"attn_q": 2 * q_rows if gated else q_rows, "attn_k": kv_rows, "attn_v": kv_rows}
    layer.split("attn_qkv", rows, x.width, bias=bias, if_merged=True)
    if gated:  # in attn_q, each head's gate follows its query
        layer.split(
            "attn_q", {"attn_query": q_rows, "attn_query_gate": q_rows}, x.width, groups=keys.heads, bias=bias
        )
        rows = {"attn_query": q_rows, "attn_k": kv_rows, "attn_v": kv_rows, "attn_query_gate": q_rows}
    q, k, v, *gate = (layer.linear(x, name, count, bias=bias) for name, count in rows.items())
    if head_norms:
        q, k = layer.norm(q, "attn_q_norm", head_dim), layer.norm(k, "attn_k_norm", head_dim)
    q, k = builder.rope(q, head_dim, rotation), builder.rope(k, head_dim, rotation)
    scale = scale or head_dim**-0.5
    attended = layer.attend(q, k, v, *gate, scale=scale, window=window, sinks=sinks, chosen=chosen)
    return layer.linear(attended, "attn_output", x.width, bias=has_bias("attn_output.bias"))


def gated_delta_net(
    layer: Layer, keys: Keys, x: Node, *, tiled: bool = False, merged: bool = False, gating: Gating = "silu"
) -> Node:
    """With its projections. If `merged`, they lie in two tensors, with a group of rows for each key head."""
    key_heads, value_heads, head_dim = keys.delta_heads
    key_rows, value_rows = key_heads * head_dim, value_heads * head_dim
    per_head = {"ssm_beta": value_heads, "ssm_alpha": value_heads}
    if merged:  # newer converters split the first themselves
        pieces = {"attn_qkv": (key_rows, key_rows, value_rows), "attn_gate": (value_rows,)}
        layer.split("ssm_in", pieces, x.width, groups=key_heads, if_merged=True)
        layer.split("ssm_ba", per_head, x.width, groups=key_heads)
    rows = {"attn_qkv": 2 * key_rows + value_rows, "attn_gate": value_rows}
    mixed, gate = layer.linears(x, rows, merged="attn_qkv_gate")
    layer.split("ssm_beta_alpha", per_head, x.width, if_merged=True)
    alpha, beta = (layer.linear(x, name, value_heads) for name in ("ssm_alpha", "ssm_beta"))
    return layer.linear(layer.delta(mixed, gate, alpha, beta, tiled=tiled, gating=gating), "ssm_out", x.width)


def shared_expert(layer: Layer, x: Node, ffn: int, *, gated: bool = False) -> Node:
    """SwiGLU. A gated one's share scales the last matrix's input and not its result, since that fuses."""
    gate, up = layer.linears(x, {"ffn_gate_shexp": ffn, "ffn_up_shexp": ffn}, merged="ffn_gate_up_shexp")
    share = layer.linear(x, "ffn_gate_inp_shexp", 1) if gated else None
    inner = gate.map("silu") * up
    return layer.linear(inner * share.map("sigmoid") if share else inner, "ffn_down_shexp", x.width)
