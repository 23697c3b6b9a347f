"""The arguments that `plan` and `build` share, and the way from them to a manifest.

Every option defaults to None, so a command can tell whether any was given.
"""

from pathlib import Path
from typing import Annotated

import typer

from strata_compile.formats.catalogue import find_gpu
from strata_compile.formats.errors import InputError
from strata_compile.formats.machine import Host, Machine
from strata_compile.formats.machine_file import read_machine
from strata_compile.formats.manifest import Manifest
from strata_compile.planner.options import PEER_MARGIN_MIB, POLICIES, PRIMARY_MARGIN_MIB, PlanOptions


def _input(*names: str, metavar: str, about: str) -> object:
    return typer.Option(*names, metavar=metavar, help=about, show_default=False)


MODEL_HELP = "A GGUF (any shard), a safetensors folder, hf:ORG/NAME[/FILE][@REV], or a built-in name."

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP, show_default=False)]
MachineOption = Annotated[
    Path | None,
    _input("--machine", metavar="FILE", about="A machine.toml. Without it or --gpu: this machine."),
]
GpuOption = Annotated[
    list[str] | None,
    _input(
        "--gpu", metavar="NAME", about='A card such as "RTX 3090". Repeat it for more, the primary first.'
    ),
]
ProfileOption = Annotated[
    list[Path] | None,
    _input("--profile", "--expert-profile", metavar="FILE", about="An STRP file that ranks the experts."),
]
PolicyOption = Annotated[
    str | None,
    _input("--policy", metavar="NAME", about=f"How experts are placed: {', '.join(POLICIES)}."),
]
PeerDeviceOption = Annotated[
    int | None,
    _input("--peer-device", metavar="N", about="Which card is the peer, counting from 0 (default 1)."),
]
PeerSlotsOption = Annotated[
    int | None,
    _input("--peer-slots", metavar="N", about="The most experts that the peer may hold."),
]
PeerReserveOption = Annotated[
    int | None,
    _input("--peer-reserve-mib", metavar="N", about=f"The peer's margin (default {PEER_MARGIN_MIB})."),
]
VramReserveOption = Annotated[
    int | None,
    _input("--vram-reserve-mib", metavar="N", about=f"The primary's margin (default {PRIMARY_MARGIN_MIB})."),
]


def plan_from_inputs(
    model: str,
    machine: Path | None = None,
    gpus: list[str] | None = None,
    profiles: list[Path] | None = None,
    policy: str | None = None,
    peer_device: int | None = None,
    peer_slots: int | None = None,
    peer_reserve_mib: int | None = None,
    vram_reserve_mib: int | None = None,
) -> Manifest:
    from strata_compile.formats.models.source import read_model
    from strata_compile.formats.profile import read_profile
    from strata_compile.planner.plan import plan

    options = PlanOptions(policy, peer_device, peer_slots, peer_reserve_mib, vram_reserve_mib)
    if profiles and len(profiles) > 1:
        raise InputError(f"A plan takes one profile, and {len(profiles)} were given. Keep one --profile.")
    profile = read_profile(profiles[0]) if profiles else None
    # A mistake in what was typed shows before the model's headers are fetched or the driver is asked.
    described = _described_machine(machine, gpus)
    return plan(read_model(model), described or _this_machine(), profile, options)


def _described_machine(file: Path | None, gpus: list[str] | None) -> Machine | None:
    if file is not None and gpus:
        raise InputError("--machine and --gpu both describe the cards. Give one of them.")
    if file is not None:
        return read_machine(file)
    return Machine(Host(), tuple(find_gpu(name) for name in gpus)) if gpus else None


def _this_machine() -> Machine:
    from strata_compile.runtime.probe import probe_machine

    return probe_machine()
