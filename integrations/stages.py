"""Spreads a model over the stages of a split, and carries its tensors from one to the next."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from strata_compile.integrations import ops
from strata_compile.integrations.anatomy import decoder_layers

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def device_map(lm: PreTrainedModel, devices: Sequence[torch.device]) -> dict[str, torch.device]:
    """By module path, from each layer's device. What is not named goes with the first layer."""
    path, _ = decoder_layers(lm)
    layers = {f"{path}.{layer}": device for layer, device in enumerate(devices)}
    return {"": devices[0]} | layers | dict.fromkeys(_after_layers(lm), devices[-1])


def connect_stages(
    lm: PreTrainedModel, devices: Sequence[torch.device], key: int, first_layers: Sequence[int]
) -> None:
    """`first_layers` are those of the stages that receive a hand-off."""
    _, layers = decoder_layers(lm)
    for number, (first, end) in enumerate(zip(first_layers, [*first_layers[1:], len(layers)], strict=True)):
        hand_off = partial(_hand_off, key, number, devices[first])
        layers[first].register_forward_pre_hook(hand_off, with_kwargs=True)
        if devices[first] != devices[0]:
            follower = _Follower(devices[first])
            for layer in layers[first:end]:
                layer.register_forward_pre_hook(follower.bring, with_kwargs=True)
            layers[end - 1].register_forward_hook(follower.forget, always_call=True)
    if devices[-1] != devices[0] and (head := lm.get_output_embeddings()) is not None:  # type: ignore[no-untyped-call]
        head.register_forward_hook(lambda _head, _arguments, logits: logits.to(devices[0]))


def _after_layers(lm: PreTrainedModel) -> list[str]:
    """The head, and the trunk's modules that run after its layers: in nearly all families, a norm."""
    trunk, _, layers = decoder_layers(lm)[0].rpartition(".")
    children = dict(lm.get_submodule(trunk).named_children())
    later = list(children)[list(children).index(layers) + 1 :]
    last = [
        child
        for name, child in children.items()
        if (name in later or "norm" in name)
        and not any(word in name for word in ("emb", "per_layer"))
        and any(True for _ in child.parameters())
    ]
    last += [child for name, child in lm.named_children() if name != trunk.partition(".")[0]]
    return [path for path, module in lm.named_modules() if module in last]


def _hand_off(
    key: int, number: int, device: torch.device, _layer: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    if args:
        return (ops.hand_off(args[0], key, number, device), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": ops.hand_off(kwargs["hidden_states"], key, number, device)}


class _Follower:
    """Brings masks, positions and the like to a stage's card, once for all of its layers."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._brought: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # a kept source keeps its id

    def bring(self, _layer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return self._moved(args), {name: self._moved(value) for name, value in kwargs.items()}

    def forget(self, *_call: object) -> None:
        if not torch.compiler.is_compiling():
            self._brought.clear()

    def _moved(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(self._moved(each) for each in value)
        if type(value) is dict and value and any(map(self._is_away, value.values())):
            return {name: self._moved(each) for name, each in value.items()}
        if not isinstance(value, torch.Tensor) or value.device == self._device:
            return value
        if torch.compiler.is_compiling():
            return value.to(self._device)
        if id(value) not in self._brought:
            self._brought[id(value)] = value, value.to(self._device)
        return self._brought[id(value)][1]

    def _is_away(self, value: Any) -> bool:
        """A dict with nothing to move is passed on as it is, since layers may share state through it."""
        if type(value) in (tuple, list):
            return any(map(self._is_away, value))
        return isinstance(value, torch.Tensor) and value.device != self._device
