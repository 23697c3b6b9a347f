"""strata-compile generate"""

import sys
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from strata_compile.cli.common.loaded import ArtifactArgument, BackendOption, ModelOption
from strata_compile.cli.common.output import JsonOption, announce, note, print_json, stderr
from strata_compile.cli.common.ranks import follow, lead, meeting, own_artifact, shared_part
from strata_compile.cli.common.whole_model import (
    CompileOption,
    ContextOption,
    DenseOption,
    KvTypeOption,
    Running,
    context_and_kv_type,
    decoder_of,
    quiet_libraries,
    tokenizer_of,
)
from strata_compile.formats.errors import InputError
from strata_compile.formats.files import read_file
from strata_compile.formats.limits import MOST_TEXT_BYTES
from strata_compile.formats.text_file import decode_text

if TYPE_CHECKING:
    from strata_compile.engine import Answer, Piece


def generate(
    folder: ArtifactArgument,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="By default it is read from stdin.")
    ] = None,
    prompt_file: Annotated[Path | None, typer.Option(metavar="FILE", help="Read the prompt here.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, with no chat template.")] = False,
    max_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The longest answer.")] = 1024,
    stops: Annotated[
        list[str] | None, typer.Option("--stop", metavar="TEXT", help="End before this. Repeat it for more.")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="By default greedy, unless a filter below is given.")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(metavar="K", help="Keep the K likeliest tokens; 0 keeps all.")
    ] = None,
    top_p: Annotated[
        float | None, typer.Option(metavar="P", help="Keep the likeliest, up to a sum of P.")
    ] = None,
    min_p: Annotated[
        float | None, typer.Option(metavar="P", help="Keep those above P times the likeliest.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option(metavar="F", help="Above 1, repeat less.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes sampling repeatable.")] = None,
    special: Annotated[bool, typer.Option("--special", help="Print special tokens too.")] = False,
    context: ContextOption = None,
    kv_type: KvTypeOption = None,
    compiled: CompileOption = False,
    backend: BackendOption = None,
    model: ModelOption = None,
    dense: DenseOption = None,
    as_json: JsonOption = False,
) -> None:
    """Answer a prompt with the whole model."""
    from strata_compile.engine.answer import follow_answer
    from strata_compile.engine.chat import encode_prompt
    from strata_compile.engine.generator import Generator
    from strata_compile.engine.keeping import ONE_ANSWER
    from strata_compile.engine.opening import dense_source
    from strata_compile.engine.prompt import fitting
    from strata_compile.engine.sampling import sampling_with
    from strata_compile.engine.template import start_renderer
    from strata_compile.formats.artifact import read_artifact
    from strata_compile.runtime.loading import cards_starting

    if raw and system is not None:
        raise InputError("--system needs the chat template, which --raw leaves out. Give one of them.")
    running = Running(backend, model, dense, compiled, *context_and_kv_type(context, kv_type))
    folder = own_artifact(folder)
    artifact = read_artifact(folder)
    plan = artifact.manifest
    if part := shared_part(plan):
        running.require_fallback(plan)
    if part and part.rank:
        announce(meeting(part))
        follow(folder, backend, model, dense)
        return
    text = _prompt(prompt, prompt_file)
    system = system and _unicode(system, "--system")
    if temperature is None and not (top_k or min_p or top_p not in (None, 1)):
        temperature = 0.0
    flags = {"repetition_penalty": repetition_penalty, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    if not raw:
        start_renderer()
    with quiet_libraries(), cards_starting(backend, plan), ExitStack() as stack:
        announce(meeting(part) if part else "Loading the model")
        tokenizer = tokenizer_of(dense_source(plan.model, model, dense))
        sampling = sampling_with(tokenizer.sampling, seed, temperature=temperature, **flags)
        longest = running.context or plan.settings.context if part else running.longest_context(plan)
        encoded = encode_prompt(tokenizer, text, longest, system=system, raw=raw)
        decoder = stack.enter_context(
            lead(folder, backend, model, dense)
            if part
            else decoder_of(artifact, tokenizer, running, ONE_ANSWER)
        )
        longest = running.context or decoder.context
        ids, generator = fitting(encoded.ids, longest).ids, Generator(decoder, tokenizer)
        most = min(max_tokens, longest - len(ids))
        pieces = generator.generate(ids, most, sampling, stops or (), special=special, phase=encoded.phase)
        answer = follow_answer(pieces, generator, None if as_json else _Printer().show)
    if as_json:
        print_json({key: value for key, value in asdict(answer).items() if key != "reused_tokens"})
    if decoder.remark:
        note(decoder.remark)
    note(_closing_line(answer, "--max-tokens" if len(answer.tokens) == max_tokens else "the context"))


class _Printer:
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


def _closing_line(answer: "Answer", limit: str) -> str:
    """`limit` is what would have cut the answer short."""
    line = f"{answer.backend} back end; "
    line += f"prompt: {_tokens(answer.prompt_tokens)}, {answer.prompt_tokens_per_s:,.1f} tokens/s"
    line += f"; answer: {_tokens(len(answer.tokens))}"
    if answer.decode_tokens_per_s is not None and answer.miss_rate is not None:
        line += f", {answer.decode_tokens_per_s:,.1f} tokens/s, miss rate {answer.miss_rate:.1%}"
    return line + (f"; cut short by {limit}" if answer.ending == "length" else "")


def _tokens(count: int) -> str:
    return f"{count:,} token{'s' * (count > 1)}"


def _prompt(given: str | None, file: Path | None) -> str:
    if given is not None and file is not None:
        raise InputError("--prompt and --prompt-file both give the prompt. Give one of them.")
    if given not in (None, "-"):
        if not given:
            raise InputError("--prompt is empty.")
        return _unicode(given, "--prompt")
    if file is not None and str(file) != "-":
        return decode_text(read_file(file, "prompt", MOST_TEXT_BYTES), str(file)).removesuffix("\n")
    if sys.stdin is None or (given is None and file is None and sys.stdin.isatty()):
        raise InputError("There is no prompt. Give --prompt TEXT or --prompt-file FILE, or pipe one in.")
    return decode_text(sys.stdin.buffer.read(MOST_TEXT_BYTES + 1), "The prompt on stdin").removesuffix("\n")


def _unicode(argument: str, flag: str) -> str:
    try:
        argument.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{flag} has bytes that are not text in this terminal's encoding.") from error
    return argument
