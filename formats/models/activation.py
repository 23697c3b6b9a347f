"""Which function a model's experts compute. A wrong label would give wrong answers without a sign."""

import logging

from strata_compile.formats.errors import InputError
from strata_compile.formats.model import Activation
from strata_compile.formats.models.settings import Settings

_log = logging.getLogger(__name__)

# A GGUF does not state its activation: llama.cpp has it in the code of each architecture. These tables
# follow that code, and transformers' for the model types of config.json.
_NOT_SWIGLU: dict[str, Activation] = {
    **dict.fromkeys(("gemma4", "diffusion_gemma", "grok"), "geglu"),
    **dict.fromkeys(("gpt-oss", "gpt_oss", "minimax-m3", "minimax_m3_vl"), "swiglu-oai"),
    **dict.fromkeys(("glm5_next", "hy_v4_vl", "deepseek_v4"), "swiglu-clamped"),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), "relu2"),
    "smallthinker": "reglu",
    **dict.fromkeys(("inkling2", "inkling2_loop", "kimi-k3", "kimi-k31"), "other"),  # SiTU
    **dict.fromkeys(("bert", "nomic-bert-moe"), "other"),  # GELU without a gate
    **dict.fromkeys(("muse-spark", "muse_spark", "ergo"), "other"),  # a norm after each expert
}
_SWIGLU = """
    afmoe arctic bailingmoe bailingmoe2 bailingmoe3 beam clover_moe cohere2moe dbrx deepseek deepseek2
    deepseek2-ocr deepseek32 deepseek4 deepseek41 dots1 dots3note ernie4_5-moe exaone-moe flint glm-dsa
    glm4moe glm5-next granite granite_swa granitehybrid granitemoe grovemoe hunyuan-moe hy_v3 hy_v4 jamba
    k2-horizon kimi-linear kolibri1 laguna lfm2_moe lfm2moe lfm3 llada-moe llama llama4 maion-coder maple
    mellum metis16 mimo2 minicpm minimax-01 minimax-m2 mistral-large4 mistral3 mistral4 olmoe phimoe
    qwen2moe qwen35moe qwen3moe qwen3next qwen3vlmoe qwen4exp rnd1 step35 xing4_0 zaya1 zonos3
"""
_BY_FUNCTION: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish", "swiglu"), "swiglu"),
    **dict.fromkeys(("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "geglu"), "geglu"),
    **dict.fromkeys(("relu", "reglu"), "reglu"),
    "relu2": "relu2",
    "swigluoai": "swiglu-oai",
}


def gguf_activation(settings: Settings, architecture: str, gated: bool, has_extras: bool) -> Activation:
    """`has_extras`: more tensors act inside an expert than its matrices, such as biases."""
    function = settings.text(f"{architecture}.hidden_activation")
    if settings.any_positive(f"{architecture}.activation.situ_beta"):
        function = "situ"
    activation = _activation(settings.source, architecture, function, gated)
    limits = (f"{architecture}.swiglu_clamp_exp", f"{architecture}.swiglu_clamp")
    if activation == "swiglu" and settings.any_positive(*limits):
        return "swiglu-clamped"
    if activation == "swiglu" and has_extras:
        return "other"
    return activation


def config_activation(config: Settings, model_type: str, gated: bool) -> Activation:
    function = config.text("mlp_hidden_act", "hidden_act", "hidden_activation", "activation_function")
    activation = _activation(config.source, model_type, function, gated)
    limits = [key for key in config.values if "swiglu_limit" in key and "share" not in key]
    if activation == "swiglu" and config.any_positive("swiglu_alpha"):
        return "swiglu-oai"
    if activation == "swiglu" and config.any_positive(*limits):
        return "swiglu-clamped"
    return activation


def _activation(source: str, architecture: str, function: str | None, gated: bool) -> Activation:
    if architecture in _NOT_SWIGLU:
        activation = _NOT_SWIGLU[architecture]
    elif function is not None:
        activation = _BY_FUNCTION.get(function, "other")
    elif architecture in _SWIGLU.split():
        activation = "swiglu"
    else:
        activation = "swiglu" if gated else "relu2"
        _log.warning(
            f"{source}: architecture {architecture} is unknown and states no activation. "
            f"Assuming {activation}; results are wrong if its experts compute something else."
        )
    if activation != "other" and gated == (activation == "relu2"):
        raise InputError(
            f"{source}: the experts have {'a' if gated else 'no'} gate matrix, which does not go with "
            f"the {activation} of {architecture}.\nIf the file is complete, this model is not supported."
        )
    return activation
