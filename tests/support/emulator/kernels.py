"""One kernel of a module, compiled when it is first wanted, and its launches. The structs mirror launch.h."""

import ctypes
import re
import subprocess
import threading
from ctypes import c_char, c_char_p, c_double, c_int, c_uint, c_uint64, c_void_p
from enum import IntEnum
from functools import cache
from itertools import takewhile

import numpy as np

from support.emulator.compiler import CHECKED, device_library, machine
from support.emulator.declarations import lines_used_by

CELL_BYTES = 24  # what the machine notes about each 16 bytes of a device's memory
REGION = np.dtype([(name, np.uint64) for name in ("start", "end", "cells", "writes")])
Writes = IntEnum("Writes", ["ARRIVE", "ARE_REFUSED", "STALL", "ARE_CORRUPTED"], start=0)
FaultKind = IntEnum("FaultKind", ["NONE", "OUT_OF_REACH", "STALLED", "UNORDERED", "OTHER"], start=0)

_MOST_STATIC_BYTES = 48 << 10
_ONE_AT_A_TIME = threading.Lock()


class Fault(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("kind", "address", "bytes", "is_write", "code", "other_launch")),
        ("block", c_uint * 3),
        ("thread", c_uint),
        ("why", c_char * 160),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("kernel", "parameters", "regions")),
        ("region_count", c_uint64),
        *((name, c_char_p) for name in ("ended_at_start", "ended_at_wait")),
        ("clock_rate", c_double),
        ("grid", c_uint * 3),
        *((name, c_uint) for name in ("threads", "shared_bytes", "number")),
        *((name, c_uint) for name in ("threads_backwards", "blocks_backwards", "waited_before_next")),
        ("fault", Fault),
    )


class _Exported(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("run", "image", "shared", "shared_end")),
        ("most_threads", c_int),
        ("parameter_bytes", c_int * 16),
    )


@cache
def host_kernel(source, name):
    return HostKernel(source, name)


class HostKernel:
    def __init__(self, source, name):
        bound = re.search(rf"(?:KERNEL|__launch_bounds__)\((\w+)[^()]*\) {name}\(", source)
        self._lines = lines_used_by(source.replace('extern "C" __global__', "template <int = 0>"), name)
        # A name may hold a digest of the whole module, which would keep like kernels from sharing a library.
        self._source = re.sub(rf"\b{name}\b", "wanted_", "\n".join(line for _, line in self._lines))
        self._source += f"\n#define ENTRY wanted_\n#define MOST_THREADS {bound[1] if bound else 1024}\n"
        self._source += '#include "entry.h"\n'
        self._library = ctypes.CDLL(str(device_library(self._source, *CHECKED)))
        self._exported = _Exported.in_dll(self._library, "emulated_kernel")
        self.name, self.most_threads = name, self._exported.most_threads
        self.parameter_bytes = list(takewhile(bool, self._exported.parameter_bytes))
        self.static_shared_bytes = self._exported.shared_end - self._exported.shared
        assert self.static_shared_bytes <= _MOST_STATIC_BYTES + 16, f"{name} has too much shared memory"

    def run(self, arguments, regions, **fields):
        """`arguments` are bytes, `regions` an array of REGION, and `fields` the rest of the Launch."""
        pointers = (c_char_p * len(arguments))(*arguments)
        addresses = ctypes.addressof(self._exported), ctypes.addressof(pointers), regions.ctypes.data
        launch = Launch(*addresses, len(regions), **fields)
        with _ONE_AT_A_TIME:
            machine().run_launch(ctypes.byref(launch))
        return launch

    def place_of(self, fault):
        """The thread, and its lines from the innermost call out. Debugging tables change no code."""
        library = device_library(self._source, *CHECKED, "-g1")
        command = ["addr2line", "--inlines", "-e", library, hex(fault.code - 1)]
        found = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        lines = [self._lines[int(n) - 1] for n in re.findall(r"<stdin>:(\d+)", found)]
        quoted = [f"\n  {number}: {line.strip()}" for number, line in lines]
        return f"in thread {fault.thread} of block {tuple(fault.block)} of {self.name}{''.join(quoted)}"
