"""From logits to the next token."""

import math
from dataclasses import dataclass
from typing import cast

import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from strata_compile.formats.errors import InputError

_COLDEST = 1e-5  # below it, dividing may overflow, and the result would be the likeliest token anyway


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

    def generator(self, device: torch.device) -> torch.Generator:
        generator = torch.Generator(device)
        generator.seed() if self.seed is None else generator.manual_seed(self.seed)
        return generator


def sample(
    logits: torch.Tensor, seen: torch.Tensor, sampling: Sampling, generator: torch.Generator
) -> torch.Tensor:
    """From float32 logits [vocabulary] and the sequence so far [tokens] to one id, on the same device."""
    scores, ids = logits[None], cast(torch.LongTensor, seen[None])
    if sampling.repetition_penalty != 1:
        scores = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(ids, scores)
    if sampling.temperature < _COLDEST:
        return scores.argmax()
    scores = scores / sampling.temperature
    if sampling.top_k:
        scores = TopKLogitsWarper(sampling.top_k)(ids, scores)
    if sampling.top_p < 1:
        scores = TopPLogitsWarper(sampling.top_p)(ids, scores)
    if sampling.min_p:
        scores = MinPLogitsWarper(sampling.min_p)(ids, scores)
    return torch.multinomial(scores.softmax(dim=-1), 1, generator=generator)[0, 0]
