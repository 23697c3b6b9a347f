"""The launch table: which kernel serves which layer, and with what grid."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kernel:
    name: str
    blocks: int  # along x; the runtime adds routed experts and tokens along y and z
    threads: int


@dataclass(frozen=True)
class LayerKernels:
    layers: tuple[int, ...]  # those that share these types and this shape
    fill: Kernel
    gate_up: Kernel
    down: Kernel
    down_rows: Kernel


@dataclass(frozen=True)
class LaunchTable:
    """The kernels of one architecture's cubin."""

    arch: str
    compiler: tuple[int, int]  # NVRTC's major and minor version
    dependent_launch: bool  # whether a decode kernel may start while the one before it runs
    route: Kernel
    combine: Kernel
    peer_store: Kernel
    send: Kernel
    kinds: tuple[LayerKernels, ...]

    @property
    def kernels(self) -> list[Kernel]:
        of_kinds = [(kind.fill, kind.gate_up, kind.down, kind.down_rows) for kind in self.kinds]
        shared = [self.route, self.combine, self.peer_store, self.send]
        return shared + [kernel for four in of_kinds for kernel in four]
