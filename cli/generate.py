"""strata-compile generate"""

import sys
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from strata_compile.cli.common.loaded import ArtifactArgument, BackendOption, ModelOption
from strata_compile.cli.common.output import JsonOption, announce, note, print_json
from strata_compile.cli.common.ranks import follow, meeting, own_artifact, shared_part
from strata_compile.cli.common.with_torch import CompileOption, DenseOption, with_torch
from strata_compile.formats.errors import InputError
from strata_compile.formats.files import read_file
from strata_compile.formats.text_file import decode_text

if TYPE_CHECKING:
    from strata_compile.integrations.generation.stepper import Steps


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
        float | None, typer.Option(metavar="T", help="By default 0, which is greedy; 1 with a filter below.")
    ] = None,
    top_k: Annotated[int, typer.Option(metavar="K", help="Keep the K likeliest tokens; 0 keeps all.")] = 0,
    top_p: Annotated[float, typer.Option(metavar="P", help="Keep the likeliest, up to a sum of P.")] = 1.0,
    min_p: Annotated[float, typer.Option(metavar="P", help="Keep those above P times the likeliest.")] = 0.0,
    repetition_penalty: Annotated[float, typer.Option(metavar="F", help="Above 1, repeat less.")] = 1.0,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes sampling repeatable.")] = None,
    special: Annotated[bool, typer.Option("--special", help="Print special tokens too.")] = False,
    compiled: CompileOption = False,
    backend: BackendOption = None,
    model: ModelOption = None,
    dense: DenseOption = None,
    as_json: JsonOption = False,
) -> None:
    """Answer a prompt with the whole model. Its experts run on the artifact."""
    from strata_compile.formats.artifact import read_artifact

    if raw and system is not None:
        raise InputError("--system needs the chat template, which --raw leaves out. Give one of them.")
    folder = own_artifact(folder)
    plan = read_artifact(folder).manifest
    settings, part = plan.settings, shared_part(plan)
    if part and part.rank:
        announce(meeting(part))
        follow(folder, backend, model, dense)
        return
    text = _prompt(prompt, prompt_file)
    system = system and _unicode(system, "--system")
    if temperature is None:
        temperature = 1.0 if top_k or top_p < 1 or min_p else 0.0
    with with_torch(), ExitStack() as stack:
        announce(meeting(part) if part else "Loading the model")
        from strata_compile.cli.reports.answer import follow_answer
        from strata_compile.integrations import load_model, load_tokenizer
        from strata_compile.integrations.cluster.step import joined
        from strata_compile.integrations.generation.generator import Generator
        from strata_compile.integrations.generation.sampling import Sampling
        from strata_compile.integrations.generation.stepper import Stepper
        from strata_compile.integrations.generation.text import encode_prompt

        sampling = Sampling(repetition_penalty, temperature, top_k, top_p, min_p, seed)
        tokenizer = load_tokenizer(folder, model=model, dense=dense)
        ids = encode_prompt(tokenizer, text, system=system, raw=raw)
        if len(ids) >= settings.context:
            raise InputError(
                f"The prompt has {len(ids):,} tokens, which leaves no room to answer in the context of "
                f"{settings.context:,} that {folder} was planned for.\n"
                f"Shorten it, or build again with --context {len(ids) + max_tokens}."
            )
        stepper: Steps
        if part:
            leader = stack.enter_context(joined(folder, backend=backend, model=model, dense=dense))
            lm, stepper = leader.lm, leader
        else:
            lm = load_model(folder, backend=backend, model=model, dense=dense)
            stack.enter_context(vars(lm)["routed_experts"])
            capacity = min(len(ids) + max_tokens, settings.context)
            stepper = Stepper(lm, capacity, settings.chunk_tokens, compiled=compiled)
        generator = Generator(lm, tokenizer, stepper)
        pieces = generator.generate(ids, max_tokens, sampling, stops or (), special=special)
        answer = follow_answer(pieces, len(ids), vars(lm)["routed_experts"], stepper, shown=not as_json)
    if as_json:
        print_json(asdict(answer))
    if stepper.remark:
        note(stepper.remark)
    note(answer.closing_line("--max-tokens" if len(answer.tokens) == max_tokens else "the plan's context"))


def _prompt(given: str | None, file: Path | None) -> str:
    if given is not None and file is not None:
        raise InputError("--prompt and --prompt-file both give the prompt. Give one of them.")
    if given not in (None, "-"):
        if not given:
            raise InputError("--prompt is empty.")
        return _unicode(given, "--prompt")
    if file is not None and str(file) != "-":
        return decode_text(read_file(file, "prompt"), str(file)).removesuffix("\n")
    if sys.stdin is None or (given is None and file is None and sys.stdin.isatty()):
        raise InputError("There is no prompt. Give --prompt TEXT or --prompt-file FILE, or pipe one in.")
    return decode_text(sys.stdin.buffer.read(), "The prompt on stdin").removesuffix("\n")


def _unicode(argument: str, flag: str) -> str:
    try:
        argument.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{flag} has bytes that are not text in this terminal's encoding.") from error
    return argument
