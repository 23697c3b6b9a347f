"""The tokenizer, its chat template and the tokens that end an answer, from a GGUF's metadata."""

from dataclasses import dataclass
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import GenerationConfig, PreTrainedTokenizerBase, TokenizersBackend

from strata_compile.integrations.gguf.file import Keys

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}?|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}?"


def _words(letters: str, number: str) -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


@dataclass(frozen=True)
class _Rules:
    """How text is cut before merging. A GGUF holds only a name for it."""

    pattern: str | None = None
    gpt2_pattern: bool = False  # which applies after `pattern`
    nfc: bool = False
    whole_words_first: bool = False


_PRE_TOKENIZERS = {
    "gpt-2": _Rules(gpt2_pattern=True),
    # Granite 3.1's own tokenizer. llama.cpp cuts at digits first, which shows in white space before one.
    "refact": _Rules(gpt2_pattern=True),
    "starcoder": _Rules(_DIGIT, gpt2_pattern=True),
    "qwen2": _Rules(_words(r"\p{L}", _DIGIT), nfc=True),
    "qwen35": _Rules(_words(r"\p{L}\p{M}", _DIGIT), nfc=True),
    "gpt-4o": _Rules(
        rf"{_CASED_WORDS}|{_DIGITS}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}", whole_words_first=True
    ),
}
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A GGUF keeps one of the original's several end tokens. gpt-oss's <|end|> ends a message, not the answer.
_ENDS = ("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|return|>", "<|call|>")
_SAMPLING = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "top_k": "top_k"}


def build_tokenizer(keys: Keys) -> PreTrainedTokenizerBase:
    rules = _rules(keys)
    tokens, types = _vocabulary(keys)
    backend = Tokenizer(_merging(keys, tokens, types, rules))
    if keys.get("tokenizer.ggml.normalizer.nfc", bool, rules.nfc):
        backend.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(rules.pattern), "isolated")] if rules.pattern else []
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=rules.gpt2_pattern)]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens(
        [
            AddedToken(token, special=kind == TokenType.CONTROL, normalized=False)
            for token, kind in zip(tokens, types, strict=True)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    ids = special_ids(keys)
    backend.post_processor = _framing(keys, tokens, ids)
    # An id may stand on an ordinary token, or on padding. Naming it would make the tokenizer cut text there.
    added = backend.get_added_tokens_decoder()
    named = {f"{role}_token": tokens[token] for role, token in ids.items() if token in added}
    return TokenizersBackend(  # type: ignore[no-untyped-call, unused-ignore]
        tokenizer_object=backend,
        chat_template=_chat_template(keys),
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        **named,
    )


def special_ids(keys: Keys) -> dict[str, int]:
    """By transformers' word for each role that the file fills."""
    stated = {role: _token_id(keys, name) for role, name in _ROLES.items()}
    return {role: token for role, token in stated.items() if token is not None}


def build_generation_config(keys: Keys) -> GenerationConfig:
    tokens, types = _vocabulary(keys)
    ends = [token for name in ("eos", "eot", "eom") if (token := _token_id(keys, name)) is not None]
    if (several := "tokenizer.ggml.eos_token_ids") in keys:  # Ollama's
        ends += [token for token in keys.array(several, int) if 0 <= token < len(tokens)]
    ends += [i for i, kind in enumerate(types) if kind == TokenType.CONTROL and tokens[i] in _ENDS]
    if not ends:
        raise keys.unusable("tokenizer.ggml.eos_token_id", "is needed")
    settings: dict[str, Any] = {
        name: keys.get(key, int if name == "top_k" else float)
        for name, stored in _SAMPLING.items()
        if (key := f"general.sampling.{stored}") in keys
    }
    settings = settings | {"do_sample": True} if settings and settings.get("temperature") != 0 else {}
    if "general.sampling.penalty_repeat" in keys:
        settings["repetition_penalty"] = keys.get("general.sampling.penalty_repeat", float)
    ids = special_ids(keys)
    return GenerationConfig(  # type: ignore[no-untyped-call, unused-ignore]
        bos_token_id=ids.get("bos"),
        eos_token_id=list(dict.fromkeys(ends)),
        pad_token_id=ids.get("pad", ends[0]),
        **settings,
    )


def _rules(keys: Keys) -> _Rules:
    if keys.get("tokenizer.ggml.model", str) != "gpt2":
        raise keys.unusable("tokenizer.ggml.model", "only gpt2, which is byte-level BPE, is known")
    for key in ("normalizer.lowercase", "normalizer.strip_accents", "add_space_prefix"):
        if keys.get(f"tokenizer.ggml.{key}", bool, False):
            raise keys.unusable(f"tokenizer.ggml.{key}", "no known pre-tokenizer does that")
    if (name := keys.get("tokenizer.ggml.pre", str)) not in _PRE_TOKENIZERS:
        raise keys.unusable(
            "tokenizer.ggml.pre", f"the known pre-tokenizers are {', '.join(_PRE_TOKENIZERS)}"
        )
    return _PRE_TOKENIZERS[name]


def _vocabulary(keys: Keys) -> tuple[list[str], list[int]]:
    tokens = keys.array("tokenizer.ggml.tokens", str)
    return tokens, keys.array("tokenizer.ggml.token_type", int, len(tokens))


def _merging(keys: Keys, tokens: list[str], types: list[int], rules: _Rules) -> models.BPE:
    """Added tokens are in the vocabulary too, which is what keeps their ids."""
    vocabulary = {token: i for i, token in enumerate(tokens) if types[i] != TokenType.UNUSED}
    merges = []
    for merge in keys.array("tokenizer.ggml.merges", str):
        left, _, right = merge.partition(" ")
        if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
            raise keys.unusable("tokenizer.ggml.merges", f"{merge[:60]!r} does not fit the vocabulary")
        merges.append((left, right))
    return models.BPE(vocabulary, merges, ignore_merges=rules.whole_words_first)


def _token_id(keys: Keys, name: str) -> int | None:
    if (key := f"tokenizer.ggml.{name}_token_id") not in keys:
        return None
    if not 0 <= (token := keys.get(key, int)) < len(keys.get("tokenizer.ggml.tokens", list)):
        raise keys.unusable(key, "lies outside the vocabulary")
    return token


def _framing(keys: Keys, tokens: list[str], ids: dict[str, int]) -> processors.PostProcessor:
    """Puts BOS before a text and EOS after it, where the file asks for them."""
    roles = [role for role in ("bos", "eos") if keys.get(f"tokenizer.ggml.add_{role}_token", bool, False)]
    for role in roles:
        if role not in ids:
            raise keys.unusable(f"tokenizer.ggml.{role}_token_id", "is needed")
    first, second = (
        [part for part in ("bos", text, "eos") if part in (text, *roles)] for text in ("$A", "$B")
    )
    special = [{"id": role, "ids": [ids[role]], "tokens": [tokens[ids[role]]]} for role in roles]
    return processors.TemplateProcessing(single=first, pair=first + second, special_tokens=special)


def _chat_template(keys: Keys) -> str | dict[str, str] | None:
    default = keys.get("tokenizer.chat_template", str, "") or None
    if "tokenizer.chat_templates" not in keys:
        return default
    names = keys.array("tokenizer.chat_templates", str)
    others = {name: keys.get(f"tokenizer.chat_template.{name}", str) for name in names}
    return others | ({"default": default} if default else {})
