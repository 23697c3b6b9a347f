"""The cards and the host that a plan is made for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: str  # such as "sm_86"
    memory_bytes: int
    bandwidth_bytes_per_s: int
    link_bytes_per_s: int  # to and from the host
    uuid: str | None = None  # known when the card was probed
    expert_budget_bytes: int | None = None  # exactly this much for resident experts
    max_experts: int | None = None


@dataclass(frozen=True)
class Host:
    """None stands for a figure that nobody gave."""

    ram_bytes: int | None = None
    bandwidth_bytes_per_s: int | None = None  # how fast the CPU gets through expert weights


@dataclass(frozen=True)
class Machine:
    host: Host
    gpus: tuple[Gpu, ...]
