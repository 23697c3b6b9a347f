"""Compiles CUDA source to a cubin with NVRTC, which needs neither a GPU nor a toolkit."""

import ctypes
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from typing import Any

import numpy as np
from cuda.bindings import nvrtc
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError, StrataError

_CS2R, _ALWAYS = 0x805, 7  # an opcode, and the predicate that is no condition
_STALL_SHIFT, _MOST_STALL = 41, 11  # in an instruction's second word. Larger values have other meanings
_SAFE_CYCLES = 12  # on sm_90, 5 are too few and the assembler otherwise allows 7
_EXECUTABLE = 4


@dataclass(frozen=True)
class KernelUsage:
    registers: int
    local_bytes: int  # stack frame and spills


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    log: str

    @property
    def usage(self) -> dict[str, KernelUsage]:
        """The assembler's report, by kernel."""
        pattern = (
            r"entry function '(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill.*?Used (\d+) registers"
        )
        return {
            name: KernelUsage(int(registers), int(stack) + int(spilled))
            for name, stack, spilled, registers in re.findall(pattern, self.log, re.DOTALL)
        }


@cache
def compiler_version() -> tuple[int, int]:
    _prefer_cu12()
    try:
        major, minor = _checked(nvrtc.nvrtcVersion())
    except RuntimeError as error:
        raise StrataError(
            "NVRTC, the CUDA compiler, was not found.\n"
            "Install nvidia-cuda-nvrtc, or the cu12 extra where cuda-python is version 12."
        ) from error
    return major, minor


def _prefer_cu12() -> None:
    """NVRTC 13 is always installed, and would be found first. The bindings take a loaded one."""
    try:
        if not metadata.version("cuda-bindings").startswith("12."):
            return
        files = metadata.files("nvidia-cuda-nvrtc-cu12") or []
    except metadata.PackageNotFoundError:
        return
    for file in files:
        if re.fullmatch(r"libnvrtc\.so\.12|nvrtc64_120_0\.dll|nvrtc-builtins64_\d+\.dll", file.name):
            ctypes.CDLL(str(file.locate()))


def compiler_flags(arch: str) -> tuple[str, ...]:
    version = compiler_version()
    (supported,) = _checked(nvrtc.nvrtcGetSupportedArchs())
    names = [f"sm_{number}" for number in supported if number >= 61]  # the first with dp4a
    if arch not in names:
        raise InputError(
            f"NVRTC {version[0]}.{version[1]} cannot compile these kernels for {arch}; "
            f"it takes {', '.join(names)}.\n"
            "For sm_61 and sm_70, install strata-compile's cu12 extra."
        )
    target = "sm_90a" if arch == "sm_90" else arch  # with the instructions that only these cards have
    # With contraction off, a product is fused into a sum only where the source says so.
    flags: tuple[str, ...] = (
        f"--gpu-architecture={target}",
        "--std=c++17",
        "--fmad=false",
        "--ptxas-options=-v",
    )
    flags += ("--device-as-default-execution-space",)  # NVRTC 13.0 takes a generic lambda for the host's
    # The driver's own cache would start CUDA, and a hit in it leaves the assembler's report out.
    return (*flags, "--no-cache") if version >= (12, 9) else flags


def compile_source(source: str, arch: str) -> Compiled:
    flags = [flag.encode() for flag in compiler_flags(arch)]
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), f"{arch}.cu".encode(), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            errors = "\n".join(line for line in log.splitlines() if "error" in line) or log
            raise StrataError(
                f"NVRTC could not compile the kernels for {arch} ({status.name}):\n{errors[:2000]}"
            )
        cubin = _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return Compiled(with_safe_stalls(cubin, arch), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Any, get_data: Any) -> bytes:
    (size,) = _checked(get_size(program))
    data = bytearray(size)
    _checked(get_data(program, data))
    return bytes(data)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise StrataError(f"NVRTC failed with {result[0].name}.")
    return result[1:]


def with_safe_stalls(cubin: bytes, arch: str) -> bytes:
    """Mends a fault in the assembler's timing of instructions.

    From sm_70 the hardware does not wait for a register: each instruction says how many cycles the next must
    stall. `CS2R` clears a pair of registers, and is slower than arithmetic. Where a conditional write to that
    pair follows it, NVRTC 13.0 may time a reader by that write alone. If the condition is false, the reader
    then gets what the pair held before. A longer stall changes nothing else, so every likely case gets one.
    """
    if int(arch.removeprefix("sm_")) < 70:
        return cubin
    mended = bytearray(cubin)
    for code in _code_sections(mended):
        for at in np.flatnonzero(code[:, 0] & 0xFFF == _CS2R).tolist():
            following = code[at : at + _SAFE_CYCLES].tolist()
            more = min(_lacking_cycles(following), max(_MOST_STALL - _stall(following[0][1]), 0))
            code[at, 1] += np.uint64(more << _STALL_SHIFT)
    return bytes(mended)


def _code_sections(elf: bytearray) -> Iterator[NDArray[np.uint64]]:
    """Each as [instructions, 2 words]."""
    table, entry_bytes, count = struct.unpack_from("<Q10xHH", elf, 0x28)
    for entry in range(table, table + count * entry_bytes, entry_bytes):
        flags, _address, start, size_bytes = struct.unpack_from("<4Q", elf, entry + 8)
        if flags & _EXECUTABLE:
            yield np.frombuffer(elf, np.uint64, size_bytes // 8, start).reshape(-1, 2)


def _lacking_cycles(instructions: list[list[int]]) -> int:
    """The first is the CS2R. An operand may span four registers, and a constant may be mistaken for one."""
    (first, second), *following = instructions
    quad, cycles, is_hidden = _quad(first >> 16), _stall(second), False
    for first, second in following:
        if is_hidden and quad in (_quad(first >> 24), _quad(first >> 32), _quad(second)):
            return max(_SAFE_CYCLES - cycles, 0)
        is_hidden |= first >> 12 & 15 != _ALWAYS and _quad(first >> 16) == quad
        cycles += _stall(second)
    return 0


def _quad(field: int) -> int:
    return (field & 0xFF) // 4


def _stall(second_word: int) -> int:
    return second_word >> _STALL_SHIFT & 15
