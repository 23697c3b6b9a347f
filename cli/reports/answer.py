"""An answer as it streams, and afterwards its figures. Importing this imports torch."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from strata_compile.integrations.generation.generator import Ending, Piece
from strata_compile.integrations.generation.hits import HitCounter
from strata_compile.integrations.generation.stepper import Steps
from strata_compile.runtime import Experts


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: list[int]
    ending: Ending | None
    backend: str
    prompt_tokens: int
    prompt_tokens_per_s: float
    decode_tokens_per_s: float | None  # this and the next are None where there is only one token
    miss_rate: float | None

    def closing_line(self, limit: str) -> str:
        """`limit` is what would have cut the answer short."""
        line = f"{self.backend} back end; "
        line += f"prompt: {self.prompt_tokens:,} tokens, {self.prompt_tokens_per_s:,.1f} tokens/s"
        line += f"; answer: {len(self.tokens):,} token{'s' * (len(self.tokens) > 1)}"
        if self.decode_tokens_per_s is not None and self.miss_rate is not None:
            line += f", {self.decode_tokens_per_s:,.1f} tokens/s, miss rate {self.miss_rate:.1%}"
        return line + (f"; cut short by {limit}" if self.ending == "length" else "")


def follow_answer(
    pieces: Iterator[Piece], prompt_tokens: int, experts: Experts, stepper: Steps, *, shown: bool
) -> Answer:
    """The first piece comes from the prompt, and each other from a step."""
    taken: list[Piece] = []
    seconds, start = [], time.perf_counter()
    for piece in pieces:
        seconds.append(time.perf_counter() - start)
        if not taken:
            counter = HitCounter(experts)
        taken.append(piece)
        if shown:
            print(piece.text, end="\n" if piece.ending else "", flush=True)
        start = time.perf_counter()
    experts.check()
    hits, misses = counter.hits_and_misses()
    # Without the step that captured the graph, unless it is the only one.
    steps = seconds[1 + stepper.captured :] or seconds[1:]
    return Answer(
        text="".join(piece.text for piece in taken),
        tokens=[piece.token for piece in taken],
        ending=taken[-1].ending,
        backend=experts.backend,
        prompt_tokens=prompt_tokens,
        prompt_tokens_per_s=prompt_tokens / seconds[0],
        decode_tokens_per_s=len(steps) / sum(steps) if steps else None,
        miss_rate=misses / (hits + misses) if hits + misses else None,
    )
