"""The two ways in which the stand-in says no."""

from cuda.bindings import driver as cu


class StatusError(Exception):
    """What a correct program may meet, and so gets as a status."""

    def __init__(self, name: str):
        self.status = getattr(cu.CUresult, f"CUDA_ERROR_{name}")


class MisuseError(AssertionError):
    """What no correct program does, though a real driver might let it pass, fault or hang."""


def require(condition, fault: str):
    if not condition:
        raise MisuseError(fault)
