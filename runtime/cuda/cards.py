"""Finds the card that a plan was made for. CUDA's numbering is never trusted to match the machine's."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from cuda.bindings import driver as cu

from strata_compile.formats.errors import InputError, StrataError
from strata_compile.formats.machine import Gpu
from strata_compile.runtime.cuda.driver import call

_NO_GPU = (cu.CUresult.CUDA_ERROR_NO_DEVICE, cu.CUresult.CUDA_ERROR_STUB_LIBRARY)


@dataclass(frozen=True)
class VisibleCard:
    ordinal: int
    name: str
    arch: str
    uuid: str
    memory_bytes: int


def visible_cards() -> list[VisibleCard]:
    """Empty without a driver or a card. A driver that is there and fails is an error."""
    try:
        (status,) = cu.cuInit(0)
    except RuntimeError:  # no libcuda
        return []
    if status in _NO_GPU:
        return []
    if status != cu.CUresult.CUDA_SUCCESS:
        raise StrataError(
            f"The NVIDIA driver did not start: {status.name}.\nMend it, or use the cpu back end."
        )
    return [_describe(ordinal) for ordinal in range(call(cu.cuDeviceGetCount))]


def _describe(ordinal: int) -> VisibleCard:
    device = call(cu.cuDeviceGet, ordinal)
    attribute = cu.CUdevice_attribute
    major = call(cu.cuDeviceGetAttribute, attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = call(cu.cuDeviceGetAttribute, attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    return VisibleCard(
        ordinal,
        name=call(cu.cuDeviceGetName, 256, device).partition(b"\0")[0].decode(),
        arch=f"sm_{major}{minor}",
        uuid=f"GPU-{uuid.UUID(bytes=bytes(call(cu.cuDeviceGetUuid, device).bytes))}",
        memory_bytes=call(cu.cuDeviceTotalMem, device),
    )


def match_card(planned: Gpu, cards: Sequence[VisibleCard]) -> VisibleCard:
    """The card with that UUID, or else the one of that architecture that is nearest in memory."""
    if not cards:
        raise InputError("The cuda back end found no NVIDIA driver or no visible card. Use the cpu back end.")
    alike = [card for card in cards if card.arch == planned.arch]
    if not alike:
        found = ", ".join(f"{card.name} ({card.arch})" for card in cards)
        raise InputError(
            f"The artifact was built for {planned.name} ({planned.arch}), and this machine shows {found}.\n"
            "Build it here without --gpu or --machine, or use the cpu back end."
        )
    return min(
        alike, key=lambda card: (card.uuid != planned.uuid, abs(card.memory_bytes - planned.memory_bytes))
    )
