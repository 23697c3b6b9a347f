"""Loaded cubins. The stand-in cannot run their code, so it takes their constants from their source."""

import ctypes
import re
from dataclasses import dataclass

import numpy as np

from strata_compile.formats.codings import CODINGS
from strata_compile.formats.form import Form
from strata_compile.formats.slot import Matrix
from support.stand_in.device import Handle
from support.stand_in.errors import StatusError
from support.stand_in.kernels import KERNELS, Launch
from support.uncompiled import architecture_of

_MATRIX = r"Matrix<(\w+), /\* rows \*/ (\d+), /\* columns \*/ (\d+), /\* offset \*/ (\d+)"


class Module(Handle):
    def __init__(self, device, cubin, source):
        super().__init__(device)
        if architecture_of(cubin) != device.arch:
            raise StatusError("NO_BINARY_FOR_GPU")
        self._cubin, self._source = cubin, source
        self._sizes = {
            name: int(re.search(rf"constexpr int {name.upper()} = (\d+);", source)[1])
            for name in ("hidden", "experts", "top_k")
        }

    def function(self, name):
        if f"\0{name}\0".encode() not in self._cubin:
            raise StatusError("NOT_FOUND")
        if name.startswith("dense_"):  # only torch's CUDA tensors reach these, so they are never launched
            return Function(self, name, self._sizes)
        role = max((role for role in KERNELS if name.startswith(role)), key=len)
        if role == name:
            return Function(self, role, self._sizes)
        body = self._source.rpartition(f" {name}(")[2].partition("}")[0]
        layer = self._source.partition(f"struct {re.search(r'<(Layer_[a-z0-9_]+)', body)[1]} {{")[2]
        tiling = {word: int(number) for word, number in re.findall(r"/\* (\w+) \*/ (\d+)", body)}
        constants = _of_layer(layer.partition("\n};")[0]) | {"tile_columns": tiling.get("columns", 0)}
        return Function(self, role, self._sizes | constants, tiling.get("shared", 0))


def _of_layer(struct):
    matrices = [Matrix(CODINGS[type_], *map(int, rest)) for type_, *rest in re.findall(_MATRIX, struct)]
    stated = dict(re.findall(r"(\w+) = ([^,;]+)", struct))
    form = Form(
        stated["FUNCTION"].lower(),
        biased=stated["BIASED"] == "true",
        **{name: float(stated[name.upper()]) for name in ("alpha", "up_offset")},
        **{name: float(stated[name.upper()]) or None for name in ("gate_limit", "value_limit", "up_limit")},
    )
    return {"matrices": matrices if stated["GATED"] == "true" else matrices[1:], "form": form}


@dataclass
class Function:
    module: Module
    role: str
    constants: dict
    needed_shared_bytes: int = 0  # dynamic
    allowed_shared_bytes: int = 0  # CUDA allows some unasked, but how much depends on the static part

    def bind(self, access, work, grid, parameters):
        """The arguments are copied now, as a launch or a capture does."""
        kernel, types = KERNELS[self.role]
        pointers = (ctypes.c_void_p * len(types)).from_address(parameters)
        arguments = [
            type_.from_buffer_copy(ctypes.string_at(pointer, ctypes.sizeof(type_)))
            for type_, pointer in zip(types, pointers, strict=True)
        ]

        def run():
            with np.errstate(all="ignore"):
                kernel(Launch(access, work, grid, **self.constants), *arguments)

        return run
