"""One token, experts resident: this runtime, llama.cpp and the floor, taking turns on the same ids."""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.floor import FloorGraph
from benchmarks.ggml import PeerGraph
from strata_compile.codegen.build import build_artifact
from strata_compile.formats.models.source import read_model
from strata_compile.formats.models.synthetic import write_random_gguf
from strata_compile.planner.plan import plan
from strata_compile.runtime.loading import load_with_weights
from strata_compile.runtime.probe import probe_machine
from strata_compile.runtime.reference import reference, relative_errors
from strata_compile.runtime.timing import DecodeGraph
from strata_compile.runtime.verify import random_tokens

CALLS = 96  # in a replay, so that the launch and the final wait count for little on either side
WARM_UPS, TURNS, TURN_REPLAYS = 5, 5, 21
MOST_ERROR = 0.03


@dataclass(frozen=True)
class Shape:
    name: str
    hidden: int
    ffn: int
    top_k: int
    experts: int
    types: tuple[str, str, str]
    layers: int  # enough that a layer's experts have left L2 before its next turn


_Q4_K_M = ("Q4_K", "Q4_K", "Q6_K")
SHAPES = (
    Shape("Granite", 1024, 512, 8, 32, _Q4_K_M, 24),
    Shape("Qwen3-30B", 2048, 768, 8, 128, _Q4_K_M, 12),
    Shape("Flash-Next", 2560, 640, 10, 512, ("Q2_0",) * 3, 12),
    Shape("gpt-oss's shape", 2880, 2880, 4, 32, ("Q4_0",) * 3, 4),
    Shape("DeepSeek's shape", 7168, 2048, 8, 32, _Q4_K_M, 2),
)


def report(peer: Path) -> list[str]:
    lines = [
        "| shape | types | floor µs | strata µs | llama.cpp µs | ratio | error: strata, llama.cpp |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for shape in SHAPES:
        us, errors = measure(shape, peer)
        lines.append(
            f"| {shape.name}: {shape.hidden} × {shape.ffn}, {shape.top_k} of {shape.experts} "
            f"| {' + '.join(dict.fromkeys(shape.types))} | {us['floor']:.1f} | {us['strata']:.1f} "
            f"| {us['peer']:.1f} | {us['peer'] / us['strata']:.2f}× "
            f"| {errors['strata']:.3f}, {errors['peer']:.3f} |"
        )
    return lines


def measure(shape: Shape, peer: Path) -> tuple[dict[str, float], dict[str, float]]:
    """Median microseconds per layer, and relative errors against float64, by runner."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sizes = {name: getattr(shape, name) for name in ("hidden", "ffn", "experts", "top_k")}
        write_random_gguf(folder / "model.gguf", **sizes, layers=[shape.types] * shape.layers)
        model = read_model(str(folder / "model.gguf"))
        artifact = build_artifact(plan(model, probe_machine()), folder / "artifact")
        if artifact.manifest.prediction.miss_rate:
            raise RuntimeError(f"{shape.name}: the card is too small to hold every expert")
        experts, weights = stack.enter_context(load_with_weights(artifact, "cuda", None))

        rng, everyone = np.random.default_rng(0), np.arange(shape.experts)
        layers = [call % shape.layers for call in range(CALLS)]
        x, _, routing = random_tokens(model, 1, everyone, rng)
        checked = {
            "strata": DecodeGraph(experts, layers, x, routing),
            "peer": PeerGraph(stack, peer, weights, layers, x, routing),
        }
        runners = {**checked, "floor": FloorGraph(stack, model, artifact.targets[0].launches, layers)}

        for _ in range(WARM_UPS):
            ids = random_tokens(model, CALLS, everyone, rng)[1]
            for runner in runners.values():
                runner.run(ids)
        expected = reference(weights, model.layers[layers[-1]], x, ids[-1:], routing).exact
        errors = {
            name: relative_errors(each.results()[-1:], expected).item() for name, each in checked.items()
        }
        apart = relative_errors(checked["strata"].results(), checked["peer"].results()).max()
        if not all(error <= MOST_ERROR for error in (*errors.values(), apart)):
            raise RuntimeError(f"{shape.name}: errors are {errors}, and the two sides are {apart} apart")

        times: dict[str, list[float]] = {name: [] for name in runners}
        for _ in range(TURNS):
            draws = [random_tokens(model, CALLS, everyone, rng)[1] for _ in range(TURN_REPLAYS)]
            for name, runner in runners.items():
                times[name] += [runner.run(ids) for ids in draws]
        return {name: float(np.median(seen)) for name, seen in times.items()}, errors
