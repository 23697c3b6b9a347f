"""Reuses what a prompt shares with the sequence before it, as far as transformers' cache can go back."""

from collections.abc import Iterator, Sequence

import torch

from strata_compile.integrations.generation.stepper import Stepper


class PrefixCache:
    """Others may continue the stepper's sequence, but not start another."""

    def __init__(self, stepper: Stepper) -> None:
        self.reused_tokens = 0  # of the latest prompt
        self.tokens: list[int] = []  # the sequence's first. Whoever continues it may add to them
        self._stepper = stepper
        self._prompt_tokens = 0  # of the prompt that they were computed for

    def forget(self) -> None:
        """Call it after any failure, which may have left the cache half written."""
        self.tokens.clear()

    def read(self, prompt: Sequence[int]) -> Iterator[torch.Tensor]:
        """Makes the stepper hold the prompt. It gives the logits after each chunk."""
        stepper = self._stepper
        most = min(len(self.tokens), len(prompt) - 1)  # the last token runs, for its logits
        if not (stepper.continues and stepper.rope.alike(self._prompt_tokens, stepper.length, len(prompt))):
            most = 0
        stepper.keep(next((at for at in range(most) if prompt[at] != self.tokens[at]), most))
        self.reused_tokens, self._prompt_tokens = stepper.length, len(prompt)
        del self.tokens[stepper.length :]
        for start in range(stepper.length, len(prompt), stepper.chunk_tokens):
            chunk = prompt[start : start + stepper.chunk_tokens]
            logits = stepper.extend(chunk, len(prompt))
            self.tokens += chunk
            yield logits
