"""One token or a window, on a layer whose experts `route` has to find. The hits are multiplied while the link
and the CPU are at work on the misses, and an expert that is to become resident may arrive after its call."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from strata_compile.formats.kernels.launch import LaunchTable
from strata_compile.formats.model import Model
from strata_compile.runtime.cuda.device.stream import Stream
from strata_compile.runtime.cuda.experts.arguments import LATER_AT, LINK_END_AT, CallArguments, fill_arguments
from strata_compile.runtime.cuda.experts.few_rows import FewRows
from strata_compile.runtime.cuda.experts.tables import CardLayer

_FETCH_BLOCKS = 8  # that `route` adds to fetch x from host memory
# The link divides itself by the loads under way, so a copy with few blocks yields to one that a layer awaits.
_LATER_BLOCKS = 8
_Beside = Callable[[int, bool], None] | None  # as `Call.make_addend`


class Misses:
    def __init__(
        self,
        model: Model,
        launches: LaunchTable,
        stream: Stream,
        capacity: Mapping[str, int],
        fetched_inputs: int,
    ) -> None:
        """`fetched_inputs` is the address of a second buffer for a window's inputs."""
        self._fetched_inputs = fetched_inputs
        # Small pieces need many blocks to keep the link busy, and the hits need room beside them.
        self._fill_blocks = stream.multiprocessors()
        self._model, self._launches, self._early = model, launches, launches.dependent_launch
        self._few_rows = FewRows(model, launches, capacity)
        self._aside, self._later = (
            replace(stream, handle=stream.context.stream(urgent=True), event=stream.context.event())
            for _ in range(2)
        )
        self._arriving: set[int] | None = None  # layers with copies under way, if those may outlast a call

    @contextmanager
    def copying_later(self, stream: Stream) -> Iterator[None]:
        """Within it, copies that no call needs go on behind the calls. At its end `stream` waits for them."""
        self._arriving = set()
        try:
            yield
            self.await_copies(stream)
        finally:
            self._arriving = None

    def await_copies(self, stream: Stream) -> bool:
        """Whether there were any."""
        if not self._arriving:
            return False
        stream.follow(self._later)
        self._arriving.clear()
        return True

    def rounds(self, layer: CardLayer, tokens: int, spares: int) -> int:
        """More than one if the call could miss more experts than victims and spare slots can take."""
        most_used = min(layer.residents + layer.on_host, tokens * self._model.top_k)
        most_queued = min(layer.on_host, most_used - layer.evictable)
        return -(-most_queued // spares) if most_queued > 0 and layer.fetchable and not layer.balances else 1

    def run(self, layer: CardLayer, arguments: CallArguments, stream: Stream, beside: _Beside) -> None:
        """All of a call. `beside` launches what is to be added to its result."""
        down = self._few_rows.summing_down(layer.kernels, arguments.tokens)
        # It reads the hits' weights while it waits for the misses, but only where it may start early.
        if not (down and self._early and self.rounds(layer, arguments.tokens, arguments.spares) == 1):
            self.write_rows(layer, arguments, stream, beside, early=self._early)
            stream.launch(self._launches.combine, arguments, grid_yz=(1, arguments.tokens), early=self._early)
            return
        arguments.passes.down_sums = True
        self._route(layer, arguments, stream, early=True)
        if layer.fetchable:
            # In a graph a kernel starts early behind only one other, so the misses keep `stream`.
            self._aside.follow(stream)
            self._fetch(layer, arguments, stream, collects=layer.uses_cpu)
            self._hits(layer, arguments, self._aside, beside, early=False)
            stream.follow(self._aside)
        else:
            self._hits(layer, arguments, stream, beside, early=True)
            self.collect(layer, arguments, stream)
        stream.launch(down, _on(arguments, "down"), grid_yz=(1, arguments.tokens), early=True)

    def write_rows(
        self, layer: CardLayer, arguments: CallArguments, stream: Stream, beside: _Beside, *, early: bool
    ) -> None:
        """A row for each pair whose expert is at home here. `early` is for the first kernel."""
        self._route_and_fetch_aside(layer, arguments, stream, early=early)
        self._hits(layer, arguments, stream, beside, early=self._early)
        self._few_rows.down_to_rows(layer.kernels, _on(arguments, "hits"), stream, early=self._early)
        self.collect(layer, arguments, stream)
        for round_ in range(self.rounds(layer, arguments.tokens, arguments.spares) if layer.fetchable else 0):
            if round_:
                arguments.round = round_
                self._route_and_fetch_aside(layer, arguments, stream, early=self._early)
            stream.follow(self._aside)
            self._few_rows.down_to_rows(layer.kernels, _on(arguments, "down"), stream, early=self._early)

    def collect(
        self, layer: CardLayer, arguments: CallArguments, stream: Stream, *, holds_back: bool = False
    ) -> None:
        """Takes in what the CPU makes. If it `holds_back`, the next kernel awaits the previous one."""
        if layer.uses_cpu:
            blocks = arguments.tokens * self._model.top_k + holds_back
            stream.launch(replace(layer.kernels.collect, blocks=blocks), arguments, early=self._early)

    def _route(self, layer: CardLayer, arguments: CallArguments, stream: Stream, *, early: bool) -> None:
        """It also sets the CPU to work."""
        if arguments.layer in (self._arriving or ()) and self.await_copies(stream):
            early = False
        arguments.copies_later = self._arriving is not None and layer.balances and layer.evictable > 0
        route = self._launches.route
        stream.launch(
            replace(route, blocks=1 + _FETCH_BLOCKS) if arguments.far_x else route, arguments, early=early
        )
        arguments.far_x = 0

    def _route_and_fetch_aside(
        self, layer: CardLayer, arguments: CallArguments, stream: Stream, *, early: bool
    ) -> None:
        self._route(layer, arguments, stream, early=early)
        if layer.fetchable:
            self._aside.follow(stream)
            self._fetch(layer, arguments, self._aside, collects=False)

    def _fetch(self, layer: CardLayer, arguments: CallArguments, stream: Stream, *, collects: bool) -> None:
        """Takes the link's experts as far as gate and up. If it `collects`, that goes on beside both."""
        fill = layer.kernels.fill
        jobs = fill_arguments(arguments.jobs, end_ns=layer.cache + LINK_END_AT, before_collect=collects)
        stream.launch(replace(fill, blocks=self._fill_blocks), *jobs, early=self._early)
        if self._arriving is not None and arguments.copies_later:
            self._later.follow(stream)
            self._later.launch(replace(fill, blocks=_LATER_BLOCKS), *fill_arguments(layer.cache + LATER_AT))
            self._arriving.add(arguments.layer)
        if collects:
            self.collect(layer, arguments, stream, holds_back=True)
        fetched = _on(arguments, "gate_up")
        fetched.inputs, fetched.runs_beside = self._fetched_inputs, collects
        self._few_rows.gate_up(layer.kernels, fetched, stream, early=self._early)

    def _hits(
        self, layer: CardLayer, arguments: CallArguments, stream: Stream, beside: _Beside, *, early: bool
    ) -> None:
        """The addend, and the hits as far as gate and up. `early` is for the first kernel."""
        hits = _on(arguments, "hits")
        if beside:
            beside(stream.handle, early)
            hits.runs_beside, early = True, self._early
        self._few_rows.gate_up(layer.kernels, hits, stream, early=early)


def _on(arguments: CallArguments, name: str) -> CallArguments:
    """The same, for the pairs that have a slot in that one of its passes."""
    copy = CallArguments.from_buffer_copy(arguments)
    copy.slots.numbers.data = getattr(arguments.passes, name)
    return copy
