"""What must hold within a manifest before the runtime may turn it into addresses.

An error's message is a clause, for the caller to frame with the file's name.
"""

import re
from collections.abc import Iterable
from itertools import pairwise

from strata_compile.formats.errors import InputError
from strata_compile.formats.machine import Gpu
from strata_compile.formats.manifest import Card, Manifest
from strata_compile.formats.model import SLOT_ALIGNMENT, Model, MoeLayer
from strata_compile.formats.quant import TYPES_BY_NAME

_MAX_EXPERTS = 2**16  # profiles hold ids in 16 bits


def check_model(model: Model) -> None:
    _require(model.hidden > 0, f"the hidden size is {model.hidden}")
    _require(model.dense_bytes >= 0, f"the dense weights take {model.dense_bytes} bytes")
    _require(0 < model.experts <= _MAX_EXPERTS, f"a layer has {model.experts} experts")
    _require(0 < model.top_k <= model.experts, f"top_k is {model.top_k} with {model.experts} experts")
    _require(len(model.layers) > 0, "the model has no layers")
    _require(
        _rising([-1, *(layer.index for layer in model.layers), model.layer_count]),
        f"the model's layers must rise, from 0 to at most {model.layer_count - 1}",
    )
    for layer in model.layers:
        _require(layer.ffn > 0, f"layer {layer.index} has an FFN size of {layer.ffn}")
        _require(
            layer.blob_bytes >= max(1, _known_bytes(layer, model.hidden)),
            f"layer {layer.index}'s matrices do not fit its blobs of {layer.blob_bytes} bytes",
        )


def check_manifest(manifest: Manifest) -> None:
    """All but the model, which must have passed `check_model`."""
    _require(manifest.settings.chunk_tokens > 0, f"chunk_tokens is {manifest.settings.chunk_tokens}")
    _require(0 <= manifest.prediction.miss_rate <= 1, "the miss rate is not between 0 and 1")
    for position, gpu in enumerate(manifest.machine.gpus):
        _check_gpu(gpu, position)
    _check_roles(manifest)
    for card in manifest.cards:
        _check_arena(card, manifest.model)
    _check_owners(manifest)


def _known_bytes(layer: MoeLayer, hidden: int) -> int:
    """The size of those of an expert's matrices whose type is known. Other types can still be planned."""
    names = (layer.gate, layer.up, layer.down)
    return sum(TYPES_BY_NAME[name].size_bytes(layer.ffn * hidden) for name in names if name in TYPES_BY_NAME)


def _check_gpu(gpu: Gpu, position: int) -> None:
    _require(
        re.fullmatch(r"sm_[0-9]{2,3}[af]?", gpu.arch) is not None,
        f"gpu{position} has the architecture {gpu.arch!r}",
    )
    _require(
        min(gpu.memory_bytes, gpu.bandwidth_bytes_per_s, gpu.link_bytes_per_s) > 0,
        f"gpu{position}'s memory, bandwidth and link must be more than zero",
    )


def _check_roles(manifest: Manifest) -> None:
    cards, layout = manifest.cards, manifest.settings.layout
    _require(
        [card.role for card in cards] == ["primary"] + ["peer"] * (len(cards) - 1),
        "the first card, and no other, must be the primary",
    )
    _require((layout == "single") == (len(cards) == 1), f"the layout is {layout} with {len(cards)} card(s)")
    _require(len({card.gpu for card in cards}) == len(cards), "a card is listed twice")
    for card in cards:
        _require(card.gpu < len(manifest.machine.gpus), f"the machine has no gpu{card.gpu}")


def _check_arena(card: Card, model: Model) -> None:
    name = f"gpu{card.gpu}"
    slot_bytes = {layer.index: layer.slot_bytes for layer in model.layers}
    _require(_rising(held.layer for held in card.layers), f"the layers on {name} must rise")
    end = 0
    for held in sorted(card.layers, key=lambda held: held.offset):
        where = f"layer {held.layer} on {name}"
        _require(held.layer in slot_bytes, f"{where} is not one of the model's MoE layers")
        _require(held.offset % SLOT_ALIGNMENT == 0, f"{where} is not aligned to {SLOT_ALIGNMENT} bytes")
        _require(held.offset >= end, f"{where} overlaps the layer before it")
        end = held.offset + len(held.residents) * slot_bytes[held.layer]
        _require(end <= card.arena_bytes, f"{where} ends beyond the arena")
    _require(card.arena_bytes % SLOT_ALIGNMENT == 0, f"{name}'s arena is not aligned to {SLOT_ALIGNMENT}")
    _require(card.arena_bytes <= card.budget_bytes, f"{name}'s arena exceeds its budget")
    slots = sum(len(held.residents) for held in card.layers)
    _require(
        card.slot_limit is None or slots <= card.slot_limit,
        f"{name} holds {slots} experts, over its slot limit of {card.slot_limit}",
    )


def _check_owners(manifest: Manifest) -> None:
    model = manifest.model
    resident: dict[int, set[int]] = {layer.index: set() for layer in model.layers}
    for card in manifest.cards:
        for held in card.layers:
            if shared := resident[held.layer].intersection(held.residents):
                raise InputError(f"expert {min(shared)} of layer {held.layer} has two owners")
            resident[held.layer].update(held.residents)
    if any(len(ids) < model.experts for ids in resident.values()):
        _require(
            manifest.cards[0].spare_slots >= model.top_k,
            f"some experts are on the host, so the primary needs {model.top_k} spare slots",
        )


def _rising(numbers: Iterable[int]) -> bool:
    return all(before < after for before, after in pairwise(numbers))


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise InputError(fault)
