"""A quick guess at a host's time for every range of layers, with its cards taken as one."""

from dataclasses import replace

import numpy as np

from strata_compile.formats.dense_estimates import bytes_by_layer
from strata_compile.planner.arrays import Floats
from strata_compile.planner.budgets import empty_card, slot_room
from strata_compile.planner.cpu_share import with_first_share
from strata_compile.planner.placement import Seat
from strata_compile.planner.problem import Problem
from strata_compile.planner.relaxation import Relaxation


def estimate_us(problem: Problem, relaxation: Relaxation) -> Floats:
    """[first layer, end layer], for the whole model on one host. Infinite for a range without experts."""
    problem = with_first_share(problem, problem.gpus if "peer" in problem.layouts else problem.gpus[:1])
    model, costs, gpu = problem.model, problem.costs, problem.gpus[0]
    first, end = np.triu_indices(model.layer_count + 1, 1)
    rows = np.searchsorted([layer.index for layer in model.layers], np.arange(model.layer_count + 1))

    bare = replace(problem, options=replace(problem.options, reserves=()))
    cards = [empty_card(bare, Seat(g, "stage", range(0)), alone=True, fetches=False) for g in problem.gpus]
    room_bytes = np.full(len(first), sum(max(card.budget_bytes, 0) for card in cards))
    if problem.machine.gpus[gpu].expert_budget_bytes is None:
        before = np.cumsum([0, *bytes_by_layer(model, problem.options.context_tokens)])
        room_bytes = (room_bytes - (before[end] - before[first])).clip(min=0)
    slots = np.array(sum(slot_room(problem, card) for card in cards))

    floor, dense_us = relaxation.floor(costs.alone_us(gpu)), costs.dense_before_us(gpu)
    time_us = floor.least_us(rows[first], rows[end], room_bytes, slots) + dense_us[end] - dense_us[first]

    table = np.full((model.layer_count + 1,) * 2, np.inf)
    table[first, end] = np.where(rows[first] < rows[end], time_us, np.inf)
    return table
