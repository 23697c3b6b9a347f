"""The kernels that multiply one token or a window by the experts in their slots."""

from collections.abc import Mapping
from dataclasses import replace

from strata_compile.formats.launch import Kernel, LaunchTable, LayerKernels
from strata_compile.formats.model import Model
from strata_compile.runtime.cuda.arguments import CallArguments
from strata_compile.runtime.cuda.lane import Lane

# The chance that another token has a pair's expert. On an H200, two tokens of Qwen3-30B take 15 µs apart and
# 18 as a window, and four take the same either way.
_MOST_SHARED = 0.1
_DOWN_WAVES = 2  # some of its blocks start late; on an H200 a second wave makes up for that, by up to 5%


class FewRows:
    """A pair without a slot is passed over. `early` lets the first kernel start while the one before runs."""

    def __init__(self, model: Model, launches: LaunchTable, capacity: Mapping[str, int]) -> None:
        self._model, self._capacity, self._early = model, capacity, launches.dependent_launch

    def gate_up(self, kernels: LayerKernels, arguments: CallArguments, lane: Lane, *, early: bool) -> None:
        if self._go_apart(arguments.tokens) and kernels.gate_up:
            lane.launch(
                kernels.gate_up, arguments, grid_yz=(self._model.top_k, arguments.tokens), early=early
            )
        else:
            lane.launch(kernels.prepare, arguments, grid_yz=(1, arguments.tokens), early=early)
            self._launch(kernels.window_gate_up, arguments, lane, waves=1, early=self._early)

    def down_to_rows(
        self, kernels: LayerKernels, arguments: CallArguments, lane: Lane, *, early: bool
    ) -> None:
        """A row for each pair, which `combine` sums."""
        self._launch(kernels.window_down, arguments, lane, waves=_DOWN_WAVES, early=early)

    def summing_down(self, kernels: LayerKernels, tokens: int) -> Kernel | None:
        """One that does `combine`'s work too, if every pair has a slot. Its grid is (blocks, 1, tokens)."""
        return kernels.down if self._go_apart(tokens) else None

    def _go_apart(self, tokens: int) -> bool:
        """Where tokens seldom share an expert, each goes by itself, which takes two kernels fewer."""
        return (tokens - 1) * self._model.top_k <= _MOST_SHARED * self._model.experts

    def _launch(
        self, kernel: Kernel, arguments: CallArguments, lane: Lane, *, waves: int, early: bool
    ) -> None:
        most = kernel.blocks * arguments.tokens * self._model.top_k
        lane.launch(
            replace(kernel, blocks=min(waves * self._capacity[kernel.name], most)), arguments, early=early
        )
