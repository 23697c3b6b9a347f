"""Runs of operators that several families share."""

from collections.abc import Callable

from strata_compile.families.builder import AttentionGating, Builder, Chosen, Gating, Layer, Node, Routing
from strata_compile.families.errors import NoFamilyError
from strata_compile.families.keys import Keys
from strata_compile.formats.graph.operators import Function, Rotation

_QKV_BIASES = ("attn_q.bias", "attn_k.bias", "attn_v.bias", "attn_qkv.bias")
_LIMITS = ("swiglu_clamp_shexp", "swiglu_limits_shared")  # Step's first files have the second
_LEAST_LIMIT = 0.28  # SiLU is never below minus this, so a clamp on both sides serves to cap it


def attention(
    layer: Layer,
    x: Node,
    rotation: Rotation | None,
    *,
    scale: float | None = None,
    sliding_window: int | None = None,
    head_norms: bool = False,
    whole_norms: bool = False,
    normed_values: bool = False,
    keys_as_values: bool = False,
    sinks: bool = False,
    biased: bool = False,
    gated: bool = False,
    gating: AttentionGating | None = None,
    chosen: Chosen | None = None,
) -> Node:
    """Grouped-query attention with its projections. Unless the model says, a bias in one layer is in all.

    `gated` is for a gate that lies in the queries' matrix, and `gating` for one with a matrix of its own.
    With `keys_as_values`, a layer may lack the values' matrix, and they are then the keys as projected.
    """
    builder, keys = layer.builder, layer.keys
    head_dim, kv_rows = keys.head_dim, keys.kv_heads * keys.head_dim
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
    if keys_as_values and not layer.rows("attn_v"):
        del rows["attn_v"]
    q, k, *others = (layer.linear(x, name, count, bias=bias) for name, count in rows.items())
    v, *gate = others or [k]
    if gating:
        gate = [layer.linear(x, "attn_gate", q_rows if layer.rows("attn_gate") == q_rows else keys.heads)]
    if head_norms or whole_norms:
        width = None if whole_norms else head_dim
        q, k = layer.norm(q, "attn_q_norm", width), layer.norm(k, "attn_k_norm", width)
    if rotation:
        q, k = builder.rope(q, head_dim, rotation), builder.rope(k, head_dim, rotation)
    scale = scale or head_dim**-0.5
    attended = layer.attend(
        q,
        k,
        v,
        *gate,
        scale=scale,
        sliding_window=sliding_window,
        sinks=sinks,
        chosen=chosen,
        gating=gating or "sigmoid",
        normed_values=normed_values,
    )
    output_bias = keys.flag("attention.output_bias", has_bias("attn_output.bias"))
    return layer.linear(attended, "attn_output", x.width, bias=output_bias)


def latent_attention(
    layer: Layer,
    x: Node,
    rotation: Rotation | None,
    growth: float = 1,
    choose: Callable[[Node], Chosen] | None = None,
) -> Node:
    """The keys' matrix goes onto the queries, and the values' onto the result, so only the latent is cached.

    `growth` scales the scores. An older GGUF, or a checkpoint, has those two matrices in one, and a GGUF
    from ik_llama.cpp has them both ways. `choose` is given the input of the queries' last matrix.
    """
    g, keys = layer.builder, layer.keys
    heads, rank = keys.heads, keys.count("attention.kv_lora_rank")
    turned = keys.count("rope.dimension_count") if rotation else 0
    key_dim, value_dim = (
        keys.count(f"{key}_mla" if f"{key}_mla" in keys else key)
        for key in ("attention.key_length", "attention.value_length")
    )
    if (plain := key_dim - turned) < 1:
        raise keys.wrong("rope.dimension_count", f"less than a key's {key_dim:,} numbers")
    low = (
        layer.linear(x, "attn_q_a", low_rank)
        if (low_rank := keys.count("attention.q_lora_rank", 0))
        else None
    )

    def project(h: Node, name: str, rows: dict[str, int], groups: int = 1) -> list[Node]:
        if not turned:
            return [layer.linear(h, name, sum(rows.values()))]
        layer.split(name, rows, h.width, groups=groups)
        return [layer.linear(h, part, count) for part, count in rows.items()]

    latent, *turned_k = project(x, "attn_kv_a_mqa", {"attn_latent": rank, "attn_turned_k": turned})
    h = layer.norm(low, "attn_q_a_norm") if low else x
    queries = {"attn_plain_q": heads * plain, "attn_turned_q": heads * turned}
    q, *turned_q = project(h, "attn_q_b" if low else "attn_q", queries, heads)
    chosen = choose(h) if choose else None
    if is_merged := layer.has("attn_kv_b") and not layer.has("attn_k_b"):
        layer.split(
            "attn_kv_b", {"attn_k_b": heads * plain, "attn_v_b": heads * value_dim}, rank, groups=heads
        )
    layer.pass_over("attn_kv_b.weight")
    attended = layer.attend_latent(
        layer.linear_runs(q, "attn_k_b", heads, rank, transposed=is_merged),
        layer.norm(latent, "attn_kv_a_norm"),
        [g.rope(each, turned, rotation) for each in (*turned_q, *turned_k)] if rotation else (),
        chosen,
        scale=growth * key_dim**-0.5,
    )
    return layer.linear(layer.linear_runs(attended, "attn_v_b", heads, value_dim), "attn_output", x.width)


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


def mamba(layer: Layer, x: Node) -> Node:
    """Mamba2, with its projections."""
    heads, width = layer.keys.count("ssm.time_step_rank"), layer.keys.count("ssm.inner_size")
    groups, state_dim = layer.keys.count("ssm.group_count"), layer.keys.count("ssm.state_size")
    if width % heads or heads % groups:
        raise layer.keys.wrong("ssm.time_step_rank", f"a divisor of {width:,} and a multiple of {groups:,}")
    rows = {"ssm_gate": width, "ssm_mixed": width + 2 * groups * state_dim, "ssm_step": heads}
    layer.split("ssm_in", rows, x.width)
    gate, mixed, step = (layer.linear(x, name, count) for name, count in rows.items())
    return layer.linear(layer.scan(mixed, gate, step, groups, state_dim), "ssm_out", x.width)


def shared_expert(layer: Layer, x: Node, ffn: int, *, gated: bool = False) -> Node:
    return mlp(layer, x, ffn, "_shexp", gated=gated)


def mixture(
    layer: Layer, x: Node, h: Node, *, shared_ffn: int = 0, normalise: bool = False, sigmoid: bool = True
) -> Node:
    """x plus the experts' result for h, or a plain MLP's in a layer that has none.

    The router's weights add up to one if the file says so, or with `normalise`.
    """
    keys = layer.keys
    if is_plain(layer):
        return x + mlp(layer, h, keys.count("feed_forward_length"))
    routing = layer.route(
        h, normalise=normalise or keys.flag("expert_weights_norm", False), sigmoid=sigmoid, grouped=True
    )
    if shared_ffn:
        x += shared_expert(layer, h, shared_ffn)
    return x + scaled_experts(layer, h, routing)


def is_plain(layer: Layer) -> bool:
    """Whether it has an MLP in place of experts."""
    return layer.index < layer.keys.count("leading_dense_block_count", 0) or layer.rows("ffn_down") > 0


def scaled_experts(layer: Layer, h: Node, routing: Routing) -> Node:
    return layer.experts(h, routing) * (layer.keys.optional_number("expert_weights_scale", layer.index) or 1)


def head_with_draft(g: Builder, x: Node, block: Callable[[Layer, Node], Node]) -> Node:
    """The logits. An MTP layer is one more `block`, which takes and gives rows after the last norm."""
    last_norm = g.tensors.take("output_norm.weight", x.width)

    def normed_block(layer: Layer, x: Node) -> Node:
        return g.norm_by(block(layer, x), layer.weight_or("nextn.shared_head_norm", last_norm))

    logits = g.head(g.norm_by(x, last_norm))
    g.draft(lambda: g.norm_by(x, last_norm), normed_block, lambda _, hidden: hidden)
    return logits


def limited_mlp(layer: Layer, x: Node, ffn: int, suffix: str = "") -> Node:
    """A SwiGLU whose limit comes before the SiLU."""
    rows = {f"ffn_gate{suffix}": ffn, f"ffn_up{suffix}": ffn}
    gate, up = layer.linears(x, rows, merged=f"ffn_gate_up{suffix}")
    key = _LIMITS[0] if _LIMITS[0] in layer.keys else "swiglu_clamp_exp"
    if limit := layer.keys.optional_number(key, layer.index):
        gate, up = gate.map("limit", constant=limit), up.map("clamp", constant=limit)
    return layer.linear(gate.map("silu") * up, f"ffn_down{suffix}", x.width)


def mlp(
    layer: Layer, x: Node, ffn: int, suffix: str = "", *, function: Function = "silu", gated: bool = False
) -> Node:
    """A gated one's share scales the last matrix's input and not its result, since that fuses."""
    rows = {f"ffn_gate{suffix}": ffn, f"ffn_up{suffix}": ffn}
    gate, up = layer.linears(x, rows, merged=f"ffn_gate_up{suffix}")
    share = layer.linear(x, "ffn_gate_inp_shexp", 1) if gated else None
    gate = gate.map(function)
    limits = (layer.keys.optional_number(key, layer.index) for key in _LIMITS)
    if limit := next(filter(None, limits), None):
        if limit < _LEAST_LIMIT:
            raise NoFamilyError(layer.keys.source, f"it limits a SwiGLU to as little as {limit}")
        gate, up = gate.map("clamp", constant=limit), up.map("clamp", constant=limit)
    inner = gate * up
    return layer.linear(inner * share.map("sigmoid") if share else inner, f"ffn_down{suffix}", x.width)
