"""Work that has been queued. None runs until something waits, and then in any order that is allowed."""

import random
from collections import defaultdict

from support.stand_in.errors import require

_CHANGE_OF_PACE = 0.05  # the chance of it at each step


class NeverEndsError(Exception):
    pass


class Task:
    def __init__(self, stream, action, after, device=None):
        self.stream, self.action, self.after = stream, action, after
        self.device = device or stream.device  # whose context waits for it
        self.followers, self.awaited = [], 0
        self.done = False
        self.number = self.history = 0  # a set of tasks is an integer, and its history holds the task itself
        self.seen_done = 0  # by the host, when it was queued
        self.previous = ()  # those that it directly follows. Only in a graph has a kernel several
        self.ended_at_release = None  # in a kernel that has run: what had ended when it let the next start


class Work:
    def __init__(self, seed):
        self._random = random.Random(seed)
        self._ready = []
        self.pending = {}  # as an ordered set
        self.stuck = False
        self.running = None
        self.names = {}  # of the kernels that have run, by their tasks' numbers
        self._added, self._seen_done = 0, 0
        self._done_on = defaultdict(int)

    def toss(self):
        return self._random.getrandbits(1)

    def as_bits(self, tasks):
        return tasks.to_bytes(self._added // 8 + 1, "little")

    def add(self, task):
        task.number, self._added = self._added, self._added + 1
        task.seen_done, task.history = self._seen_done, 1 << task.number | self._seen_done
        task.previous = tuple(task.after)
        for earlier in task.after:
            task.history |= earlier.history
            if not earlier.done:
                earlier.followers.append(task)
                task.awaited += 1
        task.after = ()
        self.pending[task] = None
        if not task.awaited:
            self._ready.append(task)
        return task

    def run_until(self, tasks):
        """Whether these could be finished. Others may run meanwhile, or not.

        A stream keeps its pace for a while: tossing a coin at each step would never let one get far ahead.
        """
        left, pace = {task for task in tasks if not task.done}, defaultdict(self._random.random)
        while left and self._ready:
            if self._random.random() < _CHANGE_OF_PACE:
                pace.clear()
            task = self.running = max(self._ready, key=lambda ready: pace[ready.stream])
            self._ready.remove(task)
            try:
                task.action()
            except NeverEndsError:
                self.stuck = True
                continue
            except Exception:
                for each in list(self.pending):  # or the clean-up would report what only follows from it
                    self._finish(each)
                self._ready.clear()
                raise
            self._finish(task)
            left.discard(task)
        for task in () if left else tasks:
            self._seen_done |= task.history
        return not left

    def note_idle(self, device):
        """The host now knows that all the device's tasks are done, those that ran earlier too."""
        self._seen_done |= self._done_on[device]

    def wait_for(self, tasks):
        require(self.run_until(tasks), "this wait would never end")

    def _finish(self, task):
        del self.pending[task]
        self._done_on[task.device] |= task.history
        for follower in task.followers:
            follower.awaited -= 1
            if not follower.awaited:
                self._ready.append(follower)
        task.done, task.action, task.previous, task.followers = True, None, (), []
