"""From an artifact, a graph and their weights to a running model."""

from contextlib import ExitStack
from dataclasses import replace

from strata_compile.formats.artifact import Artifact
from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.memory import pools, stage_reserves
from strata_compile.formats.graph.operators import ModelGraph, WeightSource
from strata_compile.formats.graph.weights import ngrams_of
from strata_compile.formats.kernels.batch import MOST_SEQUENCES
from strata_compile.formats.kernels.scratch import scratch_for, workspace_row_bytes
from strata_compile.formats.manifest import Card, Manifest
from strata_compile.formats.models.weights import Weights
from strata_compile.formats.plans import reserves
from strata_compile.runtime.experts import LoadedExperts
from strata_compile.runtime.loading import start
from strata_compile.runtime.model.heap import Heap
from strata_compile.runtime.model.language_model import LanguageModel
from strata_compile.runtime.model.limit import longest_context, settle_limit
from strata_compile.runtime.model.ngrams import NgramReader
from strata_compile.runtime.model.steps import Executor, HostExecutor
from strata_compile.runtime.model.store import Bounds
from strata_compile.runtime.tensors.checks import is_integer


def start_model(
    backend: str,
    artifact: Artifact,
    graph: ModelGraph,
    weights: Weights,
    dense: WeightSource,
    *,
    strict: bool = False,
    sequences: int = 1,
    context: int | None = None,
    by_layer: bool = False,
) -> LanguageModel:
    """On a card, each of the artifact's targets must have the graph's program. `context` is guaranteed.

    `by_layer` is for the CPU and a model that may exceed memory: a step takes up to the plan's chunk,
    however long that lasts, and holds one layer's experts at a time.
    """
    if not 0 < sequences <= MOST_SEQUENCES:
        raise InputError(f"A model holds from 1 to {MOST_SEQUENCES} sequences, not {sequences}.")
    with ExitStack() as stack:
        experts, executor = start_executor(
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
        stack.enter_context(experts)
        model = model_on(experts, executor, graph, dense, sequences, context)
        stack.pop_all()
    return model


def start_executor(
    backend: str,
    artifact: Artifact,
    graph: ModelGraph,
    weights: Weights,
    dense: WeightSource,
    *,
    strict: bool = False,
    sequences: int = MOST_SEQUENCES,
    context: int | None = None,
    by_layer: bool = False,
) -> tuple[LoadedExperts, HostExecutor]:
    """The first half of `start_model`, and all that a later host of a cluster needs. The experts own it."""
    if context is not None and not (is_integer(context) and context > 0):
        raise InputError(f"The context must be a number of tokens above 0, not {context!r}.")
    plan = _for_context(artifact.manifest, context)
    cards = tuple(_with_reserves(plan, card, graph) for card in plan.cards)
    bounds = Bounds(
        plan.settings.context,
        longest_context(plan, context),
        {card.gpu: plan.machine.gpus[card.gpu].memory_bytes - sum(card.reserves.values()) for card in cards},
        sequences,
    )
    pool_bytes = pools(graph, workspace_row_bytes(plan.model)).body.size_bytes(plan.settings.chunk_tokens)
    cards = tuple(_leaving_room(plan, card, pool_bytes) for card in cards)
    artifact = replace(artifact, manifest=replace(plan, cards=cards))
    with ExitStack() as stack:
        experts = stack.enter_context(start(backend, artifact, weights, strict=strict, pool_bytes=pool_bytes))
        with experts.session.open() as running:
            executor = running.executor(artifact, graph, dense, bounds, by_layer=by_layer)
        stack.pop_all()
    return experts, executor


def model_on(
    experts: LoadedExperts,
    executor: Executor,
    graph: ModelGraph,
    dense: WeightSource,
    sequences: int,
    context: int | None,
) -> LanguageModel:
    """The second half. `graph` is all that the executor runs."""
    with experts.session.open() as running:
        heaps = [Heap(store) for store in executor.stores]
        limit = settle_limit(running.manifest, graph, heaps, context)
    ngrams = ngrams_of(graph)
    reader = NgramReader(ngrams, dense.table(ngrams.table)) if ngrams else None
    return LanguageModel(experts, graph, executor, heaps, limit, sequences, reader)


def _for_context(plan: Manifest, context: int | None) -> Manifest:
    """The reserve is the plan's, unless less will do."""
    if context is None:
        return plan
    reserved = min(plan.settings.context, context)
    return replace(plan, settings=replace(plan.settings, context=reserved, grows=context > reserved))


def _with_reserves(plan: Manifest, card: Card, graph: ModelGraph) -> Card:
    """The plan may be for other dense weights, or another KV type."""
    settings, layers = plan.settings, range(card.first_layer, card.end_layer)
    sizes = stage_reserves(plan.model, graph, layers, settings.chunk_tokens, settings.context)
    return replace(card, reserves=card.reserves | sizes)


def _leaving_room(plan: Manifest, card: Card, pool_bytes: int) -> Card:
    """With reserves for just what comes after the experts. The pool is taken with their scratch."""
    if card.first_layer == card.end_layer:
        return card
    taken_bytes = max(pool_bytes - scratch_for(plan.model, plan.settings.chunk_tokens).pool_bytes, 0)
    left = {reserves.ACTIVATIONS: card.reserves[reserves.ACTIVATIONS] - taken_bytes}
    return replace(card, reserves=card.reserves | left)
