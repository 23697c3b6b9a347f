"""What a card has left for resident experts, once all else is reserved by name."""

from strata_compile.formats.errors import InputError
from strata_compile.formats.machine import Gpu, Machine
from strata_compile.formats.manifest import Card
from strata_compile.formats.model import Model
from strata_compile.formats.scratch import CHUNK_TOKENS, handoff_bytes, scratch_for
from strata_compile.formats.units import MIB, format_size
from strata_compile.planner.options import PEER_MARGIN_MIB, PRIMARY_MARGIN_MIB, PlanOptions


def empty_primary(model: Model, machine: Machine, options: PlanOptions, *, spare_slots: int) -> Card:
    """Card 0 with its reserves and its budget, and no residents yet."""
    gpu = machine.gpus[0]
    reserves = {"scratch": scratch_for(model, CHUNK_TOKENS).total_bytes}
    if len(machine.gpus) > 1:
        reserves["hand-off"] = handoff_bytes(model, CHUNK_TOKENS)
    if spare_slots:
        reserves["spare slots"] = spare_slots * model.largest_slot_bytes
    if gpu.expert_budget_bytes is None:
        margin_mib = PRIMARY_MARGIN_MIB if options.vram_reserve_mib is None else options.vram_reserve_mib
        reserves = {"dense weights": model.dense_bytes, **reserves, "margin": margin_mib * MIB}
    advice = "Lower --vram-reserve-mib, list a larger card first, or take a smaller quantisation."
    return Card(
        gpu=0,
        role="primary",
        first_layer=0,
        end_layer=model.layer_count,
        reserves=reserves,
        budget_bytes=_budget_bytes(gpu, 0, reserves, advice),
        slot_limit=gpu.max_experts,
        spare_slots=spare_slots,
        arena_bytes=0,
        layers=(),
    )


def empty_peer(model: Model, machine: Machine, options: PlanOptions, *, position: int) -> Card:
    """The card at `position` with its reserves and its budget, and no residents yet."""
    gpu = machine.gpus[position]
    reserves = {"scratch": scratch_for(model, CHUNK_TOKENS).total_bytes}
    reserves["hand-off"] = handoff_bytes(model, CHUNK_TOKENS)
    if gpu.expert_budget_bytes is None:
        margin_mib = PEER_MARGIN_MIB if options.peer_reserve_mib is None else options.peer_reserve_mib
        reserves["margin"] = margin_mib * MIB
    limits = [limit for limit in (gpu.max_experts, options.peer_slots) if limit is not None]
    advice = "Lower --peer-reserve-mib, or leave the card out."
    return Card(
        gpu=position,
        role="peer",
        first_layer=0,
        end_layer=0,
        reserves=reserves,
        budget_bytes=_budget_bytes(gpu, position, reserves, advice),
        slot_limit=min(limits, default=None),
        spare_slots=0,
        arena_bytes=0,
        layers=(),
    )


def _budget_bytes(gpu: Gpu, position: int, reserves: dict[str, int], advice: str) -> int:
    left_bytes = gpu.memory_bytes - sum(reserves.values())
    if gpu.expert_budget_bytes is None:
        if left_bytes < 0:
            raise _shortfall(gpu, position, reserves, advice)
        return left_bytes
    if gpu.expert_budget_bytes > left_bytes:
        needs = {"expert_budget": gpu.expert_budget_bytes, **reserves}
        if left_bytes < 0:
            raise _shortfall(gpu, position, needs, "Check the card's memory in the machine file.")
        raise _shortfall(gpu, position, needs, f'Lower expert_budget to "{left_bytes // MIB} MiB" or less.')
    return gpu.expert_budget_bytes


def _shortfall(gpu: Gpu, position: int, needs: dict[str, int], advice: str) -> InputError:
    total_bytes = sum(needs.values())
    items = "".join(f"  {name:<14}{format_size(size):>10}\n" for name, size in needs.items())
    return InputError(
        f"gpu{position} ({gpu.name}) is {format_size(total_bytes - gpu.memory_bytes)} short: "
        f"it has {format_size(gpu.memory_bytes)} of memory and needs {format_size(total_bytes)}.\n"
        f"{items}{advice}"
    )
