"""Reads a text that is still being written. Each method is a coroutine, which yields to wait for more."""

import re
from collections.abc import Generator, Iterable
from typing import TypeVar

_T = TypeVar("_T")
Reading = Generator[None, None, _T]

_SPACE = re.compile(r"\s*")


class MismatchError(Exception):
    """The text does not go on as it must."""


class Reader:
    def __init__(self) -> None:
        self.text, self.at = "", 0
        self.ended = False  # no more will come
        self.finished = False  # and that is by the model's choice, not by a limit

    def peek(self, ahead: int = 0) -> Reading[str]:
        """A character, or nothing at the end."""
        while self.at + ahead >= len(self.text) and not self.ended:
            yield
        return self.text[self.at + ahead : self.at + ahead + 1]

    def character(self) -> Reading[str]:
        if not (character := (yield from self.peek())):
            raise MismatchError
        self.at += 1
        return character

    def run(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Takes the longest run, for a pattern that repeats one class of characters."""
        start = self.at
        while True:
            found = pattern.match(self.text, self.at)
            self.at = found.end() if found else self.at
            if self.at < len(self.text) or self.ended:
                return self.text[start : self.at]
            yield

    def space(self) -> Reading[str]:
        return self.run(_SPACE)

    def exactly(self, word: str) -> Reading[bool]:
        """Takes it if it is next."""
        while not self.text.startswith(word, self.at):
            if self.ended or not word.startswith(self.text[self.at : self.at + len(word)]):
                return False
            yield
        self.at += len(word)
        return True

    def takes(self, words: str) -> Reading[bool]:
        """Takes them if they are next, with any whitespace or none before each."""
        start = self.at
        for word in words.split():
            yield from self.space()
            if not (yield from self.exactly(word)):
                self.at = start
                return False
        return True

    def sees(self, words: str) -> Reading[bool]:
        start = self.at
        seen = yield from self.takes(words)
        self.at = start
        return seen

    def first_of(self, choices: Iterable[str]) -> Reading[str | None]:
        for choice in choices:
            if (yield from self.takes(choice)):
                return choice
        return None

    def expect(self, *choices: str) -> Reading[str]:
        if (taken := (yield from self.first_of(choices))) is None:
            raise MismatchError
        return taken

    def at_finish(self) -> Reading[bool]:
        """Whether the model ended its answer here, but for whitespace."""
        start = self.at
        yield from self.space()
        there, self.at = self.at == len(self.text), start
        return there and self.finished
