"""A whole answer, with its figures."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from strata_compile.engine.generator import Ending, Generator, Piece
from strata_compile.engine.sampling import Logprobs
from strata_compile.engine.tools.calls import CallPart, whole_calls
from strata_compile.runtime.experts import LoadedExperts


class HitCounter:
    """Counts routed experts from the moment that it is made. Making and reading one wait for the cards."""

    def __init__(self, experts: LoadedExperts) -> None:
        self._experts = experts
        self._earlier_hits, self._earlier_misses = self._totals()

    def hits_and_misses(self) -> tuple[int, int]:
        hits, misses = self._totals()
        return hits - self._earlier_hits, misses - self._earlier_misses

    def _totals(self) -> tuple[int, int]:
        usage = self._experts.usage()
        return sum(each.hits for each in usage), sum(each.misses for each in usage)


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: list[int]
    ending: Ending
    backend: str
    prompt_tokens: int
    reused_tokens: int  # those of the prompt that an earlier one had left, and that count for no speed
    prompt_tokens_per_s: float
    decode_tokens_per_s: float | None  # this and the next are None where there is only one token
    miss_rate: float | None
    reasoning: str
    calls: list[CallPart]  # each one whole
    logprobs: list[Logprobs]  # for each token, if they were asked for
    drafted_tokens: int
    accepted_tokens: int  # of those


def follow_answer(
    pieces: Iterator[Piece], generator: Generator, show: Callable[[Piece], None] | None = None
) -> Answer:
    """The first piece comes from the prompt, and each other from a step. Showing one is not timed."""
    experts, taken, seconds = generator.decoder.experts, list[Piece](), []
    ending, start = None, time.perf_counter()
    while not ending:
        piece = next(pieces)
        seconds.append(time.perf_counter() - start)
        if show:
            show(piece)
        if not taken:
            counter = HitCounter(experts)
        taken.append(piece)
        ending, start = piece.ending, time.perf_counter()
    next(pieces, None)  # which keeps what was computed
    experts.check()
    request = generator.request
    assert request
    hits, misses = counter.hits_and_misses()
    # On a card the first step may capture a graph, so it counts only if it is the only one.
    steps = seconds[1 + (experts.backend == "cuda") :] or seconds[1:]
    return Answer(
        text="".join(piece.text for piece in taken),
        tokens=[piece.token for piece in taken],
        ending=ending,
        backend=experts.backend,
        prompt_tokens=len(request.prompt),
        reused_tokens=request.reused_tokens,
        prompt_tokens_per_s=(len(request.prompt) - request.reused_tokens) / seconds[0],
        decode_tokens_per_s=len(steps) / sum(steps) if steps else None,
        miss_rate=misses / (hits + misses) if hits + misses else None,
        reasoning="".join(piece.reasoning for piece in taken),
        calls=whole_calls(part for piece in taken for part in piece.calls),
        logprobs=[piece.logprobs for piece in taken if piece.logprobs],
        drafted_tokens=request.drafted_tokens,
        accepted_tokens=request.accepted_tokens,
    )
