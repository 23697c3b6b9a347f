"""Grammars, which say what tokens an answer may go on with. llguidance is imported for the first one."""

import threading
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError
from strata_compile.formats.tokenizer import Tokenizer
from strata_compile.formats.tokenizer.tokenizer import require_unicode

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_MOST_CAUSE_CHARACTERS = 400
_REMEMBERED_TEXTS = 1024
# Sets of tokens that a mask may take whole. With llguidance's own, a JSON string within ten characters of
# its `maxLength` walks the whole vocabulary. With Qwen's, these save a third of such a schema's masks' time.
_SLICES = [r"[ \n\r\t]+", *(rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in (2, 4, 7, 10, 16, 30, ""))]
# llguidance recurses along a schema's references, by up to 16 KiB a key. A full stack would end the process.
MOST_SCHEMA_KEYS, _STACK_BYTES = 10_000, 255 * 2**20
_stack_size_lock = threading.Lock()


class GrammarError(InputError):
    """A grammar does not compile, or is too complex to follow. Nothing is wrong with the model."""


class Grammar:
    """A compiled grammar, at one place in an answer. Each answer follows a copy of its own."""

    def __init__(self, matcher: "LLMatcher", stop_tokens: Collection[int]) -> None:
        self._matcher, self._stop_tokens = matcher, stop_tokens
        self._start, self._taken = matcher.deep_copy(), list[int]()

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._stop_tokens)

    def allowed(self) -> NDArray[np.uint8]:
        """A bit for each token that may come next, lowest first. Stop tokens may where the text is whole.

        It is asked within a step that others share, so after a failure it allows all, and `take` raises.
        """
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.full_like(bits, 0xFF) if self._matcher.is_error() else bits

    def permitted(self, drafts: list[int]) -> list[int]:
        """As many of them as may come next and leave the answer unfinished."""
        going_on = list(takewhile(lambda token: token not in self._stop_tokens, drafts))
        with self._looking_ahead():
            return going_on[: self._matcher.validate_tokens(going_on)]

    def allowed_after(self, drafts: list[int]) -> NDArray[np.uint8]:
        """As `allowed`, after some that are `permitted`. The grammar stays where it is."""
        with self._looking_ahead():
            self._matcher.consume_tokens(drafts)
            bits = self.allowed()
            self._matcher.rollback(len(drafts))
        return bits

    def take(self, token: int) -> bool:
        """Whether the answer is now complete, so that nothing may follow."""
        self._matcher.consume_token(token)
        self._taken.append(token)
        self.check()
        return self._matcher.is_stopped()

    def check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().strip().partition("\n")[0][:_MOST_CAUSE_CHARACTERS]
            raise GrammarError(f"The schema or grammar cannot be enforced: {cause}")

    @contextmanager
    def _looking_ahead(self) -> Iterator[None]:
        """A draft may lead where the grammar is too complex, and the answer not. No failure rolls back."""
        was_sound = not self._matcher.is_error()
        yield
        if was_sound and self._matcher.is_error():
            self._matcher = self._start.deep_copy()
            self._matcher.consume_tokens(self._taken)


class Grammars:
    """Compiles them for one model. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._lock = threading.Lock()
        self._view: LLTokenizer | None = None

    def compile(self, text: str) -> Grammar:
        """From llguidance's Lark or JSON. The first call also indexes the vocabulary, in about a second."""
        from llguidance import LLMatcher

        require_unicode(text)
        with self._lock:
            self._view = view = self._view or _view_of(self._tokenizer, self._vocabulary)
        with ThreadPoolExecutor(1, "grammar") as thread:
            with _stack_size_lock:
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    matcher = thread.submit(LLMatcher, view, text, log_level=0)
                finally:
                    threading.stack_size(usual)
            grammar = Grammar(matcher.result(), self._tokenizer.stop_tokens)
        grammar.allowed()  # which finds a grammar that no text can begin
        grammar.check()
        return grammar


def _view_of(tokenizer: Tokenizer, vocabulary: int) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    stops = sorted(token for token in tokenizer.stop_tokens if token < vocabulary)
    if not stops:
        raise GrammarError("A schema or grammar cannot be enforced, since the model lacks a stop token.")
    definition = tokenizer.codec.pipeline.to_str()
    try:
        spelling = _Spelling(tokenizer, LLTokenizer(definition, eos_token=stops[0], slices=[]), vocabulary)
    except ValueError as error:
        raise GrammarError(f"A schema or grammar cannot be enforced with this tokenizer: {error}") from error
    return LLTokenizer(TokenizerWrapper(spelling), eos_token=stops, slices=_SLICES)


class _Spelling:
    """The tokenizer as llguidance asks for it. A grammar's text is text, even where it spells a marker.

    Markers and control tokens match no text, so a grammar names them by their ids.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, theirs: "LLTokenizer", vocabulary: int) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, theirs.eos_token
        known = min(theirs.vocab_size, vocabulary)
        self.tokens = [theirs.decode_bytes([token]) for token in range(known)] + [b""] * (vocabulary - known)
        markers = {tokenizer.added_tokens[text] for text in tokenizer.markers}
        special = markers | tokenizer.control_tokens | tokenizer.stop_tokens
        self.special_token_ids = [token for token in special if token < vocabulary]
        for text, token in tokenizer.added_tokens.items():  # llguidance takes an added "ü" for a byte's name
            if token < known and token not in special and tokenizer.decode([token]) == text:
                self.tokens[token] = text.encode()
        self._ids = {text: token for token, text in enumerate(self.tokens) if token not in special}
        self._longest = max(map(len, self._ids))
        self._remembered = lru_cache(_REMEMBERED_TEXTS)(self._spell)

    def __call__(self, text: bytes) -> list[int]:
        """It is asked at each step where the grammar leaves no choice of text."""
        return self._remembered(text)

    def _spell(self, text: bytes) -> list[int]:
        """As the model is used to, unless the tokenizer would change the text, as by a space before it."""
        ids = self._tokenizer.encode_plain(text.decode(errors="replace"))
        if max(ids, default=0) < len(self.tokens) and b"".join(self.tokens[token] for token in ids) == text:
            return ids
        ids = []
        while text:
            starts = (text[:size] for size in range(min(len(text), self._longest), 0, -1))
            if (start := next((each for each in starts if each in self._ids), None)) is None:
                break
            ids.append(self._ids[start])
            text = text[len(start) :]
        return ids
