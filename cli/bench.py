"""strata-compile bench"""

from dataclasses import asdict
from typing import TYPE_CHECKING

from strata_compile.cli.common.loaded import ArtifactArgument, BackendOption, ModelOption, loaded
from strata_compile.cli.common.output import JsonOption, print_json, stderr

if TYPE_CHECKING:
    from strata_compile.runtime.cuda.link_timing import PairTiming


def bench(
    folder: ArtifactArgument,
    backend: BackendOption = None,
    model: ModelOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time an artifact. Covers one token through all expert layers, and each transport between the cards."""
    from strata_compile.runtime.timing import time_decode, time_links

    with loaded(folder, backend, model) as run, stderr.status("Timing"):
        timing, pairs = time_decode(run.experts, run.weights), time_links(run.experts)

    if as_json:
        links = [{"sender": ends[0], "receiver": ends[1], **asdict(pair)} for ends, pair in pairs.items()]
        print_json({"backend": run.experts.backend, **asdict(timing), "links": links})
        return
    print(f"One token through {timing.layers} expert layers on the {run.experts.backend} back end:")
    print(f"  per layer  {timing.layer_us:,.1f} µs")
    print(f"  per token  {timing.token_us / 1000:,.3f} ms")
    print(f"  weights    {timing.weights_bytes_per_s / 1e9:,.1f} GB/s")
    print(f"  misses     {timing.miss_rate:.1%} of routed experts")
    print(f"Median of {timing.replays} replays with uniform routing. The dense part is not included.")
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
