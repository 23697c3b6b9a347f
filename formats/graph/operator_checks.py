"""What each operator asks of its values and weights, and what its kernels can take."""

from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

from strata_compile.formats.codings import CODINGS
from strata_compile.formats.codings.coding import PART_WEIGHTS
from strata_compile.formats.dtypes.kv_types import KV_TYPES
from strata_compile.formats.graph.operators import (
    TURNED_DIM,
    Attend,
    Blend,
    Centre,
    Compress,
    Delta,
    Draft,
    Embed,
    Function,
    Index,
    Join,
    Keep,
    Linear,
    Map,
    Mix,
    ModelGraph,
    Ngrams,
    Norm,
    Operator,
    Pair,
    Recall,
    Rope,
    Route,
    RoutedExperts,
    Scan,
    Spread,
    Weight,
    inputs_of,
)
from strata_compile.formats.kernels.batch import PAGE_TOKENS
from strata_compile.formats.kernels.form import LARGEST
from strata_compile.formats.limits import MOST_TOP_K

_MOST_HEADS = 256  # each has a ticket for each row of a window
_HEAD_STEP, _MOST_HEAD_DIM, _MOST_INDEX_DIM = 8, 512, 256
_DELTA_HEAD_DIMS, _MOST_TAPS = (32, 64, 128), 8  # a block holds a head's state in its registers
_MOST_ROUTED_EXPERTS, _MOST_GROUPS = 1 << 12, 16  # a warp holds their scores in its registers
_RUN_ROWS = 128  # a block of a prompt's kernel has so many, and one input
_MOST_SLIDING_WINDOW = 1 << 30  # kernels add it to a position in 32 bits
_MOST_INDEX_HEADS, _MOST_CHOSEN_BLOCKS = 16, 4096  # a CPU thread keeps the best blocks in its scratch
_MOST_WEIGHED_HEADS, _MOST_WEIGHED_DIM = 64, 128  # and these queries
_MOST_BLOCK_TOKENS = 1024
_MOST_BLENDED_STREAMS, _MOST_ROUNDS = 4, 256  # each of a row's logits has one lane of a warp
_MOST_STREAMS, _MOST_STREAM_WIDTH, _MOST_RANK = 8, 8192, 2048  # a block holds a stream in shared memory
_MOST_NGRAM_TOKENS, _MOST_NGRAM_WIDTH = 8, 8192
_INPUTS = dict.fromkeys(get_args(Function), 1) | {"add": 2, "multiply": 2}

Faults = Iterator[str]


def operator_faults(graph: ModelGraph, operator: Operator) -> Faults:
    """As clauses without a subject. Each relies on there being none before it."""
    out, widths = graph.widths[operator.out], [graph.widths[value] for value in inputs_of(operator)]
    match operator:
        case Ngrams():
            yield from _ngrams(operator, out, graph.vocabulary)
        case Index():
            yield from _index(operator, out, *widths)
            yield from _turning(graph, operator.rotation, operator.head_dim)
        case Compress():
            yield from _compress(operator, out, *widths)
            yield from _turning(graph, operator.rotation, out, in_place=True)
        case Keep():
            yield from _wide([out, *widths], operator.head_dim)
            yield from _block_tokens(operator.block_tokens)
        case Blend():
            yield from _blend(graph, operator, out, *widths)
        case Mix():
            yield from _mix(graph, operator, out, *widths)
        case Spread():
            yield from _streams(out, widths[0])
            if (operator.streams is None) != (operator.shares is None):
                yield "has one of streams and shares without the other"
            yield from _wide(widths[1:2], out)
            streams = out // widths[0]
            if streams > _MOST_BLENDED_STREAMS or widths[2:] != [streams + streams**2]:
                yield from _wide(widths[2:], streams)
        case Recall():
            yield from _recall(operator, out, *widths)
        case Draft():
            yield from _wide(widths, out)
            if out % PART_WEIGHTS:
                yield f"has rows of {out:,}, and kernels take multiples of {PART_WEIGHTS}"
        case Pair():
            yield from _pair(operator, out, *widths)
        case Centre():
            yield from _wide(widths, out)
            yield from _streams(out, out)
        case Join():
            if not widths:
                yield "has no parts"
            yield from _streams(out, widths[0])
            yield from _wide((width * len(widths) for width in widths), out)
        case Embed():
            yield from _shaped(operator.table, graph.vocabulary, out)
        case Norm():
            yield from _wide(widths, out)
            if len(operator.weight.shape) != 1 or out % operator.weight.shape[0]:
                yield f"has {operator.weight.name} of shape {list(operator.weight.shape)} for rows of {out}"
            yield from _epsilon(operator.epsilon)
        case Linear():
            yield from _linear(operator, out, *widths)
        case Rope():
            yield from _wide(widths, out)
            yield from _turning(graph, operator.rotation, operator.head_dim)
            if out % operator.head_dim:
                yield f"has heads of {operator.head_dim} in rows of {out}"
        case Attend():
            yield from _attend(operator, out, graph.widths)
            yield from _turning(graph, operator.undone, operator.head_dim, in_place=True)
        case Delta():
            yield from _delta(operator, out, *widths)
        case Scan():
            yield from _scan(operator, out, *widths)
        case Map():
            yield from _map(operator, out, *widths)
        case Route():
            yield from _wide([graph.widths[operator.ids]], out)
            yield from _route(operator, out, *widths)
            yield from _shaped(operator.table, graph.vocabulary * out)
        case RoutedExperts():
            yield from _wide(widths[:1], out)
            yield from _wide(widths[1:2], widths[2])


def _linear(linear: Linear, out: int, x: int) -> Faults:
    if linear.runs != 1 and (
        linear.runs < 1 or out % (linear.runs * _RUN_ROWS) or x % (linear.runs * PART_WEIGHTS)
    ):
        taken = f"multiples of {_RUN_ROWS} by {PART_WEIGHTS}"
        yield f"has {linear.runs:,} runs in {out:,} by {x:,}, and kernels take runs that are {taken}"
    yield from _shaped(linear.weight, out, x // linear.runs)
    yield from _shaped(linear.bias, out)


def _map(map_: Map, out: int, *widths: int) -> Faults:
    if map_.function not in _INPUTS:
        yield f"has the function {map_.function!r:.20}, and kernels have {', '.join(_INPUTS)}"
    if len(widths) != _INPUTS.get(map_.function):
        yield f"has {len(widths)} inputs for {map_.function!r:.20}"
    yield from _wide(widths[:1] if map_.function == "multiply" and widths[1] == 1 else widths, out)
    allowed = {"scale": True} | dict.fromkeys(("clamp", "limit", "cap"), map_.constant > 0)
    if not are_finite([map_.constant]) or not allowed.get(map_.function, map_.constant == 1):
        yield f"has a constant of {map_.constant}"
    if map_.factor and map_.function != "scale":
        yield f"has a factor for {map_.function}"
    yield from _shaped(map_.factor, 1)


def _route(route: Route, top_k: int, experts: int) -> Faults:
    if experts > _MOST_ROUTED_EXPERTS:
        yield f"chooses among {experts:,} experts, and kernels take up to {_MOST_ROUTED_EXPERTS:,}"
    if not 0 < route.kept_groups <= route.groups <= _MOST_GROUPS:
        yield f"keeps {route.kept_groups:,} of {route.groups:,} groups, and kernels take up to {_MOST_GROUPS}"
    if route.groups > 1 and (experts % route.groups or experts == route.groups):
        yield f"has {experts:,} experts in {route.groups} groups"
    if top_k > min(among := experts // route.groups * route.kept_groups, MOST_TOP_K):
        yield f"chooses {top_k:,} of {among:,} experts"
    if route.bias and not route.sigmoid:
        yield "has a bias, and no sigmoid"
    if (route.root_softplus or route.table) and not route.sigmoid:
        yield "has a table or √softplus, and a softmax"
    if route.table and (route.bias or route.factors or route.groups > 1):
        yield "has a table, and a bias, factors or groups"
    yield from _shaped(route.bias, experts)
    yield from _shaped(route.factors, experts)


def _attend(attend: Attend, out: int, widths: Sequence[int]) -> Faults:
    if not 0 < attend.kv_heads <= attend.heads <= _MOST_HEADS or attend.heads % attend.kv_heads:
        yield (
            f"has {attend.heads:,} heads on {attend.kv_heads:,} KV heads, "
            f"and kernels take equal groups of up to {_MOST_HEADS} in all"
        )
    yield from _head_dim(attend.head_dim, _MOST_HEAD_DIM)
    yield from _epsilon(attend.value_epsilon or 0)
    yield from _epsilon(attend.query_epsilon or 0)
    gates = [] if attend.gate is None or widths[attend.gate] == attend.heads else [widths[attend.gate]]
    yield from _wide([out, widths[attend.query], *gates], attend.heads * attend.head_dim)
    cached = (attend.key, attend.value) if attend.lender is None else ()
    yield from _wide((widths[each] for each in cached if each is not None), attend.kv_heads * attend.head_dim)
    if attend.value is None:
        yield from _latent(attend, *(widths[each] for each in attend.turned or ()))
    elif any(each is not None for each in (attend.turned, *_of_whole_heads(attend))):
        yield "has values, and what only latent attention has"
    yield from _shaped(attend.sinks, attend.heads)
    if attend.scale <= 0 or not are_finite([2 * attend.scale]):  # kernels multiply it by log₂ e
        yield f"has a scale of {attend.scale}"
    if attend.kv_type not in KV_TYPES:
        yield f"has the KV type {attend.kv_type!r:.20}, and kernels take {', '.join(KV_TYPES)}"
    if (length := attend.sliding_window) is not None and not 0 < length <= _MOST_SLIDING_WINDOW:
        yield f"has a sliding window of {length:,}, and kernels take from 1 to {_MOST_SLIDING_WINDOW:,}"


def _of_whole_heads(attend: Attend) -> tuple[object, ...]:
    return attend.summaries, attend.query_epsilon, attend.undone


def _latent(attend: Attend, *turned: int) -> Faults:
    if turned and turned != (attend.heads * TURNED_DIM, TURNED_DIM):
        queries, keys = turned
        yield f"turns keys of {keys:,} and queries of {queries:,}, and kernels take heads of {TURNED_DIM}"
    if attend.kv_heads > 1 or attend.head_dim % _RUN_ROWS:
        yield f"has latents that are not one head, of a multiple of {_RUN_ROWS}"
    if attend.gate is not None or attend.value_epsilon is not None:
        yield "is latent, and has a gate or a norm of its values"
    if turned and any(each is not None for each in _of_whole_heads(attend)):
        yield "has turned heads, and summaries, a norm of its queries or a rotation to undo"
    if attend.summaries is not None and attend.sliding_window is None:
        yield "has summaries, and no sliding window"


def _compress(compress: Compress, out: int, *inputs: int) -> Faults:
    yield from _head_dim(out, _MOST_HEAD_DIM)
    yield from _block_tokens(compress.block_tokens)
    yield from _shaped(compress.norm, out)
    yield from _shaped(compress.norm_bias, out)
    yield from _wide(inputs, compress.input_width)
    yield from _shaped(compress.bias, compress.block_tokens * compress.input_width)
    yield from _epsilon(compress.epsilon)


def _block_tokens(tokens: int) -> Faults:
    if not 0 < tokens <= _MOST_BLOCK_TOKENS or tokens.bit_count() > 1:
        yield f"has blocks of {tokens:,} tokens, and kernels take powers of two up to {_MOST_BLOCK_TOKENS:,}"


def _index(index: Index, out: int, query: int, key: int, *weights: int) -> Faults:
    if not 0 < index.heads <= (most := _MOST_WEIGHED_HEADS if weights else _MOST_INDEX_HEADS):
        yield f"has {index.heads:,} heads, and kernels take from 1 to {most}"
    yield from _head_dim(index.head_dim, _MOST_WEIGHED_DIM if weights else _MOST_INDEX_DIM)
    if any(bool(norm) == bool(weights) for norm in (index.query_norm, index.key_norm)):
        yield "has both norms and weights of its heads, or neither"
    yield from _wide(weights, index.heads)
    if index.block_tokens < 1 or PAGE_TOKENS % index.block_tokens:
        yield f"has blocks of {index.block_tokens:,} tokens, and kernels take divisors of {PAGE_TOKENS}"
    if out > _MOST_CHOSEN_BLOCKS:
        yield f"chooses {out:,} blocks, and kernels take up to {_MOST_CHOSEN_BLOCKS:,}"
    yield from _wide([query], index.heads * index.head_dim)
    yield from _wide([key], index.head_dim)
    yield from _shaped(index.query_norm, index.head_dim)
    yield from _shaped(index.key_norm, index.head_dim)
    yield from _epsilon(index.epsilon)


def _ngrams(ngrams: Ngrams, out: int, vocabulary: int) -> Faults:
    tokens, heads, shape = len(ngrams.multipliers), len(ngrams.sizes), ngrams.table.shape
    if (
        not 1 < tokens <= _MOST_NGRAM_TOKENS
        or not heads
        or heads % (tokens - 1)
        or len(ngrams.offsets) != heads
    ):
        yield f"has {heads:,} heads and {len(ngrams.offsets):,} offsets for n-grams of {tokens:,} tokens"
    if not all(0 <= each < 1 << 64 for each in ngrams.multipliers) or not 0 <= ngrams.boundary < vocabulary:
        yield "has a multiplier beyond 64 bits, or a boundary that is no token"
    if len(shape) != 2 or heads * shape[1] != out:
        yield f"has {ngrams.table.name} of shape {list(shape)} for {heads:,} heads in rows of {out:,}"
    if not all(
        0 <= at < at + size <= shape[0] for at, size in zip(ngrams.offsets, ngrams.sizes, strict=True)
    ):
        yield f"has a head beyond the {shape[0]:,} rows of {ngrams.table.name}"
    if out % (block := CODINGS[ngrams.table.type].block_weights) or out > _MOST_NGRAM_WIDTH:
        yield f"makes rows of {out:,}, and kernels take multiples of {block} up to {_MOST_NGRAM_WIDTH:,}"


def _mix(graph: ModelGraph, mix: Mix, out: int, wide: int) -> Faults:
    yield from _streams(wide, out)
    yield from _shaped(mix.norm, wide)
    yield from _shaped(mix.down, mix.rank, wide)
    yield from _shaped(mix.up, wide, mix.rank)
    if mix.rank > _MOST_RANK:
        yield f"has a rank of {mix.rank:,}, and kernels take up to {_MOST_RANK:,}"
    if out % (block := CODINGS[mix.down.type].block_weights):
        yield f"has streams of {out:,}, and kernels take {mix.down.type} in runs of {block}"
    if (mix.inject is None) != (mix.shares is None):
        yield "has one of shares and their weights without the other"
    yield from _shaped(mix.inject, wide // out * wide)
    yield from _wide([] if mix.shares is None else [graph.widths[mix.shares]], wide // out)
    yield from _epsilon(mix.epsilon)


def _blend(graph: ModelGraph, blend: Blend, out: int, wide: int) -> Faults:
    yield from _streams(wide, out)
    if (streams := wide // out) > _MOST_BLENDED_STREAMS:
        yield f"has {streams} streams, and kernels take up to {_MOST_BLENDED_STREAMS}"
    shares = [] if blend.shares is None else [graph.widths[blend.shares]]
    if len({bool(each) for each in (blend.matrix, blend.bias, blend.scales, *shares)}) > 1:
        yield "lacks some of its weights"
    yield from _wide(shares, streams + streams**2)
    yield from _shaped(blend.matrix, (streams + sum(shares)) * wide)
    yield from _shaped(blend.bias, streams + sum(shares))
    yield from _shaped(blend.scales, 3 if shares else 1)
    if not 0 < blend.rounds <= _MOST_ROUNDS:
        yield f"has {blend.rounds:,} rounds, and kernels take from 1 to {_MOST_ROUNDS}"
    yield from _epsilon(blend.epsilon)
    yield from _epsilon(blend.floor)


def _pair(pair: Pair, out: int, embedded: int, hidden: int) -> Faults:
    yield from _streams(hidden, embedded)
    yield from _wide([out], 2 * embedded)
    yield from _shaped(pair.embedded_norm, embedded)
    yield from _shaped(pair.hidden_norm, hidden)
    if not 0 <= pair.stream < hidden // embedded:
        yield f"takes stream {pair.stream:,} of {hidden // embedded}"
    yield from _epsilon(pair.epsilon)


def _recall(recall: Recall, out: int, x: int, key: int, value: int) -> Faults:
    yield from _streams(out, value)
    yield from _wide([x, key], out)
    for norm in (recall.query_norm, recall.key_norm, recall.value_norm):
        yield from _shaped(norm, out)
    yield from _taps(recall)
    if not 0 < recall.dilation <= _MOST_NGRAM_TOKENS:
        yield f"has a dilation of {recall.dilation:,}, and kernels take from 1 to {_MOST_NGRAM_TOKENS}"
    yield from _epsilon(recall.epsilon)


def _delta(delta: Delta, out: int, mixed: int, gate: int, alpha: int, beta: int, *apart: int) -> Faults:
    if not 0 < delta.key_heads <= delta.value_heads <= _MOST_HEADS or delta.value_heads % delta.key_heads:
        yield (
            f"has {delta.value_heads:,} value heads on {delta.key_heads:,} key heads, "
            f"and kernels take equal groups of up to {_MOST_HEADS} in all"
        )
    if delta.head_dim not in _DELTA_HEAD_DIMS:
        yield f"has heads of {delta.head_dim:,}, and kernels take {', '.join(map(str, _DELTA_HEAD_DIMS))}"
    yield from _wide([out, gate], delta.value_heads * delta.head_dim)
    if (apart or delta.by_channel) and delta.key_heads != delta.value_heads:
        yield "has groups of heads, and keys that lie apart or fade by the channel"
    if delta.floor is not None and not (delta.floor < 0 and are_finite([delta.floor])):
        yield f"has a floor of {delta.floor}"
    yield from _wide([mixed, *apart], out if apart else delta.channels)
    yield from _wide([alpha], out if delta.by_channel else delta.value_heads)
    yield from _wide([beta], delta.value_heads)
    yield from _taps(delta)
    yield from _shaped(delta.rate, delta.value_heads)
    yield from _shaped(delta.alpha_bias, alpha)
    yield from _shaped(delta.norm, delta.head_dim)
    yield from _epsilon(delta.epsilon)


def _scan(scan: Scan, out: int, mixed: int, gate: int, step: int) -> Faults:
    if not 0 < scan.groups <= scan.heads or scan.heads % scan.groups:
        yield f"has {scan.heads:,} heads in {scan.groups:,} groups"
    if not {scan.head_dim, scan.state_dim}.issubset(_DELTA_HEAD_DIMS):
        sizes = ", ".join(map(str, _DELTA_HEAD_DIMS))
        yield f"has states of {scan.head_dim:,} by {scan.state_dim:,}, and kernels take sides of {sizes}"
    yield from _wide([out, gate], scan.heads * scan.head_dim)
    yield from _wide([mixed], scan.channels)
    yield from _wide([step], scan.heads)
    yield from _taps(scan)
    yield from _shaped(scan.tap_bias, mixed)
    for each in (scan.rate, scan.step_bias, scan.skip):
        yield from _shaped(each, scan.heads)
    yield from _shaped(scan.norm, out)
    yield from _epsilon(scan.epsilon)


def _taps(operator: Delta | Scan | Recall) -> Faults:
    if not 0 < operator.tap_count <= _MOST_TAPS:
        yield f"has a convolution of {operator.tap_count:,} taps, and kernels take from 1 to {_MOST_TAPS}"
    yield from _shaped(operator.taps, operator.channels * operator.tap_count)


def _streams(wide: int, width: int) -> Faults:
    if width % PART_WEIGHTS or width > _MOST_STREAM_WIDTH:
        taken = f"multiples of {PART_WEIGHTS} up to {_MOST_STREAM_WIDTH:,}"
        yield f"has streams of {width:,}, and kernels take {taken}"
    if wide % width or wide > _MOST_STREAMS * width:
        yield f"has streams of {width:,} in rows of {wide:,}, and kernels take 1 to {_MOST_STREAMS} of them"


def _head_dim(head_dim: int, most: int) -> Faults:
    if head_dim % _HEAD_STEP or not 0 < head_dim <= most:
        yield f"has heads of {head_dim:,}, and kernels take multiples of {_HEAD_STEP} up to {most}"


def _turning(graph: ModelGraph, number: int | None, head_dim: int, *, in_place: bool = False) -> Faults:
    """`in_place` is for kernels in which a thread has only neighbouring numbers."""
    if number is None:
        return
    if 2 * (pairs := len((rotation := graph.rotations[number]).frequencies)) > head_dim:
        yield f"turns {pairs} pairs in heads of {head_dim}"
    if in_place and (not rotation.adjacent or rotation.scale != 1):
        yield "has a rotation with a scale, or whose pairs are not adjacent"


def _shaped(weight: Weight | None, *shape: int) -> Faults:
    if weight and weight.shape != shape:
        yield f"has {weight.name} of shape {list(weight.shape)}, and needs {list(shape)}"


def _epsilon(epsilon: float) -> Faults:
    if epsilon < 0 or not are_finite([epsilon]):
        yield f"has an epsilon of {epsilon}"


def _wide(widths: Iterable[int], wanted: int) -> Faults:
    return (f"has a value of width {width:,}, and needs {wanted:,}" for width in widths if width != wanted)


def are_finite(numbers: Iterable[float]) -> bool:
    """In float32."""
    return all(abs(number) <= LARGEST for number in numbers)
