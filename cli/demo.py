"""strata-compile demo"""

import tempfile
from dataclasses import replace
from pathlib import Path

from strata_compile.cli.build import compile_into
from strata_compile.cli.common.inputs import plan_from_inputs
from strata_compile.cli.common.output import note, stdout
from strata_compile.cli.reports.placement import show_placement
from strata_compile.cli.verify import verify
from strata_compile.formats.errors import InputError
from strata_compile.formats.machine import Gpu, Host, Machine
from strata_compile.formats.machines.catalogue import find_gpu
from strata_compile.formats.manifest import Manifest

_MODEL = "qwen3.8-flash-next-q2_0"
_CARDS = ["RTX 5080", "RTX 3090"]
_SMALL_LAYERS = [("Q4_K", "Q4_K", "Q6_K"), ("Q2_0", "Q2_0", "Q8_0")]
_SMALL_EXPERTS = 16


def demo() -> None:
    """Try it with no GPU or download. Plans and compiles a large model, then runs a small one."""
    with tempfile.TemporaryDirectory(prefix="strata-demo-") as scratch:
        folder = Path(scratch)
        stdout.print(f"1. Plan and compile {_MODEL} for an {' and an '.join(_CARDS)}\n", style="bold")
        manifest = plan_from_inputs(_MODEL, gpus=_CARDS)
        show_placement(manifest)
        print(f"Compiled its kernels for {' and '.join(compile_into(folder / 'large', manifest))}.")

        stdout.print(
            "\n2. Build, load and verify a small generated model, half of it resident\n", style="bold"
        )
        card = _card_at_hand()
        compile_into(folder / "small", _plan_small_model(folder / "small.gguf", card or find_gpu(_CARDS[0])))
        verify(folder / "small", backend="cuda" if card else "cpu")
    print("\nNext: strata-compile build YOUR_MODEL.gguf -o artifact")


def _plan_small_model(path: Path, card: Gpu) -> Manifest:
    from strata_compile.formats.models.source import read_model
    from strata_compile.formats.models.synthetic import write_random_gguf
    from strata_compile.planner.plan import plan

    write_random_gguf(path, hidden=512, ffn=256, experts=_SMALL_EXPERTS, top_k=4, layers=_SMALL_LAYERS)
    card = replace(card, max_experts=len(_SMALL_LAYERS) * _SMALL_EXPERTS // 2)
    return plan(read_model(str(path)), Machine(Host(), (card,)))


def _card_at_hand() -> Gpu | None:
    """One that this installation can compile for and run on."""
    from strata_compile.codegen.nvrtc import compiler_flags, compiler_version
    from strata_compile.runtime.cuda.cards import visible_cards
    from strata_compile.runtime.cuda.driver import require_driver_for

    for card in visible_cards():
        try:
            compiler_flags(card.arch)
            require_driver_for(compiler_version())
        except InputError as error:
            note(f"Not using {card.name}. {error}")
        else:
            return replace(
                find_gpu(_CARDS[0]), name=card.name, arch=card.arch, memory_bytes=card.memory_bytes
            )
    return None
