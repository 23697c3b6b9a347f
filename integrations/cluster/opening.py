"""From each host's artifact to one compiled model. Rank 0 has it, and the others follow."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import torch

from strata_compile.engine.opening import check_sources, dense_source, require_fit, warn_of_long_context
from strata_compile.families import dense_weights, read_graph
from strata_compile.formats.artifact import Artifact
from strata_compile.formats.errors import StrataError
from strata_compile.formats.graph.caches import with_kv_type
from strata_compile.formats.graph.operators import ModelGraph, WeightSource
from strata_compile.formats.plans.cluster import graph_part
from strata_compile.integrations.cluster.follower import Follower
from strata_compile.integrations.cluster.leader import ClusterExecutor
from strata_compile.integrations.cluster.orders import Orders
from strata_compile.integrations.cluster.ranks import Ranks, Terms
from strata_compile.runtime.experts import LoadedExperts
from strata_compile.runtime.loading import choose_backend
from strata_compile.runtime.model.language_model import LanguageModel
from strata_compile.runtime.model.starting import model_on, start_executor
from strata_compile.runtime.model.steps import HostExecutor
from strata_compile.runtime.recompile import runnable
from strata_compile.runtime.weights.planned_weights import draft_source, find_weights


@dataclass(frozen=True)
class RankOpener:
    """Its artifact, and what each host says for itself, as `engine.opening.open_model` takes it."""

    ranks: Ranks
    artifact: Artifact
    backend: str | None = None
    model: str | None = None
    dense: str | None = None
    draft_model: str | None = None

    def sources(self) -> tuple[str, str | None]:
        """Of the dense weights, and of the MTP layer."""
        planned = self.artifact.manifest.model
        source = dense_source(planned, self.model, self.dense)
        return source, draft_source(planned, self.model or planned.source, self.draft_model, self.ranks.part)


@contextmanager
def leading(
    host: RankOpener,
    *,
    sequences: int = 1,
    context: int | None = None,
    kv_type: str | None = None,
    on_loss: Callable[[StrataError], None] | None = None,
) -> Iterator[LanguageModel]:
    """On rank 0. It raises `NoFamilyError` before the others have been told anything."""
    plan = host.artifact.manifest
    terms = Terms(context, kv_type or plan.settings.kv_type)
    graph = with_kv_type(read_graph(*host.sources()), terms.kv_type)
    warn_of_long_context(plan, context)
    host.ranks.agree(terms)
    with (
        _started(host, graph, context) as (experts, own, dense),
        closing(Orders(host.ranks, on_loss)) as orders,
    ):
        with model_on(experts, ClusterExecutor(own, graph, orders), graph, dense, sequences, context) as lm:
            yield lm
        orders.dismiss()


def follow(host: RankOpener, terms: Terms) -> None:
    """On a later rank, with what `Ranks.agree` gave. It returns when rank 0 has finished."""
    graph = with_kv_type(read_graph(*host.sources()), terms.kv_type)
    with _started(host, graph, terms.context) as (experts, executor, _):
        Follower(host.ranks, experts, executor, graph.vocabulary).follow()


@contextmanager
def _started(
    host: RankOpener, whole: ModelGraph, context: int | None
) -> Iterator[tuple[LoadedExperts, HostExecutor, WeightSource]]:
    """This host's part, once all hosts have theirs."""
    plan, part, backend = host.artifact.manifest, host.ranks.part, choose_backend(host.backend)
    graph, sources = graph_part(whole, part.layers), host.sources()
    with ExitStack() as stack:
        with closing(find_weights(plan.model, host.model, part, host.draft_model)) as weights:
            require_fit(sources[0], graph, weights.model)
            check_sources(host.artifact, weights, host.dense)
            artifact, dense = runnable(host.artifact, backend, graph), dense_weights(*sources)
            experts, executor = start_executor(backend, artifact, graph, weights, dense, context=context)
            stack.enter_context(experts)
            weights.watch.check_names()
        card = experts.device(0)
        host.ranks.start(torch.device("cpu") if card is None else torch.device("cuda", card))
        yield experts, executor, dense
