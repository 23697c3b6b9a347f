"""Qwen3.8-Flash-Next: Qwen3.5's blocks between hyper-connections, with an indexer and an n-gram table."""

from collections.abc import Mapping

from strata_compile.families import qwen35moe
from strata_compile.families.blocks import attention, gated_delta_net, shared_expert
from strata_compile.families.builder import Builder, Chosen, Gating, Layer, Mixed, Node
from strata_compile.families.family import Family, ModelType
from strata_compile.families.keys import Keys
from strata_compile.families.qwen3next import hybrid_keys, zero_centred
from strata_compile.families.rope import partial_rotation
from strata_compile.families.tensors import NGRAM_SCALE
from strata_compile.formats.graph.operators import Rotation


def build(g: Builder, keys: Keys) -> Node:
    """A block's result is spread just before the next mix, with which it fuses, even in the next layer."""
    gating: Gating = "silu" if keys.text("ssm.gating", "sigmoid") == "silu" else "sigmoid"
    y, h, rotation = g.embed(), None, partial_rotation(g, keys)

    def block(layer: Layer, x: Node, *, recurrent: bool) -> tuple[Node, Mixed]:
        h = layer.mix(x, "hc_attn")
        if recurrent:
            y = gated_delta_net(layer, keys, h.row, tiled=keys.from_gguf, gating=gating)
        else:
            chosen = _indexer(layer, g.keys, h.row, rotation)
            y = attention(layer, h.row, rotation, head_norms=True, gated=True, chosen=chosen)
        h = layer.mix(g.spread(y, h), "hc_ffn")
        routing = layer.route(h.row, normalise=keys.flag("expert_weights_norm", True))
        y = shared_expert(layer, h.row, keys.count("expert_shared_feed_forward_length"), gated=True)
        return y + layer.experts(h.row, routing), h

    for layer in g.layers():
        x = g.spread(y, h)
        if layer.index == keys.ngram_layer:
            x = _with_ngrams(layer, keys, x)
        y, h = block(layer, x, recurrent=keys.is_recurrent(layer.index))
    logits = g.head(g.mix(g.spread(y, h), "output_hc").row)
    g.draft(
        lambda: g.spread(y, h),
        lambda layer, x: g.spread(*block(layer, x, recurrent=False)),
        lambda layer, x: layer.mix(x, "nextn.hc_head", shared_out=False).row,
    )
    return logits


def _with_ngrams(layer: Layer, keys: Keys, x: Node) -> Node:
    """An FP8 table has one scale. It follows the matrices, since that fuses."""
    rows, tensors = layer.builder.ngrams(), layer.builder.tensors
    scale = float(tensors.numbers(NGRAM_SCALE, 1)[0]) if NGRAM_SCALE in tensors else 1
    key = layer.linear(rows, "ple_key", x.width) * scale
    return layer.recall(x, key, layer.linear(rows, "ple_value", keys.hidden) * scale)


def _indexer(layer: Layer, keys: Keys, x: Node, rotation: Rotation) -> Chosen | None:
    """Where a GGUF has lost the size of the blocks, the layer sees every token, as in llama.cpp."""
    if not (block_tokens := keys.block_tokens(layer.index)):
        layer.pass_over("indexer.")
        return None
    count, rest = divmod(keys.count("attention.indexer.top_k"), block_tokens)
    if rest:
        raise keys.wrong("attention.indexer.top_k", f"a multiple of a block's {block_tokens:,} tokens")
    heads, head_dim = keys.count("attention.indexer.head_count"), keys.count("attention.indexer.key_length")
    rows = {"indexer.q_proj": heads * head_dim, "indexer.k_proj": head_dim}
    query, key = layer.linears(x, rows, merged="indexer.qk_proj")
    return layer.choose(query, key, rotation, count, block_tokens)


def _derived(config: Keys) -> Mapping[str, object]:
    config.require_usual("output_gate_type", "silu", "sigmoid")
    config.require_usual("indexer_kv_heads", 1)
    keys = hybrid_keys(config, "indexed_attention", "qwen_sparse_attention")  # by the version of transformers
    return {**keys, "ssm.gating": config.text("output_gate_type", "silu")}


_BASE = qwen35moe.MODEL_TYPE
_MIX = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
_RECALL_NORMS = ("norm_key", "norm_query", "norm_conv")
_MODEL_TYPE = ModelType(
    defaults={
        **_BASE.defaults,
        "partial_rotary_factor": 1.0,
        "hc_count": 4,
        "hc_lowrank": 320,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 20_000_000,
        "seed": 1234,
    },
    names={
        **_BASE.names,
        **{
            f"hc_{block}_{part}": (f"{module}_hyper_connection.{name}",)
            for block, module in {"attn": "attn", "ffn": "mlp"}.items()
            for part, name in {**_MIX, "inject": "block_inject_weight"}.items()
        },
        "indexer.qk_proj": ("self_attn.indexer.index_qk_proj",),
        **{f"indexer.{part}_norm": (f"self_attn.indexer.{part}_layernorm",) for part in "qk"},
        **{f"ple_{part}": (f"ple.{part}_proj",) for part in ("key", "value")},
        **{f"ple_{part}": (f"ple.{part}",) for part in (*_RECALL_NORMS, "conv1d")},
    },
    outer_names={f"output_hc_{part}": f"hyper_connection_mixer.{name}" for part, name in _MIX.items()},
    keys={
        **_BASE.keys,
        "expert_weights_norm": "norm_topk_prob",
        "hyper_connection.count": "hc_count",
        "hyper_connection.low_rank": "hc_lowrank",
        "attention.compress_ratios": "indexer_compress_ratio",
        "attention.indexer.head_count": "indexer_n_heads",
        "attention.indexer.key_length": "indexer_head_dim",
        "attention.indexer.top_k": "indexer_budget",
        "ple.layers": "ple_layer_ids",
        "ple.conv_kernel": "ple_conv_kernel_size",
        "ple.least_head_rows": "ngram_vocab_size_base",  # no GGUF has this, or the seed
        **{f"ple.{key}": key for key in ("ngram_size", "heads_per_ngram", "eos_token_id", "seed")},
    },
    derived=_derived,
    rewrites={
        **_BASE.rewrites,
        **zero_centred("hc_attn_norm", "hc_ffn_norm", "output_hc_norm", "indexer.q_norm", "indexer.k_norm"),
        **zero_centred(*(f"ple_{norm}" for norm in _RECALL_NORMS)),
    },
)
FAMILY = Family("qwen4exp", build, {"qwen4_exp_text": _MODEL_TYPE}, drafts=True)
