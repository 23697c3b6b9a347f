"""Tokens a second, in decode and for a prompt, with their ranges and what limits them."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from strata_compile.formats.graph.operators import ModelGraph
from strata_compile.formats.kernels.scratch import WINDOW_TOKENS
from strata_compile.formats.machine import Machine
from strata_compile.formats.manifest import Cause, Limit, Manifest, Rate, Speed, Times
from strata_compile.planner.memory.host_memory import keeps_residents
from strata_compile.planner.options import CONTEXT_TOKENS
from strata_compile.planner.placement import Placement, placement_of
from strata_compile.planner.problem import Problem, problem_of
from strata_compile.planner.routing.forecast import drawn_miss_rate, forecast
from strata_compile.planner.routing.reuse import SKEW_DOUBT, skewed, spot_uses
from strata_compile.planner.routing.traffic import Traffic, fixed_traffic
from strata_compile.planner.timing import simulate
from strata_compile.planner.timing.decode_time import PARTS, dense_parts_us, draft_parts_us, window_growth
from strata_compile.planner.timing.prompt_time import Parts, prompt_parts_us

ACCEPTED = 0.7  # of MTP drafts: the Strata engine sees 0.62 in English and 0.78 in code
PROMPT_WEIGHT = 8  # a *turn* reads so many tokens for each that it writes
SHORT_CONTEXT = 256
# How far a speed may be off, as a factor, with measured and with nominal figures.
_DECODE_DOUBT, _PROMPT_DOUBT = (1.2, 1.35), (1.2, 1.5)
_LIMITS: dict[Cause, Limit] = {
    "weights": "weights",
    "launches": "launches",
    "hops": "cards",
    "misses": "link",
}
_OF_MISSES: tuple[Limit, ...] = ("link", "cpu", "disk")
_US = 1e6


@dataclass(frozen=True)
class DecodeOutcome:
    miss_rate: float
    times: Times
    speed: Speed | None  # None without a graph

    @property
    def turn_us(self) -> float:
        """What plans are compared by: a token of the answer with its share of the prompt."""
        if self.speed is None:
            return self.times.token_us
        return turn_us(self.speed.decode.tokens_per_s, self.speed.prompt.tokens_per_s)


def turn_us(decode_tokens_per_s: float, prompt_tokens_per_s: float) -> float:
    return _US / decode_tokens_per_s + PROMPT_WEIGHT * _US / prompt_tokens_per_s


def predict_speed(
    manifest: Manifest,
    machine: Machine | None = None,
    *,
    context: int | None = None,
    prompt_tokens: int | None = None,
    miss_rate: float | None = None,
) -> Speed | None:
    """The plan's speeds, or None if its model has no graph. What is not given is as it was planned.

    `machine` has other figures for the same cards. Decoding follows `context` tokens, and both that and the
    prompt are by default the plan's whole context. `miss_rate` is decoding's, where it has been measured.
    """
    if manifest.model.graph is None:
        return None
    problem, placement = problem_of(manifest, machine), placement_of(manifest)
    if miss_rate is None:
        miss_rate = manifest.prediction.miss_rate
    replay = simulate.replay(problem, placement, _missing(problem, placement, miss_rate))
    return _speed(problem, placement, replace(replay, miss_rate=miss_rate), context, prompt_tokens)


def replayed_speed(manifest: Manifest, replay: simulate.Simulation) -> Speed | None:
    """With the misses and the load of a trace."""
    return _speed(problem_of(manifest), placement_of(manifest), replay)


def outcome_of(problem: Problem, placement: Placement) -> DecodeOutcome:
    replay = simulate.replay(problem, placement, forecast(problem, placement))
    if not problem.replays_swaps:
        replay = replace(replay, miss_rate=drawn_miss_rate(problem, placement))
    return DecodeOutcome(replay.miss_rate, replay.times, _speed(problem, placement, replay))


def prompt_share_us(problem: Problem, placement: Placement) -> float:
    """What prompts add to a token of a turn. Without a graph, nothing is known of them."""
    if problem.model.graph is None:
        return 0.0
    tokens = prompt_tokens_of(problem)
    return PROMPT_WEIGHT * sum(prompt_parts_us(problem, placement, tokens).values()) / tokens


def prompt_tokens_of(problem: Problem) -> int:
    return problem.options.context_tokens or CONTEXT_TOKENS


def _missing(problem: Problem, placement: Placement, miss_rate: float) -> Traffic:
    """Drawn tokens, of which just so many experts miss: at the plan's absent ones, or if need be at any."""
    if miss_rate > drawn_miss_rate(
        replace(problem, options=replace(problem.options, static=True)), placement
    ):
        spots = placement.spots.copy()
        rows, homes = placement.missing_caches()
        np.bitwise_or.at(spots, rows, homes)
        placement = replace(placement, spots=spots)
    uses = spot_uses(problem, placement)
    staying = np.full_like(uses[:, 1::2], miss_rate * uses.sum() / max(uses[:, 1::2].sum(), 1e-12))
    return fixed_traffic(placement, problem.workload.tokens, problem.costs.cpu_share, staying)


def _speed(
    problem: Problem,
    placement: Placement,
    replay: simulate.Simulation,
    context: int | None = None,
    prompt_tokens: int | None = None,
) -> Speed | None:
    if (graph := problem.model.graph) is None:
        return None
    context = problem.options.context_tokens if context is None else context
    prompt_tokens, miss_rate = prompt_tokens or prompt_tokens_of(problem), replay.miss_rate
    nominal = not all(problem.machine.gpus[assignment.gpu].measured for assignment in placement.assignments)
    passes = _Passes(problem, graph, placement, replay)
    drafts, parts = passes.best(context)
    spread = [skewed(miss_rate, skew) / miss_rate if miss_rate else 1 for skew in (-SKEW_DOUBT, SKEW_DOUBT)]
    prompt = {
        name: us / prompt_tokens for name, us in prompt_parts_us(problem, placement, prompt_tokens).items()
    }
    return Speed(
        decode=rate_of(parts, _DECODE_DOUBT[nominal], *spread),
        prompt=rate_of(prompt, _PROMPT_DOUBT[nominal]),
        context=context,
        prompt_tokens=prompt_tokens,
        short_decode_tokens_per_s=per_s(sum(passes.best(min(context, SHORT_CONTEXT))[1].values())),
        undrafted_tokens_per_s=per_s(sum(passes.token_us(context, 0).values())),
        drafts=drafts,
        nominal=nominal,
    )


@dataclass(frozen=True)
class _Passes:
    """A pass checks its drafts in one window, and then the MTP layer makes as many new ones."""

    problem: Problem
    graph: ModelGraph
    placement: Placement
    replay: simulate.Simulation

    def best(self, context: int) -> tuple[int, Parts]:
        """The runtime takes the number of drafts that promises most, which may be none."""
        choices = range(WINDOW_TOKENS if self.problem.model.draft else 1)
        tried = ((drafts, self.token_us(context, drafts)) for drafts in choices)
        return min(tried, key=lambda choice: sum(choice[1].values()))

    def token_us(self, context: int, drafts: int) -> Parts:
        gpus, times, rows = self.problem.machine.gpus, self.replay.times, drafts + 1
        stages = [assignment for assignment in self.placement.assignments if assignment.layers]
        parts = Counter[Limit]()
        for assignment in stages:
            dense_us = dense_parts_us(self.graph, gpus[assignment.gpu], context, rows)
            own_us = dense_us[:, assignment.layers.start : assignment.layers.stop].sum(axis=1)
            parts.update(dict(zip(PARTS, own_us.tolist(), strict=True)))
        if drafts:
            draft_us = drafts * draft_parts_us(self.graph, gpus[stages[-1].gpu], context)
            parts.update(dict(zip(PARTS, draft_us.tolist(), strict=True)))
        # The MTP layer's experts are taken to wait for the same things as the others.
        drafted = drafts * self.replay.draft_us / max(times.expert_us, 1e-9)
        # Where residents swap, what neighbouring tokens share has missed just once anyway.
        missed = rows if keeps_residents(self.problem) else window_growth(rows)
        for wait in times.waits:
            growth = {"weights": window_growth(rows), "misses": missed}.get(wait.cause, 1)
            parts.update({"cpu" if wait.gpu is None else _LIMITS[wait.cause]: wait.us * (growth + drafted)})
        parts.update({"cards": times.handoff_us, "host": times.host_us, "disk": times.disk_us * missed})
        tokens = sum(ACCEPTED**n for n in range(rows))
        return {name: us / tokens for name, us in parts.items()}


def rate_of(parts: Parts, doubt: float, most_missed: float = 1, least_missed: float = 1) -> Rate:
    """The last two are factors of the time that misses take."""
    total_us, missed_us = sum(parts.values()), sum(parts.get(name, 0) for name in _OF_MISSES)
    shares = {name: round(float(us / total_us), 3) for name, us in sorted(parts.items(), key=lambda p: -p[1])}
    return Rate(
        per_s(total_us),
        per_s((total_us + (most_missed - 1) * missed_us) * doubt),
        per_s((total_us + (least_missed - 1) * missed_us) / doubt),
        {name: share for name, share in shares.items() if share},
    )


def per_s(token_us: float) -> float:
    """The last bits of a sum may vary with the CPU, and a manifest must not."""
    return float(f"{_US / token_us:.5g}")
