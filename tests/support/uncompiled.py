"""What takes the compiler's place where no cubin can run, since NVRTC takes seconds a kind of layer."""

import hashlib
import re

from strata_compile.codegen.nvrtc import Compiled, compiler_flags

_MARK = b"not compiled, for "
_KERNEL = r"^(?:KERNEL|extern \"C\" __global__)[^\n{]*?\) (\w+)\("


def uncompiled(source, arch):
    """It has the names of the source's kernels, as a cubin and the assembler's report do, and no code."""
    names = re.findall(_KERNEL, source, re.MULTILINE)
    words = [arch, hashlib.sha256(source.encode()).hexdigest(), *names, ""]
    report = "entry function '{}': 0 bytes stack frame, 0 bytes spill. Used 32 registers"
    return Compiled(_MARK + "\0".join(words).encode(), "\n".join(map(report.format, names)))


def uncompiled_if_supported(source, arch):
    compiler_flags(arch)
    return uncompiled(source, arch)


def architecture_of(cubin):
    """Where a real one's ELF header keeps the number depends on its ABI version."""
    if cubin.startswith(_MARK):
        return cubin.removeprefix(_MARK).partition(b"\0")[0].decode()
    return f"sm_{cubin[49 if cubin[8] >= 8 else 48]}"
