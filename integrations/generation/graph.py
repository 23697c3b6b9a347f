"""Turns a step into a CUDA graph."""

import warnings
from collections.abc import Callable

import torch

Step = Callable[[], torch.Tensor]


def rehearse(step: Step) -> tuple[torch.Tensor, bool]:
    """Runs the step and tells whether it waited for the card, since a failed capture spoils torch's state."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = step()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return result, any("called a synchronizing" in str(each.message) for each in caught)


def capture(step: Step, device: torch.device) -> Step:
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
