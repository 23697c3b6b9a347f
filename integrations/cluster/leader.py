"""Rank 0's view of a cluster: one executor, whose later stages are on other hosts.

So all books are kept here, of sequences, pages and memory, by the same code as on one machine.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.caches import BlockLayout
from strata_compile.formats.graph.operators import ModelGraph
from strata_compile.formats.graph.weights import ngrams_of
from strata_compile.formats.units import MIB
from strata_compile.integrations.cluster.messages import Order, batch_fields, draw_fields, unpack_tokens
from strata_compile.integrations.cluster.orders import Orders
from strata_compile.runtime.model.copying import Move, in_shares
from strata_compile.runtime.model.steps import AtRouter, Batch, Draw, HostExecutor
from strata_compile.runtime.model.store import Bounds, Store
from strata_compile.runtime.residency import NoRoomError
from strata_compile.runtime.tensors.view import View

_SHARE_BYTES = 16 * MIB  # of blocks, in one message


@dataclass
class _Host:
    """A later one. All but the first two change as it cedes slots."""

    rank: int
    has_ngrams: bool
    most_rows: int
    least_rows: int
    streams_misses: bool


class ClusterExecutor:
    def __init__(self, own: HostExecutor, graph: ModelGraph, orders: Orders) -> None:
        """`own` runs the first part of the graph."""
        self._own, self._orders, self._vocabulary = own, orders, graph.vocabulary
        self.stages_at_once, self.name = len(orders.ranks.part.hosts), own.name
        self.stores: list[Store] = [*own.stores]
        self._hosts = list[_Host]()
        for rank in range(1, self.stages_at_once):
            name, stages, pace = orders.ask(rank, "describe")
            layers = [range(first, end) for first, end, *_ in stages]
            self._hosts.append(host := _Host(rank, any(ngrams_of(graph, each) for each in layers), *pace))
            self.stores += (_RemoteStore(orders, host, n, graph, *each) for n, each in enumerate(stages))
            self.name += f"+{name}"
        self._last = self._hosts[-1].rank

    @property
    def most_rows(self) -> int:
        return min(self._own.most_rows, *(host.most_rows for host in self._hosts))

    @property
    def least_rows(self) -> int:
        return max(self._own.least_rows, *(host.least_rows for host in self._hosts))

    @property
    def streams_misses(self) -> bool:
        return self._own.streams_misses or any(host.streams_misses for host in self._hosts)

    def prompt_rows(self, length: int) -> int:
        return min(self._own.prompt_rows(length), self.most_rows)

    def logits(self, batch: Batch, at_router: AtRouter | None = None) -> NDArray[np.float32]:
        if at_router:
            raise InputError("A cluster does not tell which experts its tokens choose. Use one machine.")
        with self._orders.exchange():
            self._start(batch, "logits", list)
            if batch.goes_on:
                return np.empty((0, self._vocabulary), np.float32)
            logits: NDArray[np.float32] = self._orders.answer(self._last)
            return logits

    def sample(self, batch: Batch, draws: Sequence[Draw]) -> list[int]:
        with self._orders.exchange():
            self._start(batch, "sample", lambda: list(map(draw_fields, draws)))
            return unpack_tokens(self._orders.ranks.listen(self._last), draws)

    def write_history(self, sequence: int, tokens: NDArray[np.int32]) -> None:
        self._orders.add(self._last, "write_history", sequence, tokens)

    def finish(self) -> None:
        self._orders.ask(self._last, "finish")

    def draft_logits(self, feeds: int) -> NDArray[np.float32]:
        logits: NDArray[np.float32] = self._orders.ask(self._last, "draft_logits", feeds)
        return logits

    def take_back(self, rows: int) -> None:
        self._own.take_back(rows)
        for host in self._hosts:
            self._orders.add(host.rank, "take_back", rows)

    def _start(self, batch: Batch, ending: str, more: Callable[[], list[Any]]) -> None:
        """The orders go out while this host's card works, so a token waits only for its values."""

        def send_orders() -> None:
            orders: list[Order] = [
                [host.rank, "pass_on", batch_fields(batch, with_ngrams=host.has_ngrams)]
                for host in self._hosts
            ]
            orders[-1] = [self._last, ending, orders[-1][-1], *more()]
            self._orders.send(orders)

        self._orders.ranks.send_values(self._own.pass_on(batch, send_orders))


class _RemoteStore:
    """A `Store` of another host, whose addresses mean something only there."""

    def __init__(self, orders: Orders, host: _Host, stage: int, graph: ModelGraph, *described: int) -> None:
        self._orders, self._host, self._stage = orders, host, stage
        first, end, self.reserve, reserved, longest = described
        self.layers, self.bounds = range(first, end), Bounds(reserved, longest, {})
        self.layout = BlockLayout.of(graph, self.layers)

    def most_allocated_bytes(self) -> int:
        return int(self._ask("most_allocated_bytes"))

    def allocate(self, size_bytes: int) -> int | None:
        address: int | None = self._ask("allocate", size_bytes)
        return address

    def free(self, address: int) -> None:
        self._ask("free", address)

    def most_ceded_bytes(self) -> int:
        return int(self._ask("most_ceded_bytes"))

    def prepare_to_cede(self, size_bytes: int) -> None:
        self._ask("prepare_to_cede", size_bytes)

    def cede(self, size_bytes: int) -> int:
        return int(self._ask("cede", size_bytes))

    def copy(self, target: int, source: int, size_bytes: int) -> None:
        self._orders.add(self._host.rank, "copy", self._stage, target, source, size_bytes)

    def read(self, moves: Sequence[Move]) -> None:
        for share in in_shares(moves, _SHARE_BYTES):
            parts = self._orders.ask(self._host.rank, "read", self._stage, [move[1:] for move in share])
            for (target, _, size), part in zip(share, parts, strict=True):
                _bytes_at(target, size)[:] = part

    def write(self, moves: Sequence[Move]) -> None:
        for share in in_shares(moves, _SHARE_BYTES):
            parts = [(target, _bytes_at(source, size)) for target, source, size in share]
            self._orders.ask(self._host.rank, "write", self._stage, parts)

    def write_table(self, kind: int, first_place: int, addresses: NDArray[np.int64]) -> None:
        self._orders.add(self._host.rank, "write_table", self._stage, kind, first_place, addresses)

    def _ask(self, name: str, *arguments: int) -> Any:
        host = self._host
        result, lack, pace = self._orders.ask(host.rank, name, self._stage, *arguments)
        host.most_rows, host.least_rows, host.streams_misses = pace
        if lack is not None:
            raise NoRoomError(f"On host {self._orders.ranks.part.hosts[host.rank]}: {lack}")
        return result


def _bytes_at(address: int, size_bytes: int) -> NDArray[np.uint8]:
    return np.asarray(View.packed(address, (size_bytes,), "uint8", None, None))
