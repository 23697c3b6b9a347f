"""One dense kernel: what it is specialised for, its arguments, and its source."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from strata_compile.codegen.limits import Limits
from strata_compile.codegen.render import environment, render_decoders
from strata_compile.formats.codings import CODINGS
from strata_compile.formats.graph.operators import ModelGraph, Value, Weight
from strata_compile.formats.graph.weights import WARP_ROWS
from strata_compile.formats.kernels.batch import STRUCTS
from strata_compile.formats.kernels.program import Argument, Extent, Space
from strata_compile.formats.kernels.slot import Matrix
from strata_compile.formats.model import align

Constant = bool | int | float | tuple[float, ...]
Arguments = dict[str, Argument | list[Argument]]

ONE, ROWS = Extent(), Extent(quantity="rows")
NULL: Argument = ("null", 0)
ROW_COUNT: Argument = ("rows", 0)
BATCH: Argument = ("batch", 0)
_C_TYPES = {"int32": "int", "float32": "float", "float64": "double"}


@dataclass(frozen=True)
class KernelSpec:
    """Nothing in it names a layer, so layers that are alike share a kernel, and so do models."""

    role: str
    title: str
    headers: tuple[str, ...]  # under templates/
    call: str  # the function that is given the arguments
    grid: tuple[Extent, Extent, Extent]
    threads: int
    constants: tuple[tuple[str, Constant], ...] = ()
    types: tuple[str, ...] = ()  # those whose decoders it needs
    shared_bytes: int = 0  # dynamic
    registers: int | None = None  # where the assembler is not to choose
    fields: tuple[str, ...] = ()  # of its `Arguments`, which `bind` sets

    @property
    def name(self) -> str:
        return f"{self.role}_{hashlib.sha256(repr(self).encode()).hexdigest()[:8]}"

    def bind(self, arguments: Mapping[str, Argument | list[Argument]]) -> "Bound":
        """The keys are C++ declarations of 8 bytes, so the struct and its values cannot disagree."""
        lists = {field: value or [NULL] for field, value in arguments.items() if isinstance(value, list)}
        fields = tuple(f"{field}[{len(lists[field])}]" if field in lists else field for field in arguments)
        values = [lists[field] if isinstance(value, list) else [value] for field, value in arguments.items()]
        return Bound(replace(self, fields=fields), tuple(each for group in values for each in group))


@dataclass(frozen=True)
class Bound:
    spec: KernelSpec
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class Places:
    """Where a step's operands lie."""

    graph: ModelGraph
    weights: Mapping[Weight, int]
    space: Space
    values: Mapping[Value, int]
    temporaries: Sequence[int]

    def value(self, value: Value | None) -> Argument:
        return NULL if value is None else (self.space, self.values[value])

    def weight(self, weight: Weight | None) -> Argument:
        return NULL if weight is None else ("weight", self.weights[weight])

    def temporary(self, index: int) -> Argument:
        return self.space, self.temporaries[index]


def constants(**values: Constant) -> tuple[tuple[str, Constant], ...]:
    return tuple(values.items())


def matrix_of(weight: Weight) -> Matrix:
    rows, columns = weight.shape
    return Matrix(CODINGS[weight.type], align(rows, WARP_ROWS), columns, 0)


def matrix_type(matrix: Matrix, k_splits: int = 1, batch: int = 1) -> str:
    return (
        f"Matrix<{matrix.coding.name}, /* rows */ {matrix.rows}, /* columns */ {matrix.columns}, "
        f"/* offset */ 0, /* k_splits */ {k_splits}, /* batch */ {batch}>"
    )


def render_kernel(spec: KernelSpec, arch: str, limits: Limits, registers: int | None) -> str:
    """A source that includes nothing."""
    takes_batch = any(re.search(r"\bBatch\b", field) for field in spec.fields)
    structs = {name: _fields(layout) for name, layout in STRUCTS.items() if takes_batch}
    template = environment().get_template("kernel.cu.j2")
    return template.render(
        spec=spec,
        arch=arch,
        number=limits.number,
        registers=registers,
        constants=[_constant(*each) for each in spec.constants],
        decoders=render_decoders(CODINGS[name] for name in spec.types),
        structs=structs | {"Arguments": list(spec.fields)},
    )


def _constant(name: str, value: Constant) -> str:
    if isinstance(value, tuple):
        return f"__device__ const float {name}[] = {{{', '.join(map(_float, value or (0,)))}}};"
    if isinstance(value, bool):
        return f"constexpr bool {name} = {str(value).lower()};"
    return (
        f"constexpr int {name} = {value};"
        if isinstance(value, int)
        else f"constexpr float {name} = {_float(value)};"
    )


def _float(value: float) -> str:
    return f"{np.float32(value)!s}f"


def _fields(layout: np.dtype[Any]) -> list[str]:
    names = {dtype: name for name, dtype in STRUCTS.items()}
    fields = {name: layout[name] for name in layout.names or ()}
    return [
        f"{names.get(dtype.base) or _C_TYPES[dtype.base.name]} {name}{''.join(f'[{n}]' for n in dtype.shape)}"
        for name, dtype in fields.items()
    ]
