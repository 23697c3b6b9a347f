"""From logits to the next token."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from strata_compile.engine.sampling import COLDEST, Sampling
from strata_compile.formats.batch import NO_TOKEN

_LARGEST_WEIGHT = 2.0**40  # leaves room in 63 bits for the sum over any vocabulary


class Sampler:
    """Chooses tokens on the logits' device, and never waits for it.

    An answer's settings and random numbers lie in tensors, so two CUDA graphs serve all answers.
    """

    def __init__(self, vocabulary: int, most_tokens: int, device: torch.device) -> None:
        self._settings = torch.ones(4, dtype=torch.float64, device=device)
        self._last_rank = torch.zeros(1, dtype=torch.long, device=device)
        self._seen = torch.zeros(vocabulary, dtype=torch.bool, device=device)
        self._draws = torch.zeros(most_tokens, dtype=torch.float64, device=device)
        self._drawn = torch.zeros(1, dtype=torch.long, device=device)

    def start(self, prompt: Sequence[int], sampling: Sampling) -> Callable[[torch.Tensor], torch.Tensor]:
        """A function from float32 logits [vocabulary] to the answer's next id, or to NO_TOKEN."""
        greedy = sampling.temperature < COLDEST
        if greedy and sampling.repetition_penalty == 1:
            return _likeliest
        temperature, vocabulary = max(sampling.temperature, COLDEST), len(self._seen)
        settings = sampling.repetition_penalty, temperature, sampling.top_p, sampling.min_p
        self._settings.copy_(torch.tensor(settings, dtype=torch.float64))
        self._last_rank.fill_(min(sampling.top_k or vocabulary, vocabulary) - 1)
        self._seen.zero_().index_fill_(0, torch.tensor(prompt, device=self._seen.device), True)
        draws = np.random.default_rng(sampling.seed).random(len(self._draws)) * (not greedy)
        self._draws.copy_(torch.from_numpy(draws))
        self._drawn.zero_()
        return self._draw

    def _draw(self, logits: torch.Tensor) -> torch.Tensor:
        penalty, temperature, top_p, min_p = self._settings
        wide = logits.double()
        scores = torch.where(self._seen, torch.where(wide < 0, wide * penalty, wide / penalty), wide)
        ordered, ids = scores.float().nan_to_num().sort(descending=True, stable=True)
        ratios = ((ordered.double() - ordered[0]) / temperature).exp()
        # Integers, since a card adds floats up in an order that varies.
        weights = (ratios * _LARGEST_WEIGHT).long() * (ordered >= ordered.gather(0, self._last_rank))
        sums = weights.cumsum(0)
        kept = (weights * (sums - weights < top_p * sums[-1]) * (ratios >= min_p)).sum()
        target = (self._draws.gather(0, self._drawn) * kept).long().minimum(kept - 1)
        token = ids.gather(0, torch.searchsorted(sums, target, right=True))
        self._seen.index_fill_(0, token, True)
        self._drawn.add_(1)
        return torch.where(logits.max().isfinite(), token[0], NO_TOKEN)


def _likeliest(logits: torch.Tensor) -> torch.Tensor:
    peak, token = logits.max(dim=0)
    return torch.where(peak.abs() < math.inf, token, NO_TOKEN)
