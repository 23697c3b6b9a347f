"""A graph's draft layer: its last, which guesses the tokens after the next. A `Draft` operator marks it.

It runs in two ways. After every step it runs as far as its cache, so as to know the sequence. To draft, it
runs whole on one row, with a head of its own, and its result is the next draft's input.
"""

from dataclasses import replace

from strata_compile.formats.graph.operators import Draft, Graph, outputs_of


def draft_of(graph: Graph) -> Draft | None:
    return next((each for each in graph.operators if isinstance(each, Draft)), None)


def without_draft(graph: Graph) -> Graph:
    """The draft layer's values are numbered after all others."""
    if not (draft := draft_of(graph)):
        return graph
    count = min(value for each in graph.operators if each.layer == draft.layer for value in outputs_of(each))
    kept = (replace(each, layer=min(each.layer, draft.layer)) for each in graph.operators if each.out < count)
    return Graph(graph.widths[:count], graph.rotations, tuple(kept))
