"""Mends a fault in the assembler's timing of instructions.

From sm_70 the hardware does not wait for a register: each instruction says how many cycles the next must
stall. `CS2R` clears a pair of registers, and is slower than arithmetic. Where a conditional write to that
pair follows it, NVRTC 13.0 may time a reader by that write alone. If the condition is false, the reader then
gets what the pair held before. A longer stall changes nothing else, so every likely case gets one.
"""

import struct
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

_CS2R, _ALWAYS = 0x805, 7  # an opcode, and the predicate that is no condition
_STALL_SHIFT, _MOST_STALL = 41, 11  # in an instruction's second word. Larger values have other meanings
_SAFE_CYCLES = 12  # on sm_90, 5 are too few and the assembler otherwise allows 7
_EXECUTABLE = 4


def with_safe_stalls(cubin: bytes, arch: str) -> bytes:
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
