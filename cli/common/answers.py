"""What `generate` and `chat` share: the options of an answer, and how it is printed."""

from typing import TYPE_CHECKING, Annotated

import typer

from strata_compile.cli.common.output import stderr
from strata_compile.formats.errors import InputError

if TYPE_CHECKING:
    from strata_compile.engine import Answer, Piece

SystemOption = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")]
TopKOption = Annotated[
    int | None, typer.Option(metavar="K", help="Keep the K likeliest tokens; 0 keeps all.")
]
TopPOption = Annotated[float | None, typer.Option(metavar="P", help="Keep the likeliest, up to a sum of P.")]
MinPOption = Annotated[
    float | None, typer.Option(metavar="P", help="Keep those above P times the likeliest.")
]
RepetitionOption = Annotated[float | None, typer.Option(metavar="F", help="Above 1, repeat less.")]
SeedOption = Annotated[int | None, typer.Option(metavar="N", help="Makes sampling repeatable.")]


class Printer:
    """The answer goes to stdout, and the reasoning to stderr."""

    def __init__(self) -> None:
        self._in_reasoning = False

    def show(self, piece: "Piece") -> None:
        if piece.reasoning:
            self._in_reasoning = True
            stderr.out(piece.reasoning, style="dim", end="")
        if self._in_reasoning and (piece.text or piece.ending):
            self._in_reasoning = False
            stderr.out("\n")
        print(piece.text, end="\n" if piece.ending else "", flush=True)


def closing_line(answer: "Answer", limit: str) -> str:
    """`limit` is what would have cut the answer short."""
    line = f"{answer.backend} back end; "
    line += f"prompt: {_tokens(answer.prompt_tokens)}, {answer.prompt_tokens_per_s:,.1f} tokens/s"
    line += f"; answer: {_tokens(len(answer.tokens))}"
    if answer.decode_tokens_per_s is not None and answer.miss_rate is not None:
        line += f", {answer.decode_tokens_per_s:,.1f} tokens/s, miss rate {answer.miss_rate:.1%}"
    if answer.drafted_tokens:
        line += f", {answer.accepted_tokens:,} of {answer.drafted_tokens:,} drafts accepted"
    return line + (f"; cut short by {limit}" if answer.ending == "length" else "")


def _tokens(count: int) -> str:
    return f"{count:,} token{'s' * (count > 1)}"


def unicode_argument(argument: str, flag: str) -> str:
    try:
        argument.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{flag} has bytes that are not text in this terminal's encoding.") from error
    return argument
