"""What generating text needs of a tokenizer, whichever file it came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import tokenizers

from strata_compile.formats.errors import InputError

DEFAULT_TEMPLATE = "default"


class NoTokenizerJsonError(InputError):
    """A checkpoint without tokenizer.json. transformers may still read its other files."""


class Codec(Protocol):
    """Between text and ids. Several threads may call it at once."""

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...


@dataclass(frozen=True)
class Tokenizer:
    codec: Codec
    added_tokens: Mapping[str, int]  # those at which text is cut before anything is merged
    control_tokens: frozenset[int]  # the added tokens that a reader is not shown
    named_tokens: Mapping[str, str]  # by the names that chat templates use, such as bos_token
    chat_templates: Mapping[str, str]  # by name
    stop_tokens: frozenset[int]  # which end an answer

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """`add_special_tokens` puts BOS before the text and EOS after it, if the model asks for them."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"The text is not valid Unicode: character {error.start + 1:,} is {text[error.start]!r}."
            ) from error
        return self.codec.encode(text, add_special_tokens)

    def decode(self, ids: Sequence[int]) -> str:
        """Control tokens are spelled out. An id that only pads the vocabulary has no text."""
        return self.codec.decode(ids)

    @property
    def chat_template(self) -> str | None:
        return self.chat_templates.get(DEFAULT_TEMPLATE)

    @property
    def bos_token_id(self) -> int | None:
        return self.added_tokens.get(self.named_tokens.get("bos_token", ""))


def from_pipeline(
    pipeline: tokenizers.Tokenizer,
    named_tokens: Mapping[str, str],
    chat_templates: Mapping[str, str],
    stop_tokens: Sequence[int],
) -> Tokenizer:
    added = pipeline.get_added_tokens_decoder()
    named = set(named_tokens.values())
    return Tokenizer(
        _PipelineCodec(pipeline),
        {entry.content: token for token, entry in added.items()},
        frozenset(token for token, entry in added.items() if entry.special or entry.content in named),
        named_tokens,
        chat_templates,
        frozenset(stop_tokens),
    )


@dataclass(frozen=True)
class _PipelineCodec:
    pipeline: tokenizers.Tokenizer

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this lets other threads run, and tracks no offsets.
        (encoding,) = self.pipeline.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.pipeline.decode(list(ids), skip_special_tokens=False))
