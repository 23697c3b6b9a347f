"""What each layer remembers of a sequence, from a transformers config.json."""

from strata_compile.formats.limits import MOST_LAYERS
from strata_compile.formats.model import Attention
from strata_compile.formats.models.bounds import known_attention
from strata_compile.formats.models.recurrent import delta_state_values, ssm_state_values
from strata_compile.formats.models.settings import ModelSettings

_FULL, _SLIDING, _CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
_LINEAR = "linear_attention"
_RECURRENT = (_LINEAR, "mamba", "conv")
_ONLY_FFN = ("moe", "mlp")
_LETTERS = {"M": _LINEAR, "E": "moe", "-": "mlp", "L": _SLIDING}  # Nemotron-H's and EXAONE's patterns


def config_attention(config: ModelSettings, layer_count: int) -> tuple[Attention, ...]:
    """Empty where the config does not tell."""
    own_layers = layer_count - config.hint("num_kv_shared_layers")  # the rest reuse their caches
    by_layer = config.section("per_layer_config")
    keys = {key.lstrip("0") or "0": key for key in by_layer.values}
    layers = [Attention()] * layer_count
    for layer in range(own_layers):
        own = by_layer.section(keys.get(str(layer), ""))
        layers[layer] = _layer(config.of_layer(layer, own), layer)
    return known_attention(config.source, layers)


def _layer(config: ModelSettings, layer: int) -> Attention:
    """A kind of attention that is not known here counts as full, since that reserves enough."""
    kind = config.text("layer_types", "layers_block_type") or _implied_kind(config, layer)
    if kind in _RECURRENT:
        return Attention(state_values=_state_values(config))
    if kind in _ONLY_FFN:
        return Attention()
    lengths = {_SLIDING: config.hint("sliding_window"), _CHUNKED: config.hint("attention_chunk_size")}
    return Attention(_token_values(config, sliding=kind == _SLIDING), lengths.get(kind) or None)


def _implied_kind(config: ModelSettings, layer: int) -> str:
    """Configs from before `layer_types` each have a way of their own."""
    if letters := config.text("hybrid_override_pattern", "sliding_window_pattern"):
        return _LETTERS.get(letters[layer % len(letters)], _FULL)
    if interval := config.hint("full_attention_interval"):
        return _LINEAR if (layer + 1) % interval else _FULL
    if period := config.hint("attn_layer_period"):
        return _FULL if layer % period == config.hint("attn_layer_offset") else _LINEAR
    if isinstance(linear := config.section("linear_attn_config").values.get("kda_layers"), list):
        return _LINEAR if layer + 1 in linear[:MOST_LAYERS] else _FULL
    if config.values.get("attn_type_list") == 0:
        return _LINEAR
    if period := config.hint("sliding_window_pattern", "global_attn_every_n_layers"):
        return _SLIDING if (layer + 1) % period else _FULL
    if config.hint("hybrid_layer_pattern") or config.text("model_type") in ("mixtral", "phimoe"):
        return _SLIDING
    return _FULL


def _token_values(config: ModelSettings, *, sliding: bool) -> int:
    indexer_values = config.hint("index_head_dim", "indexer_head_dim")
    if latent_values := config.hint("kv_lora_rank"):
        return latent_values + config.hint("qk_rope_head_dim") + indexer_values
    own_heads = "swa_num_key_value_heads" if sliding else "num_global_key_value_heads"
    kv_heads = config.hint(own_heads, "num_key_value_heads", "num_attention_heads")
    key_values = config.hint("swa_head_dim" if sliding else "global_head_dim") or _head_values(config)
    return kv_heads * (key_values + (config.hint("v_head_dim") or key_values)) + indexer_values


def _head_values(config: ModelSettings) -> int:
    heads = config.hint("num_attention_heads")
    return config.hint("head_dim") or (config.hint("hidden_size") // heads if heads else 0)


def _state_values(config: ModelSettings) -> int:
    hint, nested = config.hint, config.section("linear_attn_config").hint
    kernel = hint("linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel") or nested("short_conv_kernel_size")
    if columns := hint("conv_L_cache"):
        return hint("hidden_size") * (columns - 1)
    if inner := hint("linear_num_value_heads") * hint("linear_value_head_dim"):
        return ssm_state_values(inner, hint("linear_key_head_dim"), hint("linear_num_key_heads"), kernel)
    if state := hint("mamba_d_state", "ssm_state_size"):
        inner = hint("mamba_num_heads") * hint("mamba_head_dim") or hint("mamba_expand") * hint("hidden_size")
        return ssm_state_values(inner, state, hint("mamba_n_groups", "n_groups"), kernel)
    heads = hint("linear_num_heads") or nested("num_heads") or hint("num_attention_heads")
    return delta_state_values(
        heads, hint("linear_head_dim") or nested("head_dim") or _head_values(config), kernel
    )
