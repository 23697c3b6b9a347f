"""The engine's tokenizer for a checkpoint without tokenizer.json, whose files only transformers reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

from transformers import PreTrainedTokenizerBase

from strata_compile.formats.errors import InputError
from strata_compile.formats.models.source import locate
from strata_compile.formats.tokenizer import NoTokenizerJsonError, Tokenizer, open_tokenizer
from strata_compile.formats.tokenizer.checkpoint import stop_tokens, suggested_sampling
from strata_compile.formats.tokenizer.tokenizer import DEFAULT_TEMPLATE, PipelineCodec
from strata_compile.integrations.dense.opening import open_dense


def open_any_tokenizer(source: str) -> Tokenizer:
    """As `formats.tokenizer.open_tokenizer`, and also from a SentencePiece model or vocab.json."""
    try:
        return open_tokenizer(source)
    except NoTokenizerJsonError:
        folder, _ = locate(source)
        return adapted(open_dense(source).tokenizer(), stop_tokens(folder), suggested_sampling(folder))


def adapted(
    theirs: PreTrainedTokenizerBase, ends: Sequence[int] = (), sampling: Mapping[str, float] | None = None
) -> Tokenizer:
    """An answer ends at `ends`, and at the tokenizer's EOS."""
    added, templates = theirs.added_tokens_decoder, theirs.chat_template or {}
    return Tokenizer(
        _TransformersCodec(theirs),
        {entry.content: token for token, entry in added.items()},
        frozenset(token for token, entry in added.items() if entry.special) | {*theirs.all_special_ids},
        {name: token for name, token in theirs.special_tokens_map.items() if isinstance(token, str)},
        templates if isinstance(templates, dict) else {DEFAULT_TEMPLATE: templates},
        frozenset(end for end in (*ends, theirs.eos_token_id) if end is not None),
        sampling or {},
    )


@dataclass(frozen=True)
class _TransformersCodec:
    theirs: PreTrainedTokenizerBase

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self.theirs.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def encode_plain(self, text: str, markers: frozenset[str]) -> list[int]:
        if self._backend:
            return self._backend.encode_plain(text, markers)
        # One written in Python then looks for no added token, but SentencePiece itself may still find one.
        banned = {self.theirs.added_tokens_encoder[marker] for marker in markers} - {self.theirs.unk_token_id}
        ids = list(
            self.theirs.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        )
        if not banned.isdisjoint(ids):
            raise InputError("A message spells a control token, which this tokenizer cannot keep as text.")
        return ids

    @cached_property
    def _backend(self) -> PipelineCodec | None:
        pipeline = getattr(self.theirs, "backend_tokenizer", None)
        return None if pipeline is None else PipelineCodec(pipeline)

    def decode(self, ids: Sequence[int]) -> str:
        return cast(str, self.theirs.decode(list(ids), clean_up_tokenization_spaces=False))

    def as_json(self) -> str | None:
        return self._backend.as_json() if self._backend else None
