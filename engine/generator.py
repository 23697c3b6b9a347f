"""The token loop."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from strata_compile.engine.decoder import Decoder, Wanted
from strata_compile.engine.reasoning import Phase
from strata_compile.engine.sampling import GREEDY, Sampling
from strata_compile.engine.text import TextStream
from strata_compile.formats.batch import NO_TOKEN
from strata_compile.formats.errors import InputError, StrataError
from strata_compile.formats.tokenizer import Tokenizer

Ending = Literal["stop", "length"]


@dataclass(frozen=True)
class Piece:
    token: int
    text: str  # what became certain with this token, which may be nothing
    ending: Ending | None  # of the last piece
    reasoning: str = ""  # as `text`, of what the model thinks before it answers


class Generator:
    """Answers one prompt at a time."""

    def __init__(self, decoder: Decoder, tokenizer: Tokenizer) -> None:
        self.decoder, self.tokenizer, self.stop_tokens = decoder, tokenizer, tokenizer.stop_tokens

    def warm_up(self) -> None:
        """Runs each kind of step, so that the first answer runs as all others do. It keeps no token."""
        context = self.decoder.context
        prompt = [0] * min(2, context)
        for sampling in (GREEDY, Sampling(temperature=1)):
            self.decoder.forget()
            for token in islice(self.decoder.tokens(prompt, sampling, _always), min(3, context - 1)):
                self._require_token(token)
        self.decoder.forget()

    def generate(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        sampling: Sampling = GREEDY,
        stops: Sequence[str] = (),
        *,
        special: bool = False,
        phase: Phase | None = None,
        wanted: Wanted | None = None,
    ) -> Iterator[Piece]:
        """Up to `max_tokens` pieces, as far as the context lasts. `special` shows special tokens too.

        There are none if, between two chunks of the prompt, the answer is no longer `wanted`.
        """
        self.check(prompt)
        most = min(max_tokens, self.decoder.context - len(prompt))
        text = TextStream(self.tokenizer, stops, special, prompt, phase)
        for count, token in enumerate(self.decoder.tokens(prompt, sampling, wanted or _always), 1):
            self._require_token(token)
            stop, full = token in self.stop_tokens, count == most
            reasoning, certain = text.add(None if stop else token, last=stop or full)
            ending: Ending | None = "stop" if stop or text.stopped else "length" if full else None
            yield Piece(token, certain, ending, reasoning)
            if ending:
                return

    def check(self, prompt: Sequence[int]) -> None:
        """Refuses a prompt that cannot run. Any thread may ask."""
        context, vocabulary = self.decoder.context, self.decoder.vocabulary
        if not 0 < len(prompt) < context:
            raise InputError(f"The prompt has {len(prompt):,} tokens. It needs from 1 to {context - 1:,}.")
        if not 0 <= min(prompt) <= max(prompt) < vocabulary:
            raise InputError(f"The prompt has tokens that are not among the model's {vocabulary:,}.")

    def _require_token(self, token: int) -> None:
        if token == NO_TOKEN:
            self.decoder.forget()
            raise StrataError(
                "The model's logits are not numbers. Check the artifact with `strata-compile verify`."
            )


def _always() -> bool:
    return True
