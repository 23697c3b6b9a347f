"""Text on its way into a model, and on its way out token by token."""

from collections.abc import Mapping, Sequence
from typing import cast

from jinja2 import TemplateSyntaxError
from transformers import PreTrainedTokenizerBase

from strata_compile.formats.errors import InputError

_MOST_CHARACTER_BYTES = 4


def encode_prompt(
    tokenizer: PreTrainedTokenizerBase, prompt: str, *, system: str | None = None, raw: bool = False
) -> list[int]:
    """As a user's turn in the chat template, unless the model has none or `raw` is set."""
    if raw or not tokenizer.chat_template:
        if system is not None:
            raise InputError("A system message needs the chat template, and this prompt has none.")
        return list(tokenizer.encode(prompt, verbose=False))
    turns = [("system", system), ("user", prompt)]
    chat = [{"role": role, "content": content} for role, content in turns if content is not None]
    return encode_chat(tokenizer, chat)


def encode_chat(tokenizer: PreTrainedTokenizerBase, chat: Sequence[Mapping[str, str]]) -> list[int]:
    """The turns in the chat template, up to where the assistant's next one begins."""
    turns = [dict(turn) for turn in chat]
    try:
        text = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    except TemplateSyntaxError as error:
        raise InputError(f"The model's chat template is damaged in line {error.lineno}: {error}") from error
    except Exception as error:  # a template is a program, and may raise anything
        raise InputError(f"The model's chat template refuses this prompt: {error}") from error
    return list(tokenizer.encode(cast(str, text), add_special_tokens=False, verbose=False))


class _Channels:
    """gpt-oss writes messages, each after a header that names a channel. Only "final" is the answer."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        marks = tokenizer.get_added_vocab()
        self._tokenizer, self._message = tokenizer, marks.get("<|message|>")
        self._openers = {marks.get("<|start|>"), marks.get("<|channel|>")}
        self._header: list[int] | None = None
        self._in_answer = True

    def is_answer(self, token: int) -> bool:
        if self._message is not None and token in self._openers:
            self._header, self._in_answer = [], False
        elif self._header is not None and token == self._message:
            self._in_answer = cast(str, self._tokenizer.decode(self._header)).startswith("final")
            self._header = None
        elif self._header is not None:
            self._header.append(token)
        return self._in_answer


class TextStream:
    """Holds back part of a character, and what may become a stop string."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        stops: Sequence[str],
        special: bool,
        prompt: Sequence[int] = (),
    ) -> None:
        self.stopped = False
        self._tokenizer, self._stops, self._special = tokenizer, [stop for stop in stops if stop], special
        self._channels = _Channels(tokenizer)
        self._hidden = set() if special else _special_ids_outside(tokenizer, self._stops)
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
        shown = [token for token in ids if token not in self._hidden]
        return cast(str, self._tokenizer.decode(shown, clean_up_tokenization_spaces=False))


def _special_ids_outside(tokenizer: PreTrainedTokenizerBase, stops: Sequence[str]) -> set[int]:
    """A special token that a stop string spells counts as text, or that string could never be found."""
    added, named = tokenizer.added_tokens_decoder, set(tokenizer.all_special_ids)
    return {
        token
        for token, entry in added.items()
        if (entry.special or token in named) and not any(entry.content in stop for stop in stops)
    }
