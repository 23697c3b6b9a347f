"""The share of the misses that the CPU computes, where the user has not fixed it."""

import numpy as np

from strata_compile.planner.forecast import forecast
from strata_compile.planner.placement import Placement
from strata_compile.planner.problem import Problem
from strata_compile.planner.simulate import expert_us, rounded_us
from strata_compile.planner.traffic import Traffic

_SHARES = tuple(step / 16 for step in range(17))
# What the CPU computes is not cached, so misses grow with its share: by these factors, on real traces with
# a profile from other work. A plan's own traces would hide that, since its first residents suit them.
_GROWTH = {0: 1.0, 0.5: 1.06, 0.75: 1.14, 0.875: 1.21, 0.9375: 1.3, 1: 2.8}


def first_cpu_share(problem: Problem) -> float:
    """For the search, before there is a placement: the CPU and the links would finish together."""
    cpu_bytes_per_s = problem.machine.host.bandwidth_bytes_per_s or 0
    links = [gpu.link_bytes_per_s for gpu in problem.machine.gpus]
    links_bytes_per_s = sum(links) if "peer" in problem.layouts else max(links)
    return cpu_bytes_per_s / (cpu_bytes_per_s + links_bytes_per_s)


def best_cpu_share(problem: Problem, placement: Placement) -> float:
    """The least of the shares with which this placement is fastest."""
    if problem.machine.host.bandwidth_bytes_per_s is None:
        return 0.0
    traffic = forecast(problem.with_cpu_share(0), placement)
    none = np.zeros_like(traffic.hits)
    all_hit_us = expert_us(problem.costs, placement, Traffic(traffic.hits + traffic.misses, none, none))

    def time_us(share: float) -> float:
        growth = 1.0 if problem.options.static else np.interp(share, list(_GROWTH), list(_GROWTH.values()))
        divided_us = expert_us(problem.costs, placement, traffic.divided(share))
        return rounded_us(divided_us + (growth - 1) * abs(divided_us - all_hit_us))

    return min(_SHARES, key=time_us)
