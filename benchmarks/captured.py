"""A transformers model on its static cache, whose step is one replay of a CUDA graph."""

import warnings
from collections.abc import Callable, Sequence

import torch
from transformers import PreTrainedModel, StaticCache

from strata_compile.integrations.generation.stepper import last_logits

Step = Callable[[], torch.Tensor]


class CapturedStepper:
    """Where a step on a card cannot be captured, `uncaptured` says why after the first."""

    def __init__(self, lm: PreTrainedModel, capacity: int) -> None:
        self.length = 0
        self.replay: Step | None = None
        self.uncaptured: str | None = None
        self._lm, self._cache = lm, StaticCache(config=lm.config, max_cache_len=capacity)
        self._token = torch.zeros((1, 1), dtype=torch.long, device=lm.device)

    def extend(self, ids: Sequence[int]) -> torch.Tensor:
        self.length += len(ids)
        return last_logits(self._lm, torch.tensor([ids], device=self._lm.device), self._cache)

    def step(self, token: int) -> torch.Tensor:
        """The next step may overwrite the result."""
        self.length += 1
        self._token.fill_(token)
        if self.replay:
            return self.replay()
        if self.uncaptured or not self._token.is_cuda:
            return self._forward()
        result, waited = _rehearse(self._forward)
        if waited:
            self.uncaptured = "a step needs the host"
        else:
            self.replay = _capture(self._forward, self._token.device)
        return result

    def _forward(self) -> torch.Tensor:
        return last_logits(self._lm, self._token, self._cache)


def _rehearse(step: Step) -> tuple[torch.Tensor, bool]:
    """Runs the step and tells whether it waited for the card, since a failed capture spoils torch."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = step()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return result, any("called a synchronizing" in str(each.message) for each in caught)


def _capture(step: Step, device: torch.device) -> Step:
    """A capture runs nothing, so the cache stays as it is."""
    graph = torch.cuda.CUDAGraph()
    # Relaxed, since the collector may free one of the runtime's buffers meanwhile.
    with (
        torch.cuda.device(device),
        torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="relaxed"),  # type: ignore[no-untyped-call]
    ):
        result = step()

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    return replay
