"""The keys and types of manifest.json, and its way back into a `Manifest`."""

import json

from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError

from strata_compile.formats.cluster import Part
from strata_compile.formats.errors import InputError
from strata_compile.formats.id_ranges import parse_ranges
from strata_compile.formats.machine import Machine
from strata_compile.formats.manifest import Card, LayerSlots, Manifest, Prediction, Role, Settings
from strata_compile.formats.manifest_checks import check_manifest, check_model
from strata_compile.formats.model import Model

_FAULTS_SHOWN = 3


class _Strict(BaseModel):
    # The plain dataclasses nested below take on these rules too.
    model_config = ConfigDict(strict=True, extra="forbid")


class _LayerSlots(_Strict):
    layer: NonNegativeInt
    offset: NonNegativeInt
    residents: str
    on_host: str


class _Card(_Strict):
    gpu: NonNegativeInt
    role: Role
    first_layer: NonNegativeInt
    end_layer: NonNegativeInt
    reserves: dict[str, NonNegativeInt]
    budget_bytes: NonNegativeInt
    slot_limit: NonNegativeInt | None
    spare_slots: NonNegativeInt
    arena_bytes: NonNegativeInt
    layers: tuple[_LayerSlots, ...]


class _Manifest(_Strict):
    model: Model
    machine: Machine
    settings: Settings
    prediction: Prediction
    cards: tuple[_Card, ...]
    heat: tuple[tuple[NonNegativeInt, ...], ...]
    part: Part | None = None


def validate_manifest(body: dict[str, object]) -> Manifest:
    """The manifest that `body` spells. An error's message is a clause, for the caller to frame."""
    try:
        # Strict pydantic turns objects into dataclasses and arrays into tuples only from JSON text.
        document = _Manifest.model_validate_json(json.dumps(body))
    except ValidationError as error:
        raise InputError(_describe(error)) from error
    check_model(document.model)  # first, since it bounds what the ranges may expand to
    cards = tuple(_card(card, document.model.experts) for card in document.cards)
    manifest = Manifest(
        document.model,
        document.machine,
        document.settings,
        document.prediction,
        cards,
        document.heat,
        document.part,
    )
    check_manifest(manifest)
    return manifest


def _card(card: _Card, experts: int) -> Card:
    layers = []
    for held in card.layers:
        try:
            ids = [parse_ranges(text, experts) if text else () for text in (held.residents, held.on_host)]
        except InputError as error:
            raise InputError(f"layer {held.layer} on gpu{card.gpu}: {error}") from error
        layers.append(LayerSlots(held.layer, held.offset, *ids))
    return Card(**card.model_dump(exclude={"layers"}), layers=tuple(layers))


def _describe(error: ValidationError) -> str:
    faults = []
    for fault in error.errors()[:_FAULTS_SHOWN]:
        unknown = fault["type"] in ("extra_forbidden", "unexpected_keyword_argument")
        message = "unknown key" if unknown else fault["msg"][0].lower() + fault["msg"][1:]
        faults.append(f"{'.'.join(map(str, fault['loc']))}: {message}")
    if error.error_count() > _FAULTS_SHOWN:
        faults.append(f"and {error.error_count() - _FAULTS_SHOWN} more")
    return "; ".join(faults)
