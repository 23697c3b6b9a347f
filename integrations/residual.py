"""Keeps gpt-oss's residual in float32 where the rest is float16, whose range it outgrows."""

from typing import Any

import torch
from transformers import PreTrainedModel

from strata_compile.integrations.anatomy import decoder_layers, experts_modules


def widen_residual(lm: PreTrainedModel) -> None:
    """Only norms read the residual, and they narrow it again. The experts' results make it large."""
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
