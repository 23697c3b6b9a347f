"""The kernels that multiply one token or a window by the experts in their slots."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from strata_compile.formats.kernels.launch import MOST_TURN_THREADS, Kernel, LaunchTable, LayerKernels
from strata_compile.formats.model import Model
from strata_compile.runtime.cuda.device.stream import Stream
from strata_compile.runtime.cuda.experts.arguments import CallArguments

# The chance that another token has a pair's expert, up to which tokens go apart on any card.
_MOST_SHARED = 0.1
# From this architecture on, L2 keeps a shared expert's rows until all its pairs have read them. On an H200,
# three tokens of Qwen3-30B then take 22 µs apart, and 25 as a window.
_LARGE_L2_ARCH = 89
_LARGE_EXPERT_BYTES, _MOST_LARGE_TOKENS = 8 << 20, 4  # with more tokens, such experts are faster in a window
_DOWN_WAVES = 2  # some of its blocks start late; on an H200 a second wave makes up for that, by up to 5%
# Of blocks that are too large to take turns. On an H200, four rows of Flash-Next then take 20 µs and not 22.
_MOST_SUMMING_WAVES = 1.25


@cache
def _quickest_blocks(most: int, copies: int, capacity: int) -> int:
    """Fewer than the most take turns. A block's start costs about two, so mostly all are to run at once."""
    return min(range(most, 0, -1), key=lambda n: -(-n * copies // capacity) * (-(-most // n) + 2))


class FewRows:
    """A pair without a slot is passed over. `early` lets the first kernel start while the one before runs."""

    def __init__(self, model: Model, launches: LaunchTable, capacity: Mapping[str, int]) -> None:
        self._model, self._capacity, self._early = model, capacity, launches.dependent_launch
        self._has_large_l2 = int(launches.arch.removeprefix("sm_")) >= _LARGE_L2_ARCH
        self._expert_bytes = model.largest_slot_bytes

    def gate_up(
        self, kernels: LayerKernels, arguments: CallArguments, stream: Stream, *, early: bool
    ) -> None:
        grid_yz = self._model.top_k, arguments.tokens
        if kernel := self._apart(kernels.gate_up, kernels.few_gate_up, *grid_yz):
            stream.launch(kernel, arguments, grid_yz=grid_yz, early=early)
        else:
            stream.launch(kernels.prepare, arguments, grid_yz=(1, arguments.tokens), early=early)
            self._launch(kernels.window_gate_up, arguments, stream, waves=1, early=self._early)

    def down_to_rows(
        self, kernels: LayerKernels, arguments: CallArguments, stream: Stream, *, early: bool
    ) -> None:
        """A row for each pair, which `combine` sums."""
        self._launch(kernels.window_down, arguments, stream, waves=_DOWN_WAVES, early=early)

    def summing_down(self, kernels: LayerKernels, tokens: int) -> Kernel | None:
        """One that does `combine`'s work too, if every pair has a slot. Its grid is (blocks, 1, tokens)."""
        few, down = kernels.few_down, self._apart(kernels.down, kernels.few_down, 1, tokens)
        if not (few and down and down.blocks < few.blocks and down.threads > MOST_TURN_THREADS):
            return down
        return few if few.blocks * tokens <= _MOST_SUMMING_WAVES * self._capacity[few.name] else None

    def _apart(self, one: Kernel | None, few: Kernel | None, copies: int, tokens: int) -> Kernel | None:
        """The grid has `copies` of its blocks for each token."""
        if tokens == 1 or not few:
            return one
        blocks = _quickest_blocks(few.blocks, copies * tokens, self._capacity[few.name])
        return replace(few, blocks=blocks) if self._go_apart(tokens) else None

    def _go_apart(self, tokens: int) -> bool:
        """Whether each token goes by itself, which takes two kernels fewer than a window."""
        model = self._model
        if (tokens - 1) * model.top_k <= _MOST_SHARED * model.experts:
            return True
        gains = tokens <= _MOST_LARGE_TOKENS or self._expert_bytes < _LARGE_EXPERT_BYTES
        return self._has_large_l2 and gains

    def _launch(
        self, kernel: Kernel, arguments: CallArguments, stream: Stream, *, waves: int, early: bool
    ) -> None:
        most = kernel.blocks * arguments.tokens * self._model.top_k
        stream.launch(
            replace(kernel, blocks=min(waves * self._capacity[kernel.name], most)), arguments, early=early
        )
