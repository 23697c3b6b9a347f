"""The time of a graph's dense part for a token or a window. benchmarks/planner.md has it in words."""

from functools import lru_cache

import numpy as np

from strata_compile.formats.graph.operators import ModelGraph
from strata_compile.formats.graph.weights import ngrams_of
from strata_compile.formats.machine import Gpu
from strata_compile.formats.manifest import Limit
from strata_compile.planner.arrays import Floats
from strata_compile.planner.timing.rates import Rates, rates_of
from strata_compile.planner.timing.work import ExpertWork, Work, work_of

PARTS: tuple[Limit, ...] = ("weights", "attention", "launches")
_BETWEEN_STEPS_US = 120  # the host writes the step's record, launches the graph and reads the token
_NGRAM_ROWS_US = 30  # and launches a second graph, while the first hides its reading of an n-gram table
_ROUND_US = 2.3  # a block asks for scattered tokens, waits for them and sums them
_WINDOW_LAUNCHES = 1.25  # a window's large projections take a kernel that prepares their input
_WINDOW_GROWTH = 0.8


def window_growth(rows: int) -> float:
    """Neighbours share experts, cached keys and decoded weights, so a window takes so many times a token."""
    return float(rows**_WINDOW_GROWTH)


def multiplying_us(work: Work | ExpertWork, rates: Rates, rows: int = 1) -> Floats:
    """Reading and arithmetic overlap, but not wholly where they take about as long."""
    return np.hypot(work.weight_bytes / rates.bytes, window_growth(rows) * work.decoded / rates.weights)


@lru_cache(maxsize=256)
def dense_parts_us(graph: ModelGraph, gpu: Gpu, context: int, rows: int = 1) -> Floats:
    """[PARTS, all layers]. The head counts as the last layer's, and an MTP layer only keeps its cache."""
    work = work_of(graph)
    steps_us = _steps_us(work, rates_of(gpu), context, rows) * ~work.drafting
    return np.stack([np.bincount(work.layer, part_us, graph.layer_count) for part_us in steps_us])


def draft_parts_us(graph: ModelGraph, gpu: Gpu, context: int) -> Floats:
    """[PARTS]: the MTP layer and its head, for one draft."""
    work = work_of(graph)
    return np.asarray(_steps_us(work, rates_of(gpu), context, 1) @ work.in_draft)


@lru_cache(maxsize=16)
def between_steps_us(graph: ModelGraph) -> float:
    return _BETWEEN_STEPS_US + _NGRAM_ROWS_US * (ngrams_of(graph) is not None)


def _steps_us(work: Work, rates: Rates, context: int, rows: int) -> Floats:
    """[PARTS, steps]"""
    looks = work.looks
    seen = np.minimum(looks.reach, context) * window_growth(rows)
    looking_us = seen * np.hypot(looks.cached_bytes / rates.bytes, looks.ops / rates.float_ops)
    return np.stack(
        [
            multiplying_us(work, rates, rows),
            work.by_step(np.hypot(looking_us, looks.rounds(context) * _ROUND_US)),
            work.launches * rates.launch_us * (_WINDOW_LAUNCHES if rows > 1 else 1),
        ]
    )
