"""strata-compile chat"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from strata_compile.cli.common import answers, inputs
from strata_compile.cli.common.loaded import BackendOption, ModelOption
from strata_compile.cli.common.output import announce, note, stderr
from strata_compile.cli.common.source import SourceArgument, artifact_of, is_artifact
from strata_compile.cli.common.whole_model import (
    CompileOption,
    DenseOption,
    Running,
    decoder_of,
    quiet_libraries,
    tokenizer_of,
)
from strata_compile.formats.errors import InputError

if TYPE_CHECKING:
    from strata_compile.engine import Piece
    from strata_compile.engine.generator import Generator
    from strata_compile.engine.sampling import Sampling

_Turn = dict[str, object]
_HELP = "Ctrl-C stops an answer, /clear starts afresh, and /exit or Ctrl-D ends. End a line with \\ for more."


@inputs.with_inputs
def chat(
    source: SourceArgument,
    given: inputs.Given,
    system: answers.SystemOption = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The longest answer. By default, what fits.")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="By default the model's own.")
    ] = None,
    top_k: answers.TopKOption = None,
    top_p: answers.TopPOption = None,
    min_p: answers.MinPOption = None,
    repetition_penalty: answers.RepetitionOption = None,
    seed: answers.SeedOption = None,
    compiled: CompileOption = False,
    backend: BackendOption = None,
    model: ModelOption = None,
    dense: DenseOption = None,
) -> None:
    """Talk with the whole model in the terminal."""
    from strata_compile.cli.common.needed_experts import remembering
    from strata_compile.engine.generator import Generator
    from strata_compile.engine.keeping import Keeping
    from strata_compile.engine.opening import dense_source
    from strata_compile.engine.sampling import sampling_with
    from strata_compile.engine.template import start_renderer
    from strata_compile.runtime.loading import cards_starting

    running = Running.of(given, backend, model, dense, compiled)
    opening = [] if system is None else [_turn("system", answers.unicode_argument(system, "--system"))]
    sampling_over = partial(
        sampling_with,
        seed=seed,
        temperature=temperature,
        repetition_penalty=repetition_penalty,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
    )
    sampling_over({})  # a slip shows before the build
    artifact = artifact_of(source, given, running)
    start_renderer()
    with quiet_libraries(), cards_starting(backend, artifact.manifest), ExitStack() as stack:
        announce("Loading the model")
        tokenizer = tokenizer_of(dense_source(artifact.manifest.model, model, dense))
        if not tokenizer.chat_templates:
            raise InputError("The model has no chat template. `generate` continues a text without one.")
        sampling = sampling_over(tokenizer.sampling)
        decoder = stack.enter_context(decoder_of(artifact, tokenizer, running, Keeping()))
        if not is_artifact(source):
            stack.enter_context(remembering(decoder.experts))
        if decoder.remark:
            note(decoder.remark)
        note(f"{artifact.manifest.model.name} on the {decoder.experts.backend} back end. {_HELP}")
        generator, turns = Generator(decoder, tokenizer), opening
        for message in _messages():
            if message.strip() == "/clear":
                turns = opening
            else:
                turns = _answered(generator, turns, message, max_tokens, sampling)


def _messages() -> Iterator[str]:
    """Until /exit, the end of the input, or Ctrl-C while it waits."""
    if sys.stdin is None:
        return
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with suppress(ImportError):  # Windows edits lines by itself
            import readline  # noqa: F401 - importing it gives `input` editing and a history

    def line(mark: str) -> str:
        return input(mark if is_terminal else "").removesuffix("\r")

    while True:
        try:
            message = line("> ")
            with suppress(EOFError):
                while message.endswith("\\"):
                    message = f"{message[:-1]}\n{line('. ')}"
        except UnicodeDecodeError:
            note("error: That has bytes that are not text in this terminal's encoding.")
            continue
        except (EOFError, KeyboardInterrupt):
            if is_terminal:
                stderr.out("")
            return
        if message.strip() == "/exit":
            return
        if message.strip():
            yield message


def _answered(
    generator: "Generator", turns: list[_Turn], message: str, max_tokens: int | None, sampling: "Sampling"
) -> list[_Turn]:
    """The conversation afterwards. It has an answer as far as it came, and no message that got none."""
    from strata_compile.engine.answer import follow_answer
    from strata_compile.engine.chat import encode_chat

    asked, context = [*turns, _turn("user", message)], generator.decoder.context
    printer, shown = answers.Printer(), list["Piece"]()

    def show(piece: "Piece") -> None:
        shown.append(piece)
        printer.show(piece)

    try:
        try:
            prompt = encode_chat(generator.tokenizer, asked, context)
        except InputError as error:
            note(f"error: {error}" + "\n/clear starts afresh." * (len(turns) > 1))
            return turns
        pieces = generator.generate(prompt.ids, max_tokens or context, sampling, phase=prompt.phase)
        answer = follow_answer(pieces, generator, show)
        limit = "--max-tokens" if len(answer.tokens) == max_tokens else "the context"
        stderr.print(answers.closing_line(answer, limit), style="dim", soft_wrap=True)
    except KeyboardInterrupt:
        print(flush=True)
        note("Stopped.")
    if not (text := "".join(piece.text for piece in shown)):
        return turns
    reasoning = "".join(piece.reasoning for piece in shown)
    return [*asked, _turn("assistant", text) | {"reasoning_content": reasoning or None}]


def _turn(role: str, content: str) -> _Turn:
    return {"role": role, "content": content}
