"""Work that has been queued. None runs until something waits, and then in any order that is allowed."""

import random
from collections import defaultdict

from support.stand_in.errors import MisuseError, require

_CHANGE_OF_PACE = 0.05  # the chance of it at each step


class NeverEndsError(Exception):
    pass


class Task:
    def __init__(self, stream, action, after, device=None):
        self.stream, self.action, self.after = stream, action, after
        self.device = device or stream.device  # whose context waits for it
        self.followers, self.awaited = [], 0
        self.done = False


class Work:
    def __init__(self, seed):
        self._random = random.Random(seed)
        self._ready = []
        self.pending = {}  # as an ordered set
        self.stuck = False

    def add(self, task):
        for earlier in task.after:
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
            task = max(self._ready, key=lambda ready: pace[ready.stream])
            self._ready.remove(task)
            try:
                task.action()
            except NeverEndsError:
                self.stuck = True
                continue
            except MisuseError:
                self._finish(task)  # or the clean-up would report a second, false one
                raise
            self._finish(task)
            left.discard(task)
        return not left

    def wait_for(self, tasks):
        require(self.run_until(tasks), "this wait would never end")

    def _finish(self, task):
        del self.pending[task]
        for follower in task.followers:
            follower.awaited -= 1
            if not follower.awaited:
                self._ready.append(follower)
        task.done, task.action, task.followers = True, None, []
