"""A kernel's launch on the emulator, and what its faults mean."""

import ctypes

from support.emulator.kernels import FaultKind
from support.stand_in.errors import MisuseError
from support.stand_in.work import NeverEndsError


class Launch:
    def __init__(self, kernel, config, parameters, access):
        """The arguments are copied now, as a launch or a capture does."""
        self.kernel, self.access = kernel, access
        self.grid = config.gridDimX, config.gridDimY, config.gridDimZ
        self._threads, self._shared_bytes = config.blockDimX, config.sharedMemBytes
        pointers = (ctypes.c_void_p * len(kernel.parameter_bytes)).from_address(parameters)
        self.arguments = list(map(ctypes.string_at, pointers, kernel.parameter_bytes))

    def run(self, work, clock_rate):
        task = work.running
        done = self.kernel.run(
            self.arguments,
            self.access.regions(),
            grid=self.grid,
            threads=self._threads,
            shared_bytes=self._shared_bytes,
            number=task.number,
            ended_at_start=work.as_bits(task.history),
            ended_at_wait=work.as_bits(task.history),
            threads_backwards=work.toss(),
            blocks_backwards=work.toss(),
            clock_rate=clock_rate,
        )
        work.names[task.number] = self.kernel.name
        if done.fault.kind == FaultKind.STALLED:
            raise NeverEndsError
        if done.fault.kind:
            raise MisuseError(f"{self._cause(done.fault, work)}, {self.kernel.place_of(done.fault)}")

    def _cause(self, fault, work):
        if fault.kind == FaultKind.UNORDERED:
            use, other = "write" if fault.is_write else "read", work.names[fault.other_launch]
            return f"nothing orders this {use} against {other}'s use of the same bytes"
        if fault.kind == FaultKind.OUT_OF_REACH:
            try:
                self.access.reach(fault.address, fault.bytes, writes=fault.is_write)
            except MisuseError as error:
                return str(error)
        return fault.why.decode()
