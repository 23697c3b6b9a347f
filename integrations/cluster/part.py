"""One host's part of a transformers model: the whole structure, with weights for its own layers alone."""

from typing import Any

import torch
from transformers import PreTrainedModel

from strata_compile.formats.errors import InputError
from strata_compile.integrations.anatomy import decoder_layers
from strata_compile.integrations.dense.weights import leave_out


def unread_modules(lm: PreTrainedModel, layers: range) -> tuple[str, ...]:
    """The paths, each with a final dot, under which nothing is loaded. A tied pair is loaded together."""
    absent = _absent(lm, layers)
    if absent and vars(lm.config).get("num_kv_shared_layers"):
        raise unsplittable(lm)
    ends = _ends(lm)
    if lm.all_tied_weights_keys and not set(ends) <= set(absent):
        absent = [path for path in absent if path not in ends]
    return tuple(f"{path}." for path in absent)


def bypass_others(lm: PreTrainedModel, layers: range, places: dict[str, torch.device]) -> None:
    """The model's own forward then still makes the masks, the positions and the shape of a hidden state."""
    absent = _absent(lm, layers)
    leave_out(lm, tuple(f"{path}." for path in absent), places)
    for path in absent:
        vars(lm.get_submodule(path))["forward"] = _unchanged
    if layers.start:
        embedding = lm.get_submodule(_ends(lm)[0])
        row = embedding.get_parameter("weight")[0]
        vars(embedding)["forward"] = lambda ids: row.new_zeros((*ids.shape, len(row)))


def for_all_layers(devices: list[torch.device], layers: range, count: int) -> list[torch.device]:
    """From the devices of this host's layers. Another's layer goes with the nearest of them."""
    return devices[:1] * layers.start + devices + devices[-1:] * (count - layers.stop)


def unsplittable(lm: PreTrainedModel) -> InputError:
    return InputError(
        f"The layers of {lm.config.model_type} pass on more than a hidden state, so they cannot be split "
        "among hosts.\nBuild for one machine."
    )


def _absent(lm: PreTrainedModel, layers: range) -> list[str]:
    path, all_layers = decoder_layers(lm)
    others = [f"{path}.{layer}" for layer in range(len(all_layers)) if layer not in layers]
    if not others:
        return []
    embedding, head = _ends(lm)
    return others + [embedding] * (layers.start > 0) + [head] * (layers.stop < len(all_layers))


def _ends(lm: PreTrainedModel) -> list[str]:
    """The paths of the embedding and the head."""
    paths = {module: path for path, module in lm.named_modules()}
    return [paths[lm.get_input_embeddings()], paths[lm.get_output_embeddings()]]  # type: ignore[no-untyped-call]


def _unchanged(hidden_states: torch.Tensor, *_args: Any, **_kwargs: Any) -> torch.Tensor:
    return hidden_states
