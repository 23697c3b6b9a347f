"""One host of a cluster: its plans for ranges of layers, and what they suggest of the other ranges."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.caches import sequence_bytes
from strata_compile.formats.graph.weights import stage_weights, weight_bytes
from strata_compile.formats.manifest import Manifest
from strata_compile.formats.model import Model
from strata_compile.formats.plans import dense_estimates
from strata_compile.formats.plans.cluster import model_part
from strata_compile.formats.profiles.model_names import other_models
from strata_compile.formats.profiles.profile import Profile
from strata_compile.formats.units import format_size
from strata_compile.planner.arrays import Floats
from strata_compile.planner.memory.budgets import empty_card, slot_room
from strata_compile.planner.memory.host_memory import host_overflows
from strata_compile.planner.options import Reserve
from strata_compile.planner.placement import Assignment, placement_of
from strata_compile.planner.plan import plan_within
from strata_compile.planner.problem import Problem
from strata_compile.planner.routing.line_up import counts_of, ranks_of, traced_layers
from strata_compile.planner.search.cpu_share import with_first_share
from strata_compile.planner.timing.relaxation import Relaxation

_BENEFIT = 0.98  # of the doubt: a guess that comes this near to the best plan is worth planning


class HostPlans:
    """`problem` is that of the whole model on this host. A plan may cut its chunk `most_cuts` times.

    A host that shares the model keeps `buffers` for the network.
    """

    def __init__(
        self, problem: Problem, profiles: Sequence[Profile], most_cuts: int, buffers: tuple[Reserve, ...]
    ) -> None:
        self._problem, self._profiles, self._relaxation = problem, profiles, Relaxation(problem)
        self._most_cuts, self._buffers = most_cuts, buffers
        self._outcomes: dict[range, Manifest | str] = {}  # outlive a restart
        self._loads = _loads(problem)
        self.restart()

    def restart(self) -> None:
        self.plans: dict[range, Manifest] = {}
        self.refusals: dict[range, str] = {}
        self._estimate_us = estimate_us(self._problem, self._relaxation)
        self._unfit = np.zeros(self._estimate_us.shape, bool)

    def set_aside_idle(self, layers: range) -> bool:
        """After a restart, guesses ignore the cards that this range's plan leaves out. Whether any is new."""
        used = {card.gpu for card in self.plans[layers].cards}
        idle = set(self._problem.gpus) - used
        if not idle or idle == set(self._problem.gpus):
            return False
        self._problem = self._problem.without(idle)
        return True

    def try_layers(self, layers: range) -> None:
        if layers not in self._outcomes:
            try:
                self._outcomes[layers] = self._plan(layers)
            except InputError as error:
                self._outcomes[layers] = str(error)
        if isinstance(outcome := self._outcomes[layers], Manifest):
            self.plans[layers] = outcome
        else:
            self.refusals[layers] = outcome
            self._unfit |= (self._loads >= self._loads[:, [[layers.start]], [[layers.stop]]]).all(axis=0)

    def times_us(self, *, guessing: bool) -> Floats:
        """[first layer, end layer]. A guess is corrected by the plan that is nearest to it in length."""
        table = np.full(self._estimate_us.shape, np.inf)
        if guessing:
            table = np.where(self._unfit, np.inf, self._estimate_us * _BENEFIT)
            if self.plans:
                first, end = np.indices(table.shape)
                apart = [abs(end - first - len(r)) + abs(first - r.start) / len(table) for r in self.plans]
                factors = [_token_us(p) / self._estimate_us[r.start, r.stop] for r, p in self.plans.items()]
                table *= np.array(factors)[np.argmin(apart, axis=0)]
        for layers, manifest in self.plans.items():
            table[layers.start, layers.stop] = _token_us(manifest)
        return table

    def _plan(self, layers: range) -> Manifest:
        whole, machine, options = self._problem.model, self._problem.machine, self._problem.options
        reserves = () if layers.start else options.reserves  # those go with layer 0
        reserves += self._buffers if len(layers) < whole.layer_count else ()
        manifest = plan_within(
            model_part(whole, layers),
            machine,
            [_profile_part(profile, whole, layers) for profile in self._profiles],
            replace(options, reserves=reserves),
            self._most_cuts,
        )
        planned = replace(self._problem, model=manifest.model).with_cpu_share(manifest.settings.cpu_share)
        for need in host_overflows(planned, placement_of(manifest)):
            if need.name == "RAM" and need.size_bytes > (ram_bytes := machine.host.ram_bytes or 0):
                raise InputError(
                    f"its layers would take {format_size(need.size_bytes)} of RAM, "
                    f"and it has {format_size(ram_bytes)}."
                )
        return manifest


def _token_us(manifest: Manifest) -> float:
    return manifest.prediction.times.token_us


def _loads(problem: Problem) -> Floats:
    """[experts or the rest, first layer, end layer] in bytes. No range fits if a lighter one does not."""
    model, options = problem.model, problem.options
    each = np.zeros((2, model.layer_count + 1))
    each[0, [layer.index + 1 for layer in model.layers]] = problem.slot_bytes * model.experts
    each[1, 1:] = bytes_by_layer(model, options.context_tokens)
    each[1, 1] += sum(reserve.size_bytes for reserve in options.reserves)
    before = each.cumsum(axis=1)
    return np.asarray(before[:, None, :] - before[:, :, None])


def _profile_part(profile: Profile, model: Model, layers: range) -> Profile:
    """For `model_part`, by MoE layer."""
    if len(layers) == model.layer_count:
        return profile
    model = model.trunk
    indices = [layer.index for layer in model.layers]
    first, end = np.searchsorted(indices, [layers.start, layers.stop]).tolist()
    pairs, counts, trace = ranks_of(profile, model), counts_of(profile, model), traced_layers(profile, model)
    return Profile(
        profile.origin,
        end - first,
        model.experts,
        pairs[(first <= pairs[:, 0]) & (pairs[:, 0] < end)] - [first, 0],
        None if counts is None else counts[first:end],
        None if trace is None else dict(enumerate(trace[first:end])),
        models=other_models(profile.models, model),  # the part has a name of its own
    )


def estimate_us(problem: Problem, relaxation: Relaxation) -> Floats:
    """A quick guess at a host's time for every range of layers, with its cards taken as one.

    [first layer, end layer], for the whole model on one host. Infinite for a range that has no experts, or
    only a draft layer's.
    """
    problem = with_first_share(problem, problem.gpus if "peer" in problem.layouts else problem.gpus[:1])
    model, costs, gpu = problem.model, problem.costs, problem.gpus[0]
    first, end = np.triu_indices(model.layer_count + 1, 1)
    rows = np.searchsorted([layer.index for layer in model.layers], np.arange(model.layer_count + 1))

    bare = replace(problem, options=replace(problem.options, reserves=()))
    cards = [
        empty_card(bare, Assignment(g, "stage", range(0)), alone=True, fetches=False) for g in problem.gpus
    ]
    room_bytes = np.full(len(first), sum(max(card.budget_bytes, 0) for card in cards))
    if problem.machine.gpus[gpu].expert_budget_bytes is None:
        before = np.cumsum([0, *bytes_by_layer(model, problem.options.context_tokens)])
        room_bytes = (room_bytes - (before[end] - before[first])).clip(min=0)
    slots = np.array(sum(slot_room(problem, card) for card in cards))

    floor, dense_us = relaxation.floor(costs.alone_us(gpu)), costs.dense_before_us(gpu)
    time_us = floor.least_us(rows[first], rows[end], room_bytes, slots) + dense_us[end] - dense_us[first]

    table = np.full((model.layer_count + 1,) * 2, np.inf)
    has_experts = rows[first] < np.minimum(rows[end], len(model.trunk.layers))
    table[first, end] = np.where(has_experts, time_us, np.inf)
    return table


def bytes_by_layer(model: Model, context: int) -> list[int]:
    """Each layer's dense weights and KV cache."""
    if (graph := model.graph) is None:
        return dense_estimates.bytes_by_layer(model, context)
    each = (range(layer, layer + 1) for layer in range(model.layer_count))
    return [
        sum(map(weight_bytes, stage_weights(graph, one)[0])) + sequence_bytes(graph, one, context)
        for one in each
    ]
