"""Loaded cubins. The stand-in cannot run their code, so the emulator runs their source."""

from dataclasses import dataclass

from support.emulator.kernels import host_kernel
from support.stand_in.device import Handle
from support.stand_in.errors import StatusError
from support.uncompiled import architecture_of


class Module(Handle):
    def __init__(self, device, cubin, source):
        super().__init__(device)
        if architecture_of(cubin) != device.arch:
            raise StatusError("NO_BINARY_FOR_GPU")
        self._cubin, self.source = cubin, source

    def function(self, name):
        if f"\0{name}\0".encode() not in self._cubin:
            raise StatusError("NOT_FOUND")
        return Function(self, name)


@dataclass
class Function:
    module: Module
    name: str
    allowed_shared_bytes: int = (
        0  # dynamic. CUDA allows some unasked, but how much depends on the static part
    )

    @property
    def kernel(self):
        return host_kernel(self.module.source, self.name)
