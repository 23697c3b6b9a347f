"""A tiny chat model that recites given texts, in tokens of a few characters each."""

import gguf
import numpy as np

from support.family_models import HIDDEN, SPECIAL, tokenizer_keys, write_model

_PIECE, _END = 7, SPECIAL.index("<|im_end|>")
_TAGS = ["<think>", "</think>"]
# The prompt ends with the user's last character, which is all that the model goes by.
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% if not loop.last %}<|im_end|>{% endif %}{% endfor %}"
)


def write_reciter(folder, answers, endless):
    """`answers` has the text for each last character of a question. That for `endless` starts over for ever.

    A token has one successor, so no piece may come twice. A list gives an answer's parts, such as tags.
    """
    keys = tokenizer_keys()
    tokens = [*keys["tokenizer.ggml.tokens"], *_TAGS]
    kinds = [*keys["tokenizer.ggml.token_type"], *[int(gguf.TokenType.USER_DEFINED)] * len(_TAGS)]
    successors = {}
    for cue, answer in answers.items():
        chain = [len(SPECIAL) + ord(cue)]
        for piece in _pieces(answer):
            spelt = "".join(tokens[len(SPECIAL) + byte] for byte in piece.encode())
            if spelt not in tokens:
                tokens.append(spelt)
                kinds.append(int(gguf.TokenType.NORMAL))
            chain.append(tokens.index(spelt))
        for token, successor in zip(chain, [*chain[1:], chain[1] if cue == endless else _END], strict=True):
            assert token not in successors, f"{tokens[token]!r} comes twice"
            successors[token] = successor
    directions = np.random.default_rng(0).choice([-1.0, 1.0], (len(tokens), HIDDEN))
    head = np.zeros_like(directions)
    np.add.at(head, list(successors.values()), directions[list(successors)])
    # The embedding drowns what the layers add, and the head leaves sampling no choice.
    tensors = {"token_embd.weight": np.float16(100 * directions), "output.weight": np.float16(4 * head)}
    tensors["output_norm.weight"] = np.ones(HIDDEN, np.float32)
    keys |= {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": kinds}
    return write_model(folder, keys=keys | {"tokenizer.chat_template": _TEMPLATE}, tensors=tensors)


def _pieces(answer):
    for part in [answer] if isinstance(answer, str) else answer:
        yield from [part] if part in _TAGS else (part[at : at + _PIECE] for at in range(0, len(part), _PIECE))
