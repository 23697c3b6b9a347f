"""Drafts from the conversation itself: where its latest tokens stood before, what followed them then."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

_SHORT, _LONG = 2, 5  # the lengths of the runs that are indexed
_MOST_COMPARED = 16
_LEAST_BITS = 18
_MIXER, _WORD = 0x9E3779B1, 0xFFFFFFFF

_Tokens = TypeVar("_Tokens", int, NDArray[np.uint32])


class PromptLookup:
    """It follows a list of tokens that grows. `matched` of the latest stand just before `source` too.

    A table gives the place where each run last ended, by its hash. A clash only costs a draft, and a long
    history is indexed in a few milliseconds.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens, self.source, self.matched = tokens, 0, 0
        bits = max((8 * len(tokens)).bit_length(), _LEAST_BITS)
        self._shift, ends = 32 - bits, np.zeros(1 << bits, np.int32)
        latest = np.array(tokens[:-1], np.uint32)
        hashes = np.zeros_like(latest)
        for size in range(1, _LONG + 1):
            hashes = _mixed(hashes[size > 1 :], latest[: max(len(latest) + 1 - size, 0)])
            if size in (_SHORT, _LONG):
                ends[hashes >> self._shift] = np.arange(size, size + len(hashes))
        self._ends = ends.data
        self.advance()

    def advance(self) -> None:
        """After each new token. A match is kept for as long as it is right, unless a longer one turns up."""
        tokens, length = self._tokens, len(self._tokens)
        if self.matched and tokens[self.source] == tokens[-1]:
            self.source, self.matched = self.source + 1, self.matched + 1
        else:
            self.matched = 0
        key = 0
        for size, token in enumerate(tokens[: -_LONG - 1 : -1], 1):
            key = _mixed(key, token)
            if size in (_SHORT, _LONG):
                place = key >> self._shift
                if self.matched < size and (end := self._ends[place]):
                    self._try(end, size)
                self._ends[place] = length

    def drafts(self, most: int) -> list[int]:
        """Text that runs into its own copy repeats."""
        found = self._tokens[self.source : self.source + most] if self.matched else []
        return (found * most)[:most]

    def _try(self, end: int, least: int) -> None:
        tokens, most, matched = self._tokens, min(end, _MOST_COMPARED), 0
        while matched < most and tokens[end - 1 - matched] == tokens[-1 - matched]:
            matched += 1
        if matched >= least and end < len(tokens):
            self.source, self.matched = end, matched


def _mixed(key: _Tokens, earlier: _Tokens) -> _Tokens:
    """The hash of a run that is one token longer."""
    mixed: _Tokens = (key + earlier + 1) * _MIXER & _WORD
    return mixed
