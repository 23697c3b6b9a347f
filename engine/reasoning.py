"""Tells a model's reasoning from its answer."""

import re
from dataclasses import dataclass
from typing import Literal

from strata_compile.formats.tokenizer import Tokenizer

# At the "start" a model may still begin to reason. Once that is "opened", no word of it is there yet.
Phase = Literal["start", "opened", "reasoning", "closed", "answer"]


@dataclass(frozen=True)
class Tags:
    opening: str
    closing: str


_TAGS = (
    Tags("<think>", "</think>"),
    Tags("<|channel>thought", "<channel|>"),
    Tags("[THINK]", "[/THINK]"),
    Tags("<seed:think>", "</seed:think>"),
)


def reasoning_tags(tokenizer: Tokenizer) -> Tags | None:
    sources = (tokenizer.added_tokens, *tokenizer.chat_templates.values())
    found = (tags for each in sources for tags in _TAGS if tags.opening in each or tags.closing in each)
    return next(found, None)


class Tagged:
    """Reasoning between two tags, at the start of a turn. The line ends around the tags are dropped."""

    def __init__(self, tokenizer: Tokenizer, tags: Tags, phase: Phase) -> None:
        self._tags, self._phase, self._held = tags, phase, ""
        added = tokenizer.added_tokens
        self._closer = added.get(tags.closing)
        self._opener = added.get(tags.opening.removesuffix("thought"))
        self._may_open = self._opener is None  # where the tag has a token, other tokens only quote it

    def awaits(self, token: int) -> bool:
        """Such a token must be spelled out, even if it is a special one."""
        if self._phase == "start":
            return token == self._opener
        return token == self._closer and self._phase in ("opened", "reasoning")

    def close(self) -> None:
        """Ends the reasoning, as a call does."""
        if self._phase in ("opened", "reasoning"):
            self._phase, self._held = "closed", self._held.rstrip("\n")

    def split(self, text: str, token: int | None, last: bool) -> tuple[str, str]:
        """The reasoning and the answer that are certain, now that `token` has brought `text`."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._phase == "start":
            self._may_open |= token == self._opener
            if (head := text.lstrip()) and not self._may_open:
                self._phase = "answer"
            elif head.startswith(self._tags.opening):
                self._phase, text = "opened", head.removeprefix(self._tags.opening)
            elif self._tags.opening.startswith(head) and not last:
                self._held = text
                return "", ""
            else:
                self._phase = "answer"
        if self._phase == "opened" and (text := text.lstrip("\n")):
            self._phase = "reasoning"
        if self._phase == "reasoning":
            reasoning, text = self._reason(text, token, last)
        if self._phase == "closed" and (text := text.lstrip("\n")):
            self._phase = "answer"
        return reasoning, text

    def _reason(self, text: str, token: int | None, last: bool) -> tuple[str, str]:
        """Where the closing tag has a token, other tokens that spell it are a quotation."""
        closing = self._tags.closing
        if closing in text and self._closer in (None, token):
            reasoning, _, answer = text.partition(closing)
            self._phase = "closed"
            return reasoning.rstrip("\n"), answer
        if last:
            return text, ""
        certain = text[: start_of_any(text, [closing] if self._closer is None else [])].rstrip("\n")
        self._held = text[len(certain) :]
        return certain, ""


class Channels:
    """gpt-oss writes messages, each after a header that names a channel, and for a call its recipient.

    "final" is the answer. With `tools`, so is what "commentary" tells the user before a call.
    """

    def __init__(self, tokenizer: Tokenizer, tools: bool, in_header: bool) -> None:
        self.called: str | None = None  # the function whose header the latest token ended
        marks = tokenizer.added_tokens
        self._tokenizer, self._message, self._tools = tokenizer, marks.get("<|message|>"), tools
        self._openers = {marks.get("<|start|>"), marks.get("<|channel|>")}
        self._end = marks.get("<|end|>")
        self._header: list[int] | None = [] if in_header else None
        self._in_answer = True

    def part_of(self, token: int) -> Literal["header", "reasoning", "answer"]:
        self.called = None
        if self._message is None:
            return "answer"
        if self._header is None:
            if token not in self._openers and not (self._tools and token == self._end):
                return "answer" if self._in_answer else "reasoning"
            self._header = [token]
        elif token == self._message:
            header, self._header = self._tokenizer.decode(self._header), None
            channel = header.rpartition("<|channel|>")[2]
            if self._tools and (function := re.search(r"to=functions\.([^\s<]+)", header)):
                self.called = function[1]
            aloud = self._tools and channel.startswith("commentary") and "to=" not in header
            self._in_answer = bool(self.called) or aloud or channel.startswith("final")
        else:
            self._header.append(token)
        return "header"


def start_of_any(text: str, words: list[str]) -> int:
    """Where the end of `text` may be the start of one of the words, or else its length."""
    starts = (at for at in range(len(text)) if any(word.startswith(text[at:]) for word in words))
    return next(starts, len(text))
