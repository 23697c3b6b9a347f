"""From an answer's tokens to its pieces of text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from strata_compile.engine.decoder import Decoder, Request, most_tokens
from strata_compile.engine.grammar import Grammar, Grammars
from strata_compile.engine.reasoning import Phase
from strata_compile.engine.sampling import GREEDY, Logprobs, Sampling
from strata_compile.engine.text import TextStream
from strata_compile.engine.tools.calls import Calling, CallPart
from strata_compile.formats.tokenizer import Tokenizer

Ending = Literal["stop", "length"]


@dataclass(frozen=True)
class Piece:
    token: int
    text: str  # what became certain with this token, which may be nothing
    ending: Ending | None  # of the last piece
    reasoning: str = ""  # as `text`, of what the model thinks before it answers
    logprobs: Logprobs | None = None  # if the request asks for them
    calls: tuple[CallPart, ...] = ()  # as `text`, of calls to tools


class Writer:
    """Makes the pieces of one answer, and knows when it ends."""

    def __init__(self, request: Request, text: TextStream, stop_tokens: frozenset[int], most: int) -> None:
        self._request, self._text, self._stop_tokens, self._left = request, text, stop_tokens, most

    @property
    def stop_string(self) -> str | None:
        return self._text.stop_string

    def piece(self, token: int) -> Piece:
        """Of the request's latest token, so before the decoder's next step."""
        self._left -= 1
        text, complete = self._text, self._request.is_complete
        stop, full = token in self._stop_tokens, not self._left and not complete
        reasoning, certain = text.add(None if stop else token, last=stop or full)
        calls = text.calls
        if complete and not (stop or text.stopped):  # as if the stop token had come, which alone could
            thought, rest = text.add(None, last=True)
            reasoning, certain, calls = reasoning + thought, certain + rest, calls + text.calls
        ending: Ending | None = "stop" if stop or complete or text.stopped else "length" if full else None
        return Piece(token, certain, ending, reasoning, self._request.latest_logprobs, calls)


class Generator:
    """A decoder and its tokenizer."""

    def __init__(self, decoder: Decoder, tokenizer: Tokenizer) -> None:
        self.decoder, self.tokenizer, self.stop_tokens = decoder, tokenizer, tokenizer.stop_tokens
        self.grammars = Grammars(tokenizer, decoder.vocabulary)
        self.request: Request | None = None  # the latest of `generate`

    def writer(
        self,
        request: Request,
        stops: Sequence[str],
        phase: Phase | None,
        calling: Calling | None = None,
        *,
        special: bool = False,
    ) -> Writer:
        """`special` shows special tokens too."""
        text = TextStream(self.tokenizer, stops, special, request.prompt, phase, calling)
        return Writer(request, text, self.stop_tokens, most_tokens(request, self.decoder.context))

    def generate(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        sampling: Sampling = GREEDY,
        stops: Sequence[str] = (),
        *,
        special: bool = False,
        phase: Phase | None = None,
        calling: Calling | None = None,
        grammar: Grammar | None = None,
        logprobs: int | None = None,
    ) -> Iterator[Piece]:
        """Up to `max_tokens` pieces, as far as the context lasts, for a decoder that has no other user.

        An answer that is dropped ends when the next begins, since a finalizer may run in any thread.
        """
        decoder = self.decoder
        if self.request:
            decoder.end(self.request)
        request = self.request = Request(prompt, max_tokens, sampling, grammar=grammar, logprobs=logprobs)
        decoder.add(request)
        writer, ending = self.writer(request, stops, phase, calling, special=special), None
        while not ending:
            for _, result in decoder.step():
                if isinstance(result, Exception):
                    raise result
                piece = writer.piece(result)
                yield piece
                ending = piece.ending
        decoder.end(request)
