"""Reuses what a prompt shares with the one before it, without changing a bit of the result."""

from collections.abc import Callable, Iterator, Sequence

import torch
from transformers import PreTrainedModel

from strata_compile.integrations.generation.cache import SequenceCache
from strata_compile.integrations.generation.stepper import Stepper


class PrefixCache:
    """A token's bits depend on the chunk that it was computed in.

    So a prompt's length alone decides where it is cut, and only equal leading chunks are reused: never
    what decoding added. Others may continue the stepper's sequence, but not start another.
    """

    def __init__(self, stepper: Stepper, least_tokens: int | None = None) -> None:
        """`least_tokens` comes from `least_chunk`. Without it, prompts are cut as the stepper cuts them."""
        self.reused_tokens = 0  # of the latest prompt
        self._stepper, self._least_tokens = stepper, least_tokens or stepper.chunk_tokens
        self._chunks: list[Sequence[int]] = []
        self._prompt_tokens = 0  # of the prompt that those chunks were computed for

    def forget(self) -> None:
        """Call it after any failure, which may have left the cache half written."""
        self._chunks.clear()

    def read(self, prompt: Sequence[int], wanted: Callable[[], bool] = lambda: True) -> torch.Tensor | None:
        """Makes the stepper hold the prompt, and gives its logits. None once it is no longer `wanted`."""
        spans = _cut(len(prompt), self._stepper.chunk_tokens, self._least_tokens)
        chunks = [tuple(prompt[span]) for span in spans]
        shared, most = 0, min(len(self._chunks), len(chunks) - 1)  # the last one runs, for its logits
        if not self._stepper.rope.alike(self._prompt_tokens, self._stepper.length, len(prompt)):
            most = 0
        self._prompt_tokens = len(prompt)
        while shared < most and chunks[shared] == self._chunks[shared]:
            shared += 1
        self._stepper.keep(sum(map(len, chunks[:shared])))
        self.reused_tokens = self._stepper.length
        self._chunks = list(chunks[:shared]) if self.reused_tokens else []
        logits = None
        for chunk in chunks[len(self._chunks) :]:
            if not wanted():
                return None
            logits = self._stepper.extend(chunk, len(prompt))
            self._chunks.append(chunk)
        return logits


def least_chunk(lm: PreTrainedModel, wanted: int) -> int | None:
    """None where a cache could never go back to such a chunk's end.

    A cut would then only cost time, and some recurrent layers would start afresh at it.
    """
    return wanted if SequenceCache(config=lm.config).rewind(wanted + 1, wanted) else None


def _cut(tokens: int, most: int, least: int) -> Iterator[slice]:
    """Each chunk streams the misses, so it is the largest that fits: `most`, or `least` times a power of 2.

    With 4,096 and 512, a prompt of 7,000 is 4,096 + 2,048 + 512 + 344.
    """
    start = 0
    while left := tokens - start:
        size = min(left, most)
        if least <= size < most:
            size = least << ((size // least).bit_length() - 1)
        yield slice(start, start + size)
        start += size
