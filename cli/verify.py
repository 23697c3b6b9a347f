"""strata-compile verify"""

import math
from dataclasses import asdict

from rich.progress import track

from strata_compile.cli.common.loaded import ArtifactArgument, BackendOption, ModelOption, loaded
from strata_compile.cli.common.output import JsonOption, print_json, stderr
from strata_compile.formats.errors import StrataError

_FAULTS_SHOWN = 5


def verify(
    folder: ArtifactArgument,
    backend: BackendOption = None,
    model: ModelOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check an artifact against its weights. Covers checksums, each slot's bytes and each layer's outputs."""
    from strata_compile.runtime.verify import verify_layers

    with loaded(folder, backend, model) as run:
        layers = verify_layers(run.experts, run.weights)
        count, quiet = len(run.experts.layers), not stderr.is_terminal
        reports = list(track(layers, "Verifying", count, console=stderr, transient=True, disable=quiet))

    faults = [f"layer {report.layer}: {fault}" for report in reports for fault in report.faults]
    slots = sum(report.slots for report in reports)
    if as_json:
        errors = [{"layer": report.layer, **_finite(asdict(report.accuracy))} for report in reports]
        print_json(
            {
                "ok": not faults,
                "backend": run.experts.backend,
                "slots": slots,
                "faults": faults,
                "layers": errors,
            }
        )
    if faults:
        more = [f"and {len(faults) - _FAULTS_SHOWN:,} more"] if len(faults) > _FAULTS_SHOWN else []
        raise StrataError("\n  ".join([f"{folder} failed verification:", *faults[:_FAULTS_SHOWN], *more]))
    if not as_json:
        median = max(report.accuracy.median for report in reports)
        worst = max(report.accuracy.worst for report in reports)
        print(f"Verified on the {run.experts.backend} back end:")
        print("  checksums  all match")
        if run.experts.backend == "cpu":
            print("  slots      none to check, since the CPU reads the weights where they lie")
        else:
            print(f"  slots      all {slots:,} hold their experts")
        print(f"  outputs    {count} layers within bounds (median error {median:.2g}, worst {worst:.2g})")


def _finite(figures: dict[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in figures.items()}
