"""One open file of a model. It stays the same file, whatever happens to its name."""

import mmap
import os
import sys
import threading
import time
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError, StrataError
from strata_compile.formats.models.files.bus_errors import fault_count, guarded_mapping

_TICK_S, _COARSE_TICK_S = 0.02, 2.0  # of a file system's clock. FAT has the second


class Stamp(NamedTuple):
    """What any write changes. A program can put back the date, but not the time of the last change."""

    inode: int
    size_bytes: int
    modified_ns: int
    changed_ns: int


class ModelFile:
    def __init__(self, path: Path) -> None:
        self.path, self._seeking = path, threading.Lock()
        try:
            self._file = path.open("rb", buffering=0)
        except OSError as error:
            raise self._unreadable(error) from error
        weakref.finalize(self, self._file.close)
        self.opened_as = self.stamp()
        self._faults = fault_count(self._file.fileno())
        self._earlier_faults = int(self._faults[0])

    @property
    def has_faulted(self) -> bool:
        """Whether a mapping has given zeros for bytes that could not be read."""
        return int(self._faults[0]) != self._earlier_faults

    def stamp(self) -> Stamp:
        try:
            status = os.fstat(self._file.fileno())
        except OSError as error:
            raise self._unreadable(error) from error
        return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def settled_stamp(self) -> Stamp:
        """Waits out the clock's tick in which the file was written, as a write within it would not show."""
        stamp = self.stamp()
        last_ns = max(stamp.modified_ns, stamp.changed_ns)
        tick_s = _TICK_S if last_ns % 10**7 else _COARSE_TICK_S
        if 0 <= (age_s := (time.time_ns() - last_ns) / 1e9) < tick_s:
            time.sleep(tick_s - age_s)
        return stamp

    def read_into(self, target: NDArray[np.uint8], offset: int) -> None:
        """Any thread may call it."""
        done = 0
        try:
            while done < len(target):
                if sys.platform == "win32":
                    with self._seeking:
                        self._file.seek(offset + done)
                        count = self._file.readinto(target[done:].data)
                else:
                    count = os.preadv(self._file.fileno(), [target[done:].data], offset + done)
                if not count:
                    raise self._cut_short()
                done += count
        except OSError as error:
            raise self._unreadable(error) from error

    def read(self, start: int, end: int) -> bytes:
        if sys.platform != "win32":
            try:
                if len(data := os.pread(self._file.fileno(), end - start, start)) == end - start:
                    return data
            except OSError as error:
                raise self._unreadable(error) from error
        target = np.empty(end - start, np.uint8)
        self.read_into(target, start)
        return target.tobytes()

    def ask_for(self, start: int, size_bytes: int) -> None:
        """Has the system start reading these, where it can, so that several reads overlap."""
        if sys.platform == "linux":
            os.posix_fadvise(self._file.fileno(), start, size_bytes, os.POSIX_FADV_WILLNEED)

    def map(self) -> NDArray[np.uint8]:
        return np.frombuffer(self._mapping(), np.uint8)

    def map_table(self, offset: int, size_bytes: int) -> NDArray[np.uint8]:
        """For scattered reading, in which a page should not bring in its neighbours."""
        mapping = self._mapping()
        if len(mapping) < offset + size_bytes:
            raise self._cut_short()
        if sys.platform != "win32":
            mapping.madvise(mmap.MADV_RANDOM)
        return np.frombuffer(mapping, np.uint8, size_bytes, offset)

    def _mapping(self) -> mmap.mmap:
        try:
            return guarded_mapping(self._file.fileno())
        except ValueError as error:  # it has just been emptied
            raise self._cut_short() from error
        except OSError as error:
            raise StrataError(f"{self.path}: cannot map the file into memory: {error.strerror}.") from error

    def _cut_short(self) -> InputError:
        return InputError(f"{self.path} was cut short.\nDownload or copy it again.")

    def _unreadable(self, error: OSError) -> InputError:
        return InputError(f"{self.path}: cannot read the file: {error.strerror}.")
