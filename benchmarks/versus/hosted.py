"""llama.cpp with all experts on the host. Pinning them is slow, so one process serves several cases."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.versus.card import CardMemory
from benchmarks.versus.llama import Flags
from benchmarks.versus.worker import Worker
from strata_compile.formats.models.source import read_model


class Hosted:
    def __init__(self, memory: CardMemory, idle_bytes: int) -> None:
        """`idle_bytes` is what the card holds with no side on it."""
        self.worker, self.idle_bytes, self._memory = Worker("llama:Llama", {}), idle_bytes, memory
        self._taken_bytes: dict[tuple[int, int], int] = {}

    def load(self, peer: Path, file: Path, *, on_card: bool) -> None:
        self.worker.begin("load", peer, file, read_model(str(file)).layer_count, on_card)
        self.worker.finish()

    def bytes_without_experts(self, context: int, micro_batch: int, tokens: Sequence[int]) -> int:
        """While it is alone on the card."""
        if (context, micro_batch) not in self._taken_bytes:
            self.worker.call("open", context, Flags(micro_batch))
            self.worker.call("touch", tokens[:micro_batch])
            self._taken_bytes[context, micro_batch] = self._memory.settled_bytes() - self.idle_bytes
            self.worker.call("close")
        return self._taken_bytes[context, micro_batch]
