"""A manifest's placement, as a table for people and as a summary for --json."""

from dataclasses import asdict, dataclass

from rich import box
from rich.table import Table
from rich.text import Text

from strata_compile.cli.output import stdout
from strata_compile.formats.manifest import Card, Manifest
from strata_compile.formats.units import format_size


@dataclass(frozen=True)
class _Share:
    experts: int
    expert_bytes: int


def placement_summary(manifest: Manifest) -> dict[str, object]:
    model = manifest.model
    return {
        "model": {
            "name": model.name,
            "source": model.source,
            "moe_layers": len(model.layers),
            "experts": model.experts,
            "top_k": model.top_k,
        },
        "policy": manifest.settings.policy,
        "layout": manifest.settings.layout,
        "cards": [_card_summary(manifest, card) for card in manifest.cards],
        "host": asdict(_host_share(manifest)),
        "miss_rate": manifest.prediction.miss_rate,
        "assumptions": list(manifest.prediction.assumptions),
    }


def show_placement(manifest: Manifest) -> None:
    model, settings = manifest.model, manifest.settings
    shape = f"{len(model.layers)} MoE layers × {model.experts} experts, top-{model.top_k}"
    stdout.print(Text.assemble((model.name, "bold"), f": {shape}"))
    stdout.print(f"Policy {settings.policy}, layout {settings.layout}")
    stdout.print(_table(manifest))
    stdout.print(Text.assemble("Predicted miss rate: ", (f"{manifest.prediction.miss_rate:.1%}", "bold")))
    bullets = Table.grid(padding=(0, 1))
    for assumption in manifest.prediction.assumptions:
        bullets.add_row(" -", assumption, style="dim")
    stdout.print(bullets)


def _card_summary(manifest: Manifest, card: Card) -> dict[str, object]:
    gpu = manifest.machine.gpus[card.gpu]
    return {
        "gpu": card.gpu,
        "name": gpu.name,
        "arch": gpu.arch,
        "role": card.role,
        "memory_bytes": gpu.memory_bytes,
        "reserves": card.reserves,
        "budget_bytes": card.budget_bytes,
        "slot_limit": card.slot_limit,
        "spare_slots": card.spare_slots,
        **asdict(_card_share(card)),
    }


def _card_share(card: Card) -> _Share:
    return _Share(sum(len(held.residents) for held in card.layers), card.arena_bytes)


def _host_share(manifest: Manifest) -> _Share:
    model = manifest.model
    left = {layer.index: model.experts for layer in model.layers}
    for card in manifest.cards:
        for held in card.layers:
            left[held.layer] -= len(held.residents)
    return _Share(sum(left.values()), sum(left[layer.index] * layer.blob_bytes for layer in model.layers))


def _table(manifest: Manifest) -> Table:
    """A column for each card and one for the host, reading down from memory to what it ends up holding."""
    cards = manifest.cards
    gpus = [manifest.machine.gpus[card.gpu] for card in cards]
    table = Table("", box=box.ROUNDED, border_style="dim")
    for card, gpu in zip(cards, gpus, strict=True):
        table.add_column(f"gpu{card.gpu}, {card.role}\n{gpu.name}", justify="right")
    table.add_column("host", justify="right")

    table.add_row(
        "memory", *(_size(gpu.memory_bytes) for gpu in gpus), _size(manifest.machine.host.ram_bytes)
    )
    for name in dict.fromkeys(name for card in cards for name in card.reserves):
        table.add_row(f"  {name}", *(_size(card.reserves.get(name)) for card in cards), style="dim")
    table.add_row("expert budget", *(_size(card.budget_bytes) for card in cards))
    if any(card.slot_limit is not None for card in cards):
        table.add_row("slot limit", *("" if c.slot_limit is None else f"{c.slot_limit:,}" for c in cards))
    table.add_section()

    shares = [*map(_card_share, cards), _host_share(manifest)]
    total = sum(share.experts for share in shares)
    table.add_row("experts held", *(f"{share.experts:,}" for share in shares), style="bold")
    table.add_row("  share", *(f"{share.experts / total:.1%}" for share in shares))
    table.add_row("  size", *(_size(share.expert_bytes) for share in shares))
    return table


def _size(size_bytes: int | None) -> str:
    return "" if size_bytes is None else format_size(size_bytes)
