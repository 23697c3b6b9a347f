"""The policy by which slots follow the workload. `simulate` and the cpu back end run this code, and
templates/route.cuh is held to it by a test. All of it is integers, so that they agree exactly.

A *cache* is one layer's experts at home on one card, and a *step* is one call of that layer on a chunk of
tokens. An expert's score is its rate of use over about 8 steps, plus twice that over about 128, plus an
eighth of its rate in the profile. Of two equal scores, the lower id counts as lower.

In a step, the misses are taken in rising score. The CPU takes its share from the start, and caches nothing.
From the end, as many as possible evict the lowest-scored residents that the step does not use. Those between
go through spare slots. An expert that is not pinned is never evicted, and is the CPU's whenever it misses.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.manifest import HEAT_TOKENS, Manifest

ALWAYS = 1 << 19  # the rate of an expert that every step uses
WHOLE_SHARE = 1 << 16
_FAST_SHIFT, _SLOW_SHIFT, _PRIOR_SHIFT = 3, 7, 3
_ID_BITS, _LAST = 32, 1 << 62

Flags = NDArray[np.bool_]
Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Outcome:
    """What became of the experts that a step used and that were not resident, [caches, experts] each."""

    fetched: Flags
    on_cpu: Flags


@dataclass
class Caches:
    """Some caches that step together. Arrays are [caches, experts]."""

    at_home: Flags
    resident: Flags
    pinned: Flags
    prior: Integers
    fast: Integers
    slow: Integers
    credit: Integers  # [caches]: the part of a miss that the CPU is owed
    cpu_share: int  # of WHOLE_SHARE
    static: bool

    @classmethod
    def of(cls, manifest: Manifest, places: Sequence[tuple[int, int]]) -> "Caches":
        """As a load starts them, for each (gpu, layer), with every expert pinned."""
        shape = len(places), manifest.model.experts
        at_home, resident, heat = np.zeros(shape, bool), np.zeros(shape, bool), np.zeros(shape, np.int64)
        held = {(card.gpu, slots.layer): slots for card in manifest.cards for slots in card.layers}
        rows = {layer.index: row for layer, row in zip(manifest.model.layers, manifest.heat, strict=False)}
        for cache, place in enumerate(places):
            resident[cache, list(held[place].residents)] = True
            at_home[cache, [*held[place].residents, *held[place].on_host]] = True
            heat[cache] = np.minimum(rows.get(place[1], 0), HEAT_TOKENS)
        settings = manifest.settings
        return cls.start(at_home, resident, heat, settings.cpu_share, static=settings.static)

    @classmethod
    def start(
        cls, at_home: Flags, resident: Flags, heat: Integers, cpu_share: float, *, static: bool
    ) -> "Caches":
        """`heat` is each expert's uses in HEAT_TOKENS tokens of the profile."""
        prior = np.minimum(heat, HEAT_TOKENS) * (ALWAYS // HEAT_TOKENS)
        state = np.zeros_like(prior), prior.copy(), np.zeros(len(prior), np.int64)
        return cls(at_home, resident, at_home.copy(), prior, *state, round(cpu_share * WHOLE_SHARE), static)

    def step(self, routed: Flags) -> Outcome:
        used = routed & self.at_home
        self.fast += (used * ALWAYS - self.fast) >> _FAST_SHIFT
        self.slow += (used * ALWAYS - self.slow) >> _SLOW_SHIFT
        missed = used & ~self.resident
        if not missed.any():
            return Outcome(missed, missed)

        score = self.fast + 2 * self.slow + (self.prior >> _PRIOR_SHIFT)

        def lowest(among: Flags, counts: Integers) -> Flags:
            chosen = np.zeros_like(among)
            if len(rows := np.flatnonzero(counts)):
                # With the id in its low bits no two keys are equal, so a sort that is not stable will do.
                keys = np.where(among[rows], score[rows] << _ID_BITS | np.arange(score.shape[1]), _LAST)
                chosen[rows] = keys <= np.sort(keys)[np.arange(len(rows)), counts[rows] - 1, None]
            return chosen

        fetchable = missed & self.pinned
        shared, self.credit = np.divmod(self.credit + self.cpu_share * fetchable.sum(axis=1), WHOLE_SHARE)
        fetched = fetchable & ~lowest(fetchable, shared)
        if not self.static:
            idle = self.resident & self.pinned & ~used
            swaps = np.minimum(fetched.sum(axis=1), idle.sum(axis=1))
            self.resident &= ~lowest(idle, swaps)
            self.resident |= fetched & ~lowest(fetched, fetched.sum(axis=1) - swaps)
        return Outcome(fetched, missed & ~fetched)
