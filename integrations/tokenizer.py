"""The engine's tokenizer for a checkpoint without tokenizer.json, whose files only transformers reads."""

from collections.abc import Mapping, Sequence

from transformers import PreTrainedTokenizerBase

from strata_compile.formats.errors import InputError
from strata_compile.formats.models.source import locate
from strata_compile.formats.tokenizer import NoTokenizerJsonError, Tokenizer, open_tokenizer
from strata_compile.formats.tokenizer.checkpoint import stop_tokens, suggested_sampling
from strata_compile.formats.tokenizer.tokenizer import DEFAULT_TEMPLATE, Codec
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
    if (pipeline := getattr(theirs, "backend_tokenizer", None)) is None:
        raise InputError(
            f"{theirs.name_or_path}: the tokenizer is only Python code.\nAdd a tokenizer.json to its folder."
        )
    pipeline.no_truncation()
    pipeline.no_padding()
    added, templates = theirs.added_tokens_decoder, theirs.chat_template or {}
    return Tokenizer(
        Codec(pipeline),
        {entry.content: token for token, entry in added.items()},
        frozenset(token for token, entry in added.items() if entry.special) | {*theirs.all_special_ids},
        {name: token for name, token in theirs.special_tokens_map.items() if isinstance(token, str)},
        templates if isinstance(templates, dict) else {DEFAULT_TEMPLATE: templates},
        frozenset(end for end in (*ends, theirs.eos_token_id) if end is not None),
        sampling or {},
    )
