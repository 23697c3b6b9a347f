"""The keys and types of manifest.json, and its way back into a `Manifest`."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

from pydantic import BaseModel, ConfigDict, FailFast, Field, NonNegativeInt, ValidationError

from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.operators import ModelGraph, Operator, Rotation
from strata_compile.formats.limits import (
    MOST_GRAPH_RECORDS,
    MOST_GRAPH_VALUES,
    MOST_LISTED_FAULTS,
    MOST_MANIFEST_RECORDS,
    MOST_MANIFEST_VALUES,
    MOST_PAIRS,
)
from strata_compile.formats.machine import Machine
from strata_compile.formats.manifest import Card, LayerSlots, Manifest, Prediction, Role, Settings
from strata_compile.formats.model import Model
from strata_compile.formats.plans.cluster import Part
from strata_compile.formats.plans.id_ranges import parse_ranges
from strata_compile.formats.plans.manifest_checks import check_manifest, check_model

_FAULTS_SHOWN = 3
_MOST_HEAT = 2**31 - 1
_MOST_NUMBER = 2**60  # so that a few can be added in 64 bits

_HeatRow = Annotated[tuple[Annotated[int, Field(ge=0, le=_MOST_HEAT)], ...], FailFast()]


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


class _Graph(_Strict):
    widths: Annotated[tuple[int, ...], FailFast()]
    rotations: Annotated[tuple[Rotation, ...], FailFast()]
    operators: Annotated[tuple[Annotated[Operator, Field(discriminator="kind")], ...], FailFast()]


class _Manifest(_Strict):
    model: Model
    machine: Machine
    settings: Settings
    prediction: Prediction
    cards: tuple[_Card, ...]
    heat: Annotated[tuple[_HeatRow, ...], FailFast()]
    part: Part | None = None
    graph: _Graph | None = None


def validate_manifest(body: dict[str, object]) -> Manifest:
    """The manifest that `body` spells. An error's message is a clause, for the caller to frame."""
    _check_values(body)
    try:
        # Strict pydantic turns objects into dataclasses and arrays into tuples only from JSON text.
        document = _Manifest.model_validate_json(json.dumps(body))
    except ValidationError as error:
        raise InputError(_describe(error)) from error
    model = replace(document.model, graph=ModelGraph(**dict(document.graph)) if document.graph else None)
    check_model(model)  # first, since it bounds what the ranges may expand to
    cards = tuple(_cards(document))
    manifest = Manifest(
        model,
        document.machine,
        document.settings,
        document.prediction,
        cards,
        document.heat,
        document.part,
    )
    check_manifest(manifest)
    return manifest


def _check_values(body: dict[str, object]) -> None:
    """What holds for all of them. The heat, which is the bulk, is only counted."""
    heat = body.get("heat")
    if isinstance(heat, list) and sum(len(row) if isinstance(row, list) else 1 for row in heat) > MOST_PAIRS:
        raise InputError(f"its heat is for more than {MOST_PAIRS:,} experts, the limit")
    if isinstance(model := body.get("model"), dict) and "graph" in model:
        raise InputError("model.graph: unknown key")
    _check_section(body | {"heat": None, "graph": None}, "it", MOST_MANIFEST_VALUES, MOST_MANIFEST_RECORDS)
    _check_section({"graph": body.get("graph")}, "its graph", MOST_GRAPH_VALUES, MOST_GRAPH_RECORDS)


def _check_section(document: dict[str, object], name: str, most_values: int, most_records: int) -> None:
    waiting: list[tuple[str, object]] = [("", document)]
    values = records = 0
    while waiting:
        where, value = waiting.pop()
        if isinstance(value, dict | list):
            values, records = values + len(value), records + 1
            if values > most_values:
                raise InputError(f"{name} has more than {most_values:,} values, the limit")
            if records > most_records:
                raise InputError(f"{name} has more than {most_records:,} objects and lists, the limit")
            items = value.items() if isinstance(value, dict) else enumerate(value)
            waiting += [(f"{where:.80}.{key!s:.40}".lstrip("."), item) for key, item in items]
        elif _out_of_range(value) and ".form." not in where and ".multipliers." not in where:
            # Those two have bounds of their own.
            raise InputError(f"{where} is {value!s:.24}, which is out of range")


def _out_of_range(value: object) -> bool:
    if isinstance(value, int):
        return not 0 <= value <= _MOST_NUMBER
    return isinstance(value, float) and not abs(value) <= _MOST_NUMBER


def _cards(document: _Manifest) -> Iterator[Card]:
    experts = document.model.experts
    # Twice what is right, so that a slip gets the exact message, and ranges still cannot fill the memory.
    ids_left = 2 * experts * len(document.model.layers)
    for card in document.cards:
        layers = []
        for held in card.layers:
            try:
                ids = [parse_ranges(text, experts) if text else () for text in (held.residents, held.on_host)]
            except InputError as error:
                raise InputError(f"layer {held.layer} on gpu{card.gpu}: {error}") from error
            if (ids_left := ids_left - sum(map(len, ids))) < 0:
                raise InputError("the cards list more experts than the model has")
            layers.append(LayerSlots(held.layer, held.offset, *ids))
        yield Card(**card.model_dump(exclude={"layers"}), layers=tuple(layers))


def _describe(error: ValidationError) -> str:
    if error.error_count() > MOST_LISTED_FAULTS:
        return f"it has {error.error_count():,} faults"
    faults = []
    for fault in error.errors(include_url=False, include_input=False)[:_FAULTS_SHOWN]:
        unknown = fault["type"] in ("extra_forbidden", "unexpected_keyword_argument")
        message = "unknown key" if unknown else fault["msg"][0].lower() + fault["msg"][1:]
        faults.append(f"{'.'.join(map(str, fault['loc'])):.120}: {message}")
    if error.error_count() > _FAULTS_SHOWN:
        faults.append(f"and {error.error_count() - _FAULTS_SHOWN} more")
    return "; ".join(faults)
