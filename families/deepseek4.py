"""DeepSeek V4: one KV head, which sees a sliding window and the summaries of earlier blocks, between Sinkhorn
hyper-connections. The first layers look their experts up by the token."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from strata_compile.families import deepseek2, sinkhorn
from strata_compile.families.blocks import limited_mlp, scaled_experts
from strata_compile.families.builder import ROOT_SOFTPLUS, Builder, Layer, Node, Routing
from strata_compile.families.errors import NoFamilyError
from strata_compile.families.family import Family, ModelType
from strata_compile.families.keys import Keys
from strata_compile.families.rope import read_rotation
from strata_compile.families.summaries import INDEXER_KEYS, choose_by_weights, compress
from strata_compile.formats.graph import operators as op

_RATIOS, _SECOND_BASE = "attention.compress_ratios", "attention.compress_rope_freq_base"
_INDEXED, _SEEN_WHOLE = 4, 128  # the tokens of a block tell the kind of layer
_KINDS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": _INDEXED,
    "heavily_compressed_attention": _SEEN_WHOLE,
}


def build(g: Builder, keys: Keys) -> Node:
    for key in (_RATIOS, "hash_layer_count", "swiglu_clamp_exp", "expert_weights_scale"):
        keys.require(key)
    keys.require_usual(_RATIOS, *_KINDS.values())
    keys.require_usual("attention.head_count_kv", 1)
    keys.require_usual("expert_gating_func", ROOT_SOFTPLUS)
    keys.require_usual("expert_group_count", 0, 1)
    y, h, block = g.embed(), None, partial(sinkhorn.connected, attention=_attention, ffn=_ffn)
    for layer in g.layers():
        y, h = block(layer, g.spread(y, h))
    last_norm = g.tensors.take("output_norm.weight", keys.hidden)
    logits = g.head(g.norm_by(sinkhorn.blend(g, g.spread(y, h), "output_hc").row, last_norm))

    def draft_head(layer: Layer, x: Node) -> Node:
        row = sinkhorn.blend(g, x, layer.named("nextn.output_hc")).row
        return g.norm_by(row, layer.weight_or("nextn.shared_head_norm", last_norm))

    g.draft(lambda: g.spread(y, h), lambda layer, x: g.spread(*block(layer, x)), draft_head, one_norm=True)
    return logits


def _attention(layer: Layer, x: Node) -> Node:
    """Keys serve as values, so the result is turned back. The first output matrix takes runs of heads."""
    g, keys = layer.builder, layer.keys
    size, tokens = keys.head_dim, int(keys.optional_number(_RATIOS, layer.index) or 0)
    rotation = _rotation(layer, size, is_stretched=tokens > 0)
    low = layer.norm(layer.linear(x, "attn_q_a", keys.count("attention.q_lora_rank")), "attn_q_a_norm")
    q = g.rope(layer.linear(low, "attn_q_b", keys.heads * size), size, rotation)
    k = g.rope(layer.norm(layer.linear(x, "attn_kv", size), "attn_kv_a_norm"), size, rotation)
    blocks = kept = None
    if tokens == _INDEXED:
        width, count = keys.count("attention.indexer.key_length"), keys.count("attention.indexer.top_k")
        own = _rotation(layer, width, is_stretched=True)
        summaries = _summaries(layer, x, "indexer_compressor", width, tokens, own)
        blocks = choose_by_weights(layer, x, low, summaries, count, tokens, own).blocks.value
    if tokens:
        summaries = _summaries(layer, x, "attn_compressor", size, tokens, rotation)
        kept = g.add(partial(op.Keep, x=summaries.value, head_dim=size, block_tokens=tokens), size).value
    attend = partial(
        op.Attend,
        query=q.value,
        key=k.value,
        value=None,
        heads=keys.heads,
        kv_heads=1,
        head_dim=size,
        scale=size**-0.5,
        sliding_window=keys.count("attention.sliding_window"),
        sinks=layer.vector("attn_sinks.weight", keys.heads),
        blocks=blocks,
        block_tokens=tokens or 1,
        summaries=kept,
        query_epsilon=keys.epsilon,
        undone=g.number_of(rotation),
    )
    if keys.heads % (groups := keys.count("attention.output_group_count")):
        raise keys.wrong("attention.output_group_count", f"a divisor of the {keys.heads:,} heads")
    rank = keys.count("attention.output_lora_rank")
    grouped = layer.linear_runs(g.add(attend, q.width), "attn_output_a", groups, rank)
    return layer.linear(grouped, "attn_output_b", x.width)


def _summaries(layer: Layer, x: Node, stem: str, width: int, tokens: int, rotation: op.Rotation) -> Node:
    names = f"{stem}_kv", f"{stem}_norm", stem
    return compress(layer, x, names, width, tokens, overlaps=tokens == _INDEXED, rotation=rotation)


def _rotation(layer: Layer, head_dim: int, *, is_stretched: bool) -> op.Rotation:
    """A head's last pairs turn. Layers with summaries have a base of their own, and YaRN without a scale."""
    keys = layer.keys
    keys.require_usual("rope.scaling.yarn_attn_factor", 1)
    if (turning := keys.count("rope.dimension_count")) > head_dim:
        raise keys.wrong("rope.dimension_count", f"at most a head's {head_dim:,} numbers")
    changes = (
        {"rope.freq_base": keys.number(_SECOND_BASE, above=1)}
        if is_stretched
        else {"rope.scaling.type": "none"}
    )
    own = read_rotation(layer.builder, keys.but(changes), adjacent=True)
    return op.Rotation((0.0,) * ((head_dim - turning) // 2) + own.frequencies, adjacent=True)


def _ffn(layer: Layer, x: Node) -> Node:
    g, keys = layer.builder, layer.keys
    logits = layer.linear(x, "ffn_gate_inp", keys.count("expert_count"))
    ids, normalise = g.new_value(keys.count("expert_used_count")), keys.flag("expert_weights_norm", True)
    route = partial(
        op.Route, ids=ids.value, logits=logits.value, normalise=normalise, sigmoid=True, root_softplus=True
    )
    if layer.index < keys.count("hash_layer_count", 0):
        name, tokens = layer.named("ffn_gate_tid2eid.weight"), g.tensors.rows("token_embd.weight")
        route = partial(route, table=g.tensors.take_ids(name, tokens, ids.width, logits.width))
    else:
        route = partial(route, bias=layer.vector("exp_probs_b.bias", logits.width))
    layer.pass_over("exp_probs_b")  # what is left of them is for images
    routing = Routing(ids, g.add(route, ids.width))
    shared_ffn = keys.count("expert_feed_forward_length") * keys.count("expert_shared_count")
    return limited_mlp(layer, x, shared_ffn, "_shexp") + scaled_experts(layer, x, routing)


def _restated(config: Keys) -> Mapping[str, object]:
    """transformers saves a section for each of the two rotations."""
    sections = config.values.get("rope_parameters")
    if not isinstance(sections, dict) or not all(
        isinstance(sections.get(n), dict) for n in ("main", "compress")
    ):
        return {}
    main, second = (replace(config, values=sections[name]) for name in ("main", "compress"))
    main.require_usual("rope_type", "default")
    return {
        "rope_parameters": {**second.values, "rope_theta": main.number("rope_theta")},
        "compress_rope_theta": second.number("rope_theta"),
    }


def _derived(config: Keys) -> Mapping[str, object]:
    """The published config has numbers for its kinds of layer, and transformers saves their names."""
    config.require_usual("scoring_func", "sqrtsoftplus")
    config.require_usual("hidden_act", "silu", "swish")
    config.require_usual("layer_types", *_KINDS)
    config.require_usual("compress_rates", {kind: tokens for kind, tokens in _KINDS.items() if tokens})
    derived: dict[str, object] = {}
    if "qk_rope_head_dim" in config:
        derived["rope.dimension_count"] = config.count("qk_rope_head_dim")
    if isinstance(kinds := config.values.get("layer_types"), list):
        derived[_RATIOS] = [_KINDS[kind] for kind in kinds]
    if isinstance(kinds := config.values.get("mlp_layer_types"), list):
        if "hash_moe" in kinds[(hashed := kinds.count("hash_moe")) :]:
            raise NoFamilyError(config.source, "its layers that look their experts up are not the first")
        derived["hash_layer_count"] = hashed
    return derived


_IN_ATTENTION = {
    **{"attn_q_a": "wq_a", "attn_q_a_norm": "q_norm", "attn_q_b": "wq_b", "attn_sinks.weight": "attn_sink"},
    **{"attn_kv": "wkv", "attn_output_a": "wo_a", "attn_output_b": "wo_b"},
    **{"indexer.attn_q_b": "indexer.wq_b", "indexer.proj": "indexer.weights_proj"},
    **{
        f"{stem}_compressor_{ours}": f"{module}compressor.{theirs}"
        for stem, module in {"attn": "", "indexer": "indexer."}.items()
        for ours, theirs in {"kv": "wkv", "gate": "wgate", "norm": "norm", "ape.weight": "ape"}.items()
    },
}
_IN_FFN = {
    **{"ffn_gate_inp": "gate", "exp_probs_b.bias": "gate.bias", "exp_probs_b_vl.bias": "gate.bias_vl"},
    **{f"ffn_{role}_shexp": f"shared_experts.w{n}" for n, role in enumerate(("gate", "down", "up"), 1)},
    "ffn_gate_tid2eid.weight": "gate.tid2eid",
}
_MODEL_TYPE = ModelType(
    defaults={
        **sinkhorn.DEFAULTS,
        **{"num_key_value_heads": 1, "head_dim": 512, "q_lora_rank": 1024, "partial_rotary_factor": 1 / 8},
        **{"o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128, "compress_rope_theta": 160_000.0},
        **{"index_n_heads": 64, "index_head_dim": 128, "index_topk": 512, "num_hash_layers": 3},
        **{"n_shared_experts": 1, "norm_topk_prob": True, "routed_scaling_factor": 1.5},
        "rms_norm_eps": 1e-6,
        "swiglu_limit": 10.0,
    },
    names={
        **sinkhorn.NAMES,
        **{name: (name,) for name in ("attn_norm", "ffn_norm")},
        **{ours: (f"attn.{theirs}",) for ours, theirs in _IN_ATTENTION.items()},
        **{ours: (f"ffn.{theirs}",) for ours, theirs in _IN_FFN.items()},
        "attn_kv_a_norm": ("attn.kv_norm", "attn.norm"),  # as published, and as transformers saves it
    },
    outer_names={
        "token_embd": ("embed", "embed_tokens"),
        **{
            f"output_hc_{part}.weight": (f"hc_head_{part}", f"hc_head.hc_{part}")
            for part in ("fn", "base", "scale")
        },
    },
    keys={
        **deepseek2.MIXTURE_KEYS,
        **sinkhorn.KEYS,
        **INDEXER_KEYS,
        _RATIOS: "compress_ratios",
        _SECOND_BASE: "compress_rope_theta",
        "attention.q_lora_rank": "q_lora_rank",
        "attention.output_group_count": "o_groups",
        "attention.output_lora_rank": "o_lora_rank",
        "hash_layer_count": "num_hash_layers",
        "swiglu_clamp_exp": "swiglu_limit",
    },
    restated=_restated,
    derived=_derived,
)
FAMILY = Family("deepseek4", build, {"deepseek_v4": _MODEL_TYPE}, drafts=True)
