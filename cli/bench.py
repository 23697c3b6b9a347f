"""strata-compile bench"""

from contextlib import closing
from dataclasses import asdict, fields
from typing import TYPE_CHECKING

from strata_compile.cli.common.loaded import ArtifactArgument, BackendOption, ModelOption, loaded
from strata_compile.cli.common.output import JsonOption, announce, print_json, stderr
from strata_compile.formats.errors import StrataError

if TYPE_CHECKING:
    from strata_compile.runtime.cuda.link_timing import PairTiming


def bench(
    folder: ArtifactArgument,
    backend: BackendOption = None,
    model: ModelOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time an artifact. Covers the expert layers, the whole model, and each transport between the cards."""
    from strata_compile.formats.artifact import read_artifact
    from strata_compile.runtime.intact_weights import check_weights
    from strata_compile.runtime.loading import choose_backend
    from strata_compile.runtime.model.timing import ModelTiming, time_model
    from strata_compile.runtime.planned_weights import find_weights
    from strata_compile.runtime.timing import time_decode, time_links

    artifact, backend = read_artifact(folder), choose_backend(backend)
    plan = artifact.manifest
    announce("Loading the model")
    with closing(find_weights(plan.model, model, plan.part)) as weights:
        check_weights(artifact, weights, dense=plan.model.graph is not None)
        with loaded(artifact, backend, weights) as run:
            if run.whole and (report := run.whole.against_the_cpu()) and report.faults:
                raise StrataError(f"The whole model is wrong, so nothing was timed: {report.faults[0]}.")
            with stderr.status("Timing"):
                timing, pairs = time_decode(run.experts, weights), time_links(run.experts)
                whole = time_model(run.whole.lm) if run.whole else None

    if as_json:
        links = [{"sender": ends[0], "receiver": ends[1], **asdict(pair)} for ends, pair in pairs.items()]
        speeds = asdict(whole) if whole else {field.name: None for field in fields(ModelTiming)}
        print_json({"backend": backend, **asdict(timing), "links": links, **speeds})
        return
    print(f"One token through {timing.layers} expert layers on the {backend} back end:")
    print(f"  per layer  {timing.layer_us:,.1f} µs")
    print(f"  per token  {timing.token_us / 1000:,.3f} ms")
    print(f"  weights    {timing.weights_bytes_per_s / 1e9:,.1f} GB/s")
    print(f"  misses     {timing.miss_rate:.1%} of routed experts")
    print(f"Median of {timing.replays} replays with uniform routing. The dense part is not included.")
    if whole:
        print("\nThe whole model, on random tokens:")
        print(f"  prompt     {whole.prompt_tokens_per_s:,.1f} tokens/s, over {whole.prompt_tokens:,} tokens")
        print(f"  decode     {whole.decode_tokens_per_s:,.1f} tokens/s, after that prompt")
    else:
        print(f"\nThe whole model is not timed, since {run.why_not_whole or 'its context is too short'}.")
    for (sender, receiver), pair in pairs.items():
        print(f"\nFrom gpu{sender} to gpu{receiver}:", *_link_lines(pair), sep="\n  ")


def _link_lines(pair: "PairTiming") -> list[str]:
    def cell(transport: str, size_bytes: int) -> str:
        us = pair.us(transport, size_bytes)
        return ("wrong bytes" if us is None else f"{us:,.1f} µs {size_bytes / us / 1e3:7.1f} GB/s").rjust(26)

    sizes = sorted({timing.size_bytes for timing in pair.timings})
    lines = [" " * 26 + "".join(f"{size / 1e6:.2g} MB".rjust(26) for size in sizes)]
    for transport in dict.fromkeys(timing.transport for timing in pair.timings):
        lines.append(f"{transport:26}" + "".join(cell(transport, size) for size in sizes))
    if pair.no_peer_access:
        lines.append(f"No peer access: {pair.no_peer_access}.")
    return [
        *lines,
        f"A peer memcpy is {'refused' if pair.peer_memcpy_refused_in_capture else 'allowed'} in a capture.",
    ]
