"""What each token of one answer is drawn by: its sampling, its penalties so far, and its grammar."""

from collections import Counter, deque
from functools import partial

import numpy as np
from numpy.typing import NDArray

from strata_compile.engine.decoder import Request
from strata_compile.engine.sampling import COLDEST, Logprobs, Sampling
from strata_compile.formats.kernels.scratch import WINDOW_TOKENS
from strata_compile.runtime.model.steps import Bias, Draw

_SINGLE = np.finfo(np.float32)


class Draws:
    """`draw` is for the next token. It stays the same however often that step is tried.

    A token's random number depends only on its place in the answer, so drafts change no token.
    """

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
        self._uniforms = deque[float]()  # for the next tokens
        self._logits = None if request.logprobs is None else np.empty((WINDOW_TOKENS, vocabulary), np.float32)
        self._row = 0  # of the window, that the next token comes from
        self.draw = self._after([])

    def single(self) -> Draw:
        """For a pass without drafts."""
        self._row = 0
        return self.draw

    def window(self, drafts: list[int]) -> tuple[list[int], list[Draw]]:
        """The drafts that the grammar permits, and a draw before each of them and after the last."""
        self._row = 0
        if drafts and self._grammar:
            drafts = self._grammar.permitted(drafts)
        if (
            not (self._random or self._amounts or self._grammar)
            and self._seen is None
            and self._logits is None
        ):
            return drafts, [self.draw] * (1 + len(drafts))
        return drafts, [self.draw, *(self._after(drafts[: n + 1]) for n in range(len(drafts)))]

    def take(self, token: int) -> None:
        """It was drawn. This tells the request about it, and may raise `GrammarError`."""
        request = self._request
        if self._logits is not None:
            request.latest_logprobs = _logprobs(self._logits[self._row], token, request.logprobs or 0)
            self._row += 1
        if self._random:
            self._uniforms.popleft()
        if self._seen is not None:
            self._seen[token] = True
        if self._amounts:
            self._amounts.count(token)
        if self._grammar and self._grammar.take(token):
            request.is_complete = True
        elif self._random or self._amounts or self._grammar:
            self.draw = self._after([])

    def _after(self, drafts: list[int]) -> Draw:
        row, seen, uniform, allowed = len(drafts), self._seen, 0.0, None
        if self._random:
            while len(self._uniforms) <= row:
                self._uniforms.append(self._random.random())
            uniform = self._uniforms[row]
        if seen is not None and drafts:
            seen = seen.copy()
            seen[drafts] = True
        if self._grammar:
            allowed = partial(self._grammar.allowed_after, drafts) if drafts else self._grammar.allowed
        bias = self._amounts.bias(drafts) if self._amounts else None
        logits = None if self._logits is None else self._logits[row]
        return Draw(self._penalty, seen, *self._filters, uniform, bias, allowed, logits)


class _Amounts:
    """`logit_bias`, less the presence and frequency penalties of the answer's tokens."""

    def __init__(self, sampling: Sampling, vocabulary: int) -> None:
        self._sampling, self._counts, self._places = sampling, Counter[int](), dict[int, int]()
        self._tokens, self._amounts = np.empty(vocabulary, np.intp), np.empty(vocabulary, np.float32)
        for token, amount in sampling.logit_bias.items():
            self._set(token, amount)

    def count(self, token: int) -> None:
        self._counts[token] += 1
        self._set(token, self._amount(token, self._counts[token]))

    def bias(self, drafts: list[int]) -> Bias:
        """As if those had been counted too."""
        tokens, amounts = self._tokens[: len(self._places)], self._amounts[: len(self._places)]
        if not drafts:
            return Bias(tokens, amounts)
        counts = Counter(drafts)
        changed = [self._amount(token, self._counts[token] + more) for token, more in counts.items()]
        places = [self._places[token] for token in counts if token in self._places]
        return Bias(
            np.append(np.delete(tokens, places), list(counts)),
            np.append(np.delete(amounts, places), np.array(changed, np.float32)),
        )

    def _amount(self, token: int, count: int) -> float:
        sampling = self._sampling
        return sampling.logit_bias.get(token, 0) - (
            sampling.presence_penalty + sampling.frequency_penalty * count
        )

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
