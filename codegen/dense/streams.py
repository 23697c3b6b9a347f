"""The kernels of hyper-connections, and of what the n-gram table adds to their streams."""

from dataclasses import dataclass, replace
from math import gcd

from strata_compile.codegen.dense.kernel import (
    BATCH,
    NULL,
    ONE,
    ROWS,
    Arguments,
    Bound,
    Constant,
    KernelSpec,
    Places,
    constants,
    matrix_of,
    matrix_type,
)
from strata_compile.codegen.dense.linear import FLOAT_TERMS, divide, prompt_product
from strata_compile.codegen.kinds import MOST_THREADS, Strands, balanced
from strata_compile.codegen.limits import WARP, Limits
from strata_compile.formats.graph.caches import recent_rows
from strata_compile.formats.graph.fusion import Connection
from strata_compile.formats.graph.operators import LEAST_AGREEMENT, Recall, Spread, Value
from strata_compile.formats.model import align
from strata_compile.formats.program import Extent, Regime

_THREADS = 128
_UP_COLUMNS = 8  # of each stream, in a block. Their chunks fill a 128-byte line
_UP_STRAND_BLOCKS = 2
_DOWN = ("linear/shares", "streams/stream", "streams/spread", "streams/sums", "streams/down")
_UP = ("linear/shares", "streams/sums", "streams/up")


@dataclass(frozen=True)
class _Streams:
    count: int
    hidden: int

    @classmethod
    def of(cls, at: Places, wide: Value, narrow: Value) -> "_Streams":
        return cls(at.graph.widths[wide] // at.graph.widths[narrow], at.graph.widths[narrow])

    def __str__(self) -> str:
        return f"{self.count} streams of {self.hidden}"

    def threads(self, thread_quads: int) -> int:
        return min(align(-(-self.hidden // (4 * thread_quads)), WARP), MOST_THREADS)

    def constants(self, epsilon: float = 0) -> tuple[tuple[str, Constant], ...]:
        return constants(STREAMS=self.count, HIDDEN=self.hidden, EPSILON=float(epsilon))


def lower_connection(step: Connection, at: Places, regime: Regime, limits: Limits) -> list[Bound]:
    """A window runs one row's kernels for each of its rows, so later rows find the matrices in L2."""
    mix, streams = step.mix, _Streams.of(at, step.mix.x, step.mix.out)
    sums, low, low_input, wide = map(at.temporary, range(4))
    both: Arguments = {
        "const float* norm": at.weight(mix.norm),
        "float* streams": at.value(mix.x),
        "char* sums": sums,
    }
    first = both | _spread_arguments(step.spread, at, mix.x)
    first |= {
        "const float* inject": at.weight(mix.inject),
        "const char* down": at.weight(mix.down),
        "char* input": wide,
    }
    second = both | {
        "const char* up": at.weight(mix.up),
        "const float* low": low,
        "char* input": low_input,
        "const float* gates": wide,
        "float* mixed": at.value(mix.out),
        "float* shares": at.value(mix.shares),
    }
    if regime != "prompt":
        return [_down(step, streams).bind(first), _up(step, streams).bind(second)]
    low_threads, quads = (
        min(align(mix.rank // 4, WARP), MOST_THREADS),
        Extent(-(-streams.hidden // (4 * _THREADS))),
    )
    prepare = _first_half(
        "mix_prepare", step, streams, (ROWS, Extent(streams.count), ONE), streams.threads(2)
    )
    return [
        prepare.bind(first),
        prompt_product(mix.down, at, limits, wide, low),
        _second_half("mix_low", step, streams, (ROWS, ONE, ONE), low_threads).bind(second),
        prompt_product(mix.up, at, limits, low_input, wide),
        replace(
            _second_half("mix_finish", step, streams, (quads, ROWS, ONE), _THREADS), call="mix_finish"
        ).bind(second),
    ]


def lower_spread(step: Spread, at: Places) -> Bound:
    streams = _Streams.of(at, step.out, step.y)
    return KernelSpec(
        "spread",
        f"A row into {streams}.",
        ("streams/stream", "streams/spread"),
        "spread",
        (ROWS, Extent(streams.count), ONE),
        streams.threads(2),
        streams.constants() + _spread_constants(step),
    ).bind(_spread_arguments(step, at, step.out) | {"float* streams": at.value(step.out)})


def lower_recall(step: Recall, at: Places) -> list[Bound]:
    streams = _Streams.of(at, step.out, step.value)
    settings = streams.constants(step.epsilon) + constants(
        LEAST_AGREEMENT=LEAST_AGREEMENT,
        TAPS=step.tap_count,
        DILATION=step.dilation,
        RECENT_ROWS=recent_rows(step),
    )
    arguments: Arguments = {
        "const Batch* batch": BATCH,
        **{f"const float* {name}": at.value(getattr(step, name)) for name in ("x", "key", "value")},
        **{
            f"const float* {name}": at.weight(getattr(step, name))
            for name in ("query_norm", "key_norm", "value_norm", "taps")
        },
        "float* inputs": at.temporary(0),
        "const long long* states": ("states", 0),
        "size_t state_offset": ("cache", step.out),
        "float* y": at.value(step.out),
    }
    shapes = {
        "recall_gate": ((ROWS, Extent(streams.count), ONE), streams.threads(2)),
        "recall_convolve": ((Extent(-(-step.channels // (4 * _THREADS))), ROWS, ONE), _THREADS),
    }
    title, headers = f"N-grams into {streams}.", ("streams/stream", "streams/recall")
    return [
        KernelSpec(name, title, headers, name, *shape, settings).bind(arguments)
        for name, shape in shapes.items()
    ]


def _down(step: Connection, streams: _Streams) -> KernelSpec:
    """A type with large blocks gets more strands than it has work for, as they also bring the stream."""
    down = matrix_of(step.mix.down)
    part = replace(down, columns=streams.hidden)
    division = divide([part])
    block_rows = division.threads // division.strands[0]
    threads = max(division.threads, streams.threads(4))
    strands = threads // block_rows
    grid = Extent(1 + down.rows // block_rows), Extent(streams.count), ROWS
    listed = f"{matrix_type(down)},\n    {matrix_type(part, strands, Strands.of(part, strands).batch)}"
    return replace(
        _first_half("mix_down", step, streams, grid, threads, block_rows), call=f"mix_down<{listed}>"
    )


def _up(step: Connection, streams: _Streams) -> KernelSpec:
    up, block_rows = matrix_of(step.mix.up), _UP_COLUMNS * streams.count
    most = min(-(-up.row_blocks // _UP_STRAND_BLOCKS), MOST_THREADS // 2 // block_rows)
    strands = align(balanced(up.row_blocks, most), WARP // gcd(WARP, block_rows))
    grid = Extent(streams.hidden // _UP_COLUMNS), ROWS, ONE
    spec = _second_half("mix_up", step, streams, grid, block_rows * strands, block_rows)
    return replace(spec, call=f"mix_up<{matrix_type(up, strands, Strands.of(up, strands).batch)}>")


def _first_half(
    name: str,
    step: Connection,
    streams: _Streams,
    grid: tuple[Extent, Extent, Extent],
    threads: int,
    block_rows: int = 0,
) -> KernelSpec:
    down = step.mix.down
    settings = _mix_constants(step, streams, block_rows) + _spread_constants(step.spread)
    settings += constants(INJECTS=step.mix.inject is not None)
    title, call = (
        f"{streams} down to {step.mix.rank} in {down.type}.",
        f"{name}<{matrix_type(matrix_of(down))}>",
    )
    return KernelSpec(name, title, _DOWN, call, grid, threads, settings, (down.type,))


def _second_half(
    name: str,
    step: Connection,
    streams: _Streams,
    grid: tuple[Extent, Extent, Extent],
    threads: int,
    block_rows: int = 0,
) -> KernelSpec:
    up = step.mix.up
    title, call = f"{step.mix.rank} up to {streams} in {up.type}.", f"{name}<{matrix_type(matrix_of(up))}>"
    return KernelSpec(
        name, title, _UP, call, grid, threads, _mix_constants(step, streams, block_rows), (up.type,)
    )


def _mix_constants(step: Connection, streams: _Streams, block_rows: int) -> tuple[tuple[str, Constant], ...]:
    own = constants(RANK=step.mix.rank, MOST_BLOCK_ROWS=block_rows, FLOAT_TERMS=FLOAT_TERMS)
    return streams.constants(step.mix.epsilon) + own


def _spread_constants(spread: Spread | None) -> tuple[tuple[str, Constant], ...]:
    return constants(HAS_Y=spread is not None, HAS_STREAMS=spread is None or spread.streams is not None)


def _spread_arguments(spread: Spread | None, at: Places, streams: Value) -> Arguments:
    return {
        "const float* before": at.value(spread.streams if spread else streams),
        "const float* y": at.value(spread.y) if spread else NULL,
        "const float* y_shares": at.value(spread.shares) if spread else NULL,
    }
