"""From a model, a machine and profiles to a manifest."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from strata_compile.formats.errors import InputError
from strata_compile.formats.machine import Machine
from strata_compile.formats.manifest import Manifest, Settings
from strata_compile.formats.model import Model
from strata_compile.formats.profiles.profile import Profile
from strata_compile.formats.scratch import LEAST_CHUNK_TOKENS, choose_chunk_tokens
from strata_compile.planner.bound import lower_bound_us
from strata_compile.planner.budgets import empty_card, shortfall
from strata_compile.planner.cpu_share import best_cpu_share, first_cpu_share
from strata_compile.planner.fastest import fastest
from strata_compile.planner.miss_curves import divide_for_swapping
from strata_compile.planner.options import POLICIES, PlanOptions
from strata_compile.planner.placement import Placement, layout_of, peer_seats
from strata_compile.planner.prediction import predict
from strata_compile.planner.problem import Problem, check_inputs
from strata_compile.planner.relaxation import Relaxation
from strata_compile.planner.rules import by_rule
from strata_compile.planner.stages import Split, best_splits
from strata_compile.planner.workload import Workload, workload_of

_DEFAULT_OPTIONS = PlanOptions()


def plan(
    model: Model,
    machine: Machine,
    profiles: Sequence[Profile] | None = None,
    options: PlanOptions = _DEFAULT_OPTIONS,
) -> Manifest:
    """Places the experts by the chosen policy, and records how that compares with what else was possible."""
    check_inputs(model, machine, options)
    profiles = profiles or ()
    problem = Problem(
        model, machine, options, workload_of(model, profiles), choose_chunk_tokens(model, machine)
    )
    while problem.chunk_tokens > LEAST_CHUNK_TOKENS:
        with suppress(InputError):  # it may fit with less scratch
            return _solve(problem, profiles)
        problem = replace(problem, chunk_tokens=max(problem.chunk_tokens // 8, LEAST_CHUNK_TOKENS))
    return _solve(problem, profiles)


def _solve(problem: Problem, profiles: Sequence[Profile]) -> Manifest:
    model, machine, options = problem.model, problem.machine, problem.options
    if options.cpu_share is None:
        problem = problem.with_cpu_share(first_cpu_share(problem))
    policy = options.policy or POLICIES[0]
    relaxation = Relaxation(problem)
    splits = _splits(problem, relaxation)
    found = fastest(problem, splits)
    placement = _without_idle_spares(problem, _place(problem, policy, found, splits))
    cpu_share = options.cpu_share or 0.0
    if options.cpu_share is None and placement.on_host.any():
        cpu_share = best_cpu_share(problem, placement)
        if cpu_share != problem.costs.cpu_share:
            problem = problem.with_cpu_share(cpu_share)
            splits = _splits(problem, relaxation)  # their bounds hold for one share only
    settings = Settings(
        policy=policy,
        layout=layout_of(placement.seats),
        chunk_tokens=problem.chunk_tokens,
        static=options.static,
        context=options.context_tokens,
        cpu_share=float(cpu_share),
    )
    bound_us = lower_bound_us(problem, relaxation, splits)
    prediction = predict(problem, profiles, policy, placement, found, bound_us)
    return Manifest(model, machine, settings, prediction, placement.laid_out(model), _heat(problem.workload))


def _place(problem: Problem, policy: str, found: Sequence[Placement], splits: Sequence[Split]) -> Placement:
    if policy != "fastest":
        return by_rule(problem, policy)
    if not found:
        raise _why_nothing_fits(problem, splits)
    if problem.replays_swaps and found[0].on_host.any():
        return divide_for_swapping(problem, found[0])
    return found[0]


def _splits(problem: Problem, relaxation: Relaxation) -> list[Split]:
    return best_splits(problem, relaxation) if "split" in problem.layouts else []


def _why_nothing_fits(problem: Problem, splits: Sequence[Split]) -> InputError:
    """The shortfall of the layout that comes nearest to fitting."""
    choices = [split.seats for split in splits]
    for primary in problem.primaries():
        if "single" in problem.layouts:
            choices.append(peer_seats(problem.model, primary))
        elif "peer" in problem.layouts:
            choices += [peer_seats(problem.model, primary, [peer]) for peer in problem.peers(primary)]
    tightest = [
        min(
            (empty_card(problem, seat, alone=len(seats) == 1, fetches=seat.role != "peer") for seat in seats),
            key=lambda card: card.budget_bytes,
        )
        for seats in choices
    ]
    nearest = max(tightest, key=lambda card: card.budget_bytes)
    if nearest.budget_bytes < 0:
        return shortfall(problem, nearest)
    return InputError(
        "No peer has room for an expert, so there is no peer layout.\n"
        "Raise --peer-slots or the card's limits in the machine file, or drop --layout and --peer-device."
    )


def _without_idle_spares(problem: Problem, placement: Placement) -> Placement:
    seats = placement.seats
    cards = tuple(
        empty_card(
            problem, seat, alone=len(seats) == 1, fetches=bool((placement.spots == 2 * index + 1).any())
        )
        for index, seat in enumerate(seats)
    )
    return replace(placement, cards=cards)


def _heat(workload: Workload) -> tuple[tuple[int, ...], ...]:
    if workload.basis == "uniform":
        return ()
    return tuple(map(tuple, workload.whole_heat.tolist()))
