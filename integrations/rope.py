"""Rotary embeddings whose factors depend on the sequence's length: LongRoPE and dynamic NTK.

transformers takes that length from the positions of each call, so the early chunks of a prompt would pass
for a short sequence. For dynamic NTK it also remembers the longest sequence so far.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from transformers import PreTrainedModel

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class RopeScaling:
    """With any other rotary embedding, all of this does nothing."""

    def __init__(self, lm: torch.nn.Module) -> None:
        self._modules: list[torch.nn.Module] = []
        self._switches: set[int] = set()  # sequences longer than one of these take the long factors
        self._growth: set[int] = set()  # beyond one of these, each length has factors of its own
        for module in lm.modules():
            switches, growth = _limits(module)
            if switches or growth:
                self._modules.append(module)
                self._switches |= switches
                self._growth |= growth

    @property
    def varies(self) -> bool:
        return bool(self._modules)

    @property
    def grows(self) -> bool:
        return bool(self._growth)

    def alike(self, *lengths: int) -> bool:
        """Whether sequences of these lengths rotate a position the same way."""
        least, most = min(lengths), max(lengths)
        switched = any(least <= limit < most for limit in self._switches)
        return least == most or not (switched or any(limit < most for limit in self._growth))

    def switches_after(self, length: int) -> bool:
        """Whether one more token outdates all the keys before it."""
        return length in self._switches

    @contextmanager
    def for_length(self, length: int) -> Iterator[None]:
        """Within it, a call counts as part of a sequence of at least `length`, whatever ran before."""
        with ExitStack() as hooks:
            for module in self._modules:
                extend = functools.partial(_with_last_position, length - 1)
                hooks.enter_context(module.register_forward_pre_hook(extend, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(_without_last_position))
            yield


def scale_by_whole_prompts(lm: PreTrainedModel) -> None:
    """For transformers' own `generate`, which cuts a prompt by `prefill_chunk_size`."""
    scaling, prefill = RopeScaling(lm), cast(Any, lm)._prefill

    def whole(ids: torch.Tensor, config: Any, inputs: dict[str, Any], *rest: Any, **options: Any) -> Any:
        positions = inputs.get("position_ids")  # which leave padding out
        with scaling.for_length(ids.shape[1] if positions is None else int(positions.max()) + 1):
            return prefill(ids, config, inputs, *rest, **options)

    if scaling.varies:
        vars(lm)["_prefill"] = whole


def _limits(module: Any) -> tuple[set[int], set[int]]:
    """The lengths at which a module's factors switch, and those from which they grow."""
    kinds = getattr(module, "rope_type", None)
    if kinds is None or not hasattr(module, "original_max_seq_len"):
        return set(), set()
    stated = module.config.rope_parameters
    ropes = [stated[layer_type] for layer_type in kinds] if isinstance(kinds, dict) else [stated]
    switches = {
        rope["original_max_position_embeddings"]
        for rope in ropes
        # Phi-MoE switches its amplitude under any scaling.
        if rope["rope_type"] == "longrope" or (rope["rope_type"] != "default" and "long_mscale" in rope)
    }
    return switches, {module.original_max_seq_len for rope in ropes if "dynamic" in rope["rope_type"]}


def _with_last_position(
    last: int, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _Arguments:
    def at(positions: torch.Tensor) -> _Arguments:
        if len(args) > 1:
            return (args[0], positions, *args[2:]), kwargs
        return args, kwargs | {"position_ids": positions}

    positions = args[1] if len(args) > 1 else kwargs["position_ids"]
    start = positions.new_zeros((*positions.shape[:-1], 1))
    short_args, short_kwargs = at(start)
    module.forward(*short_args, **short_kwargs)  # a short sequence makes it forget the longest
    return at(torch.cat([positions, start + last], dim=-1))


def _without_last_position(_module: object, _args: object, angles: Any) -> Any:
    """They are cosines and sines, or complex numbers, of [..., positions, frequencies]."""
    return tuple(each[..., :-1, :] for each in angles) if isinstance(angles, tuple) else angles[..., :-1, :]
