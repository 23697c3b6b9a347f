"""What each usual quantisation of a planned model would give on the same cards."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from strata_compile.formats.graph.weights import all_weights, weight_bytes
from strata_compile.formats.manifest import Manifest, Speed
from strata_compile.formats.model import Model
from strata_compile.formats.models.generated.mixes import MIXES, NATIVE_MIXES, mixed_graph, mixed_layers
from strata_compile.planner.advice.smaller_quant import siblings
from strata_compile.planner.memory.host_memory import Holdings
from strata_compile.planner.placement import Placement, peer_assignments, placement_of
from strata_compile.planner.problem import Problem, problem_of
from strata_compile.planner.search.cpu_share import assigned, with_best_share
from strata_compile.planner.search.draft import FirstPlacer
from strata_compile.planner.search.stages import best_splits
from strata_compile.planner.timing.relaxation import Relaxation
from strata_compile.planner.timing.speed import outcome_of


@dataclass(frozen=True)
class Quantisation:
    name: str  # as in the names of files
    weights_bytes: int  # with an n-gram table, so about the file's size
    miss_rate: float
    ram_bytes: int
    fits_the_host: bool
    speed: Speed


def quantisations(manifest: Manifest) -> list[Quantisation]:
    """The largest first, without those that leave the cards no room. Empty if the plan has no graph.

    The others are only drafted, and on the plan's cards, so a plan of their own may be somewhat faster.
    """
    if manifest.model.graph is None or manifest.part:
        return []
    problem, settings = problem_of(manifest), manifest.settings
    problem = replace(problem, set_aside=frozenset(problem.gpus) - {card.gpu for card in manifest.cards})
    if settings.balances or not manifest.prediction.miss_rate:  # the share was not the user's
        problem = replace(problem, options=replace(problem.options, cpu_share=None))
    found = (
        _best(manifest, name, replace(problem, model=model)) for name, model in _variants(manifest.model)
    )
    return sorted(filter(None, found), key=lambda each: -each.weights_bytes)


def _variants(model: Model) -> Iterator[tuple[str, Model]]:
    assert model.graph
    if published := siblings(model.trunk):
        drafting = model.layers[len(model.trunk.layers) :]
        for each in published:
            yield each.name.split()[-1], replace(model, layers=each.layers + drafting)
        return
    # Experts that were trained in a small type gain nothing from a larger one.
    is_native = model.layers[0].up in NATIVE_MIXES
    if is_native:
        yield model.layers[0].up, model
    for name, mix in MIXES.items():
        layers = mixed_layers(model, mix)
        if not is_native or layers[-1].blob_bytes < model.layers[-1].blob_bytes:
            yield name, replace(model, layers=layers, graph=mixed_graph(model.graph, mix, model.experts))


def _best(manifest: Manifest, name: str, problem: Problem) -> Quantisation | None:
    model, prediction = problem.model, manifest.prediction
    assert model.graph
    weights = all_weights(model.graph.operators)
    weights_bytes = sum(map(weight_bytes, weights)) + model.experts * sum(n.blob_bytes for n in model.layers)
    if model == manifest.model and prediction.speed:
        held = Holdings.of(problem_of(manifest), placement_of(manifest))
        return Quantisation(
            name, weights_bytes, prediction.miss_rate, held.needed_bytes, not held.overflows, prediction.speed
        )
    found = []
    for placement in _drafts(manifest, problem):
        shared = assigned(problem, placement.assignments)
        found.append((Holdings.of(shared, placement).cost(outcome_of(shared, placement).turn_us), placement))
    if not found:
        return None
    placement = min(found, key=lambda each: each[0])[1]
    problem = with_best_share(problem, placement)
    outcome, held = outcome_of(problem, placement), Holdings.of(problem, placement)
    assert outcome.speed
    return Quantisation(
        name, weights_bytes, outcome.miss_rate, held.needed_bytes, not held.overflows, outcome.speed
    )


def _drafts(manifest: Manifest, problem: Problem) -> Iterator[Placement]:
    """On the plan's assignments, on its first card alone, and in the best splits."""
    drafter, assignments = FirstPlacer(problem), placement_of(manifest).assignments
    splits = (split.assignments for split in best_splits(problem, Relaxation(problem)))
    for tried in dict.fromkeys((assignments, peer_assignments(problem.model, assignments[0].gpu), *splits)):
        aim = drafter.aim(tried)
        fetched = np.array([sum(len(held.on_host) for held in card.layers) for card in manifest.cards])
        if tried is assignments and fetched.any():
            aim = replace(aim, misses=fetched / fetched.sum())
        if placement := drafter.draft(tried, aim):
            yield placement
