"""A second model on the same weights and hooks, which a step can alter without other callers noticing."""

import copy
from typing import Any

import torch


def alias(module: torch.nn.Module) -> Any:
    other = copy.copy(module)
    other._modules = {name: None if each is None else alias(each) for name, each in module._modules.items()}
    if "strata_layer" in (attributes := vars(other)):
        # The compiler would make a graph for each value of a number, but not of a tensor.
        attributes["strata_place"] = torch.tensor([other.strata_key, other.strata_layer], device="cpu")
    return other
