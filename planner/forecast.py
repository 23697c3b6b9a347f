"""How a placement fares on the workload: with swapping where the plan and the traces allow it."""

from strata_compile.planner.placement import Placement
from strata_compile.planner.problem import Problem
from strata_compile.planner.traffic import Traffic, cached_traffic, fixed_traffic


def forecast(problem: Problem, placement: Placement) -> Traffic:
    workload, cpu_share = problem.workload, problem.costs.cpu_share
    if problem.replays_swaps:
        return cached_traffic(
            placement, workload.whole_heat, workload.runs, cpu_share, static=False, balances=problem.balances
        )
    return fixed_traffic(placement, workload.tokens, cpu_share)
