"""What each token of one answer is drawn by: its sampling, its penalties so far, and its grammar."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from strata_compile.engine.decoder import Request
from strata_compile.engine.sampling import COLDEST, Logprobs, Sampling
from strata_compile.runtime.model.steps import Bias, Draw

_SINGLE = np.finfo(np.float32)


class Draws:
    """`draw` is for the next token. It stays the same however often that step is tried."""

    def __init__(self, request: Request, vocabulary: int) -> None:
        self._request, sampling = request, request.sampling
        self._penalty = _as_single(sampling.repetition_penalty)
        temperature = _as_single(sampling.temperature) if sampling.temperature >= COLDEST else 0.0
        self._filters = temperature, min(sampling.top_k, vocabulary), sampling.top_p, sampling.min_p
        self._random = np.random.default_rng(sampling.seed) if temperature else None
        self._seen = None
        if self._penalty != 1:
            self._seen = np.zeros(vocabulary, np.bool_)
            self._seen[list(request.prompt)] = True
        is_biased = sampling.logit_bias or sampling.presence_penalty or sampling.frequency_penalty
        self._amounts = _Amounts(sampling, vocabulary) if is_biased else None
        self._grammar = request.grammar.copy() if request.grammar else None
        self._logits = None if request.logprobs is None else np.empty(vocabulary, np.float32)
        self.draw = self._next()

    def take(self, token: int) -> None:
        """It was drawn. This tells the request about it, and may raise `GrammarError`."""
        request = self._request
        if self._logits is not None:
            request.latest_logprobs = _logprobs(self._logits, token, request.logprobs or 0)
        if self._seen is not None:
            self._seen[token] = True
        if self._amounts:
            self._amounts.count(token)
        if self._grammar and self._grammar.take(token):
            request.is_complete = True
        elif self._random or self._amounts or self._grammar:
            self.draw = self._next()

    def _next(self) -> Draw:
        uniform = self._random.random() if self._random else 0.0
        bias = self._amounts.bias() if self._amounts else None
        allowed = self._grammar.allowed if self._grammar else None
        return Draw(self._penalty, self._seen, *self._filters, uniform, bias, allowed, self._logits)


class _Amounts:
    """`logit_bias`, less the presence and frequency penalties of the answer's tokens."""

    def __init__(self, sampling: Sampling, vocabulary: int) -> None:
        self._sampling, self._counts, self._places = sampling, Counter[int](), dict[int, int]()
        self._tokens, self._amounts = np.empty(vocabulary, np.intp), np.empty(vocabulary, np.float32)
        for token, amount in sampling.logit_bias.items():
            self._set(token, amount)

    def count(self, token: int) -> None:
        sampling = self._sampling
        self._counts[token] += 1
        penalty = sampling.presence_penalty + sampling.frequency_penalty * self._counts[token]
        self._set(token, sampling.logit_bias.get(token, 0) - penalty)

    def bias(self) -> Bias:
        return Bias(self._tokens[: len(self._places)], self._amounts[: len(self._places)])

    def _set(self, token: int, amount: float) -> None:
        place = self._places.setdefault(token, len(self._places))
        self._tokens[place], self._amounts[place] = token, amount


def _logprobs(logits: NDArray[np.float32], token: int, count: int) -> Logprobs:
    peak, count = float(logits.max()), min(count, len(logits))
    log_total = peak + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))
    best = np.flatnonzero(logits >= np.partition(logits, -count)[-count]) if count else np.empty(0, np.intp)
    best = best[np.argsort(-logits[best], kind="stable")[:count]]
    likeliest = tuple((each, float(logits[each]) - log_total) for each in best.tolist())
    return Logprobs(float(logits[token]) - log_total, likeliest)


def _as_single(positive: float) -> float:
    """A card takes it as float32, where it must become neither 0 nor infinite."""
    return min(max(positive, float(_SINGLE.tiny)), float(_SINGLE.max))
