"""A graph's draft layer: its last, which guesses the tokens after the next. A `Draft` operator marks it.

It runs in two ways. After every step it runs as far as its cache, so as to know the sequence. To draft, it
runs whole on one row, with a head of its own, and its result is the next draft's input. A layer that
borrows the model's caches has none to keep, and runs only to draft.
"""

from dataclasses import replace

from strata_compile.formats.graph.operators import Attend, Draft, ModelGraph, borrows, outputs_of, rotation_of


def draft_of(graph: ModelGraph) -> Draft | None:
    return next((each for each in graph.operators if isinstance(each, Draft)), None)


def drafts_in_place(graph: ModelGraph) -> bool:
    return any(map(borrows, graph.operators))


def tied_layers(graph: ModelGraph | None) -> range:
    """Those at which no stage can start, since a draft layer must be on the card whose caches it borrows."""
    operators = graph.operators if graph else ()
    lenders = {each.lender for each in operators if isinstance(each, Attend)}
    layers = [each.layer for each in operators if each.out in lenders]
    return range(min(layers) + 1, operators[-1].layer) if layers else range(0)


def without_draft(graph: ModelGraph) -> ModelGraph:
    """The draft layer's values and rotations are numbered after all others."""
    if not (draft := draft_of(graph)):
        return graph
    count = min(value for each in graph.operators if each.layer == draft.layer for value in outputs_of(each))
    kept = [replace(each, layer=min(each.layer, draft.layer)) for each in graph.operators if each.out < count]
    rotations = len({rotation_of(each) for each in kept} - {None})
    return ModelGraph(graph.widths[:count], graph.rotations[:rotations], tuple(kept))
