"""Reuses what a prompt shares with the one before it, without changing a bit of the result."""

from collections.abc import Callable, Sequence

import torch

from strata_compile.integrations.generation_step import Stepper


class PrefixCache:
    """A token's bits depend on the chunk that it was computed in.

    So prompts are cut on a fixed grid, and only whole chunks are reused: never a prompt's shorter last
    chunk, nor what decoding added. Others may step the stepper, but not reset or extend it.
    """

    def __init__(self, stepper: Stepper) -> None:
        self.reused_tokens = 0  # of the latest prompt
        self._stepper = stepper
        self._chunks: list[Sequence[int]] = []

    def forget(self) -> None:
        """Call it after any failure, which may have left the cache half written."""
        self._chunks.clear()

    def read(self, prompt: Sequence[int], wanted: Callable[[], bool] = lambda: True) -> torch.Tensor | None:
        """Makes the stepper hold the prompt, and gives its logits. None once it is no longer `wanted`."""
        size = self._stepper.chunk_tokens
        chunks = [tuple(prompt[start : start + size]) for start in range(0, len(prompt), size)]
        shared, most = 0, min(len(self._chunks), len(chunks) - 1)  # the last one runs, for its logits
        while shared < most and chunks[shared] == self._chunks[shared]:
            shared += 1
        self._stepper.keep(shared * size)
        self.reused_tokens = self._stepper.length
        del self._chunks[self.reused_tokens // size :]
        logits = None
        for chunk in chunks[len(self._chunks) :]:
            if not wanted():
                return None
            logits = self._stepper.extend(chunk)
            if len(chunk) == size:
                self._chunks.append(chunk)
        return logits
