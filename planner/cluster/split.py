"""Splits a model's layers among a cluster's hosts.

Planning every range on every host would take too long. So the split that looks best is planned, its plans
correct the guesses, and this repeats until the split that looks best is one whose times are all known.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.caches import with_kv_type
from strata_compile.formats.graph.draft import tied_layers
from strata_compile.formats.graph.weights import relayed_row_bytes
from strata_compile.formats.manifest import Limit, Manifest, Rate, Speed
from strata_compile.formats.manifest_file import dump_manifest
from strata_compile.formats.model import Model
from strata_compile.formats.plans.cluster import Cluster, Network, Part, passed_on
from strata_compile.formats.profiles.profile import Profile
from strata_compile.formats.units import MIB
from strata_compile.planner.arrays import Floats
from strata_compile.planner.cluster.host import HostPlans
from strata_compile.planner.options import PlanOptions, Reserve
from strata_compile.planner.problem import Problem, check_inputs
from strata_compile.planner.routing.workload import workload_of
from strata_compile.planner.search.choice import MOST_CHUNK_CUTS
from strata_compile.planner.timing.prompt_time import flowing_chunks
from strata_compile.planner.timing.speed import per_s, rate_of

_VALUE_BYTES = 4
_USUAL_VOCABULARY = 2**17  # where the model's files do not tell
_NCCL_BUFFERS = Reserve("network", 512 * MIB)  # nominal: its kernels, its rings and torch's share
_ROUNDS = 12  # splits that fit, planned in the search
_ROUNDS_FOR_A_REASON = 2

_Split = dict[str, range]  # by host, in running order

_US = 1e6


@dataclass(frozen=True)
class ClusterPlan:
    manifests: dict[str, Manifest]  # by host, in running order; each has its `part`
    network_us: float  # per token
    left_out: dict[str, str]  # the reason, by host
    speed: Speed | None  # None where the model has no graph

    @property
    def token_us(self) -> float:
        return round(self.network_us + sum(m.prediction.times.token_us for m in self.manifests.values()), 3)


def plan_cluster(
    model: Model, cluster: Cluster, profiles: Sequence[Profile], options: PlanOptions
) -> ClusterPlan:
    """The hosts run in the order listed, and `options` hold for each."""
    _check_options(model, options)
    if model.graph:
        model = replace(model, graph=with_kv_type(model.graph, options.chosen_kv_type))
    for name, machine in cluster.hosts.items():
        try:
            check_inputs(model, machine, options)
        except InputError as error:
            raise InputError(f"Host {name}: {error}") from error
    search, split = _with_largest_chunks(model, cluster, profiles, options)
    for name in cluster.hosts:
        if name not in split:
            search.explore(_ROUNDS_FOR_A_REASON, name)
    split = search.best(guessing=False) or split
    manifests = {name: search.hosts[name].plans[layers] for name, layers in split.items()}
    build = hashlib.sha256(repr(split).encode() + b"".join(map(dump_manifest, manifests.values())))
    for rank, (name, layers) in enumerate(split.items()):
        place = rank, layers.start, layers.stop
        part = Part(build.hexdigest()[:16], tuple(split), *place, cluster.network.transport, model.draft)
        manifests[name] = replace(manifests[name], part=part)
    left_out = {name: search.why_left_out(name, split) for name in cluster.hosts if name not in split}
    network_us, graph = round(search.network_us(split), 3), model.graph
    received = [relayed_row_bytes(graph, passed_on(graph, each.start)) for each in split.values() if graph]
    row_us = max(received, default=0) * 1e6 / cluster.network.bandwidth_bytes_per_s
    return ClusterPlan(
        manifests, network_us, left_out, cluster_speed([*manifests.values()], network_us, row_us)
    )


def _check_options(model: Model, options: PlanOptions) -> None:
    flags = {
        "--layer-split": options.layer_split is not None,
        "--peer-device": options.peer_device is not None,
        "--reserve with @N": any(reserve.gpu is not None for reserve in options.reserves),
    }
    for flag, given in flags.items():
        if given:
            raise InputError(f"{flag} is about one machine's cards, and a cluster has several. Drop it.")
    if model.graph is None and options.chosen_kv_type != "f16":
        raise InputError(
            f"--kv-type is {options.kv_type}, but this model runs in transformers, with only f16. Drop it."
        )


def _with_largest_chunks(
    model: Model, cluster: Cluster, profiles: Sequence[Profile], options: PlanOptions
) -> tuple["_HostSearch", _Split]:
    """As on one machine, a chunk is cut only where nothing fits otherwise."""
    workload = workload_of(model, profiles)
    buffers = (_NCCL_BUFFERS,) if cluster.network.transport == "nccl" else ()

    @cache
    def settled(most_cuts: int) -> tuple[_HostSearch, _Split | None]:
        hosts = {
            name: HostPlans(Problem.of(model, machine, options, workload), profiles, most_cuts, buffers)
            for name, machine in cluster.hosts.items()
        }
        search = _HostSearch(model, cluster.network, hosts)
        return search, search.settle()

    for most_cuts in range(MOST_CHUNK_CUTS + 1):
        search, split = settled(most_cuts)
        if split is not None:
            return search, split
        if settled(MOST_CHUNK_CUTS)[1] is None:  # so the steps between need not be tried
            break
    raise settled(MOST_CHUNK_CUTS)[0].why_nothing_fits()


class _HostSearch:
    def __init__(self, model: Model, network: Network, hosts: dict[str, HostPlans]) -> None:
        self.hosts = hosts
        self._model, self._network_us = model, _network_us(model, network)
        self._network_us[list(tied_layers(model.graph))] = np.inf

    def settle(self) -> _Split | None:
        """The best split. Idle cards sway the guesses, so the search starts again without them."""
        while True:
            self.explore(_ROUNDS)
            split = self.best(guessing=False)
            had_idle = [self.hosts[name].set_aside_idle(layers) for name, layers in (split or {}).items()]
            if not any(had_idle):
                return split
            for host in self.hosts.values():
                host.restart()

    def explore(self, rounds: int, required: str | None = None) -> None:
        while rounds and (split := self.best(required, guessing=True)):
            if not (new := [name for name, layers in split.items() if layers not in self.hosts[name].plans]):
                return
            for name in sorted(new, key=lambda name: -len(split[name])):
                self.hosts[name].try_layers(split[name])
                if split[name] in self.hosts[name].refusals:
                    break
            else:
                rounds -= 1

    def best(self, required: str | None = None, *, guessing: bool) -> _Split | None:
        """By dynamic programming over the hosts. Ties go to fewer and earlier hosts."""
        reach_us = np.append(0, np.full(self._model.layer_count, np.inf))  # for the layers before each
        firsts = {}
        for name, host in self.hosts.items():
            ways_us = (reach_us[:, None] + host.times_us(guessing=guessing) + self._network_us).round(6)
            joins = (ways_us.min(axis=0) < reach_us) | (name == required)
            firsts[name] = np.where(joins, ways_us.argmin(axis=0), np.arange(len(reach_us)))
            reach_us = np.where(joins, ways_us.min(axis=0), reach_us)
        if reach_us[-1] == np.inf:
            return None
        split: _Split = {}
        end = self._model.layer_count
        for name in reversed(self.hosts):
            if (first := int(firsts[name][end])) < end:
                split, end = {name: range(first, end)} | split, first
        return split

    def network_us(self, split: _Split) -> float:
        return sum(float(self._network_us[layers.start, layers.stop]) for layers in split.values())

    def why_left_out(self, name: str, chosen: _Split) -> str:
        if (split := self.best(name, guessing=False)) is None:
            return f"no split with it fits{self._refusal(name)}".rstrip(".")
        if (loss_us := self._token_us(split) - self._token_us(chosen)) < 0.05:
            return "the best plan found with it is no faster"
        return f"the best plan found with it is {loss_us:,.1f} µs a token slower"

    def why_nothing_fits(self) -> InputError:
        hosts = "".join(f"\n{name}{self._refusal(name)}" for name in self.hosts if self.hosts[name].refusals)
        return InputError(f"No split of {self._model.name} fits the cluster's hosts.{hosts}")

    def _refusal(self, name: str) -> str:
        """Of the fewest layers that the host could not take."""
        if not (refusals := self.hosts[name].refusals):
            return ""
        layers = min(refusals, key=len)
        return f": with layers {layers[0]}-{layers[-1]}, {refusals[layers].splitlines()[0]}"

    def _token_us(self, split: _Split) -> float:
        plans = (self.hosts[name].plans[layers] for name, layers in split.items())
        return self.network_us(split) + sum(manifest.prediction.times.token_us for manifest in plans)


def _network_us(model: Model, network: Network) -> Floats:
    """[first layer, end layer]. A later host receives a token's values, and the last returns the token that
    it drew. In transformers it returns the logits."""
    firsts = range(1, model.layer_count + 1)
    if graph := model.graph:
        received = [relayed_row_bytes(graph, passed_on(graph, first)) for first in firsts]
        returned = 1
    else:
        received = [model.hidden * _VALUE_BYTES for _ in firsts]
        returned = (model.dense and model.dense.embedding.parameters // model.hidden) or _USUAL_VOCABULARY
    byte_us = 1e6 / network.bandwidth_bytes_per_s
    table = np.zeros((model.layer_count + 1,) * 2)
    table[1:] += network.latency_us + np.array(received)[:, None] * byte_us
    table[1:, -1] += network.latency_us + returned * _VALUE_BYTES * byte_us
    return table


def cluster_speed(manifests: Sequence[Manifest], token_us: float, row_us: float) -> Speed | None:
    """The network takes `token_us` for a decoded token, and `row_us` for one of a prompt on its busiest hop.

    A token goes through the hosts in turn, and a prompt's chunks flow through them. Drafts are not counted.
    """
    speeds = [speed for each in manifests if (speed := each.prediction.speed)]
    if len(speeds) < len(manifests):
        return None
    if len(speeds) == 1:
        return speeds[0]
    decode = _joined([(each.decode, _US / each.undrafted_tokens_per_s) for each in speeds], token_us)
    stages_us = [row_us, *(_US / each.prompt.tokens_per_s for each in speeds)]
    chunks = max(flowing_chunks(manifests[0].model, len(speeds), speeds[0].prompt_tokens), 1)
    network_us, *hosts_us = (
        us if n == stages_us.index(max(stages_us)) else us / chunks for n, us in enumerate(stages_us)
    )
    shorter_us = sum(_US / each.decode.tokens_per_s - _US / each.short_decode_tokens_per_s for each in speeds)
    return replace(
        speeds[0],
        decode=decode,
        prompt=_joined([(each.prompt, us) for each, us in zip(speeds, hosts_us, strict=True)], network_us),
        short_decode_tokens_per_s=per_s(_US / decode.tokens_per_s - shorter_us),
        undrafted_tokens_per_s=decode.tokens_per_s,
        drafts=0,
        nominal=any(each.nominal for each in speeds),
    )


def _joined(hosts: Sequence[tuple[Rate, float]], network_us: float) -> Rate:
    """Each host has its time for a token. The range is that of the least certain."""
    parts = Counter[Limit]()
    parts.update({"network": network_us})
    for rate, time_us in hosts:
        parts.update(
            {name: share * time_us / sum(rate.limits.values()) for name, share in rate.limits.items()}
        )
    return rate_of(dict(parts), max((rate.high / rate.low) ** 0.5 for rate, _ in hosts))
