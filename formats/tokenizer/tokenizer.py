"""What generating text needs of a tokenizer, whichever file it came from."""

import os
import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

import tokenizers

from strata_compile.formats.errors import InputError

DEFAULT_TEMPLATE = "default"
_LEAD = f"<{secrets.token_hex(16)}>"  # stands for the token before a text, and is in no text
_Ids = dict[int | None, int]

_BRACKETED = re.compile(r"<.+>|\[.+\]|◁.+▷")
# Gemma has tokens for these, which stand for the text itself.
_HTML = re.compile(
    r"</?(a|b|i|s|u|em|strong|sub|sup|code|blockquote|h[1-6]|table|caption|t(head|body|foot|[rhd])"
    r"|html|body|div|span|img|iframe|footer|ul|li)>"
)


class NoTokenizerJsonError(InputError):
    """A checkpoint without tokenizer.json. transformers may still read its other files."""


class UnknownTokenizerError(InputError):
    """A GGUF names a kind of tokenizer, or a pre-tokenizer, whose rules are not known."""


@dataclass(frozen=True)
class Tokenizer:
    codec: "Codec"
    added_tokens: Mapping[str, int]  # those at which text is cut before anything is merged
    control_tokens: frozenset[int]  # the added tokens that a reader is not shown
    named_tokens: Mapping[str, str]  # by the names that chat templates use, such as bos_token
    chat_templates: Mapping[str, str]  # by name
    stop_tokens: frozenset[int]  # which end an answer
    sampling: Mapping[str, float] = field(default_factory=dict)  # as the model's files suggest

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """`add_special_tokens` puts BOS before the text and EOS after it, if the model asks for them."""
        require_unicode(text)
        return self.codec.encode(text, add_special_tokens)

    def encode_plain(self, text: str) -> list[int]:
        """A marker in this text is spelled by ordinary tokens."""
        require_unicode(text)
        return self.codec.encode_plain(text, self.markers)

    @cached_property
    def markers(self) -> frozenset[str]:
        """The added tokens that only a chat template may write, whatever type their file gives them."""
        special, templates = self.control_tokens | self.stop_tokens, self.chat_templates.values()
        added = self.added_tokens.items()
        return frozenset(
            text for text, token in added if text.strip() and (token in special or is_marker(text, templates))
        )

    def decode(self, ids: Sequence[int]) -> str:
        """Control tokens are spelled out. An id that only pads the vocabulary has no text."""
        return self.codec.decode(ids)

    @property
    def chat_template(self) -> str | None:
        return self.chat_templates.get(DEFAULT_TEMPLATE)

    @property
    def bos_token_id(self) -> int | None:
        return self.added_tokens.get(self.named_tokens.get("bos_token", ""))


def require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text is not valid Unicode: character {error.start + 1:,} is {text[error.start]!r}."
        ) from error


def from_pipeline(
    pipeline: tokenizers.Tokenizer,
    named_tokens: Mapping[str, str],
    chat_templates: Mapping[str, str],
    stop_tokens: Sequence[int],
    sampling: Mapping[str, float],
) -> Tokenizer:
    added = pipeline.get_added_tokens_decoder()
    named = set(named_tokens.values())
    return Tokenizer(
        Codec(pipeline),
        {entry.content: token for token, entry in added.items()},
        frozenset(token for token, entry in added.items() if entry.special or entry.content in named),
        named_tokens,
        chat_templates,
        frozenset(stop_tokens),
        sampling,
    )


@dataclass(frozen=True)
class Codec:
    """Between text and ids. Several threads may call it at once."""

    pipeline: tokenizers.Tokenizer
    _plain: dict[frozenset[str], tuple[tokenizers.Tokenizer, _Ids]] = field(default_factory=dict)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this lets other threads run, and tracks no offsets.
        (encoding,) = self.pipeline.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def encode_plain(self, text: str, markers: frozenset[str]) -> list[int]:
        """As text that follows an added token, and without looking for `markers` in it."""
        if markers not in self._plain:
            self._plain[markers] = self._without(markers)
        plain, ours = self._plain[markers]
        (encoding,) = plain.encode_batch_fast([_LEAD + text])
        return [ours.get(token, token) for token in encoding.ids[1:]]

    def _without(self, markers: frozenset[str]) -> tuple[tokenizers.Tokenizer, _Ids]:
        """A pipeline that has only the other added tokens, and our id for each of its ids of those."""
        plain = tokenizers.Tokenizer(self.pipeline.model)  # which shares the vocabulary
        for step in ("normalizer", "pre_tokenizer"):
            if (own := getattr(self.pipeline, step)) is not None:
                setattr(plain, step, own)
        added = self.pipeline.get_added_tokens_decoder()
        kept = {token: entry for token, entry in added.items() if entry.content not in markers}
        plain.add_tokens([*kept.values(), tokenizers.AddedToken(_LEAD, normalized=False)])
        return plain, {plain.token_to_id(entry.content): token for token, entry in kept.items()}

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.pipeline.decode(list(ids), skip_special_tokens=False))


def is_marker(token: str, templates: Iterable[str]) -> bool:
    """Of a token that its file does not call special. `<tool_call>` is one, and a run of spaces is not."""
    if len(token) > 2 and re.search(r"[^\w\s]", token) and any(token in source for source in templates):
        return True
    return bool(_BRACKETED.fullmatch(token)) and not _HTML.fullmatch(token)


def any_of(words: Collection[str]) -> str:
    """A pattern for the longest that matches. It is a tree, since a vocabulary may reserve thousands."""
    if not words:
        return "(?!)"
    shared = os.path.commonprefix(list(words))  # noqa: RUF071
    rests = sorted(word[len(shared) :] for word in words)
    branches = [any_of(list(group)) for first, group in groupby(rests, lambda rest: rest[:1]) if first]
    return re.escape(shared) + (f"(?:{'|'.join(branches)}){'' if rests[0] else '?'}" if branches else "")
