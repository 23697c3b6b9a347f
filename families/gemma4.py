"""Gemma 4's mixture: norms after every block too, a plain MLP beside the experts, and capped logits.

Its few layers that see everything have wider heads, whose keys serve as values.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from strata_compile.families.blocks import attention, mlp
from strata_compile.families.builder import Builder, Layer, Node
from strata_compile.families.family import TWO_ROPES, Family, ModelType, mlp_names, sliding_layers, two_ropes
from strata_compile.families.keys import Keys
from strata_compile.families.rope import read_rotations
from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.operators import Join, Rotation
from strata_compile.formats.models.settings import ModelSettings


def build(g: Builder, keys: Keys) -> Node:
    keys.require("attention.sliding_window_pattern")
    keys.require("rope.freq_base_swa")
    keys.require_usual("attention.shared_kv_layers", 0)
    keys.require_usual("embedding_length_per_layer_input", 0)
    x, (full, sliding) = g.embed() * keys.hidden**0.5, read_rotations(g, keys)
    for layer in g.layers():
        h, sliding_window = layer.norm(x, "attn_norm"), keys.sliding_window(layer.index)
        rotation = sliding if sliding_window else full
        h = attention(
            layer, h, rotation, scale=1, sliding_window=sliding_window,
            head_norms=True, normed_values=True, keys_as_values=not sliding_window,
        )  # fmt: skip
        x += layer.norm(h, "post_attention_norm")

        # In this order the norms fuse, and the MLP runs while the experts' misses are on their way.
        h = layer.norm(x, "pre_ffw_norm_2")
        normed = g.norm_by(x, layer.vector("ffn_gate_inp.scale", x.width))
        routing = layer.route(normed, normalise=True, scale=x.width**-0.5, factors="ffn_down_exps.scale")
        plain = mlp(layer, layer.norm(x, "ffn_norm"), keys.count("feed_forward_length"), function="gelu")
        both = layer.norm(layer.experts(h, routing), "post_ffw_norm_2") + layer.norm(plain, "post_ffw_norm_1")
        x = layer.scale(x + layer.norm(both, "post_ffw_norm"), "layer_output_scale")
    logits, cap = g.head(g.norm(x, "output_norm")), keys.optional_number("final_logit_softcapping", 0)
    logits = logits.map("cap", constant=cap) if cap else logits
    g.draft_by(
        lambda: g.norm(x, "output_norm"), _assistant, lambda _, y: g.linear(y, "token_embd", logits.width)
    )
    return logits


def _assistant(own: Layer, embedded: Node, previous: Node) -> tuple[Node, Node]:
    """Small layers with plain MLPs. They have queries alone, for the model's last cache of their kind."""
    g, keys = own.builder, own.builder.keys
    keys.require("attention.sliding_window_pattern")
    parts = (embedded * embedded.width**0.5).value, previous.value
    x = g.linear(g.add(partial(Join, parts=parts), 2 * embedded.width), "nextn.pre_projection", keys.hidden)
    full, sliding = read_rotations(g, keys)
    for layer in (Layer(g, index) for index in range(keys.count("block_count"))):
        slides = keys.sliding_window(layer.index) is not None
        h = _borrowed_attention(layer, layer.norm(x, "attn_norm"), sliding if slides else full, slides=slides)
        x += layer.norm(h, "post_attention_norm")
        h = mlp(layer, layer.norm(x, "ffn_norm"), keys.count("feed_forward_length"), function="gelu")
        x = layer.scale(x + layer.norm(h, "post_ffw_norm"), "layer_output_scale")
    x = g.norm(x, "output_norm")
    return g.linear(x, "nextn.post_projection", previous.width), x


def _borrowed_attention(layer: Layer, x: Node, rotation: Rotation, *, slides: bool) -> Node:
    g, keys = layer.builder, layer.keys
    lender = g.last_attention(sliding=slides)
    if not lender or (lender.kv_heads, lender.head_dim) != (keys.kv_heads, keys.head_dim):
        raise InputError(
            f"{keys.source} is the assistant of another model: its layer {layer.index} reads {keys.kv_heads} "
            f"heads of {keys.head_dim}, which this model does not cache.\nName this model's own."
        )
    q = layer.norm(layer.linear(x, "attn_q", keys.heads * keys.head_dim), "attn_q_norm", keys.head_dim)
    query = g.rope(q, keys.head_dim, rotation).value
    borrower = replace(lender, query=query, heads=keys.heads, lender=lender.out)
    attended = g.add(lambda index, out: replace(borrower, layer=index, out=out), q.width)
    return layer.linear(attended, "attn_output", x.width)


def _restated(config: Keys) -> Mapping[str, object]:
    config.require_usual("hidden_activation", "gelu_pytorch_tanh")
    config.require_usual("use_bidirectional_attention", "vision")
    layers = range(1, config.count("num_hidden_layers"))
    kinds = config.values.get("layer_types") or [
        "sliding_attention" if n % 6 else "full_attention" for n in layers
    ]
    if not isinstance(kinds, list):
        raise config.wrong("layer_types", "a list")
    return {**two_ropes(config, _ROPES), "layer_types": [*kinds[: len(layers)], "full_attention"]}


def _derived(config: Keys) -> Mapping[str, object]:
    """Newer configs state the wide heads for each such layer, as for the last."""
    pattern, settings = sliding_layers(config), ModelSettings(config.source, config.values)
    (slides,), by_layer = pattern.values(), settings.section("per_layer_config")
    assert isinstance(slides, list)
    if by_layer.values:
        own = by_layer.section(max(by_layer.values, key=lambda name: (len(name), name)))
        head_dim, kv_heads = own.optional_count("head_dim"), own.optional_count("num_key_value_heads")
    else:
        head_dim = config.count("global_head_dim", 512)
        kv_heads = config.count("num_global_key_value_heads", 0) * config.flag("attention_k_eq_v", False)
    usual, head_dim = config.count("num_key_value_heads"), head_dim or config.count("head_dim")
    return {
        **pattern,
        **dict.fromkeys(("attention.key_length", "rope.dimension_count"), head_dim),
        "attention.head_count_kv": [usual if each else kv_heads or usual for each in slides],
        "rope.turning_share": settings.section("rope_parameters").values.get("partial_rotary_factor", 1.0),
    }


_ROPES: dict[str, dict[str, object]] = {
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    "sliding_attention": {"rope_theta": 1e4},
}
_MODEL_TYPE = ModelType(
    defaults={
        "num_key_value_heads": 4,
        "head_dim": 256,
        "rms_norm_eps": 1e-6,
        "sliding_window": 512,
        "tie_word_embeddings": True,
        "partial_rotary_factor": None,
    },
    names={
        "attn_q_norm": ("self_attn.q_norm",),
        "attn_k_norm": ("self_attn.k_norm",),
        "post_attention_norm": ("post_attention_layernorm",),
        "ffn_norm": ("pre_feedforward_layernorm",),
        "pre_ffw_norm_2": ("pre_feedforward_layernorm_2",),
        **{f"post_ffw_norm{n}": (f"post_feedforward_layernorm{n}",) for n in ("", "_1", "_2")},
        "ffn_gate_inp": ("router.proj",),
        "ffn_gate_inp.scale": ("router.scale",),
        "ffn_down_exps.scale": ("router.per_expert_scale",),
        "layer_output_scale.weight": ("layer_scalar",),
        **mlp_names("", "mlp"),
    },
    keys={
        **TWO_ROPES,
        "attention.key_length_swa": "head_dim",
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "embedding_length_per_layer_input": "hidden_size_per_layer_input",
        "expert_used_count": "top_k_experts",
        "feed_forward_length": "intermediate_size",
        "final_logit_softcapping": "final_logit_softcapping",
    },
    restated=_restated,
    derived=_derived,
)
FAMILY = Family("gemma4", build, {"gemma4_text": _MODEL_TYPE}, drafts=True, assisted=True)
