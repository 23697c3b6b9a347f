"""Builds a transformers model around loaded experts, without ever allocating one in torch."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from strata_compile.formats.errors import InputError
from strata_compile.formats.model import Model
from strata_compile.integrations import ops
from strata_compile.integrations.anatomy import check_fit, decoder_layers, experts_modules
from strata_compile.integrations.attention import bound_attention, suit_cards
from strata_compile.integrations.cluster.part import bypass_others, for_all_layers, unread_modules
from strata_compile.integrations.dense.source import DenseSource
from strata_compile.integrations.dense.weights import compute_buffers, leave_out, load_weights
from strata_compile.integrations.packed import PackedLinear
from strata_compile.integrations.rope import scale_by_whole_prompts
from strata_compile.integrations.stages import connect_stages, device_map
from strata_compile.runtime.experts import LoadedExperts

_IMPLEMENTATION = "strata"
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def assemble(dense: DenseSource, experts: LoadedExperts, dtype: torch.dtype) -> PreTrainedModel:
    """For a caller that has loaded the experts already, and left room for the dense weights."""
    geometry = experts.manifest.model.trunk
    devices = [_device(experts, layer) for layer in range(geometry.layer_count)]
    lm = dense_model(dense, geometry, devices, dtype)
    attach(lm, experts)
    return lm


def dense_model(
    dense: DenseSource,
    geometry: Model,
    devices: Sequence[torch.device],
    dtype: torch.dtype,
    layers: range | None = None,
) -> PreTrainedModel:
    """All but the routed experts, with each layer on its device. It runs after `attach`.

    With `layers`, it is one host's part of the model.
    """
    if dtype not in _DTYPES:
        raise InputError(f"dtype must be {' or '.join(map(str, _DTYPES))}, not {dtype!r}.")
    lm = _without_weights(dense.config(), dtype)
    check_fit(lm, geometry)
    bound_attention(lm)
    compute_buffers(lm)
    for module in experts_modules(lm).values():
        for name, _ in list(module.named_parameters()):
            delattr(module, name)
    packs = devices[0].type == "cuda" and dtype != torch.float32
    dense.replace_modules(lm, dtype, geometry.packed_types if packs else ())
    places = device_map(lm, devices)
    layers = layers or range(geometry.layer_count)
    leave_out(lm, unread := unread_modules(lm, layers), places)
    load_weights(lm, dense.tensors(lm, unread), places, dtype)
    bypass_others(lm, layers, places)
    if dtype == torch.float16 and lm.config.model_type == "gpt_oss":
        widen_residual(lm)
    if devices[0].type == "cuda":
        suit_cards(lm, devices, dtype)
    if len(set(devices)) > 1:
        lm.hf_device_map = {path: device.index for path, device in places.items()}  # type: ignore[assignment]
    scale_by_whole_prompts(lm)
    lm.generation_config = dense.generation_config()
    lm.requires_grad_(False).train(False)
    return lm


def _without_weights(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    try:
        with torch.device("meta"):
            lm: PreTrainedModel = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
                copy.deepcopy(config),
                dtype=dtype,
                experts_implementation=_IMPLEMENTATION,
                trust_remote_code=False,
            )
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"transformers cannot make a {config.model_type} model from this config: {error!r}.\n"
            "Check the model's config.json, or try a newer transformers."
        ) from error
    return lm


def attach(lm: PreTrainedModel, experts: LoadedExperts, layers: range | None = None) -> None:
    count = len(decoder_layers(lm)[1])
    layers = layers or range(count)
    key = ops.register(experts)
    for layer, module in experts_modules(lm).items():
        # Each keeps the experts alive, for a caller that holds only a part of the model.
        vars(module).update(routed_experts=experts, strata_key=key, strata_layer=layer - layers.start)
    for module in lm.modules():
        if isinstance(module, PackedLinear):
            vars(module).update(routed_experts=experts, strata_key=key)
    # A last stage may have nothing but the MTP layer, which transformers does not run.
    if firsts := [layers.start + each.layer for each in experts.handoffs if each.layer < len(layers)]:
        devices = for_all_layers([_device(experts, layer) for layer in range(len(layers))], layers, count)
        connect_stages(lm, devices, key, firsts)
    vars(lm).update(routed_experts=experts, generate=_checked(lm.generate, experts))


def _forward(module: Any, x: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
    rows = (tensor.reshape(-1, tensor.shape[-1]) for tensor in (x, top_k_index, top_k_weights))
    return ops.routed_experts(*rows, module.strata_key, module.strata_layer).view(x.shape)


ExpertsInterface.register(_IMPLEMENTATION, _forward)


def _checked(generate: Any, experts: LoadedExperts) -> Any:
    """A fault in a replayed graph gives NaN, from which `generate` would pick tokens without a word."""

    @functools.wraps(generate)
    def checked(*arguments: Any, **options: Any) -> Any:
        result = generate(*arguments, **options)
        experts.check()
        return result

    return checked


def _device(experts: LoadedExperts, layer: int) -> torch.device:
    index = experts.device(layer)
    return torch.device("cpu") if index is None else torch.device("cuda", index)


def widen_residual(lm: PreTrainedModel) -> None:
    """Keeps gpt-oss's residual in float32 where the rest is float16, whose range it outgrows.

    Only norms read the residual, and they narrow it again. The experts' results make it large.
    """
    layers = decoder_layers(lm)[1]
    for module in (layers[0], *experts_modules(lm).values()):
        module.register_forward_pre_hook(_widened)
    for name, module in lm.named_modules():
        if name.endswith("norm"):
            module.register_forward_hook(_narrowed)


def _widened(_module: object, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return arguments[0].float(), *arguments[1:]


def _narrowed(_module: object, _arguments: object, result: torch.Tensor) -> torch.Tensor:
    return result.half()
