"""A later host of a cluster: it runs its part of each step, and keeps no books. Any error ends it."""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from strata_compile.formats.errors import StrataError
from strata_compile.integrations.cluster.messages import Order, batch_of, draw_of, pack, pack_tokens, unpack
from strata_compile.integrations.cluster.ranks import Ranks
from strata_compile.runtime.experts import LoadedExperts
from strata_compile.runtime.model.steps import HostExecutor
from strata_compile.runtime.model.store import Store
from strata_compile.runtime.residency import NoRoomError

_OF_MEMORY = "most_allocated_bytes", "allocate", "free", "most_ceded_bytes", "prepare_to_cede", "cede"


class Follower:
    def __init__(self, ranks: Ranks, experts: LoadedExperts, executor: HostExecutor, vocabulary: int) -> None:
        self._ranks, self._part, self._experts = ranks, ranks.part, experts
        self._executor, self._vocabulary = executor, vocabulary

    def follow(self) -> None:
        """Until rank 0 says to stop."""
        rank = self._part.rank
        while True:
            orders: list[Order] = unpack(self._ranks.listen(rank - 1))
            own = [order[1:] for order in orders if order[0] == rank]
            forward = partial(self._forward, [order for order in orders if order[0] > rank])
            last = own[-1][0] if own else None
            if last != "pass_on":  # which does so while its card works
                forward()
            if last == "stop":
                return
            with self._experts.exclusive():
                for order in own:
                    self._obey(order, forward)

    def _forward(self, orders: list[Order]) -> None:
        if not self._part.is_last:
            self._ranks.tell(self._part.rank + 1, pack(orders))

    def _obey(self, order: list[Any], forward: Callable[[], None]) -> None:
        executor, receive = self._executor, self._ranks.receive_values
        match order:
            case "sample", fields, *each_draws:
                draws = [draw_of(each, self._vocabulary) for each in each_draws]
                tokens = executor.sample(batch_of(fields, receive), draws)
                self._check()
                self._ranks.tell(0, pack_tokens(tokens, draws))
            case "pass_on", fields:
                values = executor.pass_on(batch_of(fields, receive), forward)
                self._check()
                self._ranks.send_values(values)
            case "logits", fields:
                logits = executor.logits(batch := batch_of(fields, receive))
                self._check()
                if not batch.goes_on:
                    self._answer(logits)
            case "write_history", sequence, tokens:
                executor.write_history(sequence, tokens)
            case "take_back", rows:
                executor.take_back(rows)
            case "draft_logits", feeds:
                self._answer(executor.draft_logits(feeds))
            case ["finish"]:
                self._answer(None)
            case ["describe"]:
                self._answer([self._name(), list(map(self._described, executor.stores)), self._pace()])
            case name, stage, *arguments:
                self._on_store(executor.stores[stage], name, arguments)

    def _on_store(self, store: Store, name: str, arguments: list[Any]) -> None:
        if name == "write_table":
            store.write_table(*arguments)
        elif name == "copy":
            store.copy(*arguments)
        elif name == "read":
            parts = [(source, np.empty(size, np.uint8)) for source, size in arguments[0]]
            store.read([(part.ctypes.data, source, part.nbytes) for source, part in parts])
            self._answer([part for _, part in parts])
        elif name == "write":
            store.write([(target, part.ctypes.data, part.nbytes) for target, part in arguments[0]])
            self._answer(None)
        elif name in _OF_MEMORY:
            try:
                result, lack = getattr(store, name)(*arguments), None
            except NoRoomError as error:
                result, lack = None, str(error)
            self._answer([result, lack, self._pace()])
        else:
            raise StrataError(f"Rank 0 has sent the unknown order {name!r:.40}. Update all hosts together.")

    def _check(self) -> None:
        self._experts.raise_faults()

    def _answer(self, answer: object) -> None:
        self._ranks.tell(0, pack(answer))

    def _name(self) -> str:
        """With a digest of this host's weights, since saved conversations depend on them."""
        files = self._experts.watch.files
        digests = sorted((tensor.name, digest) for file in files for tensor, digest in file.digests.items())
        return f"{self._executor.name}-{hashlib.sha256(repr(digests).encode()).hexdigest()}"

    def _described(self, store: Store) -> list[int]:
        first, end = (self._part.first_layer + each for each in (store.layers.start, store.layers.stop))
        return [first, end, store.reserve, store.bounds.reserved, store.bounds.longest]

    def _pace(self) -> list[int]:
        return [self._executor.most_rows, self._executor.least_rows, self._executor.streams_misses]
