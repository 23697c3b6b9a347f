"""A model's tokenizer, with its chat template and the tokens that end an answer."""

from strata_compile.formats.tokenizer.opening import open_tokenizer
from strata_compile.formats.tokenizer.tokenizer import (
    NoTokenizerJsonError,
    Tokenizer,
    UnknownTokenizerError,
)

__all__ = ["NoTokenizerJsonError", "Tokenizer", "UnknownTokenizerError", "open_tokenizer"]
