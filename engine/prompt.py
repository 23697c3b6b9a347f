"""A prompt's tokens, and the refusal of one that is too long."""

from dataclasses import dataclass, field

from strata_compile.engine.reasoning import Phase
from strata_compile.engine.tools.calls import Calling
from strata_compile.formats.errors import InputError
from strata_compile.formats.tokenizer import Tokenizer

_SLICE_CHARACTERS = 2**14
_TOKENS_PER_CUT = 32  # more than cutting a text in two adds


@dataclass(frozen=True)
class EncodedPrompt:
    ids: list[int]
    phase: Phase | None = None  # in which the assistant's turn goes on. None for text that is no chat
    calling: Calling | None = None  # None without tools
    tokenizer: Tokenizer | None = field(default=None, compare=False, repr=False)  # of a chat


class PromptTooLongError(InputError):
    """`tokens` is None if they were not counted to the end."""

    def __init__(self, context: int, tokens: int | None = None) -> None:
        size = f"over {context:,}" if tokens is None else f"{tokens:,}"
        wanted = "a larger --context" if tokens is None else f"a --context above {tokens}"
        super().__init__(
            f"The prompt has {size} tokens, which leaves no room to answer in the context of {context:,}.\n"
            f"Shorten it, or start with {wanted}."
        )


def refuse_far_too_long(tokenizer: Tokenizer, text: str, context: int) -> None:
    """A tokenizer takes a hundred times a text's size in memory, so a long one is first counted in slices."""
    if len(text) <= max(_SLICE_CHARACTERS, 4 * context):
        return
    least = 0
    for at in range(0, len(text), _SLICE_CHARACTERS):
        least += len(tokenizer.encode(text[at : at + _SLICE_CHARACTERS])) - _TOKENS_PER_CUT
        if least > context:
            raise PromptTooLongError(context)


def fitting(ids: list[int], context: int, phase: Phase | None = None) -> EncodedPrompt:
    if len(ids) >= context:
        raise PromptTooLongError(context, len(ids))
    return EncodedPrompt(ids, phase)
