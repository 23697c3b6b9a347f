"""The machine that nvidia-smi's output describes, with what it leaves out taken from the catalogue."""

import json
import re
from dataclasses import replace

from strata_compile.formats.errors import InputError
from strata_compile.formats.limits import MOST_CARDS
from strata_compile.formats.machine import Gpu, Host, Machine
from strata_compile.formats.machines.catalogue import (
    completions,
    describe_unknown,
    look_up,
    nominal_pcie,
    pcie_bytes_per_s,
)
from strata_compile.formats.machines.nvidia_smi import QUERY, Fields, Output
from strata_compile.formats.units import GIB, MIB, exact_rate, exact_size, parse_size

_IDENTITIES = "pci.bus_id", "uuid", "index"
_WINDOWS_DRIVERS = {"WDDM", "TCC", "MCDM"}
_MOST_PCIE_GENERATION = 12
_SAME_SIZE = 0.08  # error correction and the firmware take up to this share of a card's nominal memory


def machine_of(output: Output) -> Machine:
    cards = _distinct_cards(output)
    if not cards:
        what = "a topology alone names no card" if output.nvlinks else "this nvidia-smi output has no card"
        raise InputError(
            f"{what}. Save `nvidia-smi -q -x`, plain `nvidia-smi` or this, and append any `topo -m` to it:\n"
            f"  {QUERY}"
        )
    gpus = []
    for position, card in enumerate(cards):
        try:
            gpus.append(_gpu(card))
        except InputError as error:
            raise InputError(f"gpu{position}: {error}") from error
    if output.nvlinks:
        gpus = _with_nvlinks(gpus, output)
    windows = any(card.get("driver_model.current", "").upper() in _WINDOWS_DRIVERS for card in cards)
    return Machine(Host(system="windows" if windows else None), tuple(gpus))


def _distinct_cards(output: Output) -> list[Fields]:
    """A card that is listed again is one card, and the later figures count."""
    cards: list[Fields] = []
    for report in output.reports:
        earlier = len(cards)
        for card in report:
            verdicts = [_is_same(card, other) for other in cards]
            if True in verdicts:
                position = verdicts.index(True)
                cards[position] = _joined(cards[position], card)
            elif None in verdicts[:earlier]:
                raise InputError(
                    "it joins several listings, and nothing tells whether they show the same cards or "
                    "different ones. Keep one listing, or add pci.bus_id to --query-gpu."
                )
            elif len(cards) == MOST_CARDS:
                raise InputError(f"it lists more than {MOST_CARDS} cards, which is the limit.")
            else:
                cards.append(card)
    if all("index" in card for card in cards):
        cards.sort(key=lambda card: _whole(card, "index") or 0)
    return cards


def _is_same(card: Fields, other: Fields) -> bool | None:
    shared = [field for field in _IDENTITIES if field in card and field in other]
    return card[shared[0]].lower() == other[shared[0]].lower() if shared else None


def _joined(card: Fields, later: Fields) -> Fields:
    names = sorted((fields["name"] for fields in (card, later) if "name" in fields), key=_is_cut)
    if len(names) == 2 and not _names_agree(*names):
        raise InputError(
            f"{names[0]} and {names[1]} are listed as the same card, so the output is from two computers. "
            "Give each its own file."
        )
    if "memory.used" in later:  # an earlier figure of free memory would outrank it
        card = {field: value for field, value in card.items() if field != "memory.free"}
    return {**card, **later, **({"name": names[0]} if names else {})}


def _names_agree(name: str, other: str) -> bool:
    short, long = sorted((name, other), key=lambda text: len(text.removesuffix("...")))
    return short == long or (_is_cut(short) and long.startswith(short.removesuffix("...")))


def _is_cut(name: str) -> bool:
    return name.endswith("...")


def _gpu(card: Fields) -> Gpu:
    if "name" not in card:
        raise InputError(f"the output does not name it. Save this instead:\n  {QUERY}")
    memory_bytes = _size(card, "memory.total")
    if memory_bytes is not None and memory_bytes < 256 * MIB:
        raise InputError(f"memory.total is only {card['memory.total']}. Write it as in 24576 MiB.")
    nominal = _nominal(card, memory_bytes)
    memory_bytes = memory_bytes or nominal.memory_bytes
    return replace(
        nominal,
        uuid=card.get("uuid"),
        memory_bytes=memory_bytes,
        in_use_bytes=_in_use_bytes(card, memory_bytes),
        link_bytes_per_s=_link(card, nominal.name) or nominal.link_bytes_per_s,
    )


def _nominal(card: Fields, memory_bytes: int | None) -> Gpu:
    """The driver gives cards of two sizes one name, and its table cuts names short. Memory decides both."""
    name = card["name"]
    if not _is_cut(name):
        sized = look_up(f"{name} {round(memory_bytes / GIB)}GB") if memory_bytes else None
        if gpu := sized or look_up(name):
            return gpu
        raise InputError(f"{describe_unknown(name)}\n{_how_to_describe(card, memory_bytes)}")
    fitting = [
        gpu
        for gpu in completions(name.removesuffix("..."))
        if memory_bytes is None or abs(memory_bytes / gpu.memory_bytes - 1) < _SAME_SIZE
    ]
    if len(fitting) == 1:
        return fitting[0]
    near = f"It could be {', '.join(gpu.name for gpu in fitting[:8])}." if fitting else describe_unknown(name)
    raise InputError(
        f"the table cuts its name short, to {name!r}. {near}\n"
        f"`nvidia-smi -q -x` has the whole name. {_how_to_describe(card, memory_bytes)}"
    )


def _how_to_describe(card: Fields, memory_bytes: int | None) -> str:
    link = _link(card, card["name"])
    keys = {
        "name": card["name"],
        "arch": card.get("compute_cap"),
        "memory": memory_bytes and exact_size(memory_bytes),
        "bandwidth": None,
        "link": link and exact_rate(link),
    }
    missing = ", ".join(key for key, value in keys.items() if not value)
    lines = "".join(f"\n  {key} = {json.dumps(value)}" for key, value in keys.items() if value)
    return (
        f"Put a catalogue name in its place, or write this machine.toml and add {missing}:\n  [[gpu]]{lines}"
    )


def _in_use_bytes(card: Fields, memory_bytes: int) -> int:
    """All that is not free, as `probe` counts it: what the driver reserves is no use to a plan either."""
    free, used, reserved = (_size(card, f"memory.{part}") for part in ("free", "used", "reserved"))
    in_use_bytes = (used or 0) + (reserved or 0) if free is None else memory_bytes - free
    if not 0 <= in_use_bytes <= memory_bytes:
        raise InputError("its used or free memory is more than memory.total. Save the output again.")
    return in_use_bytes


def _link(card: Fields, name: str) -> int | None:
    """An idle card drops to generation 1, and one on a riser still claims sixteen lanes at most."""
    generation = _whole(card, "pcie.link.gen.max")
    lanes = _whole(card, "pcie.link.width.current") or _whole(card, "pcie.link.width.max")
    if (generation or 0) > _MOST_PCIE_GENERATION:
        raise InputError(f"pcie.link.gen.max is {generation}, which is no PCIe generation. Correct that row.")
    nominal = nominal_pcie(name) or (None, None)
    generation, lanes = generation or nominal[0], lanes or nominal[1]
    return pcie_bytes_per_s(generation, lanes) if generation and lanes else None


def _with_nvlinks(gpus: list[Gpu], output: Output) -> list[Gpu]:
    if sorted(output.nvlinks) != list(range(len(gpus))):
        raise InputError(
            f"the topology has {len(output.nvlinks)} cards and the listing {len(gpus)}. "
            "Save both on one computer, for all its cards."
        )
    everyone = set(range(len(gpus)))
    return [
        replace(gpu, peer_access=tuple(sorted(everyone.intersection(output.nvlinks[index]) - {index})))
        for index, gpu in enumerate(gpus)
    ]


def _size(card: Fields, field: str) -> int | None:
    if field not in card:
        return None
    if re.search(r"(?i)^[1-9]\d?\.\d{3} ?m", card[field]):  # nvidia-smi counts whole MiB
        raise InputError(f"the point in {field}, {card[field]!r}, seems to mark thousands. Remove it.")
    try:
        return parse_size(card[field], always_binary=True)
    except InputError as error:
        raise InputError(f"{field}: {error}") from error


def _whole(card: Fields, field: str) -> int | None:
    if field not in card:
        return None
    match = re.fullmatch(r"x?([0-9]{1,2})(?:[.,]0+)?x?", card[field])
    if match is None:
        raise InputError(f"{field} is {card[field]!r}, which is not a small whole number. Correct that row.")
    return int(match[1])
