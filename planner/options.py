"""What a user may fix about a plan."""

from dataclasses import dataclass, fields

from strata_compile.formats.errors import InputError

POLICIES = ("capacity-aware",)  # the default first
PRIMARY_MARGIN_MIB = 700
PEER_MARGIN_MIB = 600


@dataclass(frozen=True)
class PlanOptions:
    """None leaves a choice to the planner."""

    policy: str | None = None
    peer_device: int | None = None  # a position among the machine's cards
    peer_slots: int | None = None  # the most experts that the peer may hold
    peer_reserve_mib: int | None = None  # the peer's margin
    vram_reserve_mib: int | None = None  # the primary's margin

    def __post_init__(self) -> None:
        if self.policy is not None and self.policy not in POLICIES:
            raise InputError(f"There is no policy {self.policy!r}. Choose from: {', '.join(POLICIES)}.")
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, int) and value < 0:
                raise InputError(f"--{field.name.replace('_', '-')} is {value}. Give zero or more.")
