"""strata-compile profile record"""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.progress import Progress

from strata_compile.cli.common.inputs import WEIGHTS_HELP
from strata_compile.cli.common.output import JsonOption, announce, note, print_json, stderr
from strata_compile.cli.common.whole_model import (
    DenseOption,
    quiet_libraries,
    tokenizer_of,
    turn_to_transformers,
)
from strata_compile.formats.disk.files import read_file
from strata_compile.formats.disk.overwrite import check_output
from strata_compile.formats.disk.text_file import decode_text
from strata_compile.formats.errors import InputError
from strata_compile.formats.machine import Host, Machine
from strata_compile.formats.machines.catalogue import find_gpu
from strata_compile.formats.manifest import Manifest
from strata_compile.formats.model import Model
from strata_compile.planner.options import PlanOptions

if TYPE_CHECKING:
    from strata_compile.engine.recording import Sequences
    from strata_compile.formats.graph.operators import ModelGraph
    from strata_compile.formats.models.weights import Weights
    from strata_compile.formats.profiles.trace import Trace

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
    dtype: Annotated[
        str, typer.Option(metavar="|".join(_DTYPES), help="Of a dense part in transformers.")
    ] = _DTYPES[0],
    as_json: JsonOption = False,
) -> None:
    """Record the experts of every token of some texts. Runs the model on the CPU, and needs no artifact."""
    from strata_compile.engine.opening import check_sources
    from strata_compile.engine.recording import sequences_of
    from strata_compile.formats.models.source import open_weights, read_model
    from strata_compile.formats.profiles.writing import write_trace

    if dtype not in _DTYPES:
        raise InputError(f"--dtype is {dtype!r}. Choose {' or '.join(_DTYPES)}.")
    contents = [
        decode_text(read_file(path, "text file"), str(path)) for path in (*texts, *(more_texts or ()))
    ]
    check_output(output, "recorded trace")
    geometry, source = read_model(model), dense or model
    with quiet_libraries(), ExitStack() as stack:
        announce("Reading the texts")  # before the weights, which may be a long download
        length = context or min(_CONTEXT_TOKENS, geometry.trained_context or _CONTEXT_TOKENS)
        sequences = sequences_of(contents, tokenizer_of(source), length, max_tokens)
        graph, tokens = _graph(source, geometry), sum(map(len, sequences))
        announce("Reading the weights")
        weights = stack.enter_context(closing(open_weights(model)))
        check_sources(None, weights, dense)
        note(f"Recording {tokens:,} tokens.")
        with Progress(console=stderr, transient=True, disable=not stderr.is_terminal) as bar:
            advance = partial(bar.advance, bar.add_task("Recording", total=tokens * len(geometry.layers)))
            if graph:
                traces = _record(graph, weights, source, sequences, pass_tokens, advance)
            else:
                traces = _record_in_transformers(dtype, weights, source, sequences, pass_tokens, advance)
        weights.watch.check_names()
    write_trace(output, traces)
    if as_json:
        print_json({"output": str(output), "tokens": tokens, "sequences": len(sequences)})
    else:
        print(f"Wrote {output}: {tokens:,} tokens in {len(geometry.layers)} layers, top-{geometry.top_k}")


def _graph(source: str, geometry: Model) -> "ModelGraph | None":
    from strata_compile.engine.opening import fitting_graph
    from strata_compile.families import NoFamilyError

    try:
        return fitting_graph(source, geometry)
    except NoFamilyError as error:
        turn_to_transformers(error)
        return None


def _record(
    graph: "ModelGraph",
    weights: "Weights",
    source: str,
    sequences: "Sequences",
    pass_tokens: int,
    advance: Callable[[int], object],
) -> "list[Trace]":
    from strata_compile.engine.opening import start_checked
    from strata_compile.engine.recording import passes_of, record_routes, require_vocabulary
    from strata_compile.formats.artifact import Artifact
    from strata_compile.formats.kernels.batch import MOST_SEQUENCES

    require_vocabulary(sequences, graph.vocabulary)
    passes, plan = passes_of(sequences, pass_tokens, MOST_SEQUENCES), _plan_without_misses(weights.model)
    rows = max(sum(map(len, together)) for together in passes)
    settings = replace(plan.settings, chunk_tokens=rows, context=max(map(len, sequences)))
    artifact, most = Artifact(replace(plan, settings=settings), ()), max(map(len, passes))
    with start_checked("cpu", artifact, graph, weights, source, sequences=most, by_layer=True) as lm:
        return list(record_routes(lm, passes, advance))


def _record_in_transformers(
    dtype: str,
    weights: "Weights",
    source: str,
    sequences: "Sequences",
    pass_tokens: int,
    advance: Callable[[int], object],
) -> "list[Trace]":
    from strata_compile.integrations.dense.opening import open_dense
    from strata_compile.integrations.recorder import Recorder

    with closing(
        Recorder(_plan_without_misses(weights.model), weights, open_dense(source), dtype)
    ) as recorder:
        return list(recorder.record(sequences, pass_tokens, advance))


def _plan_without_misses(model: Model) -> Manifest:
    """The cpu back end follows a plan, though it holds no copies. A boundless card makes the simplest."""
    from strata_compile.planner.plan import plan

    card = replace(find_gpu("H200"), memory_bytes=1 << 50)
    return plan(model, Machine(Host(), (card,)), options=PlanOptions(layout="single", static=True))
