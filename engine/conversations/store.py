"""Keeps conversations after their sequences have ended, and moves them between card, host and folder."""

import hashlib
import json
import time
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata_compile.engine.conversations.files import VERSION, Name
from strata_compile.engine.conversations.folder import ConversationFolder
from strata_compile.engine.conversations.thinning import Lineage
from strata_compile.engine.conversations.tokens import (
    KEY_BYTES,
    TOKEN_BYTES,
    key_after,
    runs_of,
    shared_tokens,
)
from strata_compile.engine.conversations.tree import PageNode, Snapshot
from strata_compile.formats.errors import InputError
from strata_compile.formats.kernels.batch import PAGE_TOKENS
from strata_compile.formats.units import MIB
from strata_compile.runtime.host.interrupts import uninterrupted
from strata_compile.runtime.model.language_model import LanguageModel

_BATCH_BYTES = 128 * MIB  # of pages that leave the card or the folder at once
_DEPTH_NS = 1000  # each page is dated so much before its parent, so that the folder loses ends before starts

Page = PageNode | Name


@dataclass(frozen=True)
class Match:
    """The longest start of a prompt that can be resumed, from memory and the folder together."""

    length: int
    pages: Sequence[Page]  # those in memory come first
    snapshot: Snapshot | Name | None = None


def match(
    root: PageNode, folder: ConversationFolder | None, runs: Sequence[bytes], *, needs_snapshots: bool
) -> Match:
    """`runs` are as `runs_of` gives them."""
    chain: list[Page] = [root, *root.follow(runs)]
    for run in runs[len(chain) - 1 : -1] if folder else ():
        name = Name("page", chain[-1].key, key_after(chain[-1].key, run))
        if not folder or name not in folder:
            break
        chain.append(name)
    if not needs_snapshots:
        count, last = _closest_page(chain[-1], folder, runs[len(chain) - 1])
        return Match((len(chain) - 1) * PAGE_TOKENS + count, chain[1:] + last)
    for depth in reversed(range(len(chain))):
        page = chain[depth]
        snapshots: dict[bytes, Snapshot | Name] = {**folder.after("snapshot", page.key)} if folder else {}
        if isinstance(page, PageNode):
            snapshots.update(page.snapshots)
        for run in sorted(filter(runs[depth].startswith, snapshots), reverse=True):
            count, last = _closest_page(page, folder, run)
            if count == len(run) // TOKEN_BYTES:
                return Match(depth * PAGE_TOKENS + count, chain[1 : depth + 1] + last, snapshots[run])
    return Match(0, [])


def _closest_page(parent: Page, folder: ConversationFolder | None, run: bytes) -> tuple[int, list[Page]]:
    """The most of the run that any page after `parent` starts with, and that page, if there is one."""
    count, closest = 0, list[Page]()
    for other, node in parent.children.items() if isinstance(parent, PageNode) else ():
        if (shared := shared_tokens(other, run)) > count:
            count, closest = shared, [node]
    if folder and count < len(run) // TOKEN_BYTES:
        for other, name in folder.after("page", parent.key).items():
            if (shared := shared_tokens(other, run)) > count:
                count, closest = shared, [name]
    return count, closest


@dataclass(frozen=True)
class StoreUsage:
    """Tokens count in whole pages. The folder's figures include other models' files."""

    card_tokens: int
    card_bytes: int
    host_tokens: int
    host_bytes: int
    disk_tokens: int
    disk_bytes: int


class Conversations:
    """For one thread. One owner's tokens never serve another's.

    `host_bytes` bounds the snapshots and the pages in host memory, which on the CPU are all pages. What was
    kept last stays even beyond it: its latest snapshot, and its pages until they have to leave the card.
    """

    def __init__(
        self,
        lm: LanguageModel,
        *,
        host_bytes: int,
        folder: Path | None = None,
        folder_bytes: int = 0,
        digest: str = "",
    ) -> None:
        if min(host_bytes, folder_bytes) < 0:
            raise InputError("The memory and the disk space for conversations cannot be negative.")
        if folder is not None and not digest:
            raise InputError("A folder of conversations needs the model's digest.")
        self._lm, self._budget_bytes, self._digest = lm, host_bytes, digest
        self._is_cpu = lm.experts.backend == "cpu"
        self._batch_pages = max(_BATCH_BYTES // max(lm.page_bytes, 1), 1)
        self._roots: dict[str, PageNode] = {}
        # A node is either on the card or parked. These go by least recent use, each page before its parent.
        self._on_card: OrderedDict[PageNode, int] = OrderedDict()
        self._parked: OrderedDict[PageNode, NDArray[np.uint8]] = OrderedDict()
        self._copies: OrderedDict[PageNode, NDArray[np.uint8]] = (
            OrderedDict()
        )  # of pages that are on the card
        self._snapshots: dict[Snapshot, None] = {}
        self._snapshot_bytes = 0
        self._kept_last: PageNode | None = None
        self._newest: Snapshot | None = None
        self._now_ns = 0
        self._folder = None if folder is None else ConversationFolder(folder, folder_bytes)

    @uninterrupted()
    def open(self, owner: str, prompt: Sequence[int]) -> tuple[int, int]:
        """A new sequence, and how many of the prompt's tokens it has already. After CacheFullError, call
        `make_room` and try again."""
        lm, root, runs = self._lm, self._root(owner), runs_of(prompt)
        sequence = lm.new_sequence()
        try:
            while True:  # each damaged file is forgotten, and a shorter start may do without it
                found = match(root, self._folder, runs, needs_snapshots=lm.needs_snapshots)
                if not found.length or self._resume(sequence, prompt[: found.length], found):
                    return sequence, found.length
        except BaseException:
            lm.free(sequence)
            raise

    @uninterrupted()
    def keep(self, owner: str, sequence: int, tokens: Sequence[int], *, snapshot: bool) -> None:
        """Remembers the sequence's tokens, and lets it go on. A model that needs snapshots can resume only
        where one was taken, so there nothing is kept without one."""
        lm = self._lm
        if len(tokens) > lm.length(sequence) or (lm.needs_snapshots and len(tokens) < lm.length(sequence)):
            raise InputError(f"The sequence has {lm.length(sequence):,} tokens, not {len(tokens):,}.")
        if not len(tokens) or (lm.needs_snapshots and not snapshot):
            return
        root, runs = self._root(owner), runs_of(tokens)
        path = root.follow(runs)
        known = (path[-1] if path else root).snapshots.get(runs[-1]) if len(path) == len(runs) - 1 else None
        contents = known.contents if known else lm.snapshot(sequence)
        self._adopt(root, path, runs, lm.hold(sequence, 0, -(-len(tokens) // PAGE_TOKENS)))
        self._touch(path)
        self._kept_last = path[-1]
        if contents is not None:
            self._newest = known or self._add_snapshot([root, *path][len(runs) - 1], runs[-1], contents)
            self._newest.used_ns = self._now_ns
        self._shrink()

    @uninterrupted()
    def make_room(self) -> bool:
        """Takes some of the least recently used pages that no sequence uses off the card. False if there
        are none."""
        busy = self._busy_pages()
        idle = (node for node, page in self._on_card.items() if page not in busy)
        if not (nodes := list(islice(idle, self._batch_pages))):
            return False
        nodes = list(takewhile(lambda node: node.used_ns == nodes[0].used_ns, nodes))  # of one conversation
        if self._budget_bytes < self._lm.page_bytes:
            self._drop(nodes)
        else:
            self._park(nodes)
            self._shrink()
        return True

    def settle(self) -> None:
        """Once a request has its sequence, so that idle conversations keep no expert off the card."""
        self._lm.trim()
        while self._lm.displaces_experts and self.make_room():
            self._lm.trim()
        with uninterrupted():
            self._shrink()

    @uninterrupted()
    def clear(self) -> None:
        """Forgets what is in memory. The folder keeps what it has."""
        pages = list(self._on_card.values())
        for held in (self._roots, self._on_card, self._parked, self._copies, self._snapshots):
            held.clear()
        self._snapshot_bytes, self._kept_last, self._newest = 0, None, None
        self._lm.release(pages)

    def close(self) -> None:
        """Writes what is in memory to the folder, if there is one, and releases it."""
        with ExitStack() as stack:
            stack.callback(self.clear)
            if self._folder:
                stack.callback(setattr, self, "_folder", None)
                stack.callback(self._folder.close)
                self._folder.refresh()
                # The most recent first, which is what a small folder or a stop cut short should have.
                if self._newest:
                    self._write_snapshot(self._newest)
                self._write_pages([*reversed(self._on_card), *reversed(self._parked)], leaving=True)
                for snapshot in sorted(self._snapshots, key=lambda each: -each.used_ns):
                    self._write_snapshot(snapshot)

    def usage(self) -> StoreUsage:
        page_bytes, in_host, folder = self._lm.page_bytes, len(self._parked) + len(self._copies), self._folder
        return StoreUsage(
            card_tokens=len(self._on_card) * PAGE_TOKENS,
            card_bytes=len(self._on_card) * page_bytes,
            host_tokens=in_host * PAGE_TOKENS,
            host_bytes=in_host * page_bytes + self._snapshot_bytes,
            disk_tokens=folder.page_count * PAGE_TOKENS if folder else 0,
            disk_bytes=folder.size_bytes if folder else 0,
        )

    def _root(self, owner: str) -> PageNode:
        """Every key follows from its root's, so another owner, model or format names other files."""
        if owner not in self._roots:
            names = json.dumps([VERSION, self._digest, self._lm.cache_format, owner])
            self._roots[owner] = PageNode(hashlib.sha256(names.encode()).digest()[:KEY_BYTES])
        return self._roots[owner]

    def _touch(self, path: Sequence[PageNode]) -> None:
        self._now_ns = max(time.time_ns(), self._now_ns + 1)
        for node in reversed(path):
            node.used_ns = self._now_ns
            (self._on_card if node in self._on_card else self._parked).move_to_end(node)

    def _resume(self, sequence: int, tokens: Sequence[int], found: Match) -> bool:
        """False if a file could not be read."""
        lm = self._lm
        nodes = [page for page in found.pages if isinstance(page, PageNode)]
        names = [page for page in found.pages if isinstance(page, Name)]
        parked = [node for node in nodes if node in self._parked]
        self._touch(nodes)  # first, so that room is made at the cost of others
        if names:  # a lack of room should show before the disk is read
            lm.reserve(sequence, (len(parked) + len(names) - 1) * PAGE_TOKENS + 1)
            lm.reserve(sequence, 0)
        loaded = lm.load_pages([self._parked[node] for node in parked]) if parked else []
        try:
            for first in range(0, len(names), self._batch_pages):
                batch = names[first : first + self._batch_pages]
                read = [self._read(name, len(nodes) + first + n + 1) for n, name in enumerate(batch)]
                if len(arrays := [each for each in read if each is not None]) < len(batch):
                    return False
                loaded += lm.load_pages(arrays)
            contents = None
            if isinstance(found.snapshot, Snapshot):
                contents = found.snapshot.contents
            elif found.snapshot and (contents := self._read(found.snapshot, len(found.pages) + 1)) is None:
                return False
            back = dict(zip(parked, loaded, strict=False))
            pages = [back[node] if node in back else self._on_card[node] for node in nodes]
            lm.resume(sequence, tokens, pages + loaded[len(parked) :], contents)
            del loaded[: len(parked)]
        finally:
            lm.release(loaded)  # those from the folder join the tree with the next `keep`
        if back:
            for node, page in back.items():
                self._put_on_card(node, page)
            self._touch(nodes)
        if isinstance(found.snapshot, Snapshot):
            found.snapshot.used_ns = self._now_ns
        return True

    def _read(self, name: Name, depth: int) -> NDArray[np.uint8] | None:
        assert self._folder
        self._folder.touch(name, self._now_ns - depth * _DEPTH_NS)
        return self._folder.read(
            name, self._lm.page_bytes if name.kind == "page" else self._lm.snapshot_bytes
        )

    def _put_on_card(self, node: PageNode, page: int) -> None:
        self._on_card[node] = page
        if (contents := self._parked.pop(node, None)) is not None and not self._is_cpu:
            self._copies[node] = contents

    def _adopt(
        self, root: PageNode, path: list[PageNode], runs: Sequence[bytes], pages: Sequence[int]
    ) -> None:
        """Lengthens the path to all the runs. Where the tree has a page of its own it takes the sequence's,
        so that the card holds only one."""
        spare = []
        for run in filter(None, runs[len(path) :]):
            node, replaced = (path[-1] if path else root).grow(run)
            path.append(node)
            for partial in replaced:
                self._forget(partial)
        for node, run, page in zip(path, runs, pages, strict=False):
            old = self._on_card.get(node)
            if old == page or len(node.run) > len(run):
                spare.append(page)
                continue
            self._put_on_card(node, page)
            if old is not None:
                spare.append(old)
        self._lm.release(spare)

    def _add_snapshot(self, parent: PageNode, run: bytes, contents: NDArray[np.uint8]) -> Snapshot:
        parent.snapshots[run] = snapshot = Snapshot(parent, run, contents)
        self._snapshots[snapshot] = None
        self._snapshot_bytes += contents.nbytes
        return snapshot

    def _busy_pages(self) -> set[int]:
        """Partial pages are left out: holding one costs a copy as soon as its sequence goes on."""
        busy: set[int] = set()
        for sequence in range(self._lm.most_sequences):
            with suppress(InputError):  # it is not in use
                pages = self._lm.hold(sequence, 0, self._lm.length(sequence) // PAGE_TOKENS)
                self._lm.release(pages)
                busy.update(pages)
        return busy

    def _park(self, nodes: Sequence[PageNode]) -> None:
        """The folder gets them now, so that dropping them later need not wait for it."""
        unsaved = [node for node in nodes if node not in self._copies]
        saved = self._lm.save_pages([self._on_card[node] for node in unsaved]) if unsaved else []
        self._copies.update(zip(unsaved, saved, strict=True))
        self._parked.update((node, self._copies.pop(node)) for node in nodes)
        self._lm.release([self._on_card.pop(node) for node in nodes])
        self._write_pages(nodes, leaving=False)
        for snapshot in self._ending_in(nodes) if self._folder else ():
            self._write_snapshot(snapshot)

    def _shrink(self) -> None:
        """Down to the budget, as far as what was kept last allows."""
        page_bytes = self._lm.page_bytes
        while True:
            pages = len(self._parked) + len(self._copies) + self._is_cpu * len(self._on_card)
            if (excess_bytes := pages * page_bytes + self._snapshot_bytes - self._budget_bytes) <= 0:
                return
            if self._copies:
                self._let_go(self._copies.popitem(last=False)[0])
            elif not (
                self._thin() if self._lm.needs_snapshots else self._cut(-(-excess_bytes // page_bytes))
            ):
                return

    def _cut(self, count: int) -> bool:
        """Drops up to so many of the least recently used pages in host memory."""
        nodes = list(islice(self._parked, count))
        if not nodes and self._is_cpu:
            busy, latest = self._busy_pages(), set(self._kept_last.upwards() if self._kept_last else ())
            idle = (node for node, page in self._on_card.items() if page not in busy and node not in latest)
            nodes = list(islice(idle, count))
        self._drop(nodes)
        return bool(nodes)

    def _thin(self) -> bool:
        """Drops one snapshot, with the pages that only it needed."""
        lineage, newest = Lineage(self._snapshots, self._newest), self._newest
        least_bytes = len(self._parked) * self._lm.page_bytes + (newest.contents.nbytes if newest else 0)
        if self._parked and least_bytes > self._budget_bytes and not lineage.other_ends:
            snapshot = newest  # the last conversation is itself too long, and an earlier part may fit
        else:
            snapshot = lineage.least_useful(self._budget_bytes)
        if snapshot:
            self._drop_snapshot(snapshot, write=lineage.is_worth_writing(snapshot))
            self._prune(snapshot.last_pages())
        return snapshot is not None

    def _drop(self, nodes: Sequence[PageNode]) -> None:
        """With all that follows them, and the snapshots that need them."""
        following: dict[PageNode, None] = {}
        for node in reversed(nodes):  # parents first, so that no branch is walked twice
            if node not in following:
                following.update(dict.fromkeys(node.with_descendants()))
        gone = sorted(following, key=lambda node: -node.depth)
        for snapshot in self._ending_in(gone):
            if all(page in following for page in snapshot.last_pages()):
                self._drop_snapshot(snapshot, write=True)
        self._write_pages(gone, leaving=True)
        for node in gone:
            self._cut_off(node)
        if self._lm.needs_snapshots:
            self._prune([node.parent for node in gone if node.parent and node.parent not in following])

    def _prune(self, ends: Iterable[PageNode]) -> None:
        """Drops the pages that lead to no snapshot, from these back."""
        gone = []
        for end in ends:
            for node in end.upwards():
                assert node.parent
                if node.run not in node.parent.children or node.serves_a_snapshot():
                    break
                del node.parent.children[node.run]
                gone.append(node)
        try:
            self._write_pages(gone, leaving=True)
        finally:
            for node in gone:
                self._forget(node)

    def _cut_off(self, node: PageNode) -> None:
        assert node.parent
        del node.parent.children[node.run]
        self._forget(node)

    def _forget(self, node: PageNode) -> None:
        self._parked.pop(node, None)
        self._copies.pop(node, None)
        if node in self._on_card:
            self._lm.release([self._on_card.pop(node)])

    def _drop_snapshot(self, snapshot: Snapshot, *, write: bool) -> None:
        if write:
            self._write_snapshot(snapshot)
        del snapshot.parent.snapshots[snapshot.run], self._snapshots[snapshot]
        self._snapshot_bytes -= snapshot.contents.nbytes
        if snapshot is self._newest:
            self._newest = None
        self._let_go(snapshot)

    def _ending_in(self, nodes: Iterable[PageNode]) -> list[Snapshot]:
        """The snapshots whose last page may be one of these."""
        found: dict[Snapshot, None] = {}
        for node in nodes:
            assert node.parent
            inside = [each for run, each in node.parent.snapshots.items() if run and node.run.startswith(run)]
            found.update(dict.fromkeys(filter(None, [*inside, node.snapshots.get(b"")])))
        return list(found)

    def _write_pages(self, nodes: Sequence[PageNode], *, leaving: bool) -> None:
        if not (folder := self._folder):
            return
        for first in range(0, len(nodes), self._batch_pages):
            batch = nodes[first : first + self._batch_pages]
            new = {node: self._parked.get(node, self._copies.get(node)) for node in batch}
            new = {node: contents for node, contents in new.items() if _name(node) not in folder}
            if unsaved := [node for node, contents in new.items() if contents is None]:
                saved = self._lm.save_pages([self._on_card[node] for node in unsaved])
                new.update(zip(unsaved, saved, strict=True))
            for node in batch:
                used_ns = node.used_ns - node.depth * _DEPTH_NS
                if (contents := new.get(node)) is None:
                    folder.touch(_name(node), used_ns)
                else:
                    folder.put(_name(node), node.run, contents, used_ns)
                if leaving:
                    self._let_go(node)

    def _write_snapshot(self, snapshot: Snapshot) -> None:
        if folder := self._folder:
            name, used_ns = _name(snapshot), snapshot.used_ns - (snapshot.parent.depth + 2) * _DEPTH_NS
            if name in folder:
                folder.touch(name, used_ns)
            else:
                folder.put(name, snapshot.run, snapshot.contents, used_ns)

    def _let_go(self, held: PageNode | Snapshot) -> None:
        if self._folder:
            self._folder.take_over(_name(held))


def _name(held: PageNode | Snapshot) -> Name:
    assert held.parent
    return Name("page" if isinstance(held, PageNode) else "snapshot", held.parent.key, held.key)
