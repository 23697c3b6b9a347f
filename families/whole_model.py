"""A model as the planner takes it: its geometry with its graph, or with the reason why it has none."""

from dataclasses import replace

from strata_compile.families.errors import NoFamilyError
from strata_compile.families.reading import read_graph
from strata_compile.formats.graph.checks import check_graph
from strata_compile.formats.model import Model
from strata_compile.formats.models.source import read_model


def read_whole_model(source: str) -> Model:
    """`source` is what a user types as MODEL."""
    return with_graph(read_model(source))


def with_graph(model: Model) -> Model:
    """From the headers at the model's source. A missing key, or a wrong tensor, is refused by name."""
    try:
        graph = read_graph(model.source, vocabulary=True)
    except NoFamilyError as error:
        return replace(model, graph=None, no_graph_reason=error.reason)
    check_graph(graph, model.source, model)
    return replace(model, graph=graph, no_graph_reason=None)
