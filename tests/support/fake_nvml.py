"""A stand-in for the pynvml module, whose device handles are the cards themselves."""

import sys
from dataclasses import dataclass
from types import SimpleNamespace

import pytest


class NvmlError(Exception):
    pass


@dataclass(frozen=True)
class FakeCard:
    """An RTX 3090 unless told otherwise. None is a figure that the driver withholds."""

    name: str = "NVIDIA GeForce RTX 3090"
    uuid: str = "GPU-0000"
    capability: tuple[int, int] = (8, 6)
    memory_mib: int | None = 24576
    memory_clock_mhz: int | None = 9751
    bus_bits: int = 384
    max_generation: int | None = 4
    lanes: int = 16
    in_use_mib: int = 0


def install_nvml(
    monkeypatch: pytest.MonkeyPatch, *cards: FakeCard, driver: bool = True, version: str = "580.95"
) -> list[str]:
    """Returns a list that records each init and shutdown."""
    calls: list[str] = []

    def init() -> None:
        if not driver:
            raise NvmlError("Driver Not Loaded")
        calls.append("init")

    def given(figure: int | None) -> int:
        if figure is None:
            raise NvmlError("Not Supported")
        return figure

    module = SimpleNamespace(
        NVMLError=NvmlError,
        NVML_CLOCK_MEM=2,
        nvmlInit=init,
        nvmlShutdown=lambda: calls.append("shutdown"),
        nvmlSystemGetDriverVersion=lambda: version,
        nvmlDeviceGetCount=lambda: len(cards),
        nvmlDeviceGetHandleByIndex=cards.__getitem__,
        nvmlDeviceGetName=lambda card: card.name,
        nvmlDeviceGetUUID=lambda card: card.uuid,
        nvmlDeviceGetCudaComputeCapability=lambda card: card.capability,
        nvmlDeviceGetMemoryInfo=lambda card: SimpleNamespace(
            total=given(card.memory_mib) << 20, free=card.memory_mib - card.in_use_mib << 20
        ),
        nvmlDeviceGetMaxClockInfo=lambda card, clock: given(card.memory_clock_mhz),
        nvmlDeviceGetMemoryBusWidth=lambda card: card.bus_bits,
        nvmlDeviceGetCurrPcieLinkGeneration=lambda card: 1,  # idle
        nvmlDeviceGetMaxPcieLinkGeneration=lambda card: given(card.max_generation),
        nvmlDeviceGetMaxPcieLinkWidth=lambda card: 16,
        nvmlDeviceGetCurrPcieLinkWidth=lambda card: card.lanes,
    )
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setitem(sys.modules, "pynvml", module)
    return calls
