"""Text on its way out of a model, token by token."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from strata_compile.engine.reasoning import Channels, Phase, Tagged, reasoning_tags, start_of_any
from strata_compile.engine.tools.calls import Calling, CallPart
from strata_compile.engine.tools.parser import CallParser
from strata_compile.engine.tools.syntaxes import HARMONY
from strata_compile.formats.tokenizer import Tokenizer

_MOST_CHARACTER_BYTES = 4


class TextStream:
    """Holds back part of a character, and what may become a tag or a stop string.

    Without a `phase` the prompt is no chat, and tags are text. With `special`, all is the answer.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        special: bool,
        prompt: Sequence[int] = (),
        phase: Phase | None = None,
        calling: Calling | None = None,
    ) -> None:
        self.stopped = False
        self.stop_string: str | None = None  # the one that was found
        self.calls: tuple[CallPart, ...] = ()  # the parts that the latest `add` made certain
        self._calls = _Calls(tokenizer, calling) if calling and not special else None
        self._stops, self._held = [stop for stop in stops if stop], ""
        self._hidden = frozenset() if special else _control_tokens_outside(tokenizer, self._stops)
        harmony = calling is not None and calling.syntax is HARMONY
        self._channels = None if special else Channels(tokenizer, harmony, harmony and phase == "start")
        tags = None if special else reasoning_tags(tokenizer)
        self._tagged = Tagged(tokenizer, tags, phase) if tags and phase else None
        before = [token for token in prompt[-_MOST_CHARACTER_BYTES:] if token not in self._hidden]
        self._text, self._aside = _Characters(tokenizer, before), _Characters(tokenizer, [])

    def add(self, token: int | None, *, last: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that are now certain. Only the answer ends at a stop string."""
        part = self._channels.part_of(token) if self._channels and token is not None else "answer"
        calls, finished = self._calls, last and token is None
        called = self._channels.called if self._channels and token is not None else None
        if calls and self._tagged and token in calls.ending_reasoning:
            self._tagged.close()
        awaited = token is not None and self._tagged and self._tagged.awaits(token)
        if token in self._hidden and not awaited and not (calls and calls.awaits(token)):
            token = None
        aside = self._aside.add(token if part == "reasoning" else None, last)
        reasoning, answer = "", self._text.add(token if part == "answer" else None, last)
        if self._tagged:
            reasoning, answer = self._tagged.split(answer, token, last)
        if calls:
            answer, self.calls = calls.split(answer, token, called, last, finished)
            self.stopped = calls.parser.done
        return aside + reasoning, self._before_a_stop(self._held + answer, last or self.stopped)

    def _before_a_stop(self, text: str, last: bool) -> str:
        if found := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            self.stopped, (at, self.stop_string) = True, min(found)
            return text[:at]
        certain = len(text) if last else start_of_any(text, self._stops)
        self._held = text[certain:]
        return text[:certain]


class _Calls:
    """Gives the parser the answer's text, and says which of it came as one token."""

    def __init__(self, tokenizer: Tokenizer, calling: Calling) -> None:
        syntax, added = calling.syntax, tokenizer.added_tokens
        markers = tokenizer.markers
        self.parser = CallParser(calling, markers)
        self._starting = {added[m]: m for m in markers if any(m in start for start in syntax.starts)}
        self._own = {added[m] for m in markers if any(m in tag for tag in syntax.tags)}
        first = {token for token, marker in self._starting.items() if syntax.starts[0].startswith(marker)}
        self.ending_reasoning = first if syntax.ends_reasoning else set()

    def awaits(self, token: int | None) -> bool:
        """Such a token must be spelled out, even if it is a special one."""
        return self.parser.in_call or token in self._own

    def split(
        self, text: str, token: int | None, called: str | None, last: bool, finished: bool
    ) -> tuple[str, tuple[CallPart, ...]]:
        """Harmony's headers have many forms. That of a call, to the function `called`, is given in one."""
        marker = "" if token is None else self._starting.get(token, "")
        if called:
            marker = HARMONY.begin[0] + called + HARMONY.named
            text += marker
        return self.parser.add(text, marker, last, finished)


class _Characters:
    """A `DecodeStream` that can end, and that outlives a byte which is part of no character."""

    def __init__(self, tokenizer: Tokenizer, before: list[int]) -> None:
        """Decoding depends on the text `before`, of which one whole character is enough."""
        self._pipeline, self._decode = tokenizer.codec.pipeline, tokenizer.decode
        ends = (before[-count:] for count in range(1, len(before) + 1))
        self._stream = DecodeStream(next((end for end in ends if "\ufffd" not in self._decode(end)), []))
        self._held: list[int] = []

    def add(self, token: int | None, last: bool) -> str:
        """The whole characters that are new."""
        new: str | None = None
        if token is not None:
            self._held.append(token)
            try:
                new = self._stream.step(self._pipeline, token)
            except Exception:  # of no narrower type: in SentencePiece, a stray byte spoils those before it
                self._stream, new = DecodeStream([token]), self._decode(self._held)
        if new is None and not last:
            return ""
        held, self._held = self._held, []
        return new or self._decode(held)


def _control_tokens_outside(tokenizer: Tokenizer, stops: Sequence[str]) -> frozenset[int]:
    """A control token that a stop string spells counts as text, or that string could never be found."""
    spelled = (token for text, token in tokenizer.added_tokens.items() if any(text in stop for stop in stops))
    return tokenizer.control_tokens.difference(spelled)
