"""Cuts a prompt for stages that work at once, each on another chunk.

While the first chunk goes in and the last comes out, some stages are idle. So the chunks are many, and take
equal times, which makes later ones shorter. None is so short that its experts are read for too few rows.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

from strata_compile.formats.graph.operators import Attend, Linear, ModelGraph, RoutedExperts
from strata_compile.formats.kernels.slot import slot_matrices
from strata_compile.formats.model import Model
from strata_compile.formats.plans.flow import CHUNKS_A_HANDOFF

_ATTENTION_COST = 0.45  # of one of its products, in a matrix's. From Qwen3-30B at 4k and 32k on an H200


@dataclass(frozen=True)
class RowCost:
    """In products."""

    fixed: float
    by_position: float

    @classmethod
    def of(cls, model: Model, graph: ModelGraph, layers: range) -> "RowCost":
        expert = sum(each.rows * each.columns for each in slot_matrices(model, model.layers[0]))
        fixed, attention = 1, 0
        for each in (each for each in graph.operators if each.layer in layers):
            if isinstance(each, Linear):
                fixed += math.prod(each.weight.shape)
            elif isinstance(each, RoutedExperts):
                fixed += model.top_k * expert
            elif isinstance(each, Attend) and each.sliding_window is None and each.blocks is None:
                attention += 2 * each.heads * each.head_dim
        return cls(fixed, _ATTENTION_COST * attention)

    def between(self, start: int, end: int) -> float:
        return (end - start) * (self.fixed + self.by_position * (start + end) / 2)

    def rows_for(self, start: int, cost: float) -> float:
        """The inverse of `between`."""
        first = self.fixed + self.by_position * start
        return 2 * cost / (first + math.sqrt(first * first + 2 * self.by_position * cost))


def flowing_chunks(
    cost: RowCost, prompt: range, start: int, stages: int, sizes: range
) -> list[tuple[int, int]]:
    """The spans from `start` on. `sizes` has the rows that a chunk should have, and only the last chunk's may
    lie between them."""
    share = cost.between(prompt.start, prompt.stop) / (CHUNKS_A_HANDOFF * (stages - 1))
    cuts, least, most, unit = [start], sizes[0], sizes[-1], sizes.step
    while left := prompt.stop - cuts[-1]:
        rows = min(max(math.ceil(cost.rows_for(cuts[-1], share) / unit) * unit, least), most)
        if left < rows + least:  # or too little would be left
            rows = left if left <= most else -(-left // (2 * unit)) * unit
        cuts.append(cuts[-1] + rows)
    return list(pairwise(cuts))
