"""How long a sequence may get, and why no longer."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

from strata_compile.formats.dtypes.kv_types import KV_TYPES, KvType
from strata_compile.formats.graph.caches import BlockLayout, with_kv_type
from strata_compile.formats.graph.operators import Attend, ModelGraph
from strata_compile.formats.manifest import Manifest
from strata_compile.runtime.model.heap import Heap, Room
from strata_compile.runtime.residency import NoRoomError

_MOST_CONTEXT = 1 << 24  # beyond a plan's own. Tables and histories take a few bytes for each token


@dataclass(frozen=True)
class Limit:
    tokens: int
    cause: str  # in a few words


def longest_context(plan: Manifest, given: int | None) -> int:
    """Whatever the memory."""
    wanted = given or (plan.model.trained_context if plan.settings.grows else None)
    return max(min(wanted or 0, _MOST_CONTEXT), plan.settings.context)


def settle_limit(plan: Manifest, graph: ModelGraph, heaps: Sequence[Heap], given: int | None) -> Limit:
    """A given context is made sure of, or refused with NoRoomError."""
    longest = longest_context(plan, given)
    most = _most_tokens([heap.room for heap in heaps], longest)
    if given is None:
        if most < longest or most == _MOST_CONTEXT:
            return Limit(most, "what this machine's memory holds")
        return Limit(most, "the model's trained length" if most > plan.settings.context else "as planned")
    if most < given:
        fitting = (
            name
            for name in smaller_kv_types(graph)
            if _most_tokens([_with_type(heap, graph, name) for heap in heaps], longest) == given
        )
        name = next(fitting, None)
        raise NoRoomError(
            f"A context of {given:,} tokens does not fit: there is room for {most:,}.\n"
            + (f"It would fit with --kv-type {name}." if name else "Ask for a shorter one with --context.")
        )
    try:
        for heap in heaps:
            heap.guarantee(given)
    except NoRoomError as error:
        raise NoRoomError(f"A context of {given:,} tokens cannot be guaranteed. {error}") from error
    return Limit(given, "as given")


def kv_type_of(graph: ModelGraph) -> KvType:
    return next((each.kv_type for each in graph.operators if isinstance(each, Attend)), KV_TYPES[0])


def smaller_kv_types(graph: ModelGraph) -> Sequence[KvType]:
    """The largest first."""
    has_attention = any(isinstance(each, Attend) for each in graph.operators)
    return KV_TYPES[KV_TYPES.index(kv_type_of(graph)) + 1 :] if has_attention else ()


def _most_tokens(rooms: Sequence[Room], longest: int) -> int:
    def overflows(tokens: int) -> bool:
        return any(room.slabs_for_sequence(tokens) > room.slabs for room in rooms)

    return bisect_left(range(1, longest + 1), True, key=overflows)


def _with_type(heap: Heap, graph: ModelGraph, kv_type: KvType) -> Room:
    """What the reserve would then not need is unused."""
    room, layout = heap.room, BlockLayout.of(with_kv_type(graph, kv_type), heap.store.layers)
    saved_bytes = room.layout.reserve_bytes(room.reserved) - layout.reserve_bytes(room.reserved)
    return replace(room, layout=layout, allocated_bytes=room.allocated_bytes + saved_bytes)
