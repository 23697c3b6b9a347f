"""Policy `fastest`: draft many assignments, adjust the best of each layout, then refine on tokens."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product

import numpy as np

from strata_compile.formats.graph.draft import tied_layers
from strata_compile.planner.arrays import Floats, Ints
from strata_compile.planner.memory.host_memory import Holdings, host_overflows
from strata_compile.planner.placement import Assignments, Placement, layout_of, peer_assignments
from strata_compile.planner.problem import Problem
from strata_compile.planner.routing.forecast import forecast
from strata_compile.planner.routing.reuse import staying_misses
from strata_compile.planner.routing.tokens import SAMPLE_IDS, thin_out, with_every_expert
from strata_compile.planner.search.cpu_share import SHARES, assigned, with_best_share, with_growth_us
from strata_compile.planner.search.draft import Aim, FirstPlacer
from strata_compile.planner.search.refine import least_work, refine
from strata_compile.planner.search.stages import (
    UNFIT_US,
    Split,
    Stages,
    best_by_count,
    best_splits,
    stage_tables,
)
from strata_compile.planner.timing import simulate
from strata_compile.planner.timing.cost import LayerTimes
from strata_compile.planner.timing.prompt_time import flowing_chunks, overlapped_us, resident_us
from strata_compile.planner.timing.relaxation import Relaxation
from strata_compile.planner.timing.speed import PROMPT_WEIGHT, prompt_share_us, prompt_tokens_of

CARD_TOLL = 0.005  # a card must save this share of the expert time, which is about the noise of a sample
_CLOSE = 0.1  # a layout's second choice within this share of the expert time is followed up too
_NOTICEABLE = 0.001  # of the expert time
_THINNER = 3
_STEPS = (0.2, 0.1, 0.05)  # of a share, or of the layers
_WITHIN_REACH = 0.3  # adjusting and refining seldom save more than this share of the expert time
_FINALISTS = 8
_SPLIT_FINALISTS = 3
_DOUBT = 0.02  # of a split's estimated time
_TRACE_WORK = 400_000_000  # about two seconds of one core
_SWAPPING_WORK = 150_000_000  # residents will not stay as refined, and replaying the caches takes time too
_DRAWN_WORK = 20_000_000  # drawn tokens have no habits to learn, so refining only mends a draft's rounding
_RESTART_WORK = 20_000_000
_DRAWN_USES = 128  # with fewer of each expert, it would fit the noise of the draw

_POWER = 6


class SplitEstimates:
    """What a split would take once it has its own CPU share, guessed without placing an expert.

    The bound in stages.py gives each card the share that suits it, and takes a miss as divisible. A finished
    plan has one share for all its stages, and the CPU takes whole experts, which can favour quite another
    split.
    """

    def __init__(self, problem: Problem, relaxation: Relaxation) -> None:
        self._problem = problem
        kinds = {problem.kind(gpu): gpu for gpu in problem.gpus}
        by_kind = {kind: _stages_us(problem, relaxation, gpu) for kind, gpu in kinds.items()}
        self._tables = {gpu: by_kind[problem.kind(gpu)] for gpu in problem.gpus}

    def promising(self) -> list[Assignments]:
        """For each share and number of stages, the fastest split that fits the cards."""
        tables = ({gpu: table[row] for gpu, table in self._tables.items()} for row in range(len(SHARES)))
        splits = (split for each in tables for split in best_by_count(self._problem, each))
        return list(dict.fromkeys(split.assignments for split in splits if split.least_us < UNFIT_US))

    def of(self, assignments: Assignments) -> tuple[float, float]:
        """The share that this split would be given, and its time per token with it."""
        stages_us = [
            self._tables[assignment.gpu][:, assignment.layers.start, assignment.layers.stop]
            for assignment in assignments
        ]
        *shares_us, all_hit_us = np.sum(stages_us, axis=0).tolist()
        share, token_us = min(
            zip(SHARES, shares_us, strict=True),
            key=lambda pair: with_growth_us(self._problem, pair[0], pair[1], all_hit_us),
        )
        return share, round(token_us, 3)


def _stages_us(problem: Problem, relaxation: Relaxation, gpu: int) -> Floats:
    """[shares + 1, first layer, end layer]: a stage's time per token with each share, and with no misses.

    A token's experts are taken to miss independently, at the stage's least mean rate.
    """
    stages, top_k = Stages.on(problem, gpu), problem.model.top_k
    counts = np.arange(top_k + 1)
    missed_bytes = problem.slot_bytes[:, None] * counts.astype(float)
    routed_bytes = np.maximum(stages.summed(missed_bytes[:, -1]), 1)
    rate = (stages.least(relaxation, missed_bytes) / routed_bytes).clip(0, 1)[:, None]
    chances = [math.comb(top_k, n) for n in counts] * rate**counts * (1 - rate) ** counts[::-1]

    layers_us = [problem.with_cpu_share(share).costs.alone_whole_us(gpu) for share in SHARES]
    experts_us = [(stages.summed(each) * chances).sum(axis=1) for each in layers_us]
    return np.stack([stages.table_us(us) for us in (*experts_us, stages.summed(layers_us[0][:, 0]))])


@dataclass(frozen=True, eq=False)
class _Trial:
    placement: Placement
    expert_us: float
    cost: tuple[bool, float]  # whether the host rules it out, then a token of a turn, with tolls


def fastest(problem: Problem, relaxation: Relaxation, splits: Sequence[Split]) -> list[Placement]:
    """A placement for each choice of assignments that was tried and fits, the best first."""
    search = _Search(problem)
    if "single" in problem.layouts:
        for primary in problem.primaries():
            search.try_assignments(peer_assignments(problem.model, primary))
    if "peer" in problem.layouts:
        for primary in problem.primaries():
            search.drop_peers(primary)
    for assignments in (*(split.assignments for split in splits), *level_splits(problem, relaxation)):
        search.try_assignments(assignments)
    search.adjust_best_split()
    search.try_splits_by_share(relaxation)
    search.adjust_best_peers()
    search.refine_finalists()
    return search.placements()


class _Search:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._drafter = FirstPlacer(problem)
        self._tokens = problem.workload.tokens
        if problem.workload.basis == "tokens":
            self._tokens = with_every_expert(self._tokens, problem.model.experts)
        self._sample = thin_out(self._tokens, SAMPLE_IDS)
        if problem.model.graph:  # experts are only a part of its turn, so their time may be less certain
            self._sample = np.ascontiguousarray(self._sample[:, ::_THINNER])
        self._tied = tied_layers(problem.model.graph)
        self._trials: dict[Assignments, _Trial | None] = {}
        self._estimated: dict[Assignments, tuple[bool, float]] = {}  # splits' costs with their own CPU share

    def try_assignments(self, assignments: Assignments) -> _Trial | None:
        if assignments not in self._trials:
            self._trials[assignments] = self._draft(assignments, self._drafter.aim(assignments))
        return self._trials[assignments]

    def drop_peers(self, primary: int) -> None:
        """Starts with every peer, and again and again drops the one that is missed least."""
        problem = self._problem
        choices = [problem.peers(primary)]
        while choices[0]:
            trials = [
                self.try_assignments(peer_assignments(problem.model, primary, peers)) for peers in choices
            ]
            peers = choices[min(range(len(choices)), key=lambda choice: _cost(trials[choice]))]
            dropped = {problem.kind(gpu): gpu for gpu in peers}.values()
            # The smallest goes first where nothing fits, since it is the likeliest cause.
            smallest_first = sorted(dropped, key=lambda gpu: problem.machine.gpus[gpu].memory_bytes)
            choices = [[gpu for gpu in peers if gpu != drop] for drop in smallest_first]

    def adjust_best_split(self) -> None:
        """The bound that chose the split points takes slots as divisible, so a neighbour may be better."""
        found = sorted(self._found("split"), key=_cost)
        if not found or self._problem.options.layer_split is not None:
            return
        best_cost = min(map(_cost, self._trials.values()))
        if not self._problem.model.graph:
            self._climb(found[0], _shifted)
            return
        # Prompts may favour another order or number of stages. A split that cannot win is left as it is.
        near = (best_cost[0], (1 + _CLOSE) * best_cost[1])
        for trial in {
            len(each.placement.cards): each for each in reversed(found) if each.cost < near
        }.values():
            self._climb(trial, _shifted, _reordered)

    def _climb(self, trial: _Trial, *ways: Callable[[Assignments], Iterator[Assignments]]) -> None:
        """To the best neighbour, for as long as that gains. Later ways are tried where earlier ones fail."""
        for neighbours in ways:
            near = min(
                map(self.try_assignments, neighbours(trial.placement.assignments)), key=_cost, default=None
            )
            if near and near.cost < (trial.cost[0], trial.cost[1] - _NOTICEABLE * trial.expert_us):
                self._climb(near, *ways)
                return

    def adjust_best_peers(self) -> None:
        """A token's experts fall unevenly, so the best shares are not quite those that level the means."""
        contenders = self._contenders(self._found("peer"))
        for trial in contenders[: 1 if self._problem.model.graph else 2]:
            if trial.cost[1] - contenders[0].cost[1] <= _CLOSE * trial.expert_us:
                self._trials[trial.placement.assignments] = self._adjusted(trial)

    def refine_finalists(self) -> None:
        if not (work := self._refining_work()):
            return
        finalists = self._contenders(filter(None, self._trials.values()))[:_FINALISTS]
        if self._problem.model.graph and all(
            work < 2 * least_work(t.placement, self._tokens) for t in finalists
        ):
            return
        for trial in finalists:  # from here on they are judged on all the tokens
            self._trials[trial.placement.assignments] = self._trial(trial.placement, self._tokens)
        # Peers have by far the most to gain, so they come first.
        finalists.sort(key=lambda trial: layout_of(trial.placement.assignments) != "peer")
        work = self._refine_each((trial.placement for trial in finalists), work)
        self._refine_each(self._other_starts(finalists), min(work, _RESTART_WORK))

    def try_splits_by_share(self, relaxation: Relaxation) -> None:
        """Finds the splits that should be fastest with their own CPU share, which a draft does not know."""
        problem, found = self._problem, self._found("split")
        if not (problem.chooses_cpu_share and any(trial.placement.on_host.any() for trial in found)):
            return
        estimates = SplitEstimates(problem, relaxation)

        def time_us(assignments: Assignments) -> float:
            return estimates.of(assignments)[1]

        def cost(trial: _Trial) -> tuple[bool, float]:
            share, token_us = estimates.of(trial.placement.assignments)
            shared = problem.with_cpu_share(share)
            return _against_the_host(
                shared, trial.placement, token_us + prompt_share_us(shared, trial.placement)
            )

        choices = sorted(estimates.promising(), key=time_us)[:_SPLIT_FINALISTS]
        if problem.options.layer_split is None:
            choices += [near for assignments in choices for near in _shifted(assignments)]
        choices = sorted(dict.fromkeys(choices), key=time_us)[:_SPLIT_FINALISTS]
        # A share of 1 pins nothing, and keeps no residents.
        if any(host_overflows(problem, trial.placement) for trial in found):
            choices += [split.assignments for split in best_splits(problem.with_cpu_share(1), relaxation)]
        for assignments in choices:
            self.try_assignments(assignments)
        self._estimated = {trial.placement.assignments: cost(trial) for trial in self._found("split")}

    def placements(self) -> list[Placement]:
        trials = sorted(filter(None, self._trials.values()), key=_cost)
        if trials and (self._problem.replays_swaps or self._problem.chooses_cpu_share):
            trials.insert(0, trials.pop(trials.index(self._winner(trials))))
        return [trial.placement for trial in trials]

    def _winner(self, trials: Sequence[_Trial]) -> _Trial:
        """Swapping makes misses rarer, and the CPU takes them whole. Either may favour other assignments."""
        leaders = _leaders({trial: trial.cost for trial in trials})
        # One that overflows the host may fit, if its share comes to 1.
        if self._problem.chooses_cpu_share and any(
            host_overflows(self._problem, t.placement) for t in trials
        ):
            unpinned = self._problem.with_cpu_share(1)
            hopes = {trial: _tolled(unpinned, trial.placement, trial.expert_us) for trial in trials}
            leaders = list(dict.fromkeys(leaders + _leaders(hopes)))
        elif self._problem.model.graph:  # the best of each layout is replayed later in any case
            leaders = [trial for trial in leaders if trial.cost[1] < (1 + _CLOSE) * trials[0].cost[1]]
        splits = [trial for trial in trials if trial.placement.assignments in self._estimated]
        splits *= any(trial in splits for trial in leaders)
        if len({*leaders, *splits}) == 1 or not any(t.placement.on_host.any() for t in (*leaders, *splits)):
            return trials[0]
        costs = {trial: self._finished_cost(trial) for trial in leaders}

        def estimated(trial: _Trial) -> tuple[bool, float]:
            return self._estimated[trial.placement.assignments]

        for trial in sorted(splits, key=estimated)[:_SPLIT_FINALISTS]:
            # An estimate knows nothing of swapping, so it is scaled by how that of a finished split fared.
            scale = min(costs[other][1] / estimated(other)[1] for other in splits if other in costs)
            over, token_us = estimated(trial)
            if trial not in costs and (over, token_us * scale * (1 - _DOUBT)) < min(costs.values()):
                costs[trial] = self._finished_cost(trial)
        return min(costs, key=costs.__getitem__)

    def _finished_cost(self, trial: _Trial) -> tuple[bool, float]:
        """With its own CPU share, which decides what the host must hold as well as the time."""
        problem, placement = with_best_share(self._problem, trial.placement), trial.placement
        expert_us = simulate.expert_us(problem.costs, placement, forecast(problem, placement))
        return _tolled(problem, placement, expert_us)

    def _refine_each(self, starts: Iterable[Placement], work: int) -> int:
        """As far as `work` goes. Returns what is left of it."""
        for start in starts:
            if work < least_work(start, self._tokens):
                break
            placement, work = refine(assigned(self._problem, start.assignments), start, self._tokens, work)
            trial = self._trial(placement, self._tokens)
            self._trials[start.assignments] = min(self._trials[start.assignments], trial, key=_cost)
        return work

    def _other_starts(self, trials: Sequence[_Trial]) -> Iterator[Placement]:
        """Drafts with one knob turned far. In a small model, refining from one may escape a bad packing."""
        for trial in trials:
            assignments = trial.placement.assignments
            aim = self._drafter.aim(assignments)
            for knob, turn in product(self._knobs(trial.placement), (0.5, -0.5)):
                if (other := knob(aim, turn)) and (placement := self._drafter.draft(assignments, other)):
                    yield placement

    def _refining_work(self) -> int:
        basis = self._problem.workload.basis
        if basis == "tokens":
            best = min(self._trials.values(), key=_cost, default=None)
            swaps = self._problem.replays_swaps and best is not None and best.placement.on_host.any()
            work = _SWAPPING_WORK if swaps else _TRACE_WORK
            if best and self._problem.model.graph:  # it is worth as much as the experts' part of a turn
                return int(work * min(best.expert_us / best.cost[1], 1))
            return work
        # Without a profile the layers stay even, which is the best start for routing that nobody knows.
        has_enough = self._tokens[0].size >= _DRAWN_USES * self._problem.model.experts
        return _DRAWN_WORK if basis != "uniform" and has_enough else 0

    def _adjusted(self, trial: _Trial) -> _Trial:
        """Turns each knob one way and then the other, for as long as that helps, in ever smaller steps."""
        assignments = trial.placement.assignments
        aim = self._drafter.aim(assignments)
        for step, knob in product(_STEPS, self._knobs(trial.placement)):
            start = aim
            for turn in (step, -step):
                while (other := knob(aim, turn)) and (tried := self._draft(assignments, other)):
                    if tried.cost >= trial.cost:
                        break
                    trial, aim = tried, other
                if aim is not start:
                    break
        return trial

    def _knobs(self, placement: Placement) -> Iterator[Callable[[Aim, float], Aim | None]]:
        for peer in range(1, len(placement.cards)):
            if placement.on_host.any() and self._problem.costs.cpu_share < 1:
                yield partial(Aim.with_more_misses, peer=peer)
            yield partial(Aim.with_more_hits, peer=peer)
        if self._problem.workload.basis != "uniform":
            yield partial(Aim.with_more_whole_layers, layers=len(placement.spots))

    def _found(self, layout: str) -> list[_Trial]:
        return [
            trial for assignments, trial in self._trials.items() if trial and layout_of(assignments) == layout
        ]

    def _contenders(self, trials: Iterable[_Trial]) -> list[_Trial]:
        """Those that could still win, the best first."""
        over, best_us = min(map(_cost, self._trials.values()), default=_cost(None))
        near = (t for t in trials if (t.cost[0], t.cost[1] - _WITHIN_REACH * t.expert_us) <= (over, best_us))
        return sorted(near, key=_cost)

    def _draft(self, assignments: Assignments, aim: Aim) -> _Trial | None:
        if any(assignment.layers.start in self._tied for assignment in assignments):
            return None
        placement = self._drafter.draft(assignments, aim)
        return None if placement is None else self._trial(placement, self._sample)

    def _trial(self, placement: Placement, tokens: Ints) -> _Trial:
        problem = assigned(self._problem, placement.assignments)
        times = LayerTimes(problem.costs, placement.assignments)
        expert_us = times.expert_us(placement.spots, tokens, staying_misses(problem, placement))
        return _Trial(placement, expert_us, _tolled(self._problem, placement, expert_us))


def _tolled(problem: Problem, placement: Placement, expert_us: float) -> tuple[bool, float]:
    assignments = placement.assignments
    other_us = problem.costs.other_us(assignments) + prompt_share_us(problem, placement)
    time_us = other_us + expert_us * (1 + CARD_TOLL * len(assignments))
    return _against_the_host(problem, placement, time_us)


def _against_the_host(problem: Problem, placement: Placement, time_us: float) -> tuple[bool, float]:
    """A draft's time leaves the disk out."""
    held = Holdings.of(problem, placement)
    over, time_us = held.cost(time_us)
    return over or held.on_disk > 0, round(time_us, 6)


def _cost(trial: _Trial | None) -> tuple[bool, float]:
    return (True, np.inf) if trial is None else trial.cost


def _leaders(costs: dict[_Trial, tuple[bool, float]]) -> list[_Trial]:
    """Each layout's best, and its best on other cards if that is near."""
    trials = sorted(costs, key=costs.__getitem__)

    def gpus(trial: _Trial) -> set[int]:
        return {card.gpu for card in trial.placement.cards}

    leaders = []
    for layout in dict.fromkeys(layout_of(trial.placement.assignments) for trial in trials):
        best, *rest = (trial for trial in trials if layout_of(trial.placement.assignments) == layout)
        near = (costs[best][0], costs[best][1] + _CLOSE * best.expert_us)
        others = [trial for trial in rest if costs[trial] <= near and gpus(trial) != gpus(best)]
        leaders += [best, *others[:1]]
    return leaders


def _reordered(assignments: Assignments) -> Iterator[Assignments]:
    """The splits in which two neighbouring cards change places, with their numbers of layers or without."""
    for index, (before, after) in enumerate(pairwise(assignments)):
        for edge in (after.layers.start, before.layers.start + len(after.layers)):
            yield (
                *assignments[:index],
                replace(after, layers=range(before.layers.start, edge)),
                replace(before, layers=range(edge, after.layers.stop)),
                *assignments[index + 2 :],
            )


def _shifted(assignments: Assignments) -> Iterator[Assignments]:
    """The splits with one boundary a layer earlier or later."""
    for index in range(1, len(assignments)):
        before, after = assignments[index - 1], assignments[index]
        for edge in (after.layers.start - 1, after.layers.start + 1):
            if before.layers.start < edge < after.layers.stop:
                yield (
                    *assignments[: index - 1],
                    replace(before, layers=range(before.layers.start, edge)),
                    replace(after, layers=range(edge, after.layers.stop)),
                    *assignments[index + 1 :],
                )


def level_splits(problem: Problem, relaxation: Relaxation) -> list[Assignments]:
    """Splits whose stages take about as long for a prompt, so that its chunks keep all of them busy.

    A prompt waits for the slowest stage, and dynamic programming can only add stages up. So a stage is
    charged a high power of its time, whose sum is least where the stages are level.

    The best for each number of stages.
    """
    if problem.model.graph is None or "split" not in problem.layouts:
        return []
    tokens, decode_us = prompt_tokens_of(problem), stage_tables(problem, relaxation)[0]
    kinds = {problem.kind(gpu): gpu for gpu in problem.gpus}
    by_kind = {kind: _prompt_us(problem, gpu, tokens) for kind, gpu in kinds.items()}
    prompt_us = {gpu: PROMPT_WEIGHT * by_kind[problem.kind(gpu)] for gpu in problem.gpus}
    # A card's pace is that of its shortest stages, in which nothing has to stream.
    whole_us = {gpu: np.trace(table, 1) for gpu, table in prompt_us.items()}
    level_us = 1 / sum(1 / us for us in whole_us.values())
    alone = 1 / max(flowing_chunks(problem.model, len(problem.gpus), tokens), 1)  # of a stage's time

    def charged(gpu: int) -> Floats:
        waiting_us = level_us**2 / whole_us[gpu] * (prompt_us[gpu] / level_us) ** _POWER / _POWER
        return np.asarray(
            decode_us[gpu] + alone * prompt_us[gpu] + (1 - alone) * waiting_us.clip(max=UNFIT_US / 100)
        )

    splits = best_by_count(problem, {gpu: charged(gpu) for gpu in problem.gpus})
    return [split.assignments for split in splits if split.least_us < UNFIT_US]


def _prompt_us(problem: Problem, gpu: int, tokens: int) -> Floats:
    """[first layer, end layer]: for each token of the prompt."""
    stages, rows = Stages.on(problem, gpu), min(problem.chunk_tokens, tokens)
    before_us = np.append(0, resident_us(problem, gpu, rows, tokens).cumsum())
    absent_bytes = (stages.expert_bytes - stages.budget_bytes.clip(min=0)).clip(min=0)
    stream_us = absent_bytes * 1e6 / problem.machine.gpus[gpu].link_bytes_per_s
    return stages.table(
        overlapped_us(before_us[stages.edges[1]] - before_us[stages.edges[0]], stream_us) / rows, 0
    )
