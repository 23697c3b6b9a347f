"""strata-compile profile record"""

from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import Progress

from strata_compile.cli.common.inputs import WEIGHTS_HELP
from strata_compile.cli.common.output import JsonOption, announce, note, print_json, stderr
from strata_compile.cli.common.with_torch import DenseOption, with_torch
from strata_compile.formats.errors import InputError
from strata_compile.formats.files import read_file
from strata_compile.formats.machine import Host, Machine
from strata_compile.formats.machines.catalogue import find_gpu
from strata_compile.formats.manifest import Manifest
from strata_compile.formats.model import Model
from strata_compile.formats.overwrite import check_output
from strata_compile.formats.text_file import decode_text
from strata_compile.planner.options import PlanOptions

_CONTEXT_TOKENS = 2048
_DTYPES = ("float32", "bfloat16")


def record(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=WEIGHTS_HELP, show_default=False)],
    texts: Annotated[
        list[Path], typer.Option("--text", metavar="FILE...", help="Files of text like your work's.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Write the trace here; gzipped if .gz.")
    ],
    more_texts: Annotated[list[Path] | None, typer.Argument(metavar="FILE", hidden=True)] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Record at most so many, shared among the files.")
    ] = None,
    context: Annotated[
        int | None,
        typer.Option(min=2, metavar="TOKENS", help=f"Cut texts to this length (default {_CONTEXT_TOKENS})."),
    ] = None,
    pass_tokens: Annotated[
        int, typer.Option(min=1, metavar="N", help="The tokens that share one reading of the experts.")
    ] = 16384,
    dense: DenseOption = None,
    dtype: Annotated[str, typer.Option(metavar="|".join(_DTYPES), help="Of the dense part.")] = _DTYPES[0],
    as_json: JsonOption = False,
) -> None:
    """Record the experts of every token of some texts. Runs the model on the CPU, and needs no artifact."""
    from strata_compile.formats.models.source import open_weights, read_model
    from strata_compile.formats.profiles.writing import write_trace

    if dtype not in _DTYPES:
        raise InputError(f"--dtype is {dtype!r}. Choose {' or '.join(_DTYPES)}.")
    contents = [
        decode_text(read_file(path, "text file"), str(path)) for path in (*texts, *(more_texts or ()))
    ]
    check_output(output, "recorded trace")
    geometry = read_model(model)
    with with_torch(), ExitStack() as stack:
        announce("Reading the texts")  # before the weights, which may be a long download
        from strata_compile.integrations.dense.opening import open_dense
        from strata_compile.integrations.recording.recorder import Recorder
        from strata_compile.integrations.recording.sequences import sequences_of
        from strata_compile.runtime.intact_weights import check_dense, check_weights
        from strata_compile.runtime.routers import require_same_routers

        source = open_dense(dense or model)
        if dense:
            require_same_routers(model, dense, range(geometry.layer_count))
        length = context or min(_CONTEXT_TOKENS, geometry.trained_context or _CONTEXT_TOKENS)
        sequences = sequences_of(contents, source.tokenizer(), length, max_tokens)
        weights = stack.enter_context(closing(open_weights(model)))
        watch = check_weights(None, weights, dense=not dense).watch
        if dense:
            watch += check_dense(None, dense).watch
        announce("Loading the dense weights")
        recorder = Recorder(_plan_without_misses(weights.model), weights, source, dtype)
        tokens = sum(map(len, sequences))
        note(f"Recording {tokens:,} tokens.")
        with (
            closing(recorder),
            Progress(console=stderr, transient=True, disable=not stderr.is_terminal) as bar,
        ):
            task = bar.add_task("Recording", total=tokens * len(geometry.layers))
            traces = list(recorder.record(sequences, pass_tokens, lambda done: bar.advance(task, done)))
        watch.check_names()
    write_trace(output, traces)
    if as_json:
        print_json({"output": str(output), "tokens": tokens, "sequences": len(sequences)})
    else:
        print(f"Wrote {output}: {tokens:,} tokens in {len(geometry.layers)} layers, top-{geometry.top_k}")


def _plan_without_misses(model: Model) -> Manifest:
    """The cpu back end follows a plan, though it holds no copies. A boundless card makes the simplest."""
    from strata_compile.planner.plan import plan

    card = replace(find_gpu("H200"), memory_bytes=1 << 50)
    return plan(model, Machine(Host(), (card,)), options=PlanOptions(layout="single", static=True))
