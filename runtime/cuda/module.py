"""A cubin on a card, and launches of its kernels."""

import ctypes
from typing import Any

from cuda.bindings import driver as cu

from strata_compile.formats.errors import InputError
from strata_compile.formats.launch import Kernel
from strata_compile.runtime.cuda.driver import Context, call


def require_driver_for(compiler: tuple[int, int], driver_version: int) -> None:
    """A cubin loads across minor versions of CUDA, but not on a driver of an earlier major one."""
    major, minor = divmod(driver_version // 10, 100)
    if compiler[0] > major:
        raise InputError(
            f"The artifact was compiled by NVRTC {compiler[0]}.{compiler[1]}, and the driver is for CUDA "
            f"{major}.{minor}.\nUpdate the driver, or install strata-compile's cu12 extra and build again."
        )


class Module:
    def __init__(self, context: Context, cubin: bytes, kernels: list[Kernel]) -> None:
        """Finds every kernel now, since that loads it, which a launch inside a capture must not do."""
        module = context.own(call(cu.cuModuleLoadData, cubin), cu.cuModuleUnload)
        self._functions = {
            kernel.name: call(cu.cuModuleGetFunction, module, kernel.name.encode()) for kernel in kernels
        }
        self._early_start = cu.CUlaunchAttribute()
        self._early_start.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        self._early_start.value.programmaticStreamSerializationAllowed = 1

    def launch(
        self,
        kernel: Kernel,
        stream: int,
        *arguments: Any,
        grid_yz: tuple[int, int] = (1, 1),
        early: bool = False,
    ) -> None:
        """`arguments` are ctypes values. `early` lets the kernel start while the one before it runs."""
        config = cu.CUlaunchConfig()
        config.gridDimX, (config.gridDimY, config.gridDimZ) = kernel.blocks, grid_yz
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
        config.hStream = cu.CUstream(stream)
        if early:
            config.attrs, config.numAttrs = [self._early_start], 1
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        call(cu.cuLaunchKernelEx, config, self._functions[kernel.name], ctypes.addressof(pointers), 0)
