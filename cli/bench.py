"""strata-compile bench"""

from dataclasses import asdict

from strata_compile.cli.loaded import ArtifactArgument, BackendOption, ModelOption, loaded
from strata_compile.cli.output import JsonOption, print_json, stderr


def bench(
    folder: ArtifactArgument,
    backend: BackendOption = None,
    model: ModelOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time one token through all expert layers, with new experts on every replay. Checks the output first."""
    from strata_compile.runtime.timing import time_decode

    with loaded(folder, backend, model) as run, stderr.status("Timing"):
        timing = time_decode(run.experts, run.manifest, run.weights)

    if as_json:
        print_json({"backend": run.experts.backend, **asdict(timing)})
        return
    print(f"One token through {timing.layers} expert layers on the {run.experts.backend} back end:")
    print(f"  per layer  {timing.layer_us:,.1f} µs")
    print(f"  per token  {timing.token_us / 1000:,.3f} ms")
    print(f"  weights    {timing.weights_gb_per_s:,.1f} GB/s")
    print(f"  misses     {timing.miss_rate:.1%} of routed experts")
    print(f"Median of {timing.replays} replays with uniform routing. The dense part is not included.")
