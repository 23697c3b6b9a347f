"""The kernels that choose a token from each output's logits."""

from strata_compile.codegen.dense.kernel import BATCH, ONE, ROWS, Arguments, Bound, KernelSpec, constants
from strata_compile.formats.graph.memory import SAMPLING_TICKETS_AT
from strata_compile.formats.kernels.batch import NO_TOKEN
from strata_compile.formats.kernels.program import Argument, Extent

_THREADS, _THREAD_QUADS = 256, 4
_DRAW_THREADS = 512


def lower_greedy(vocabulary: int, logits: Argument) -> list[Bound]:
    blocks = -(-vocabulary // (4 * _THREAD_QUADS * _THREADS))
    kernel = KernelSpec(
        "greedy",
        f"The likeliest of {vocabulary} tokens.",
        ("sample/greedy",),
        "greedy",
        (Extent(blocks), ROWS, ONE),
        _THREADS,
        constants(VOCABULARY=vocabulary, THREAD_QUADS=_THREAD_QUADS, NO_TOKEN=NO_TOKEN),
    )
    arguments: Arguments = {
        "Batch* batch": BATCH,
        "const float* logits": logits,
        "uint2* candidates": ("sampling", 0),
        "unsigned* tickets": ("tickets", SAMPLING_TICKETS_AT),
        "int* chosen": ("chosen", 0),
    }
    return [kernel.bind(arguments)]


def lower_sampled(vocabulary: int, logits: Argument) -> list[Bound]:
    settings = constants(VOCABULARY=vocabulary, NO_TOKEN=NO_TOKEN)
    grid = Extent(-(-vocabulary // (4 * _THREADS))), ROWS, ONE
    score = KernelSpec(
        "score", f"The scores of {vocabulary} tokens.", ("sample/score",), "score", grid, _THREADS, settings
    )
    title = f"One of {vocabulary} tokens, by chance."
    draw = KernelSpec("draw", title, ("sample/draw",), "draw", (ROWS, ONE, ONE), _DRAW_THREADS, settings)
    shared: dict[str, Argument] = {"Batch* batch": BATCH, "unsigned* run_keys": ("sampling", 0)}
    on_host: dict[str, Argument] = {
        "const unsigned* seen": ("seen", 0),
        "const unsigned* allowed": ("allowed", 0),
        "const float* bias": ("bias", 0),
    }
    return [
        score.bind({**shared, "float* logits": logits, **on_host}),
        draw.bind({**shared, "const float* scores": logits, "int* chosen": ("chosen", 0)}),
    ]
