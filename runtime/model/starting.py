"""From an artifact, a graph and their weights to a running model."""

from contextlib import ExitStack
from dataclasses import replace

from strata_compile.formats import reserves
from strata_compile.formats.artifact import Artifact
from strata_compile.formats.batch import MOST_SEQUENCES
from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.memory import ngrams_of, pools, stage_reserves
from strata_compile.formats.graph.operators import Graph, WeightSource
from strata_compile.formats.manifest import Card, Manifest
from strata_compile.formats.models.weights import Weights
from strata_compile.formats.scratch import scratch_for, workspace_row_bytes
from strata_compile.runtime.backend import Backend
from strata_compile.runtime.experts import session_of
from strata_compile.runtime.loading import start
from strata_compile.runtime.model.language_model import LanguageModel
from strata_compile.runtime.model.ngrams import NgramReader
from strata_compile.runtime.model.steps import Executor


def start_model(
    backend: str,
    artifact: Artifact,
    graph: Graph,
    weights: Weights,
    dense: WeightSource,
    *,
    strict: bool = False,
    sequences: int = 1,
    by_layer: bool = False,
) -> LanguageModel:
    """On a card, each of the artifact's targets must have the graph's program.

    `by_layer` is for the CPU and a model that may exceed memory: a step takes up to the plan's chunk,
    however long that lasts, and holds one layer's experts at a time.
    """
    if not 0 < sequences <= MOST_SEQUENCES:
        raise InputError(f"A model holds from 1 to {MOST_SEQUENCES} sequences, not {sequences}.")
    plan = artifact.manifest
    pool_bytes = pools(graph, workspace_row_bytes(plan.model)).body.size_bytes(plan.settings.chunk_tokens)
    cards = tuple(_leaving_room(plan, card, graph, sequences, pool_bytes) for card in plan.cards)
    artifact = replace(artifact, manifest=replace(plan, cards=cards))
    with ExitStack() as stack:
        experts = stack.enter_context(start(backend, artifact, weights, strict=strict, pool_bytes=pool_bytes))
        with session_of(experts).open() as running:
            executor = _executor(running, artifact, graph, dense, sequences, by_layer)
        ngrams = ngrams_of(graph)
        reader = NgramReader(ngrams, dense.table(ngrams.table)) if ngrams else None
        model = LanguageModel(experts, graph, executor, plan.settings.context, sequences, reader)
        stack.pop_all()
    return model


def _executor(
    running: Backend, artifact: Artifact, graph: Graph, dense: WeightSource, sequences: int, by_layer: bool
) -> Executor:
    """Each is imported only when wanted, as its back end is."""
    if running.name == "cpu":
        from strata_compile.runtime.cpu.backend import CpuBackend
        from strata_compile.runtime.cpu.executor import CpuExecutor

        assert isinstance(running, CpuBackend)
        return CpuExecutor(running, graph, dense, sequences, by_layer=by_layer)
    from strata_compile.runtime.cuda.backend import CudaBackend
    from strata_compile.runtime.cuda.executor import CudaExecutor

    assert isinstance(running, CudaBackend)
    programs = {target.launches.arch: target.program for target in artifact.targets if target.program}
    return CudaExecutor(running, graph, programs, dense, sequences)


def _leaving_room(plan: Manifest, card: Card, graph: Graph, sequences: int, pool_bytes: int) -> Card:
    """With reserves for just what comes after the experts. The plan may be for other dense weights or fewer
    sequences, and the pool is taken with the experts' scratch."""
    settings, layers = plan.settings, range(card.first_layer, card.end_layer)
    sizes = stage_reserves(plan.model, graph, layers, settings.chunk_tokens, settings.context, sequences)
    if layers:
        sizes[reserves.ACTIVATIONS] -= max(
            pool_bytes - scratch_for(plan.model, settings.chunk_tokens).pool_bytes, 0
        )
    return replace(card, reserves=card.reserves | sizes)
