"""Streams, events and graphs: what each new task must come after."""

from support.stand_in.device import Handle
from support.stand_in.errors import StatusError, require
from support.stand_in.work import Task


class Event(Handle):
    tail, capture = frozenset(), None


class Stream(Handle):
    def __init__(self, device, work):
        super().__init__(device)
        self._work = work
        self.tail = frozenset()
        self.capture = None

    def put(self, action):
        task = Task(self, action, self.tail)
        if self.capture:
            self.capture.require_valid()
            self.capture.tasks.append(task)
        else:
            self._work.add(task)
        self.tail = frozenset([task])

    def record(self, event):
        require(event.device is self.device, f"{event} is recorded on {self}")
        event.tail, event.capture = self.tail, self.capture

    def await_event(self, event):
        if event.capture and not self.capture:
            event.capture.draw_in(self)
        elif event.capture is not self.capture:
            self.capture.lose("STREAM_CAPTURE_ISOLATION")
        self.tail |= event.tail
        if not self.capture:
            self.put(lambda: None)  # the wait is itself work of this context

    def launch(self, graph):
        """A graph's launches also follow each other, whatever their streams."""
        require(not self.capture, "a graph is launched during a capture")
        start, copies = self.tail | graph.last_launch, {}
        for task in graph.tasks:
            after = [copies[earlier] for earlier in task.after] or start
            copies[task] = self._work.add(Task(task.stream, task.action, after, self.device))
        end = self._work.add(Task(self, lambda: None, [*start, *copies.values()]))
        self.tail = graph.last_launch = frozenset([end])


class Graph(Handle):
    def __init__(self, device, tasks):
        super().__init__(device)
        self.tasks = tasks


class GraphExec(Graph):
    last_launch = frozenset()


class Capture:
    def __init__(self, origin):
        self.origin, self.tasks = origin, []
        self._tails_before, self._lost, self._ended = {}, False, False
        self.draw_in(origin)

    def draw_in(self, stream):
        """What the stream had queued before is no part of the graph, which does not wait for it."""
        require(not self._ended, "an event is awaited after the capture that recorded it")
        self._tails_before[stream] = stream.tail
        stream.tail, stream.capture = frozenset(), self

    def lose(self, status):
        self._lost = True
        raise StatusError(status)

    def require_valid(self):
        if self._lost:
            raise StatusError("STREAM_CAPTURE_INVALIDATED")

    def end(self):
        joined = set(self.origin.tail)
        for task in reversed(self.tasks):
            if task in joined:
                joined |= task.after
        for stream, tail in self._tails_before.items():
            stream.tail, stream.capture = tail, None
        self._ended = True
        self.require_valid()
        if len(joined) < len(self.tasks):
            raise StatusError("STREAM_CAPTURE_UNJOINED")
        return Graph(self.origin.device, self.tasks)
