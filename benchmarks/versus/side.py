"""What both sides are put through, and how their logits are compared."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from benchmarks.versus.routing import sequence

Logits = NDArray[np.float32]

# Relative L2. Rounding gives a few hundredths, and wrong experts or wrong positions give over 0.2.
MOST_APART = 0.1
_CHECKED_STEPS, _SETTLING_STEPS, _PROMPT_RUNS = 8, 4, 3
_ENOUGH_S = 4.0  # a slow side stops early


@dataclass(frozen=True)
class Work:
    """In tokens."""

    vocabulary: int
    warm_up: int = 128
    timed: int = 256
    timed_late: int = 64
    long_prompt: int = 4096
    short_prompt: int = 32

    @property
    def capacity(self) -> int:
        return self.long_prompt + 256

    @property
    def tokens(self) -> list[int]:
        """Both sides are fed these, whatever they choose, and so see nearly the same routing."""
        return sequence(self.vocabulary, 0, self.capacity + self.warm_up + self.timed)


@dataclass(frozen=True)
class Decode:
    logits: Logits  # [checked, vocabulary]
    tokens_per_s: float
    steps: int


@dataclass(frozen=True)
class Prompt:
    tokens_per_s: float
    runs: int  # after one to warm up; with 0, that one was slow enough to stand for all
    then: Decode


class Side(ABC):
    @abstractmethod
    def read(self, prompt: Sequence[int]) -> Logits:
        """Starts a new sequence."""

    @abstractmethod
    def logits_after(self, token: int) -> Logits: ...

    @abstractmethod
    def choice_after(self, token: int) -> int:
        """The greedy one."""

    def short(self, work: Work) -> Decode:
        tokens = work.tokens
        first = self.read(tokens[: work.short_prompt])
        return self._decode(first, tokens[work.short_prompt :], work.warm_up, work.timed)

    def long(self, work: Work) -> Prompt:
        tokens, seconds = work.tokens, []
        while len(seconds) <= _PROMPT_RUNS and sum(seconds) < 2 * _ENOUGH_S:
            began = time.perf_counter()
            first = self.read(tokens[: work.long_prompt])
            seconds.append(time.perf_counter() - began)
        then = self._decode(first, tokens[work.long_prompt :], _SETTLING_STEPS, work.timed_late)
        return Prompt(work.long_prompt / float(np.median(seconds[1:] or seconds)), len(seconds) - 1, then)

    def _decode(self, first: Logits, tokens: Sequence[int], warm_up: int, timed: int) -> Decode:
        """The mean counts, since misses come in bursts."""
        logits = np.stack([first, *map(self.logits_after, tokens[:_CHECKED_STEPS])])
        for token in tokens[_CHECKED_STEPS:][:warm_up]:
            self.choice_after(token)
        began, steps = time.perf_counter(), 0
        for token in tokens[_CHECKED_STEPS + warm_up :][:timed]:
            self.choice_after(token)
            steps += 1
            if (seconds := time.perf_counter() - began) > _ENOUGH_S:
                break
        return Decode(logits, steps / seconds, steps)


@dataclass(frozen=True)
class Agreement:
    apart: float  # at the worst position
    same_choices: int
    positions: int

    @property
    def holds(self) -> bool:
        """Random logits have near ties at the top, so some choices may differ."""
        return self.apart <= MOST_APART and 2 * self.same_choices > self.positions

    def __str__(self) -> str:
        return f"{self.apart:.3f}, {self.same_choices}/{self.positions}" + ("" if self.holds else " WRONG")


def compare(ours: Logits, theirs: Logits) -> Agreement:
    apart = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
    return Agreement(float(apart.max()), int((ours.argmax(axis=1) == theirs.argmax(axis=1)).sum()), len(ours))
