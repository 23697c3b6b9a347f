"""Runs an artifact on its cards, in any layout."""

import copy
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import pairwise, permutations
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.artifact import Artifact
from strata_compile.formats.errors import InputError, StrataError
from strata_compile.formats.graph.operators import ModelGraph, WeightSource
from strata_compile.formats.manifest import Card
from strata_compile.formats.model import MoeLayer
from strata_compile.formats.models.weights import Weights
from strata_compile.runtime.backend import (
    Call,
    Memory,
    Slot,
    Stage,
    Transfer,
    stage_cards,
    stage_of_layers,
)
from strata_compile.runtime.cuda.card import CardRunner
from strata_compile.runtime.cuda.device.cards import VisibleCard, match_cards, visible_cards
from strata_compile.runtime.cuda.device.context import Context
from strata_compile.runtime.cuda.device.driver import OutOfMemoryError, require_driver_for
from strata_compile.runtime.cuda.device.memory import Allocator, CardMemory
from strata_compile.runtime.cuda.device.stream import Stream
from strata_compile.runtime.cuda.experts.peers import Peer, Peers
from strata_compile.runtime.cuda.experts.tables import fill_slots, read_cache, read_tables
from strata_compile.runtime.cuda.faults import raise_reported
from strata_compile.runtime.cuda.packed import PackedLauncher
from strata_compile.runtime.cuda.replays import Graphs, Replay
from strata_compile.runtime.cuda.transfers.connect import connect, forced_peer_access, prefers_peer_access
from strata_compile.runtime.cuda.transfers.host_memory import (
    PinnedExperts,
    PinnedWeights,
    likeliest_misses,
    pin_experts,
)
from strata_compile.runtime.cuda.transfers.link import Copy, Link
from strata_compile.runtime.cuda.transfers.link_timing import (
    HostLinkTiming,
    PairTiming,
    time_host_link,
    time_pair,
)
from strata_compile.runtime.cuda.transfers.pins import CopiedPins, PinError, Pins, choose_pins, copy_instead
from strata_compile.runtime.cuda.vram.arena import allocate_arenas
from strata_compile.runtime.cuda.vram.ceding import Ceding
from strata_compile.runtime.cuda.vram.loans import Loans
from strata_compile.runtime.cuda.vram.slots import Arena
from strata_compile.runtime.host.interrupts import allow_interrupt, uninterrupted
from strata_compile.runtime.model.steps import HostExecutor
from strata_compile.runtime.model.store import Bounds
from strata_compile.runtime.residency import require_as_planned
from strata_compile.runtime.usage import UsageCounts

if TYPE_CHECKING:
    from strata_compile.runtime.cpu.experts.pool import CpuPool


class CudaBackend:
    name = "cuda"

    def __init__(
        self,
        artifact: Artifact,
        weights: Weights,
        *,
        strict: bool,
        held: Collection[str],
        pool_bytes: int = 0,
    ) -> None:
        """Scratch and links come first, so that experts are priced against what really remains."""
        self.manifest = plan = artifact.manifest
        self._cut_short = False
        self.arena_version = 0  # rises whenever launches that were captured earlier are no longer valid
        self.clear_the_way: Callable[[], None] = lambda: None  # of a prompt's chunks, which lie in the pools
        self._changes = 0  # of the arenas, any of which alters a prompt's launches
        forced_peer_access()  # refuses a bad setting, even where one card would not need it
        cards = match_cards({card.gpu: plan.machine.gpus[card.gpu] for card in plan.cards}, visible_cards())
        with ExitStack() as stack:
            self._allocator = stack.enter_context(closing(Allocator(self.wait)))
            self.runners = {
                card.gpu: _start(
                    stack, artifact, card, cards[card.gpu], weights, pool_bytes * (card.role != "peer")
                )
                for card in plan.cards
            }
            contexts = {gpu: runner.stream.context for gpu, runner in self.runners.items()}
            stages = [card.gpu for card in stage_cards(plan)]
            self._handoffs = [self._connect(*pair) for pair in pairwise(stages)]
            peers = {
                gpu: Peer(runner, self._connect(stages[0], gpu), self._connect(gpu, stages[0]))
                for gpu, runner in self.runners.items()
                if gpu not in stages
            }
            self._peers = Peers(plan, self.runners[stages[0]], peers) if peers else None
            self.manifest, starts = allocate_arenas(stack, plan, contexts, held)
            if strict:
                require_as_planned(plan, self.manifest)
            self.loans = Loans(self.manifest, self.runners, pool_bytes)
            arenas = {
                card.gpu: Arena.of(self.manifest, card, starts[card.gpu], coldest_last=pool_bytes > 0)
                for card in self.manifest.cards
            }
            if pool_bytes:  # ceding pins more, after the caller has closed its own
                weights = stack.enter_context(closing(copy.copy(weights)))
            self._weights = weights
            self._pinned, self._pool = self._place_experts(stack, weights, arenas)
            self._shown = self._pinned.matrices[..., 0] != 0  # to the CPU
            self._ceding = (
                Ceding(self.manifest, self.runners, arenas, self._pinned, self.loans) if pool_bytes else None
            )

            self._stage_runners, self._stage_of = [self.runners[gpu] for gpu in stages], stage_of_layers(plan)
            streams = [runner.stream for runner in self._stage_runners]
            self._graphs = stack.enter_context(closing(Graphs(streams, self._allocator.lock)))
            if self._peers:
                self._peers.settle(self.manifest)
            direct = [False, *(link.direct for link in self._handoffs)]
            self.stages = tuple(
                Stage(
                    runner.stream.context.card.ordinal,
                    runner.stream.handle,
                    is_direct,
                    runner.stream.context.device_current,
                )
                for runner, is_direct in zip(self._stage_runners, direct, strict=True)
            )
            self.wait()
            self._resources = stack.pop_all()

    def _place_experts(
        self, stack: ExitStack, weights: Weights, arenas: dict[int, Arena]
    ) -> "tuple[PinnedExperts, CpuPool | None]":
        """Fills the slots, pins what may be fetched, and starts the CPU's threads if it has any part."""
        manifest = self.manifest
        contexts = [runner.stream.context for runner in self.runners.values()]
        pins = choose_pins(contexts, weights)
        try:
            self._fill_slots(pins, arenas)
        except PinError as error:
            if isinstance(pins, CopiedPins):
                raise
            pins = copy_instead(contexts[0], weights, error)
            self._fill_slots(pins, arenas)
        to_lend = self.loans.pins_wanted(arenas, set(likeliest_misses(manifest)))
        pinned = pin_experts(stack, manifest, pins, to_lend)
        for gpu, arena in arenas.items():
            self.runners[gpu].start(manifest, arena, pinned.matrices[arena.layers])

        asking = [
            each.mailbox for each in self.runners.values() if any(n.uses_cpu for n in each.layers.values())
        ]
        if not asking:
            return pinned, None
        from strata_compile.runtime.cpu.experts.pool import CpuPool
        from strata_compile.runtime.cpu.experts.read_ahead import beyond_ram
        from strata_compile.runtime.cpu.host import threads_beside_caller  # numba takes a while to import

        source = PinnedWeights(weights, pinned) if isinstance(pins, CopiedPins) else weights
        absent = {(held.layer, e) for card in manifest.cards for held in card.layers for e in held.on_host}
        pool = CpuPool(
            source, threads_beside_caller(), absent | set(pinned), beyond_ram(weights, absent - set(pinned))
        )
        stack.callback(pool.close)
        pool.watch(asking)
        return pinned, pool

    def _fill_slots(self, pins: Pins, arenas: dict[int, Arena]) -> None:
        try:
            for gpu, arena in arenas.items():
                runner = self.runners[gpu]
                fill_slots(
                    runner.stream, runner.launches, runner.scratch.jobs, self.manifest.model, arena, pins
                )
        finally:
            pins.end_loans()  # before the experts are pinned, since they may need all that can be

    def _connect(self, sender: int, receiver: int) -> Link:
        ours, theirs = self.runners[sender], self.runners[receiver]
        prefer_direct = prefers_peer_access(self.manifest.machine, sender, receiver)
        return connect(ours.stream, theirs.stream, ours.launches, prefer_direct=prefer_direct)

    def run(self, call: Call, stream: int | None = None) -> None:
        runner = self._stage_runners[self._stage_of[call.layer.index]]
        chosen = runner.stream.on(stream)
        self._require_whole()
        if self._ceding and stream is not None and chosen.is_capturing():
            raise InputError(
                "Prompts and long sequences take these experts' slots, which a replay of your own graph "
                "would not notice.\nRecord the calls with `capture`."
            )
        self._give_back()
        for chunk in call.chunks(self.manifest.settings.chunk_tokens):
            on_card = chunk if chunk.x.device is not None else _upload(chunk, runner, chosen)
            self.launch(on_card, stream)
            if on_card is not chunk:
                np.asarray(chunk.y)[...] = chosen.download(on_card.y)
                if any(each.status.cpu_late for each in self.runners.values()):
                    self.raise_faults()  # now, or after Ctrl-C it would spoil the next call
                allow_interrupt()

    def launch(self, call: Call, stream: int | None = None) -> None:
        """A call on its card's tensors, whose workspace has room for all its tokens."""
        runner = self._stage_runners[self._stage_of[call.layer.index]]
        self._require_whole()
        try:
            (self._peers.run if self._peers else runner.run_alone)(call, runner.stream.on(stream))
            self.loans.passed(call.layer.index)
        except StrataError:  # the driver refused the stream, lost a capture, or refuses all from now on
            raise
        except BaseException:
            self._cut_short = True
            raise

    def take_back(self, rows: int, end_layer: int) -> None:
        for runner in self.runners.values():
            runner.taken_back[:end_layer] |= rows

    def _require_whole(self) -> None:
        """Only Ctrl-C is kept out of a layer's launches. Another signal's handler may raise among them."""
        if self._cut_short:
            raise StrataError(
                "An exception cut an earlier call short, so a slot may hold the wrong expert.\n"
                "Close the experts, and load the artifact again."
            )

    def packed_launcher(self, stage: int, stream: int, type_name: str) -> PackedLauncher:
        runner = self._stage_runners[stage]
        kernels = next(each for each in runner.launches.packed if each.type == type_name)
        return PackedLauncher(runner.stream.on(stream), kernels)

    def hand_off(self, transfer: Transfer, streams: tuple[int | None, int | None] = (None, None)) -> None:
        link, source = self._handoffs[transfer.stage - 1], transfer.source
        ends = link.sender.on(streams[0]), link.receiver.on(streams[1])
        link.copy(Copy(*ends, source.address, transfer.target.address, source.size_bytes))

    def capture(self, steps: Sequence[Call | Transfer]) -> Callable[[int | None], None]:
        def work() -> None:
            for step in steps:
                self.run(step) if isinstance(step, Call) else self.hand_off(step)

        return Replay(self._graphs, partial(self._copying_later, work), lambda: self._ready(self._changes))

    def capture_launches(self, work: Callable[[], None]) -> Replay:
        """As `capture`, for all that `work` puts on the stages' own streams. None of it may be a prompt."""
        return Replay(
            self._graphs, partial(self._copying_later, work), lambda: self._ready(self.arena_version)
        )

    def _copying_later(self, work: Callable[[], None]) -> None:
        with ExitStack() as stack:
            for runner in self.runners.values():
                stack.enter_context(runner.misses.copying_later(self._stage_runners[0].stream))
            work()

    def _ready(self, version: int) -> int:
        self._require_whole()
        self._give_back()
        return version

    def _give_back(self) -> None:
        self.clear_the_way()
        self.loans.give_back()

    def most_ceded_bytes(self, stage: int) -> int:
        """What `cede` can reach, given what can be pinned."""
        return self._ceding.stages[stage].most_bytes if self._ceding else 0

    def prepare_to_cede(self, stage: int, size_bytes: int) -> None:
        """Pins now what ceding so much would need, or raises NoRoomError."""
        own = self._whole_models().stages[stage]
        if (edge := own.edge_for(size_bytes)) < own.edge:
            with uninterrupted():
                self._come_to_rest()
                own.pin_for(edge)
                self._weights.watch.check()

    def cede(self, stage: int, size_bytes: int) -> int:
        """From now on no expert lies in so many bytes below the address that it gives, which never changes.

        Less than before gives slots back. It has finished on return. A NoRoomError changes nothing, and
        neither does Ctrl-C, unless it takes effect when all is done.
        """
        ceding = self._whole_models()
        own = ceding.stages[stage]
        if own.edge_for(size_bytes) == own.edge:
            return own.top
        with uninterrupted():
            self._come_to_rest()
            changes, before = ceding.prepare(stage, size_bytes), self._step_launches()
            self._weights.watch.check()  # what has just been copied must be what was loaded
            self._show_pinned_to_cpu()
            self._cut_short = True
            ceding.carry_out(changes)
            self._changes += 1
            self.arena_version += self._step_launches() != before
            self._cut_short = False
        return own.top

    def ceded_slots(self) -> dict[int, int]:
        """By gpu."""
        stages = self._ceding.stages if self._ceding else []
        return {stage.arena.card.gpu: stage.ceded_slots for stage in stages}

    def time_host_links(self) -> dict[int, HostLinkTiming]:
        return {gpu: time_host_link(runner.stream, runner.launches) for gpu, runner in self.runners.items()}

    def time_links(self) -> dict[tuple[int, int], PairTiming]:
        runners = self.runners
        return {
            (ours, theirs): time_pair(runners[ours].stream, runners[theirs].stream, runners[ours].launches)
            for ours, theirs in permutations(sorted(runners), 2)
        }

    def _whole_models(self) -> Ceding:
        self._require_whole()
        if not self._ceding:
            raise StrataError("Only the experts of a whole model cede their slots.")
        return self._ceding

    def _come_to_rest(self) -> None:
        self._give_back()
        self.wait()

    def _step_launches(self) -> list[object]:
        return [self.loans.most_rows, *(runner.step_launches() for runner in self._stage_runners)]

    def _show_pinned_to_cpu(self) -> None:
        """Any of them may come to be its share."""
        if self._pool and not self._pool.is_located:
            new = (self._pinned.matrices[..., 0] != 0) & ~self._shown
            for layer in np.flatnonzero(new.any(axis=1)).tolist():
                self._pool.locate(layer, np.flatnonzero(new[layer]).astype(np.int32))
            self._shown |= new

    def wait(self, stage: int | None = None, stream: int | None = None) -> None:
        if stage is not None:
            self._stage_runners[stage].stream.on(stream).wait()
            return
        for runner in self.runners.values():
            runner.stream.context.synchronize()

    def raise_faults(self) -> None:
        self._require_whole()
        if self._pool:
            self._pool.check()
        raise_reported(self.manifest.model, self.runners.values())

    def allocate(self, stage: int, shape: tuple[int, ...], dtype: str) -> Memory:
        return self._allocator.allocate(self._stage_runners[stage].stream.context.card, shape, dtype)

    def slots(self, layer: MoeLayer) -> list[Slot]:
        return [
            Slot(
                gpu,
                expert,
                CardMemory(
                    runner.stream.context, runner.view(at, (layer.blob_bytes,), "uint8"), self._allocator
                ),
            )
            for gpu, runner in self.runners.items()
            if layer.index in runner.layers
            for expert, at in enumerate(self._table(gpu, layer.index)["slot"].tolist())
            if at
        ]

    def counts(self) -> dict[tuple[int, int], UsageCounts]:
        return {(gpu, n): self._counts(gpu, n) for gpu, runner in self.runners.items() for n in runner.layers}

    def _counts(self, gpu: int, layer: int) -> UsageCounts:
        table, runner = self._table(gpu, layer), self.runners[gpu]
        pairs, missed, on_cpu, fetches = (
            table[name].astype(np.int64) for name in ("pairs", "missed_pairs", "cpu_pairs", "fetches")
        )
        return UsageCounts(
            pairs, missed, on_cpu, fetches, int(read_cache(runner.stream, runner.layers[layer])["downs"])
        )

    def _table(self, gpu: int, layer: int) -> NDArray[np.void]:
        self._come_to_rest()
        runner = self.runners[gpu]
        return read_tables(runner.stream, runner.layers[layer].table, 1, self.manifest.model.experts).ravel()

    def executor(
        self, artifact: Artifact, graph: ModelGraph, dense: WeightSource, bounds: Bounds, *, by_layer: bool
    ) -> HostExecutor:
        from strata_compile.runtime.cuda.executor import CudaExecutor  # late, as it needs this class

        programs = {target.launches.arch: target.program for target in artifact.targets if target.program}
        return CudaExecutor(self, graph, programs, dense, bounds)

    def close(self) -> None:
        self.clear_the_way = lambda: None
        if any(runner.stream.context.abandoned for runner in self.runners.values()):
            return  # waiting would never end, and freeing even a buffer waits
        with self._allocator.lock, self._resources, suppress(StrataError):
            self.wait()  # for all cards before any is freed, since they write to each other's memory


def _start(
    stack: ExitStack, artifact: Artifact, card: Card, seen: VisibleCard, weights: Weights, pool_bytes: int
) -> CardRunner:
    target = next(target for target in artifact.targets if target.launches.arch == seen.arch)
    require_driver_for(target.launches.compiler)
    try:
        runner = CardRunner(
            stack.enter_context(closing(Context(seen))), artifact.manifest, target, pool_bytes
        )
        runner.load_biases(card, weights)
        return runner
    except OutOfMemoryError as error:  # the plan cannot fit, as when there is no room for the spare slots
        raise InputError(str(error)) from error


def _upload(call: Call, runner: CardRunner, stream: Stream) -> Call:
    """The call with its host tensors replaced by scratch, which holds its inputs."""
    scratch = runner.scratch
    places = {scratch.x: call.x, scratch.ids: call.ids, scratch.weights: call.weights, scratch.y: call.y}
    for address in (scratch.x, scratch.ids, scratch.weights):
        stream.upload(address, np.asarray(places[address]))
    x, ids, weights, y = (runner.view(at, view.shape, view.dtype) for at, view in places.items())
    return Call(call.layer, x, ids, weights, y)
