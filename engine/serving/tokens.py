"""Single tokens as clients see them: llama.cpp's /tokenize and /detokenize, and log probabilities."""

from collections.abc import Callable, Sequence
from functools import cached_property

from strata_compile.engine.generator import Piece
from strata_compile.engine.prompt import refuse_far_too_long
from strata_compile.engine.serving.errors import ApiError
from strata_compile.engine.serving.fields import Document, Object
from strata_compile.formats.tokenizer import Tokenizer

_LEAST_LOGPROB = -9999.0  # OpenAI's word for none, since JSON has no infinity


class TokenizeBody(Object):
    ignored = ("model",)

    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Object):
    ignored = ("model",)

    tokens: list[int] = []


class Tokens:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, most_tokens: int) -> None:
        self._tokenizer, self._vocabulary, self._most_tokens = tokenizer, vocabulary, most_tokens

    def tokenize(self, body: TokenizeBody) -> Document:
        tokenizer = self._tokenizer
        refuse_far_too_long(tokenizer, body.content, self._most_tokens)
        if body.parse_special:
            ids = tokenizer.encode(body.content, add_special_tokens=body.add_special)
        else:
            around = tokenizer.encode("", add_special_tokens=body.add_special)
            start = around[:1] == [tokenizer.bos_token_id]
            ids = [*around[:start], *tokenizer.encode_plain(body.content), *around[start:]]
        return {
            "tokens": [{"id": each, "piece": self._piece(each)} for each in ids] if body.with_pieces else ids
        }

    def detokenize(self, body: DetokenizeBody) -> Document:
        if not all(0 <= token < self._vocabulary for token in body.tokens):
            message = f"`tokens`: some are not among the model's {self._vocabulary:,}."
            raise ApiError(400, "invalid_value", message, param="tokens")
        return {"content": self._tokenizer.decode(body.tokens)}

    def prepare(self) -> None:
        """Indexing the vocabulary takes up to a second, which the event loop must not spend."""
        self._bytes_of(0)

    def logprobs(self, pieces: Sequence[Piece]) -> list[Document]:
        """As OpenAI's chat has them, without the token that ends an answer."""
        return [
            self._entry(piece.token, piece.logprobs.chosen)
            | {"top_logprobs": [self._entry(*each) for each in piece.logprobs.likeliest]}
            for piece in pieces
            if piece.logprobs and piece.token not in self._tokenizer.stop_tokens
        ]

    def _entry(self, token: int, logprob: float) -> Document:
        spelt = self._bytes_of(token)
        text = spelt.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(_LEAST_LOGPROB, logprob), "bytes": list(spelt)}

    def _piece(self, token: int) -> str | list[int]:
        spelt = self._bytes_of(token)
        try:
            return spelt.decode()
        except UnicodeDecodeError:
            return list(spelt)

    @cached_property
    def _bytes_of(self) -> Callable[[int], bytes]:
        """Decoding a token alone would lose a part of a character, or a space before a word."""
        from llguidance import LLTokenizer

        decode, added = self._tokenizer.decode, set(self._tokenizer.added_tokens.values())
        table = LLTokenizer(self._tokenizer.codec.pipeline.to_str(), eos_token=0, slices=[])

        def bytes_of(token: int) -> bytes:
            if token < table.vocab_size and token not in added:
                return table.decode_bytes([token])
            return decode([token]).encode()

        return bytes_of
