"""Which snapshot to give up when host memory is short.

A conversation's next turn starts from one of its latest snapshots. The others are *spare*: they serve an edit
of an early turn, or a new chat with the same system prompt. Spares go before whole conversations do, but
only down to a share of the budget. A server that has run for a while is always short of memory, and would
otherwise have none.
"""

from collections.abc import Collection
from math import sqrt

from strata_compile.engine.conversations.tree import Snapshot

_LATEST = 2  # the end of an answer, and the end of the message before it
_SPARES_SHARE = 1 / 4


class Lineage:
    """How the snapshots follow one another. `newest` is the one that was kept last."""

    def __init__(self, snapshots: Collection[Snapshot], newest: Snapshot | None) -> None:
        self._newest = newest
        self._previous = {snapshot: snapshot.previous() for snapshot in snapshots}
        self._branches = dict.fromkeys(snapshots, 0)
        # Of the branch that was used last: the next snapshot, and the one at its end.
        self._next: dict[Snapshot, Snapshot] = {}
        self._end = {snapshot: snapshot for snapshot in snapshots}
        self._used_ns = {snapshot: snapshot.used_ns for snapshot in snapshots}  # or any later one's, if later
        for snapshot in sorted(snapshots, key=lambda each: -each.length):
            if previous := self._previous[snapshot]:
                self._branches[previous] += 1
                self._used_ns[previous] = max(self._used_ns[previous], self._used_ns[snapshot])
                if self._used_ns[snapshot] >= self._used_ns[self._next.get(previous, snapshot)]:
                    self._next[previous], self._end[previous] = snapshot, self._end[snapshot]
        self.other_ends = [each for each in snapshots if not self._branches[each] and each is not newest]
        self._live_ends = [end for end in self.other_ends if not self._is_left_behind(end)]
        latest: set[Snapshot] = set()
        ends = [*self._live_ends, newest]
        for _ in range(_LATEST):
            latest.update(filter(None, ends))
            ends = [self._previous[end] for end in ends if end]
        self._spares = dict.fromkeys(each for each in snapshots if each not in latest)

    def least_useful(self, budget_bytes: int) -> Snapshot | None:
        """Never the newest. The least recently used conversation loses its spares first."""
        oldest = min(self._live_ends, key=self._used_ns.__getitem__, default=None)
        spare = min(self._spares, key=lambda each: (self._used_ns[each], self._worth(each)), default=None)
        if spare and (
            oldest is None
            or self._used_ns[spare] <= oldest.used_ns
            or sum(each.contents.nbytes for each in self._spares) > budget_bytes * _SPARES_SHARE
        ):
            return spare
        others = (each for each in self._previous if each is not self._newest)
        return oldest or min(others, key=lambda each: each.length, default=None)

    def is_worth_writing(self, snapshot: Snapshot) -> bool:
        """Not if it is a spare on the way to a single later one."""
        return snapshot not in self._spares or self._branches[snapshot] != 1

    def _is_left_behind(self, end: Snapshot) -> bool:
        """As an answer is that was regenerated, or that came back without its reasoning."""
        previous = self._previous[end]
        return bool(previous and self._branches[previous] > 1 and self._used_ns[previous] > end.used_ns)

    def _worth(self, snapshot: Snapshot) -> float:
        """The gap that it would leave. A gap counts for less far from the end, where edits are rarer."""
        previous = self._previous[snapshot]
        gap = self._next.get(snapshot, snapshot).length - (previous.length if previous else 0)
        return gap * max(self._branches[snapshot], 1) / sqrt(self._end[snapshot].length - snapshot.length + 1)
