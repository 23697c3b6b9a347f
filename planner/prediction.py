"""What to expect of a placement, and how the others compare."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath

from strata_compile.formats.errors import InputError
from strata_compile.formats.manifest import Alternative, HeldOut, Prediction, Times
from strata_compile.formats.profiles.profile import Profile
from strata_compile.planner.assumptions import assumptions, left_out, warnings
from strata_compile.planner.choice import Choice
from strata_compile.planner.cost import LayerTimes
from strata_compile.planner.draft import Drafter
from strata_compile.planner.forecast import forecast
from strata_compile.planner.options import POLICIES
from strata_compile.planner.placement import Placement, layout_of
from strata_compile.planner.problem import Problem
from strata_compile.planner.rules import by_rule
from strata_compile.planner.simulate import replay, rounded_us
from strata_compile.planner.traffic import cached_traffic
from strata_compile.planner.workload import Workload, workload_of


def predict(
    problem: Problem, profiles: Sequence[Profile], policy: str, choice: Choice, bound_us: float
) -> Prediction:
    """`problem` has the CPU's share and all the cards, which that of `choice` may not."""
    placement = choice.placement
    miss_rate, times = _expected(problem, placement)
    rivals = [
        (_alternative(problem, rule, other), other)
        for rule, other in _rivals(problem, policy, placement, choice.found)
    ]
    rivals.sort(key=lambda rival: rival[0].token_us)
    searched = replace(problem, options=choice.problem.options)
    return Prediction(
        basis=problem.workload.basis,
        miss_rate=miss_rate,
        times=times,
        fixed_us=_fixed_us(problem, placement),
        bound_us=rounded_us(bound_us),
        alternatives=tuple(alternative for alternative, _ in rivals),
        held_out=tuple(_held_out(problem, profiles, policy, placement)) if len(profiles) > 1 else (),
        left_out=tuple(left_out(searched, policy, placement, times.token_us, rivals)),
        warnings=tuple(warnings(problem, profiles, placement)),
        assumptions=tuple(assumptions(problem, policy, placement)),
    )


def _expected(problem: Problem, placement: Placement) -> tuple[float, Times]:
    """The miss rate and the times. Where residents are fixed, heat gives the rate without sampling."""
    outcome = replay(problem.costs, placement, forecast(problem, placement))
    miss_rate = outcome.miss_rate if problem.replays_swaps else _fixed_miss_rate(problem.workload, placement)
    return miss_rate, outcome.times


def _fixed_us(problem: Problem, placement: Placement) -> float:
    costs, seats = problem.costs, placement.seats
    expert_us = LayerTimes(costs, seats).expert_us(placement.spots, problem.workload.tokens)
    return rounded_us(expert_us + costs.other_us(seats))


def _fixed_miss_rate(workload: Workload, placement: Placement) -> float:
    return round(float(workload.heat[placement.on_host].sum() / workload.heat.sum()), 6)


def _rivals(
    problem: Problem, policy: str, chosen: Placement, found: Sequence[Placement]
) -> Iterator[tuple[str, Placement]]:
    """The best of each other layout, the best with each card that was left out, and the other policies."""
    covered: set[object] = set()
    if policy == "fastest":
        covered = {layout_of(chosen.seats), *(seat.gpu for seat in chosen.seats)}
    for placement in found:
        traits = {layout_of(placement.seats), *(seat.gpu for seat in placement.seats)}
        if not traits <= covered:
            covered |= traits
            yield "fastest", placement
    for rule in POLICIES[1:]:
        if rule != policy and problem.layouts != ("split",):
            with suppress(InputError):  # a policy that cannot fit is no alternative
                yield rule, by_rule(problem, rule)


def _alternative(problem: Problem, policy: str, placement: Placement) -> Alternative:
    miss_rate, times = _expected(problem, placement)
    return Alternative(
        policy=policy,
        layout=layout_of(placement.seats),
        gpus=tuple(seat.gpu for seat in placement.seats),
        miss_rate=miss_rate,
        expert_us=times.expert_us,
        token_us=times.token_us,
    )


def _held_out(
    problem: Problem, profiles: Sequence[Profile], policy: str, chosen: Placement
) -> Iterator[HeldOut]:
    """Each profile's miss rate on the same seats, with residents chosen from the other profiles."""
    for index, profile in enumerate(profiles):
        others = workload_of(problem.model, [*profiles[:index], *profiles[index + 1 :]])
        placement = _place_again(replace(problem, workload=others), policy, chosen)
        if placement is not None:
            own = workload_of(problem.model, [profile])
            seen = _miss_rate(problem, own, chosen, problem.workload)
            yield HeldOut(PurePath(profile.origin).name, seen, _miss_rate(problem, own, placement, others))


def _miss_rate(problem: Problem, work: Workload, placement: Placement, planned_for: Workload) -> float:
    if not problem.replays_swaps:
        return _fixed_miss_rate(work, placement)
    heat, cpu_share = planned_for.whole_heat, problem.costs.cpu_share
    return cached_traffic(
        placement, heat, work.runs, cpu_share, static=False, balances=problem.balances
    ).miss_rate


def _place_again(problem: Problem, policy: str, chosen: Placement) -> Placement | None:
    """A draft will do, since refining changes which card holds an expert far more than whether any does."""
    if policy == "fastest":
        drafter = Drafter(problem)
        return drafter.draft(chosen.seats, drafter.aim(chosen.seats))
    with suppress(InputError):
        return by_rule(problem, policy)
    return None
