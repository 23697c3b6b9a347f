"""How an answer's tokens are chosen."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from strata_compile.formats.errors import InputError
from strata_compile.runtime.model.steps import Draw

COLDEST = 1e-5  # below this temperature, the result would be the likeliest token anyway
_SINGLE = np.finfo(np.float32)
_LIKELIEST = Draw()


@dataclass(frozen=True)
class Sampling:
    """The defaults are greedy, and filter nothing. They apply in the order listed."""

    repetition_penalty: float = 1.0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        ranges = {
            "repetition_penalty": (0 < self.repetition_penalty < math.inf, "above 0"),
            "temperature": (0 <= self.temperature < math.inf, "from 0 up"),
            "top_k": (self.top_k >= 0, "from 0 up"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
            "min_p": (0 <= self.min_p <= 1, "from 0 to 1"),
            "seed": (0 <= (self.seed or 0) < 2**64, "from 0 to 2^64 - 1"),
        }
        for name, (within, wanted) in ranges.items():
            if not within:
                raise InputError(
                    f"{name.replace('_', '-')} is {getattr(self, name)}. Give a number {wanted}."
                )


GREEDY = Sampling()


def sampling_with(suggested: Mapping[str, float], seed: int | None, **given: float | None) -> Sampling:
    """Unless greedy is asked for, what is not given is as the model's files suggest."""
    suggested = {} if given.get("temperature") == 0 else suggested
    chosen = {"temperature": 1.0, **suggested} | {
        name: each for name, each in given.items() if each is not None
    }
    return Sampling(top_k=int(chosen.pop("top_k", 0)), seed=seed, **chosen)


class Draws:
    """A `Draw` for each token of one answer."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], vocabulary: int) -> None:
        self._penalty = _as_single(sampling.repetition_penalty)
        temperature = _as_single(sampling.temperature) if sampling.temperature >= COLDEST else 0.0
        self._filters = temperature, min(sampling.top_k, vocabulary), sampling.top_p, sampling.min_p
        self._random = np.random.default_rng(sampling.seed) if temperature else None
        self._seen = None
        if self._penalty != 1:
            self._seen = np.zeros(vocabulary, np.bool_)
            self._seen[list(prompt)] = True

    def after(self, token: int) -> Draw:
        """For the token that follows this one."""
        if self._seen is not None:
            self._seen[token] = True
        elif self._random is None:
            return _LIKELIEST
        return Draw(self._penalty, self._seen, *self._filters, self._random.random() if self._random else 0.0)


def _as_single(positive: float) -> float:
    """A card takes it as float32, where it must become neither 0 nor infinite."""
    return min(max(positive, float(_SINGLE.tiny)), float(_SINGLE.max))
