"""What to expect of a placement, and how the others compare."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath

from strata_compile.formats.errors import InputError
from strata_compile.formats.manifest import Alternative, HeldOut, Prediction
from strata_compile.formats.profile import Profile
from strata_compile.planner.assumptions import assumptions, left_out, warnings
from strata_compile.planner.draft import Drafter
from strata_compile.planner.options import POLICIES
from strata_compile.planner.placement import Placement, layout_of
from strata_compile.planner.problem import Problem
from strata_compile.planner.rules import by_rule
from strata_compile.planner.simulate import replay, rounded_us
from strata_compile.planner.workload import Workload, workload_of


def predict(
    problem: Problem,
    profiles: Sequence[Profile],
    policy: str,
    placement: Placement,
    found: Sequence[Placement],
    bound_us: float,
) -> Prediction:
    """`found` holds what `fastest` tried, the best first."""
    times = replay(problem.costs, placement, problem.workload.tokens).times
    rivals = _rivals(problem, policy, placement, found)
    alternatives = tuple(
        sorted((_alternative(problem, *rival) for rival in rivals), key=lambda a: a.token_us)
    )
    return Prediction(
        basis=problem.workload.basis,
        miss_rate=_miss_rate(problem.workload, placement),
        times=times,
        bound_us=rounded_us(bound_us),
        alternatives=alternatives,
        held_out=tuple(_held_out(problem, profiles, policy, placement)) if len(profiles) > 1 else (),
        left_out=tuple(left_out(problem, policy, placement, times.token_us, alternatives)),
        warnings=tuple(warnings(problem, profiles, placement)),
        assumptions=tuple(assumptions(problem, policy, placement)),
    )


def _miss_rate(workload: Workload, placement: Placement) -> float:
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
    times = replay(problem.costs, placement, problem.workload.tokens).times
    return Alternative(
        policy=policy,
        layout=layout_of(placement.seats),
        gpus=tuple(seat.gpu for seat in placement.seats),
        miss_rate=_miss_rate(problem.workload, placement),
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
            yield HeldOut(PurePath(profile.origin).name, _miss_rate(own, chosen), _miss_rate(own, placement))


def _place_again(problem: Problem, policy: str, chosen: Placement) -> Placement | None:
    """A draft will do, since refining changes which card holds an expert far more than whether any does."""
    if policy == "fastest":
        drafter = Drafter(problem)
        return drafter.draft(chosen.seats, drafter.aim(chosen.seats))
    with suppress(InputError):
        return by_rule(problem, policy)
    return None
