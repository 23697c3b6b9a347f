"""A device, which is also its primary context, and the handles that are made in it."""

from dataclasses import dataclass, field
from itertools import count

_numbers = count(0x1000)


@dataclass(eq=False)
class Device:
    name: str
    arch: str
    memory_bytes: int
    uuid: str | None = None  # by default made from the ordinal
    taken_bytes: int = 0  # by another program
    largest_allocation_bytes: int | None = None  # beyond it they fail, however much is shown free
    registers_files: bool = True  # as its attributes tell
    watchdog: bool = False  # whether its attributes tell of a limit on a kernel's time
    multiprocessors: int = 16
    retained: int = field(default=0, init=False)
    enabled_peers: set["Device"] = field(default_factory=set, init=False, repr=False)

    def __int__(self):
        return id(self)


class Handle:
    def __init__(self, device: Device):
        self.device, self.number = device, next(_numbers)

    def __int__(self):
        return self.number

    def __str__(self):
        return f"{type(self).__name__} of {self.device.name}"
