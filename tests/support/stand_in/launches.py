"""A kernel's launch on the emulator, and what its faults mean."""

import ctypes

from support.emulator.kernels import FaultKind
from support.stand_in.errors import MisuseError
from support.stand_in.work import NeverEndsError

CLOCK_RATE = 0.05  # the kernels' clock is slow, since a busy machine must not miss their deadlines


class Launch:
    def __init__(self, kernel, config, parameters, access):
        """The arguments are copied now, as a launch or a capture does."""
        self.kernel, self.access = kernel, access
        self.grid = config.gridDimX, config.gridDimY, config.gridDimZ
        self._threads, self._shared_bytes = config.blockDimX, config.sharedMemBytes
        self._early = bool(config.numAttrs)
        pointers = (ctypes.c_void_p * len(kernel.parameter_bytes)).from_address(parameters)
        self.arguments = list(map(ctypes.string_at, pointers, kernel.parameter_bytes))

    def run(self, work):
        """An early launch starts as soon as the kernels before it allow, so less is sure to have ended."""
        task = work.running
        ended_at_start = task.seen_done if self._early else task.history
        for each in task.previous:
            ended_at_start |= each.history if each.ended_at_release is None else each.ended_at_release
        done = self.kernel.run(
            self.arguments,
            self.access.regions(),
            grid=self.grid,
            threads=self._threads,
            shared_bytes=self._shared_bytes,
            number=task.number,
            ended_at_start=work.as_bits(ended_at_start),
            ended_at_wait=work.as_bits(task.history),
            threads_backwards=work.toss(),
            blocks_backwards=work.toss(),
            clock_rate=CLOCK_RATE,
        )
        ended = task.history if done.waited_before_next else ended_at_start
        task.ended_at_release = ended & ~(1 << task.number)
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
