"""Text on its way out of a model, token by token."""

from collections.abc import Sequence

from strata_compile.formats.tokenizer import Tokenizer

_MOST_CHARACTER_BYTES = 4


class _Channels:
    """gpt-oss writes messages, each after a header that names a channel. Only "final" is the answer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        marks = tokenizer.added_tokens
        self._tokenizer, self._message = tokenizer, marks.get("<|message|>")
        self._openers = {marks.get("<|start|>"), marks.get("<|channel|>")}
        self._header: list[int] | None = None
        self._in_answer = True

    def is_answer(self, token: int) -> bool:
        if self._message is not None and token in self._openers:
            self._header, self._in_answer = [], False
        elif self._header is not None and token == self._message:
            self._in_answer = self._tokenizer.decode(self._header).startswith("final")
            self._header = None
        elif self._header is not None:
            self._header.append(token)
        return self._in_answer


class TextStream:
    """Holds back part of a character, and what may become a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str], special: bool, prompt: Sequence[int] = ()
    ) -> None:
        self.stopped = False
        self._tokenizer, self._stops, self._special = tokenizer, [stop for stop in stops if stop], special
        self._channels = _Channels(tokenizer)
        self._hidden = frozenset() if special else _control_tokens_outside(tokenizer, self._stops)
        # Decoding depends on the token before, so the ids start with some whose text is already out.
        ends = (list(prompt[-count:]) for count in range(1, _MOST_CHARACTER_BYTES + 1))
        self._ids = next((end for end in ends if "\ufffd" not in self._decode(end)), [])
        self._decoded, self._held = len(self._ids), ""

    def add(self, token: int | None, *, last: bool = False) -> str:
        """The text that is now certain. A stop string and what follows it never come out."""
        if token is not None and (self._special or self._channels.is_answer(token)):
            self._ids.append(token)
        new = self._decode(self._ids)[len(self._decode(self._ids[: self._decoded])) :]
        text = self._held + new
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        if last:
            return text
        if not new or new.endswith("\ufffd"):
            return ""
        del self._ids[: self._decoded]
        self._decoded = len(self._ids)
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        certain = next(starts, len(text))
        self._held = text[certain:]
        return text[:certain]

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode([token for token in ids if token not in self._hidden])


def _control_tokens_outside(tokenizer: Tokenizer, stops: Sequence[str]) -> frozenset[int]:
    """A control token that a stop string spells counts as text, or that string could never be found."""
    spelled = (token for text, token in tokenizer.added_tokens.items() if any(text in stop for stop in stops))
    return tokenizer.control_tokens.difference(spelled)
