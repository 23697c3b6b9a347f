"""Tokens replayed against fixed residents: misses, each card's load, and what the time goes on."""

from dataclasses import dataclass

import numpy as np

from strata_compile.formats.errors import InputError
from strata_compile.formats.manifest import Manifest, Times, Wait
from strata_compile.formats.profile import Profile
from strata_compile.planner.arrays import Floats, Ints
from strata_compile.planner.cost import CAUSES, CostModel, LayerTimes
from strata_compile.planner.line_up import tokens_of
from strata_compile.planner.placement import Placement, placement_of
from strata_compile.planner.tokens import count_uses


@dataclass(frozen=True)
class Load:
    gpu: int
    hits: int
    misses: int  # of experts whose home it is
    busy_us: float  # per token


@dataclass(frozen=True)
class Replay:
    tokens: int
    miss_rate: float  # per routed expert, 0 to 1
    loads: tuple[Load, ...]
    times: Times


def simulate(manifest: Manifest, profile: Profile) -> Replay:
    tokens = tokens_of(profile, manifest.model)
    if tokens is None:
        raise InputError(f"{profile.origin} has no tokens to replay. Give a trace.")
    costs = CostModel(manifest.model, manifest.machine, manifest.settings.cpu_share)
    return replay(costs, placement_of(manifest), tokens)


def replay(costs: CostModel, placement: Placement, tokens: Ints) -> Replay:
    """`tokens` is [layers, tokens, top_k]."""
    seats = placement.seats
    times = LayerTimes(costs, seats)
    totals = np.zeros(times.spots, np.int64)
    busy_us, waits_us = np.zeros(len(seats) + 1), np.zeros((len(seats) + 1, len(CAUSES)))
    for row, sizes in enumerate(count_uses(placement.spots, times.spots)):
        uses = times.uses(placement.spots[row], tokens[row])
        totals += uses.sum(axis=1)
        busy_us += times.owners_us(row, sizes, uses).mean(axis=1)
        waits_us += _waits_us(times, row, sizes, uses)

    owners = [*(seat.gpu for seat in seats), None]
    waits = [Wait(owners[o], CAUSES[c], rounded_us(us)) for (o, c), us in np.ndenumerate(waits_us)]
    return Replay(
        tokens=tokens.shape[1],
        miss_rate=round(float(totals[1::2].sum() / max(totals.sum(), 1)), 6),
        loads=tuple(
            Load(seat.gpu, int(totals[2 * index]), int(totals[2 * index + 1]), rounded_us(busy_us[index]))
            for index, seat in enumerate(seats)
        ),
        times=Times(
            expert_us=rounded_us(waits_us.sum()),
            dense_us=rounded_us(sum(map(costs.dense_us, seats))),
            handoff_us=rounded_us(sum(map(costs.handoff_us, seats))),
            waits=tuple(sorted((wait for wait in waits if wait.us), key=lambda wait: -wait.us)),
        ),
    )


def rounded_us(time_us: float) -> float:
    """The last bits of a sum may vary with the CPU, and a manifest must not."""
    return round(float(time_us), 3)


def _waits_us(times: LayerTimes, row: int, sizes: Ints, uses: Ints) -> Floats:
    """[cards + 1, causes]: a layer's mean time, charged to whichever owner was slowest for each token."""
    owners_us = times.owners_us(row, sizes, uses)
    slowest = owners_us.argmax(axis=0)
    waits_us = np.zeros((len(owners_us), len(CAUSES)))
    for card, route_us in enumerate(times.route_us(row, sizes)):
        hits, misses = uses[2 * card : 2 * card + 2, (slowest == card) & (owners_us[card] > 0)]
        waits_us[card] = times.parts_us[:, row, card, hits, misses].sum(axis=1)
        waits_us[card, CAUSES.index("launches")] += route_us * len(hits)
    waits_us[-1, CAUSES.index("misses")] = owners_us[-1, slowest == len(owners_us) - 1].sum()
    return waits_us / len(slowest)
