"""From texts to the sequences of tokens whose routing is recorded."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from strata_compile.formats.errors import InputError

_CHARACTERS_PER_TOKEN = 8  # a first guess, on the generous side


def sequences_of(
    texts: Sequence[str], tokenizer: PreTrainedTokenizerBase, context: int, max_tokens: int | None
) -> list[list[int]]:
    """Each starts as the model expects a text to. The texts share `max_tokens` evenly, while they last."""
    opening = [id_ for id_ in tokenizer.encode("a")[:1] if id_ == tokenizer.bos_token_id]
    step, streams = context - len(opening), []
    for text in texts:
        ids = _first_tokens(text, tokenizer, max_tokens)
        streams.append([id_ for at in range(0, len(ids), step) for id_ in (*opening, *ids[at : at + step])])
    if max_tokens is not None:
        for place, stream in enumerate(sorted(streams, key=len)):
            del stream[max_tokens // (len(streams) - place) :]
            max_tokens -= len(stream)
    if not any(streams):
        raise InputError("The model's tokenizer finds no tokens in these texts.")
    return [stream[at : at + context] for stream in streams for at in range(0, len(stream), context)]


def _first_tokens(text: str, tokenizer: PreTrainedTokenizerBase, count: int | None) -> list[int]:
    """A tokenizer takes a hundred times a text's size in memory, so it sees no more than it must."""
    characters = len(text) if count is None else count * _CHARACTERS_PER_TOKEN
    while True:
        ids: list[int] = tokenizer.encode(text[:characters], add_special_tokens=False, verbose=False)
        if count is None or characters >= len(text) or len(ids) > 2 * count:
            return ids[:count]
        characters *= 2
