"""How each byte-level BPE cuts text before it merges. A GGUF holds only a name for that."""

from dataclasses import dataclass

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


@dataclass(frozen=True)
class Rules:
    pattern: str | None = None
    gpt2_pattern: bool = False  # which applies after `pattern`
    nfc: bool = False
    whole_words_first: bool = False
    adds_bos: bool = False  # where the file does not say


def _words(letters: str, number: str) -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(suffix: str, number: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_TEKKEN = Rules(_cased_words("", _DIGIT), whole_words_first=True, adds_bos=True)
PRE_TOKENIZERS = {
    "gpt-2": Rules(gpt2_pattern=True),
    # Granite 3.1's own tokenizer. llama.cpp cuts at digits first, which shows in white space before one.
    "refact": Rules(gpt2_pattern=True),
    "starcoder": Rules(_DIGIT, gpt2_pattern=True),
    "qwen2": Rules(_words(r"\p{L}", _DIGIT), nfc=True),
    "qwen35": Rules(_words(r"\p{L}\p{M}", _DIGIT), nfc=True),
    "gpt-4o": Rules(_cased_words(f"{_SUFFIX}?", _DIGITS), whole_words_first=True),
    "llama-bpe": Rules(_words(r"\p{L}", _DIGITS), whole_words_first=True, adds_bos=True),
    "tekken": _TEKKEN,
    "pixtral": _TEKKEN,
}
