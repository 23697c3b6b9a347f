"""One sequence's KV cache, and the two ways to extend it: a prompt in chunks, and a step of one token."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from transformers import PreTrainedModel

from strata_compile.formats.errors import InputError
from strata_compile.integrations.generation.graph import Step, capture, rehearse
from strata_compile.integrations.generation.transformers_pass import (
    TransformersPass,
    longest_chunk,
    why_not_static,
)
from strata_compile.integrations.rope import RopeScaling

Then = Callable[[torch.Tensor], torch.Tensor]  # what a step makes of its logits, without waiting for the card


def just_logits(logits: torch.Tensor) -> torch.Tensor:
    return logits


class Steps(Protocol):
    """What generating needs of a `Stepper`."""

    capacity: int
    rope: RopeScaling

    @property
    def remark(self) -> str | None: ...

    def reset(self) -> None: ...

    def extend(self, ids: Sequence[int]) -> torch.Tensor: ...

    def step(self, token: int, then: Then = just_logits) -> torch.Tensor: ...


class Pass(Protocol):
    """A way to run the model, with the cache that it needs. Logits are float32 [vocabulary]."""

    capturable: bool
    obstacle: str | None  # why a step on a card cannot be captured

    def reset(self) -> None: ...

    def rewind(self, length: int, kept: int) -> bool:
        """From `length` tokens to the first `kept`. False, with nothing changed, where that state is lost."""

    def extend(self, ids: torch.Tensor) -> torch.Tensor:
        """Appends ids [1, tokens]."""

    def prepare(self, token: int, position: int) -> None:
        """The host's part of a step, which no graph holds."""

    def step(self) -> torch.Tensor: ...


class Stepper:
    """On CUDA, each step after the first is one replay of a graph.

    Where that cannot be, `uncaptured` says why, at the latest after the first step.
    """

    def __init__(
        self,
        lm: PreTrainedModel,
        capacity: int,
        chunk_tokens: int = 512,
        *,
        compiled: bool = False,
        static: bool | None = None,
    ) -> None:
        """`capacity` is in tokens. On a card, the step is `compiled` on request. `static` asks for one kind
        of cache, and is never compiled."""
        self.capacity, self.length = capacity, 0
        self.chunk_tokens = longest_chunk(lm, chunk_tokens, capacity)
        self.rope, self._device = RopeScaling(lm), lm.device
        # A family that cannot be compiled has no graph either, which `remark` tells.
        can_compile = static is None and lm.device.type == "cuda" and not why_not_static(lm)
        self._pass: Pass = TransformersPass(lm, capacity, static=static, compiled=compiled and can_compile)
        self._uncompiled = can_compile and not compiled
        self.uncaptured = self._pass.obstacle
        self._replays: dict[Then, Step] = {}

    @property
    def remark(self) -> str | None:
        """Why decoding is slower than it might be."""
        if self.uncaptured:
            return f"Decoding runs without a CUDA graph, which is slower: {self.uncaptured}."
        return "Try --compile, which makes decoding faster." if self._uncompiled else None

    @property
    def captured(self) -> bool:
        return bool(self._replays)

    def reset(self) -> None:
        """Forgets the sequence, and keeps the graphs."""
        self.length = 0
        self._pass.reset()

    def keep(self, tokens: int) -> None:
        """Forgets all but the first `tokens`, or everything where the cache cannot go back. See `length`."""
        if tokens and (tokens == self.length or self._pass.rewind(self.length, tokens)):
            self.length = tokens
        else:
            self.reset()

    def extend(self, ids: Sequence[int], prompt_tokens: int = 0) -> torch.Tensor:
        """Appends at least one token, and gives the logits [vocabulary] after the last.

        `prompt_tokens` is the length of the whole prompt, if more of it follows.
        """
        self._claim(len(ids))
        with self.rope.for_length(max(self.length, prompt_tokens)):
            for chunk in torch.split(torch.tensor([ids], device=self._device), self.chunk_tokens, dim=1):
                logits = self._pass.extend(chunk)
        return logits

    def step(self, token: int, then: Then = just_logits) -> torch.Tensor:
        """As `extend`, for one token after a prompt. Each `then` has a graph, which includes it.

        The next step may overwrite the result.
        """
        self._claim(1)
        self._pass.prepare(token, self.length - 1)
        if replay := self._replays.get(then):
            return replay()

        def step() -> torch.Tensor:
            return then(self._pass.step())

        if self.uncaptured or not self._pass.capturable:
            return step()
        result, waited = rehearse(step)
        if waited:
            self.uncaptured = "a step needs the host, for an embedding table there or in transformers' code"
        else:
            self._replays[then] = capture(step, self._device)
        return result

    def _claim(self, tokens: int) -> None:
        require_room(tokens, self.length, self.capacity)
        self.length += tokens


def require_room(tokens: int, length: int, capacity: int) -> None:
    if not 0 < tokens <= capacity - length:
        raise InputError(f"Cannot add {tokens:,} tokens to {length:,} in a cache of {capacity:,}.")
