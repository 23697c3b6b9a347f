"""Loaded cubins. The stand-in cannot run their code, so it takes their constants from their source."""

import ctypes
import re
from dataclasses import dataclass

import numpy as np

from strata_compile.formats.codings import CODINGS
from strata_compile.formats.slot import Matrix
from support.stand_in.device import Handle
from support.stand_in.errors import StatusError
from support.stand_in.kernels import KERNELS, Launch

_MATRIX = r"Matrix<(\w+), /\* rows \*/ (\d+), /\* columns \*/ (\d+), /\* offset \*/ (\d+)"


def architecture_byte(cubin):
    """Where the ELF header's flags keep the number of the architecture, which depends on its ABI version."""
    return 49 if cubin[8] >= 8 else 48


class Module(Handle):
    def __init__(self, device, cubin, source):
        super().__init__(device)
        if f"sm_{cubin[architecture_byte(cubin)]}" != device.arch:
            raise StatusError("NO_BINARY_FOR_GPU")
        self._cubin, self._source = cubin, source

    def function(self, name):
        if f"\0{name}\0".encode() not in self._cubin:
            raise StatusError("NOT_FOUND")
        role = max((role for role in KERNELS if name.startswith(role)), key=len)
        layer = self._source.partition(f"struct Layer{name.removeprefix(role)} {{")[2]
        matrices = [
            Matrix(CODINGS[type_], *map(int, rest)) for type_, *rest in re.findall(_MATRIX, layer)[:3]
        ]
        sizes = [
            int(re.search(rf"constexpr int {constant} = (\d+);", self._source)[1])
            for constant in ("HIDDEN", "EXPERTS", "TOP_K")
        ]
        return Function(self, role, (*sizes, matrices))


@dataclass(frozen=True)
class Function:
    module: Module
    role: str
    constants: tuple

    def bind(self, access, grid, parameters):
        """The arguments are copied now, as a launch or a capture does."""
        kernel, types = KERNELS[self.role]
        pointers = (ctypes.c_void_p * len(types)).from_address(parameters)
        arguments = [
            type_.from_buffer_copy(ctypes.string_at(pointer, ctypes.sizeof(type_)))
            for type_, pointer in zip(types, pointers, strict=True)
        ]

        def run():
            with np.errstate(all="ignore"):
                kernel(Launch(access, grid, *self.constants), *arguments)

        return run
