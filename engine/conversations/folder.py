"""Pages and snapshots on disk, within a budget.

A file's name says what it follows and what it is, and its date says when it was last used. So there is no
index to damage or to lock, and several servers and models may share a folder.
"""

import os
import threading
import time
import warnings
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata_compile.engine.conversations import files
from strata_compile.engine.conversations.files import Kind, Name
from strata_compile.formats.errors import InputError
from strata_compile.formats.units import MIB

_MOST_BACKLOG_BYTES = 512 * MIB  # that only the writer still holds. Beyond that the caller waits for the disk
_ABANDONED_S = 600  # a draft of this age has no writer
_SCANS = 8  # while a budget's worth is written without a pause, to see what other servers have added


@dataclass(eq=False, slots=True)
class _Saved:
    size_bytes: int
    used_ns: int
    run: bytes | None = None  # until it is first wanted
    unwritten: NDArray[np.uint8] | None = None
    writing: Future[None] | None = None


class ConversationFolder:
    """For one thread. A second thread, its own, does the writing."""

    def __init__(self, path: Path, budget_bytes: int) -> None:
        files.make_private_folder(path)
        self._path, self._budget_bytes = path.absolute(), budget_bytes
        self._lock = (
            threading.RLock()
        )  # over the index and the counts, and never held while the disk is at work
        self._files: dict[Name, _Saved] = {}
        self._after: dict[tuple[Kind, bytes], set[Name]] = {}
        self._oldest: list[tuple[int, Name]] = []  # a heap, with entries that are out of date
        self.size_bytes = self.page_count = 0  # of what is written
        self._backlog: deque[tuple[Future[None], int]] = deque()
        self._waiting_writes, self._unscanned_bytes, self._has_warned = 0, 0, False
        try:
            self._scan()
        except OSError as error:
            raise InputError(f"{path}: cannot list the conversations: {error.strerror}.") from error
        self._writer = ThreadPoolExecutor(1, "conversations")
        self._writer.submit(self._shrink, budget_bytes, None)

    def __contains__(self, name: Name) -> bool:
        return name in self._files

    def after(self, kind: Kind, parent: bytes) -> dict[bytes, Name]:
        """What directly follows a page, by run."""
        with self._lock:
            found = [(name, self._files[name]) for name in sorted(self._after.get((kind, parent), ()))]
        for name, file in found:
            if file.run is None:
                file.run = files.read_run(self._path, name)
            if file.run is None:
                self._delete(name)
        return {file.run: name for name, file in found if file.run is not None}

    def read(self, name: Name, most_bytes: int) -> NDArray[np.uint8] | None:
        """None if it is damaged or gone, and then the folder no longer has it."""
        if (file := self._files.get(name)) is None:
            return None
        if (contents := file.unwritten) is None:
            contents = files.read_contents(self._path, name, most_bytes)
        if contents is None:
            self._delete(name)
        return contents

    def put(self, name: Name, run: bytes, contents: NDArray[np.uint8], used_ns: int) -> None:
        """Returns at once, and `read` finds it from then on. The caller must not change the contents."""
        file = _Saved(files.file_bytes(run, contents.nbytes), used_ns, run, contents)
        with self._lock:
            self._forget(name)
            self._note(name, file)
            self._waiting_writes += 1
            file.writing = self._writer.submit(self._write, name, file)

    def touch(self, name: Name, used_ns: int) -> None:
        with self._lock:
            if (file := self._files.get(name)) and file.used_ns < used_ns:
                file.used_ns = used_ns
                self._writer.submit(self._date, name, file)

    def take_over(self, name: Name) -> None:
        """The caller no longer counts these contents against its own memory."""
        if (file := self._files.get(name)) and (writing := file.writing):
            self._backlog.append((writing, file.size_bytes))
        while self._backlog and self._backlog[0][0].done():
            self._backlog.popleft()
        backlog_bytes = sum(size_bytes for _, size_bytes in self._backlog)
        while backlog_bytes > _MOST_BACKLOG_BYTES:
            writing, size_bytes = self._backlog.popleft()
            writing.result()
            backlog_bytes -= size_bytes

    def refresh(self) -> None:
        """Waits for the writer, and then for a look at what others have added or deleted."""
        self._writer.submit(self._tidy).result()

    def close(self) -> None:
        """Waits for all that is still to be written."""
        self._writer.submit(self._tidy)
        self._writer.shutdown()

    def _write(self, name: Name, file: _Saved) -> None:
        is_written = False
        try:
            is_written = self._place(name, file)
        except (OSError, InputError) as error:
            self._warn(error)
        finally:
            with self._lock:
                self._waiting_writes -= 1
                is_current = self._files.get(name) is file
                if is_current:
                    self._forget(name)
                file.unwritten = file.writing = None
                if is_current and is_written:
                    self._note(name, file)
        if self._unscanned_bytes > (self._budget_bytes / _SCANS if self._waiting_writes else 0):
            self._tidy()

    def _place(self, name: Name, file: _Saved) -> bool:
        """False if a longer page has its tokens, or if only what was used later could make room."""
        assert file.run is not None and file.unwritten is not None
        if not self._path.is_dir():
            files.make_private_folder(self._path)
        siblings = self.after("page", name.parent) if name.kind == "page" else {}
        siblings.pop(file.run, None)
        room_bytes = self._budget_bytes - file.size_bytes
        if any(run.startswith(file.run) for run in siblings):
            return False
        if room_bytes < 0 or not self._shrink(room_bytes, file.used_ns):
            return False
        files.write(self._path, name, file.run, file.unwritten, file.used_ns)
        for run in filter(file.run.startswith, siblings):  # partial pages, which this one has grown from
            self._delete(siblings[run])
        self._unscanned_bytes += file.size_bytes
        return True

    def _date(self, name: Name, file: _Saved) -> None:
        try:
            os.utime(self._path / str(name), ns=(file.used_ns, file.used_ns))
        except OSError:  # someone has deleted it
            self._delete(name)

    def _tidy(self) -> None:
        try:
            self._scan()
        except OSError as error:
            self._warn(error)
        self._shrink(self._budget_bytes, None)

    def _shrink(self, most_bytes: int, before_ns: int | None) -> bool:
        while True:
            with self._lock:
                if self.size_bytes <= most_bytes:
                    return True
                if not self._oldest or (before_ns is not None and self._oldest[0][0] > before_ns):
                    return False
                used_ns, name = heappop(self._oldest)
                if (file := self._files.get(name)) is None or file.unwritten is not None:
                    continue
                if file.used_ns > used_ns:
                    heappush(self._oldest, (file.used_ns, name))
                    continue
            self._delete(name)

    def _scan(self) -> None:
        """Takes in what other servers have written, used and deleted. It opens no file."""
        found: dict[Name, os.stat_result] = {}
        abandoned = time.time() - _ABANDONED_S
        with suppress(FileNotFoundError), os.scandir(self._path) as entries:
            for entry in entries:
                with suppress(OSError):
                    if not entry.is_file(follow_symlinks=False):
                        continue
                    if name := files.parse_name(entry.name):
                        found[name] = entry.stat()
                    elif files.DRAFT_NAME.fullmatch(entry.name) and entry.stat().st_mtime < abandoned:
                        Path(entry).unlink()
        with self._lock:
            for name in [n for n, file in self._files.items() if file.unwritten is None and n not in found]:
                self._forget(name)
            for name, status in found.items():
                if file := self._files.get(name):
                    file.used_ns = max(file.used_ns, status.st_mtime_ns)
                else:
                    self._note(name, _Saved(status.st_size, status.st_mtime_ns))
            self._oldest = [(file.used_ns, name) for name, file in self._files.items()]
            heapify(self._oldest)
        self._unscanned_bytes = 0

    def _note(self, name: Name, file: _Saved) -> None:
        self._files[name] = file
        self._after.setdefault((name.kind, name.parent), set()).add(name)
        if file.unwritten is None:
            self.size_bytes += file.size_bytes
            self.page_count += name.kind == "page"
            heappush(self._oldest, (file.used_ns, name))

    def _forget(self, name: Name) -> None:
        if (file := self._files.pop(name, None)) is None:
            return
        self._after[name.kind, name.parent].remove(name)
        if not self._after[name.kind, name.parent]:
            del self._after[name.kind, name.parent]
        if file.unwritten is None:
            self.size_bytes -= file.size_bytes
            self.page_count -= name.kind == "page"

    def _delete(self, name: Name) -> None:
        with self._lock:
            if (file := self._files.get(name)) is None or file.unwritten is not None:
                return
            self._forget(name)
        with suppress(OSError):
            (self._path / str(name)).unlink()

    def _warn(self, error: OSError | InputError) -> None:
        if not self._has_warned:
            self._has_warned = True
            cause = error.strerror if isinstance(error, OSError) else str(error).splitlines()[0].rstrip(".")
            warnings.warn(
                f"Conversations cannot be saved in {self._path}: {cause}. Answers are not affected, but "
                "what is not saved will be computed again.",
                stacklevel=1,
            )
