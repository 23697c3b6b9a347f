"""strata-compile generate"""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from strata_compile.cli.common.loaded import ArtifactArgument, BackendOption, ModelOption
from strata_compile.cli.common.output import JsonOption, note, print_json, stderr
from strata_compile.cli.common.ranks import follow, own_artifact, shared_part
from strata_compile.cli.common.with_torch import DenseOption, with_torch
from strata_compile.formats.errors import InputError
from strata_compile.formats.files import read_file
from strata_compile.formats.text_file import decode_text

if TYPE_CHECKING:
    from strata_compile.integrations.generation.generator import Piece
    from strata_compile.integrations.generation.stepper import Steps
    from strata_compile.runtime import Experts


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
    compiled: Annotated[
        bool, typer.Option("--compile", help="Compile a dense part that has no kernels. It takes a while.")
    ] = False,
    backend: BackendOption = None,
    model: ModelOption = None,
    dense: DenseOption = None,
    as_json: JsonOption = False,
) -> None:
    """Answer a prompt with the whole model, its experts running on the artifact."""
    from strata_compile.formats.artifact import read_artifact

    if raw and system is not None:
        raise InputError("--system needs the chat template, which --raw leaves out. Give one of them.")
    folder = own_artifact(folder)
    plan = read_artifact(folder).manifest
    settings, part = plan.settings, shared_part(plan)
    if part and part.rank:
        follow(folder, backend, model, dense)
        return
    text = _prompt(prompt, prompt_file)
    system = system and _unicode(system, "--system")
    if temperature is None:
        temperature = 1.0 if top_k or top_p < 1 or min_p else 0.0
    with with_torch(), ExitStack() as stack:
        with stderr.status("Loading the model"):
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
                capacity = min(len(ids) + max_tokens, settings.context)
                stepper = Stepper(lm, capacity, settings.chunk_tokens, compiled=compiled)
        with vars(lm)["routed_experts"] as experts:
            pieces = Generator(lm, tokenizer, stepper).generate(
                ids, max_tokens, sampling, stops or (), special=special
            )
            answer = _Answer(len(ids), experts, stepper)
            answer.follow(pieces, shown=not as_json)
    if as_json:
        print_json(answer.document())
    note(answer.closing_line("--max-tokens" if len(answer.pieces) == max_tokens else "the plan's context"))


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


class _Answer:
    """The pieces, and how they came about. The first comes from the prompt, and each other from a step."""

    def __init__(self, prompt_tokens: int, experts: "Experts", stepper: "Steps") -> None:
        self.pieces: list[Piece] = []
        self._prompt_tokens, self._experts, self._stepper = prompt_tokens, experts, stepper
        self._seconds: list[float] = []
        self._hit_rate: float | None = None

    def follow(self, pieces: Iterator["Piece"], shown: bool) -> None:
        start, hits, misses = time.perf_counter(), 0, 0
        for piece in pieces:
            self._seconds.append(time.perf_counter() - start)
            if not self.pieces:
                hits, misses = self._hits_and_misses()
            self.pieces.append(piece)
            if shown:
                print(piece.text, end="\n" if piece.ending else "", flush=True)
            start = time.perf_counter()
        self._experts.check()
        all_hits, all_misses = self._hits_and_misses()
        if routed := all_hits + all_misses - hits - misses:
            self._hit_rate = (all_hits - hits) / routed
        if self._stepper.remark:
            note(self._stepper.remark)

    def document(self) -> dict[str, object]:
        return {
            "text": "".join(piece.text for piece in self.pieces),
            "tokens": [piece.token for piece in self.pieces],
            "ending": self.pieces[-1].ending,
            "prompt_tokens": self._prompt_tokens,
            "prompt_tokens_per_second": self._prompt_tokens / self._seconds[0],
            "decode_tokens_per_second": self._decode_rate(),
            "hit_rate": self._hit_rate,
            "captured": self._stepper.captured,
        }

    def closing_line(self, limit: str) -> str:
        line = (
            f"prompt: {self._prompt_tokens:,} tokens, {self._prompt_tokens / self._seconds[0]:,.1f} tokens/s"
        )
        line += f"; answer: {len(self.pieces):,} token{'s' * (len(self.pieces) > 1)}"
        if rate := self._decode_rate():
            line += f", {rate:,.1f} tokens/s, hit rate {self._hit_rate:.1%}"
        return line + (f"; cut short by {limit}" if self.pieces[-1].ending == "length" else "")

    def _decode_rate(self) -> float | None:
        """Without the step that captured the graph, unless it is the only one."""
        steps = self._seconds[1 + self._stepper.captured :] or self._seconds[1:]
        return len(steps) / sum(steps) if steps else None

    def _hits_and_misses(self) -> tuple[int, int]:
        usage = self._experts.usage()
        return sum(each.hits for each in usage), sum(each.misses for each in usage)
