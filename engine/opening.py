"""From an artifact's folder to a running model, on weights that have been found and checked."""

import os
import warnings
from contextlib import ExitStack, closing
from pathlib import Path

from strata_compile.families import dense_weights, read_graph
from strata_compile.formats.artifact import Artifact, read_artifact
from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.caches import with_kv_type
from strata_compile.formats.graph.checks import graph_misfit
from strata_compile.formats.graph.operators import ModelGraph
from strata_compile.formats.manifest import Manifest
from strata_compile.formats.model import Model
from strata_compile.formats.models.weights import Weights
from strata_compile.runtime.loading import choose_backend
from strata_compile.runtime.model.language_model import LanguageModel
from strata_compile.runtime.model.starting import start_model
from strata_compile.runtime.recompile import runnable
from strata_compile.runtime.weights.intact_weights import Checked, check_dense, check_weights
from strata_compile.runtime.weights.planned_weights import find_weights, require_in_place
from strata_compile.runtime.weights.routers import require_same_routers

Source = str | os.PathLike[str]


def open_model(
    artifact: Artifact | Source,
    *,
    backend: str | None = None,
    model: Source | None = None,
    dense: Source | None = None,
    strict: bool = False,
    sequences: int = 1,
    context: int | None = None,
    kv_type: str | None = None,
    draft_model: Source | None = None,
) -> LanguageModel:
    """`backend`, `model` and `strict` are as for `runtime.load`. `dense` names a checkpoint for all but the
    routed experts. `context` is both guaranteed and the limit; it and `kv_type` are by default the plan's.
    `draft_model` says where the MTP layer is, if it has moved.
    It raises `NoFamilyError` before any weight is read."""
    built = artifact if isinstance(artifact, Artifact) else read_artifact(Path(artifact))
    plan, backend = built.manifest, choose_backend(backend)
    require_all_layers(built)
    source = dense_source(plan.model, model, dense)
    warn_of_long_context(plan, context)
    with closing(find_weights(plan.model, model, plan.part, draft_model)) as weights:
        graph = with_kv_type(fitting_graph(source, weights.model), kv_type or plan.settings.kv_type)
        check_sources(built, weights, dense)
        return start_checked(
            backend, built, graph, weights, source, strict=strict, sequences=sequences, context=context
        )


def warn_of_long_context(plan: Manifest, context: int | None) -> None:
    if context and (trained := plan.model.trained_context) and context > max(trained, plan.settings.context):
        warnings.warn(
            f"The context of {context:,} tokens is longer than the {trained:,} that the model states. "
            "Beyond that, its answers may be poor.",
            stacklevel=4,
        )


def start_checked(
    backend: str,
    artifact: Artifact,
    graph: ModelGraph,
    weights: Weights,
    source: str,
    *,
    strict: bool = False,
    sequences: int = 1,
    context: int | None = None,
    by_layer: bool = False,
) -> LanguageModel:
    """After `check_sources`. `source` has the dense weights."""
    artifact, dense = runnable(artifact, backend, graph), dense_weights(source, weights.model.draft)
    with ExitStack() as stack:
        lm = stack.enter_context(
            start_model(
                backend,
                artifact,
                graph,
                weights,
                dense,
                strict=strict,
                sequences=sequences,
                context=context,
                by_layer=by_layer,
            )
        )
        weights.watch.check_names()  # the dense weights were opened by name, after their files were checked
        stack.pop_all()
    return lm


def dense_source(planned: Model, model: Source | None, dense: Source | None) -> str:
    """Where the dense weights, the tokenizer and the chat template are."""
    if (named := model if dense is None else dense) is not None:
        return os.fspath(named)
    require_in_place(planned)
    return planned.source


def check_sources(
    artifact: Artifact | None, weights: Weights, dense: Source | None, *, afresh: bool = False
) -> list[Checked]:
    """Refuses damaged weights and another model's dense part, and sets `weights.watch` over all their files.

    Without an artifact, the only damage that shows is a hole. `afresh` reads even files that seem unchanged.
    """
    own = check_weights(artifact, weights, dense=dense is None, afresh=afresh)
    if dense is None:
        return [own]
    part = artifact.manifest.part if artifact else None
    layers = part.layers if part else range(weights.model.trunk.layer_count)
    try:
        require_same_routers(weights.model.source, os.fspath(dense), layers)
    except InputError:
        check_dense(artifact, dense, afresh=afresh, keep=False)  # a hole is no sign of another model
        raise
    other = check_dense(artifact, dense, afresh=afresh)
    weights.watch += other.watch
    return [own, other]


def require_all_layers(artifact: Artifact) -> None:
    if (part := artifact.manifest.part) is not None and len(part.hosts) > 1:
        raise InputError(
            f"{artifact.folder} has only layers {part.layers[0]} to {part.layers[-1]}, as host {part.host} "
            "of a cluster.\nRun `generate` or `serve` under torchrun, or build for one machine."
        )


def fitting_graph(source: str, geometry: Model) -> ModelGraph:
    """Of a source that may be another checkpoint than the experts'."""
    require_fit(source, graph := read_graph(source, geometry.draft), geometry)
    return graph


def require_fit(source: str, graph: ModelGraph, geometry: Model) -> None:
    if misfit := graph_misfit(graph, geometry):
        raise InputError(
            f"{source} does not fit the experts of {geometry.name}, since {misfit}.\n"
            "Name a checkpoint of the same model with --dense, or with dense= in Python."
        )
