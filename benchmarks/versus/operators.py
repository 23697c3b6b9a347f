"""A decoded token's time on one card by kind of step, beside the bytes that those steps read.

Kernels overlap, so each is given the time by which it ends after all earlier ones, or else its whole length.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

from strata_compile.formats.artifact import Target
from strata_compile.formats.dtypes.quant import TYPES_BY_NAME
from strata_compile.formats.graph import memory
from strata_compile.formats.graph.fusion import (
    AttentionStep,
    Blending,
    Chain,
    Connection,
    Lookup,
    Mixture,
    Projection,
    Step,
    beside_experts,
    reads,
    writes,
)
from strata_compile.formats.graph.operators import (
    Compress,
    Delta,
    Index,
    ModelGraph,
    Ngrams,
    Recall,
    Spread,
    Weight,
    weights_of,
)
from strata_compile.formats.graph.weights import all_weights, ngram_row_bytes, weight_bytes
from strata_compile.formats.kernels.program import Argument, Launch, Program
from strata_compile.formats.kernels.scratch import workspace_row_bytes
from strata_compile.formats.model import Model

_INPUT, _ROUTED, _HEAD = "input and embedding", "routed experts", "head and sampling"
_KINDS = {
    Lookup: _INPUT,
    Ngrams: "n-grams",
    Recall: "n-grams",
    Connection: "hyper-connections",
    Blending: "hyper-connections",
    Compress: "summaries",
    Spread: "hyper-connections",
    Projection: "projections",
    Delta: "delta rule",
    Chain: "norms and sums",
    Index: "indexer",
    AttentionStep: "attention",
    Mixture: _ROUTED,
}


class Event(NamedTuple):
    """A kernel or a copy."""

    end_ns: int
    start_ns: int
    name: str


@dataclass(frozen=True)
class Share:
    """Of one token."""

    kind: str
    launches: float
    us: float
    read_bytes: int  # weights, cached keys and values, and states


def card_events(work: Callable[[], object]) -> list[Event]:
    """CUPTI sees all that this process launches, even inside a graph. torch is just the way to it."""
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as recording:
        work()
    events = recording.profiler.kineto_results.events()
    return [Event(e.end_ns(), e.start_ns(), e.name()) for e in events if e.device_type().name == "CUDA"]


def added_ns(events: Iterable[Event]) -> Iterator[tuple[str, int]]:
    """What each adds to the time for which the card is busy, in the order of their ends."""
    busy_until = 0
    for end, start, name in sorted(events):
        yield name, end - max(start, busy_until)
        busy_until = end


def shares(model: Model, target: Target, events: Sequence[Event], positions: range) -> list[Share]:
    """`events` are those of greedy tokens at these positions."""
    graph, program = model.graph, target.program
    assert graph and program
    pools = memory.pools(graph, workspace_row_bytes(model))
    kinds = [*_kinds(pools.body_steps), *[_HEAD] * len(pools.head_steps)]
    read_bytes = Counter[str]()
    for kind, step in zip(kinds, pools.body_steps + pools.head_steps, strict=True):
        read_bytes[kind] += _read_bytes(model, graph, step, positions[len(positions) // 2])

    uses = defaultdict[str, list[str]](list)  # a kernel may serve steps of several kinds
    for launch, place in _places(graph, pools, program):
        uses[launch.kernel].append(kinds[place])
    for launch in (*program.heads["one"], *program.greedy):
        uses[launch.kernel].append(_HEAD)
    if unseen := uses.keys() - {event.name for event in events}:
        raise RuntimeError(f"among {len(events):,} events on the card, none is of {min(unseen)}")
    uses |= {each.name: [_ROUTED] for each in target.launches.kernels if each != target.launches.peer_store}

    turns, launches, ns = {name: cycle(each) for name, each in uses.items()}, Counter[str](), Counter[str]()
    for name, added in added_ns(events):
        kind = next(turns[name]) if name in turns else _INPUT
        launches[kind] += 1
        ns[kind] += added
    tokens = len(positions)
    return [
        Share(kind, launches[kind] / tokens, ns[kind] / tokens / 1e3, n) for kind, n in read_bytes.items()
    ]


def table(*columns: tuple[str, Sequence[Share], float]) -> str:
    """Each has a name, the shares, and the tokens a second. Those are from a run that was not recorded, since
    recording slows the host down."""
    names = [f"µs {name} | MB | GB/s" for name, _, _ in columns]
    rows = {share.kind: [f"{share.launches:g}"] for share in columns[0][1]}
    gap, whole = [""], [f"{sum(share.launches for share in columns[0][1]):g}"]
    for _, each, tokens_per_s in columns:
        for share in each:
            rows[share.kind] += _cells(share.us, share.read_bytes)
        gap += [f"{1e6 / tokens_per_s - sum(share.us for share in each):,.0f}", "", ""]
        whole += _cells(1e6 / tokens_per_s, sum(share.read_bytes for share in each))
    rows |= {"the host's gap": gap, "**a token**": whole}
    head = f"| step | launches | {' | '.join(names)} |\n|---|{'--:|' * len(whole)}"
    return "\n".join([head, *(f"| {kind} | {' | '.join(cells)} |" for kind, cells in rows.items())])


def _cells(us: float, size_bytes: int) -> list[str]:
    return [f"{us:,.0f}", f"{size_bytes / 1e6:,.1f}", f"{size_bytes / us / 1e3:,.0f}" if us else ""]


def _kinds(steps: Sequence[Step]) -> Iterator[str]:
    shared = {place for places in beside_experts(steps).values() for place in places}
    ngram_rows = {step.out for step in steps if isinstance(step, Ngrams)}
    for place, step in enumerate(steps):
        if isinstance(step, Projection) and step.choice:
            yield "router" if len(step.products) == 1 else "router, with the shared gate and up"
        elif reads(step) & ngram_rows:
            yield _KINDS[Ngrams]
        else:
            yield "shared expert" if place in shared else _KINDS.get(type(step), "elementwise")


def _places(graph: ModelGraph, pools: memory.Pools, program: Program) -> Iterator[tuple[Launch, int]]:
    """Each launch of the body, with its step's place. Both are in running order, so a launch is of the latest
    step or of the next: the one that has more of its arguments."""
    steps, pool = pools.body_steps, pools.body
    numbers = {weight: n for n, weight in enumerate(all_weights(graph.operators))}

    def operands(place: int) -> set[Argument]:
        step = steps[place]
        offsets = [*(pool.values[each] for each in (*reads(step), *writes(step))), *pool.temporaries[place]]
        found: set[Argument] = {("values", offset) for offset in offsets}
        found.update(("cache", value) for value in writes(step))
        return found | {("weight", numbers[weight]) for weight in _weights(step)}

    place = -1
    for launch in program.bodies["one"]:
        if not isinstance(launch, Launch):
            place = next(n for n in range(place + 1, len(steps)) if isinstance(steps[n], Mixture))
            continue
        near = [n for n in (place, place + 1) if 0 <= n < len(steps) and not isinstance(steps[n], Mixture)]
        near = [n for n in near if steps[n].layer == launch.layer]
        place = max(near, key=lambda n: len(operands(n).intersection(launch.arguments)))
        yield launch, place


def _weights(step: Step) -> list[Weight]:
    match step:
        case Lookup():
            return [step.table]
        case Projection():
            matrices = [weight for each in step.products for weight in (each.weight, each.bias) if weight]
            return [*matrices, *(weights_of(step.norm) if step.norm else ())]
        case AttentionStep():
            norms = (each.norm.weight for each in (step.queries, step.keys) if each.norm)
            return [*weights_of(step.attend), *norms]
        case Connection() | Blending():
            return [*weights_of(step.mix)]
        case Chain():
            return [weight for link in step.links for weight in weights_of(link)]
        case Mixture():
            return []
    return [*weights_of(step)]


def _read_bytes(model: Model, graph: ModelGraph, step: Step, position: int) -> int:
    """The least that it could, for a token at that position. What steps hand to each other is left out."""
    tokens = position + 1
    match step:
        case Lookup():
            return TYPES_BY_NAME[step.table.type].size_bytes(step.table.shape[1])
        case Ngrams():
            return ngram_row_bytes(step)
        case Mixture():
            return model.top_k * next(each.blob_bytes for each in model.layers if each.index == step.layer)
        case AttentionStep(attend=attend):
            seen = min(tokens, attend.sliding_window or tokens)
            if attend.summaries is not None:
                most = tokens if attend.blocks is None else graph.widths[attend.blocks]
                seen += min(tokens // attend.block_tokens, most)
            elif attend.blocks is not None:
                chosen = graph.widths[attend.blocks] * attend.block_tokens
                seen = min(seen, chosen + tokens % attend.block_tokens)
            kept_bytes = (
                seen
                * attend.kv_heads
                * (attend.head_dim + (attend.turned_dim if attend.value is None else attend.head_dim))
                * 2
            )
        case Index():
            kept_bytes = tokens // step.block_tokens * step.head_dim * 2
        case Delta():
            kept_bytes = 4 * (step.value_heads * step.head_dim**2 + (step.tap_count - 1) * step.channels)
        case Recall():
            kept_bytes = 4 * (step.tap_count - 1) * step.channels
        case _:
            kept_bytes = 0
    return kept_bytes + sum(map(weight_bytes, _weights(step)))
