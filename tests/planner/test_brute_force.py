"""The search, the bound and the cost model against trying everything, on cases small enough for that."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from strata_compile.formats.units import MIB
from strata_compile.planner.options import PlanOptions
from strata_compile.planner.plan import plan
from support import brute_force
from support.plans import machine_of, skewed_tokens, toy_gpu, toy_model, trace_of

SEEDS = range(40)


@cache
def solved(seed):
    """A random case's plan, its time by the independent model, and the least time of any plan."""
    rng = np.random.default_rng(seed)
    cards, experts, layers = [(1, 5, 3), (2, 4, 2), (2, 4, 3), (3, 3, 2)][seed % 4]
    blob_bytes = (rng.choice([2, 3, 4], layers) * rng.choice([MIB // 4, 2 * MIB])).tolist()
    model = toy_model(blob_bytes, experts=experts, dense_bytes=int(rng.choice([0, 12 * MIB])))
    model = replace(model, hidden=4096)
    gpus = [
        toy_gpu(
            int(rng.uniform(0.1, 1.5) / cards * experts * sum(blob_bytes)),
            max_experts=rng.choice([None, None, experts]),
            gb_per_s=rng.choice([300, 900, 1800]),
            link_gb_per_s=rng.choice([3, 25, 50]),
        )
        for _ in range(cards)
    ]
    machine, cpu_share, ids = machine_of(*gpus), [0, 0, 0, 0.5, 1][seed % 5], skewed_tokens(model, 500, seed)
    manifest = plan(model, machine, [trace_of(model, ids)], PlanOptions(static=True, cpu_share=cpu_share))
    return (
        manifest,
        brute_force.manifest_us(manifest, ids),
        brute_force.best_us(model, machine, cpu_share, ids),
    )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sweep(seed=range(8))
def test_the_prediction_is_true_and_the_best_plan_lies_between_it_and_the_bound(seed):
    manifest, planned_us, best_us = solved(seed)
    assert manifest.prediction.fixed_us == pytest.approx(planned_us, abs=0.002)
    if manifest.settings.cpu_share in (0, 1):  # else whole experts go one way or the other
        assert manifest.prediction.times.token_us == pytest.approx(planned_us, abs=0.002)
    assert manifest.prediction.bound_us - 0.002 <= best_us <= planned_us + 1e-9


@pytest.mark.exhaustive
def test_the_search_is_at_or_near_the_best():
    excess = np.array([planned_us / best_us - 1 for _, planned_us, best_us in map(solved, SEEDS)])
    assert np.median(excess) < 1e-9
    assert excess.mean() < 0.01
    assert excess.max() < 0.05


def test_the_bound_is_near_the_best_for_one_card():
    """With several, it also supposes that every token's experts divide among them in the best way."""
    ratios = [manifest.prediction.bound_us / best_us for manifest, _, best_us in map(solved, SEEDS[::4])]
    assert np.median(ratios) > 0.85
