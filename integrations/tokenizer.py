"""The engine's tokenizer for a checkpoint without tokenizer.json, whose files only transformers reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from transformers import PreTrainedTokenizerBase

from strata_compile.formats.models.source import locate
from strata_compile.formats.tokenizer import NoTokenizerJsonError, Tokenizer, open_tokenizer
from strata_compile.formats.tokenizer.checkpoint import stop_tokens
from strata_compile.formats.tokenizer.tokenizer import DEFAULT_TEMPLATE
from strata_compile.integrations.dense.opening import open_dense


def open_any_tokenizer(source: str) -> Tokenizer:
    """As `formats.tokenizer.open_tokenizer`, and also from a SentencePiece model or vocab.json."""
    try:
        return open_tokenizer(source)
    except NoTokenizerJsonError:
        return adapted(open_dense(source).tokenizer(), stop_tokens(locate(source)[0]))


def adapted(theirs: PreTrainedTokenizerBase, ends: Sequence[int] = ()) -> Tokenizer:
    """An answer ends at `ends`, and at the tokenizer's EOS."""
    added, templates = theirs.added_tokens_decoder, theirs.chat_template or {}
    return Tokenizer(
        _TransformersCodec(theirs),
        {entry.content: token for token, entry in added.items()},
        frozenset(token for token, entry in added.items() if entry.special) | {*theirs.all_special_ids},
        {name: token for name, token in theirs.special_tokens_map.items() if isinstance(token, str)},
        templates if isinstance(templates, dict) else {DEFAULT_TEMPLATE: templates},
        frozenset(end for end in (*ends, theirs.eos_token_id) if end is not None),
    )


@dataclass(frozen=True)
class _TransformersCodec:
    theirs: PreTrainedTokenizerBase

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self.theirs.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def decode(self, ids: Sequence[int]) -> str:
        return cast(str, self.theirs.decode(list(ids), clean_up_tokenization_spaces=False))
