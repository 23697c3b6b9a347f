"""Checks a loaded artifact: its slots byte for byte, and its outputs against the reference."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.manifest import Place
from strata_compile.formats.model import Model, MoeLayer
from strata_compile.formats.models.weights import Weights
from strata_compile.formats.slot import slot_matrices, to_slot
from strata_compile.runtime.experts import Experts
from strata_compile.runtime.reference import Accuracy, accuracy, reference

_TOKENS = 16


@dataclass(frozen=True)
class LayerReport:
    layer: int
    slots: int
    accuracy: Accuracy
    faults: tuple[str, ...]


def verify_layers(experts: Experts, weights: Weights) -> Iterator[LayerReport]:
    manifest = experts._session.backend.manifest
    for layer, group in groupby(manifest.places(), key=lambda place: place.layer):
        places = list(group)
        residents = [place for place in places if place.gpu is not None]
        faults = [fault for place in residents if (fault := _slot_fault(experts, weights, place))]
        measured, output_faults = check_outputs(
            experts, weights, layer, sample_experts(manifest.model, places)
        )
        yield LayerReport(layer.index, len(residents), measured, (*faults, *output_faults))


def check_outputs(
    experts: Experts, weights: Weights, layer: MoeLayer, among: NDArray[Any]
) -> tuple[Accuracy, list[str]]:
    """Runs random tokens that are routed `among` some experts, together and then one at a time."""
    x, ids, routing = random_tokens(weights.model, _TOKENS, among, np.random.default_rng(layer.index))
    y = experts.forward(layer.index, x, ids, routing)
    measured = accuracy(y, reference(weights, layer, x, ids, routing))
    alone = experts.forward(layer.index, x[:1], ids[:1], routing[:1])
    differs = [] if np.array_equal(alone, y[:1]) else ["a token alone gives other bits than among others"]
    return measured, measured.faults + differs


def random_tokens(
    model: Model, tokens: int, among: NDArray[Any], rng: np.random.Generator
) -> tuple[NDArray[np.float32], NDArray[np.int32], NDArray[np.float32]]:
    """x, ids and weights, as a router might give them."""
    ids = rng.permuted(np.tile(among, (tokens, 1)), axis=1)[:, : model.top_k].astype(np.int32)
    routing = rng.dirichlet(np.full(model.top_k, 4), tokens).astype(np.float32)
    return rng.standard_normal((tokens, model.hidden), np.float32), ids, routing


def sample_experts(model: Model, places: list[Place]) -> NDArray[Any]:
    """A token's worth of experts from each owner, the host included. Dequantising all would take hours."""
    rng = np.random.default_rng(places[0].layer.index)
    owned: dict[int | None, list[int]] = {}
    for place in places:
        owned.setdefault(place.gpu, []).append(place.expert)
    return np.concatenate([rng.permutation(ids)[: model.top_k + 1] for ids in owned.values()])


def _slot_fault(experts: Experts, weights: Weights, place: Place) -> str | None:
    with experts._session.open() as backend:
        held = backend.slot(place).read()
    raw = weights.matrices(place.layer.index, place.expert)
    wrong = np.flatnonzero(held != to_slot(slot_matrices(weights.model, place.layer), raw))
    if not len(wrong):
        return None
    return (
        f"the slot of expert {place.expert} on gpu{place.gpu} differs from the weights in {len(wrong):,} of "
        f"{len(held):,} bytes, first at byte {wrong[0]:,}"
    )
