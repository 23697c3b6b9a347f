"""What a multiprocessor of each architecture offers a kernel."""

from dataclasses import dataclass

WARP = 32
REGISTERS = 65536
STATIC_SHARED_BYTES = 48 * 1024

# KiB of shared memory in a multiprocessor. The rest, which are GeForce cards since Ampere, have 100.
_SHARED_KIB = {61: 96, 62: 64, 70: 96, 72: 96, 75: 64, 80: 164, 87: 164, 90: 228, 100: 228, 103: 228}


@dataclass(frozen=True)
class Limits:
    number: int  # 86 for sm_86

    @classmethod
    def of(cls, arch: str) -> "Limits":
        return cls(int(arch.removeprefix("sm_")))

    def shared_bytes(self, blocks: int) -> int:
        """For each of so many blocks that run together. The driver keeps a KiB for each."""
        share = (_SHARED_KIB.get(self.number, 100) // blocks - 1) * 1024
        return share if self.number >= 70 else min(share, STATIC_SHARED_BYTES)

    def has_tensor_cores(self, *, integers: bool) -> bool:
        return self.number >= (75 if integers else 80)

    @property
    def has_warpgroups(self) -> bool:
        return self.number == 90

    @property
    def dependent_launch(self) -> bool:
        return self.number >= 90


def most_registers(threads: int) -> int:
    """For each of so many threads of a multiprocessor, whose four banks each serve a quarter of the warps."""
    return min(REGISTERS // (-(-threads // 128) * 128) // 8 * 8, 255)
