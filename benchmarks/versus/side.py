"""What every side is put through."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]

CHECKED_STEPS, _SETTLING_STEPS, _PROMPT_RUNS = 8, 4, 3
_ENOUGH_S = 2.0  # a slow side stops early


@dataclass(frozen=True)
class Work:
    """In tokens."""

    prompts: tuple[int, ...] = (4096,)  # rising
    warm_up: int = 128
    timed: int = 256
    timed_late: int = 64
    short_prompt: int = 32
    scored: int = 0  # the length of a prompt whose every token's logits are compared

    @property
    def context(self) -> int:
        return max(self.prompts[-1] + 256, self.short_prompt + CHECKED_STEPS + self.warm_up + self.timed)


@dataclass(frozen=True)
class Decode:
    logits: Logits  # after the prompt and after each of the first steps
    tokens_per_s: float


@dataclass(frozen=True)
class Prompt:
    tokens_per_s: float
    then: Decode


def rate(times: Sequence[float], sequences: int = 1) -> float:
    """Tokens a second, of steps that ended at these times."""
    return sequences * (len(times) - 1) / (times[-1] - times[0])


class Side(ABC):
    """All sides are fed the same tokens, whatever they choose, and so see nearly the same routing."""

    @abstractmethod
    def read(self, prompt: Sequence[int]) -> Logits:
        """Starts a new sequence."""

    @abstractmethod
    def logits_after(self, token: int) -> Logits: ...

    @abstractmethod
    def choice_after(self, token: int) -> int:
        """The greedy one."""

    def touch(self, prompt: Sequence[int]) -> None:
        """Makes it compile, capture and allocate all that it will for so many tokens at a time."""
        self.read(prompt)
        for token in prompt[:2]:
            self.logits_after(token)
            self.choice_after(token)

    def short(self, work: Work, tokens: Sequence[int]) -> Decode:
        first = self.read(tokens[: work.short_prompt])
        return self._decode(first, tokens[work.short_prompt :], work.warm_up, work.timed)

    def long(self, work: Work, tokens: Sequence[int], length: int) -> Prompt:
        """The first run warms up, unless it is slow enough to stand for all."""
        seconds: list[float] = []
        while len(seconds) <= _PROMPT_RUNS and sum(seconds) < 1.5 * _ENOUGH_S:
            began = time.perf_counter()
            first = self.read(tokens[:length])
            seconds.append(time.perf_counter() - began)
        then = self._decode(first, tokens[length:], _SETTLING_STEPS, work.timed_late)
        return Prompt(length / float(np.median(seconds[1:] or seconds)), then)

    def _decode(self, first: Logits, tokens: Sequence[int], warm_up: int, timed: int) -> Decode:
        """The mean counts, since misses come in bursts."""
        logits = np.stack([first, *map(self.logits_after, tokens[:CHECKED_STEPS])])
        if not (np.isfinite(logits).all() and logits.any()):
            raise RuntimeError("its logits are zeros, or are not numbers")
        for token in tokens[CHECKED_STEPS:][:warm_up]:
            self.choice_after(token)
        fed, began, steps = tokens[CHECKED_STEPS + warm_up :][:timed], time.perf_counter(), 0
        for token in fed:
            self.choice_after(token)
            steps += 1
            if (seconds := time.perf_counter() - began) > _ENOUGH_S:
                break
        return Decode(logits, steps / seconds)
