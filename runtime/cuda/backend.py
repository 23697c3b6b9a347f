"""Runs an artifact on its cards, in any layout."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import pairwise

import numpy as np
from cuda.bindings import driver as cu

from strata_compile.formats.artifact import Artifact
from strata_compile.formats.errors import InputError, StrataError
from strata_compile.formats.manifest import Place
from strata_compile.formats.models.weights import Weights
from strata_compile.runtime.backend import Call, Memory, Stage, Transfer, stage_cards, stage_of_layers
from strata_compile.runtime.cuda.arena import allocate_arenas
from strata_compile.runtime.cuda.card import CardRunner
from strata_compile.runtime.cuda.cards import VisibleCard, match_cards, visible_cards
from strata_compile.runtime.cuda.connect import connect, forced_peer_access, prefers_peer_access
from strata_compile.runtime.cuda.context import Context
from strata_compile.runtime.cuda.driver import OutOfMemoryError, require_driver_for
from strata_compile.runtime.cuda.lane import Lane
from strata_compile.runtime.cuda.link import Copy, Link
from strata_compile.runtime.cuda.memory import Allocator, CardMemory
from strata_compile.runtime.cuda.peers import Peer, Peers
from strata_compile.runtime.residency import require_as_planned


class CudaBackend:
    name = "cuda"

    def __init__(self, artifact: Artifact, weights: Weights, *, strict: bool) -> None:
        """Scratch and links come first, so that experts are priced against what really remains."""
        self.manifest = plan = artifact.manifest
        if plan.settings.cpu_share:
            raise InputError("The cuda back end cannot give misses to the CPU. Plan without --cpu-share.")
        forced_peer_access()
        cards = match_cards({card.gpu: plan.machine.gpus[card.gpu] for card in plan.cards}, visible_cards())
        with ExitStack() as stack:
            self._allocator = stack.enter_context(closing(Allocator()))
            self.runners = {card.gpu: _start(stack, artifact, cards[card.gpu]) for card in plan.cards}
            contexts = {gpu: runner.lane.context for gpu, runner in self.runners.items()}
            stages = [card.gpu for card in stage_cards(plan)]
            self._handoffs = [self._connect(*pair) for pair in pairwise(stages)]
            peers = {
                gpu: Peer(runner, self._connect(stages[0], gpu), self._connect(gpu, stages[0]))
                for gpu, runner in self.runners.items()
                if gpu not in stages
            }
            self.manifest, arenas = allocate_arenas(stack, plan, contexts)
            if strict:
                require_as_planned(plan, self.manifest)
            for card in self.manifest.cards:
                self.runners[card.gpu].fill(card, arenas[card.gpu], weights)

            self._stage_runners, self._stage_of = [self.runners[gpu] for gpu in stages], stage_of_layers(plan)
            self._peers = Peers(self.manifest, self._stage_runners[0], peers) if peers else None
            direct = [False, *(link.direct for link in self._handoffs)]
            self.stages = tuple(
                Stage(runner.lane.context.card.ordinal, runner.lane.stream, is_direct)
                for runner, is_direct in zip(self._stage_runners, direct, strict=True)
            )
            self.wait()
            self._resources = stack.pop_all()

    def _connect(self, sender: int, receiver: int) -> Link:
        ours, theirs = self.runners[sender], self.runners[receiver]
        prefer_direct = prefers_peer_access(self.manifest.machine, sender, receiver)
        return connect(ours.lane, theirs.lane, ours.launches.peer_store, prefer_direct=prefer_direct)

    def run(self, call: Call, stream: int | None = None) -> None:
        runner = self._stage_runners[self._stage_of[call.layer.index]]
        lane, launch = runner.lane.on(stream), self._peers.run if self._peers else runner.run_alone
        for chunk in call.chunks(self.manifest.settings.chunk_tokens):
            if chunk.x.device is None:
                on_card = _upload(chunk, runner, lane)
                launch(on_card, lane)
                np.asarray(chunk.y)[...] = lane.download(on_card.y)
            else:
                launch(chunk, lane)

    def hand_off(self, transfer: Transfer, streams: tuple[int | None, int | None] = (None, None)) -> None:
        link, source = self._handoffs[transfer.stage - 1], transfer.source
        lanes = link.sender.on(streams[0]), link.receiver.on(streams[1])
        link.copy(Copy(*lanes, source.address, transfer.target.address, source.size_bytes))

    def capture(self, steps: Sequence[Call | Transfer]) -> Callable[[int | None], None]:
        first, *later = (runner.lane for runner in self._stage_runners)

        def launch() -> None:
            for lane in later:
                lane.follow(first)
            for step in steps:
                self.run(step) if isinstance(step, Call) else self.hand_off(step)
            for lane in later:
                first.follow(lane)

        graph = first.capture(launch)

        def replay(stream: int | None, _kept_alive: object = steps) -> None:
            origin = first.on(stream)
            for lane in later:
                origin.follow(lane)
            origin.do(cu.cuGraphLaunch, graph)
            for lane in later:
                lane.follow(origin)

        return replay

    def wait(self, stage: int | None = None, stream: int | None = None) -> None:
        if stage is not None:
            self._stage_runners[stage].lane.on(stream).wait()
            return
        for runner in self.runners.values():
            runner.lane.context.synchronize()

    def take_refusal(self) -> int | None:
        refusals = [runner.take_refusal() for runner in self._stage_runners]
        return next((layer for layer in refusals if layer is not None), None)

    def allocate(self, stage: int, shape: tuple[int, ...], dtype: str) -> Memory:
        return self._allocator.allocate(self._stage_runners[stage].lane.context.card, shape, dtype)

    def slot(self, place: Place) -> Memory:
        assert place.gpu is not None and place.offset is not None
        runner = self.runners[place.gpu]
        view = runner.view(runner.arena + place.offset, (place.layer.blob_bytes,), "uint8")
        return CardMemory(runner.lane.context, view)

    def close(self) -> None:
        if any(runner.lane.context.abandoned for runner in self.runners.values()):
            return  # waiting would never end, and freeing even a buffer waits
        with self._resources, suppress(StrataError):
            self.wait()  # for all cards before any is freed, since they write to each other's memory


def _start(stack: ExitStack, artifact: Artifact, card: VisibleCard) -> CardRunner:
    target = next(target for target in artifact.targets if target.launches.arch == card.arch)
    require_driver_for(target.launches.compiler)
    try:
        return CardRunner(stack.enter_context(closing(Context(card))), artifact.manifest, target)
    except OutOfMemoryError as error:
        raise InputError(
            f"{card.name} has too little memory free even for scratch.\nFree the card."
        ) from error


def _upload(call: Call, runner: CardRunner, lane: Lane) -> Call:
    """The call with its host tensors replaced by scratch, which holds its inputs."""
    scratch = runner.scratch
    places = {scratch.x: call.x, scratch.ids: call.ids, scratch.weights: call.weights, scratch.y: call.y}
    for address in (scratch.x, scratch.ids, scratch.weights):
        lane.upload(address, np.asarray(places[address]))
    return Call(call.layer, *(runner.view(at, view.shape, view.dtype) for at, view in places.items()))
