"""The comparisons: a model, what it is put through, and the settings of each side."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from benchmarks.versus.llama import Flags
from benchmarks.versus.side import Work
from strata_compile.formats.units import MIB

SHARES = {"STRATA_SHARE_CARD": "66,66"}
_HALF, _NO_CPU = {"max_experts": "50%"}, {"cpu_share": 0}


@dataclass(frozen=True)
class Ours:
    name: str = "strata-compile"
    inputs: Mapping[str, Any] = field(default_factory=dict)  # of `build`
    code_path: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    same_bits: bool = False  # whether its logits must equal those of the case's first side


@dataclass(frozen=True)
class Theirs:
    """One process, with the whole model on one device."""

    flags: tuple[Flags, ...]
    environment: Mapping[str, str] = field(default_factory=dict)
    lean: Flags | None = None  # slower, but with less memory; it reads only the first prompt


@dataclass(frozen=True)
class Case:
    model: str
    about: str
    work: Work
    ours: tuple[Ours, ...]
    theirs: tuple[Theirs, ...] = ()
    machine: Literal["nominal", "measured", "shares"] = "nominal"
    card_bytes: int | None = None  # if the plan is for a smaller card
    # With some, llama.cpp gets only as much memory as we take, and tries each for its cache's misses.
    cpu_shares: tuple[float, ...] = ()
    on_cpu: bool = False
    starts: int = 0  # of `generate`, which are timed to its first token
    routing: bool = False  # whether to tell how often the file's routing would miss
    operators: bool = False  # whether to divide a token's time among them

    @property
    def offloads(self) -> bool:
        return bool(self.cpu_shares)


def _resident(*micro_batches: int) -> tuple[Theirs, ...]:
    """llama.cpp reads the variable once. With it, the branches of a decode step run side by side."""
    return Theirs(tuple(map(Flags, micro_batches))), Theirs((Flags(512),), {"GGML_CUDA_GRAPH_OPT": "1"})


def _split(peer_access: str) -> Ours:
    environment = SHARES | {"STRATA_SPLIT_P2P": peer_access}
    return Ours(
        f"strata-compile `STRATA_SPLIT_P2P={peer_access}`", _NO_CPU, None, environment, same_bits=True
    )


def _smaller_card(model: str, gib: int, work: Work, *cpu_shares: float, routing: bool = False) -> Case:
    return Case(
        model,
        f"planned for a card of {gib} GiB",
        work,
        (Ours(),),
        machine="measured",
        card_bytes=gib * 1024 * MIB,
        cpu_shares=cpu_shares,
        routing=routing,
    )


_AMPERE = Ours("strata-compile on Ampere's code path", code_path="sm_86")
# GGML_CUDA_GRAPH_OPT forks only at a norm that Flash-Next does not have.
_FLASH_NEXT = (Theirs((Flags(4096),), lean=Flags(2048)),)

# Those on the CPU come first, so that they load while the others' weights are written.
CASES = {
    "granite-cpu": Case(
        "granite",
        "no GPU, two cores",
        Work((512,), warm_up=8, timed=128, timed_late=32),
        (Ours(),),
        (Theirs((Flags(512), Flags(512, flash_attention=False))),),
        on_cpu=True,
    ),
    "granite": Case(
        "granite",
        "all resident",
        Work((2048,), scored=1024),
        (Ours(), Ours("strata-compile `--max-experts 50%`", _HALF | _NO_CPU, same_bits=True)),
        _resident(2048),
        starts=3,
    ),
    "qwen3": Case(
        "qwen3",
        "all resident",
        Work((4096, 32_768)),
        (Ours(), _AMPERE),
        _resident(2048, 4096),
    ),
    "qwen3-12gib": _smaller_card("qwen3", 12, Work(), 0.0, 0.5, routing=True),
    "held-out": Case(
        "qwen3",
        "at other contexts, in less VRAM and on a share",
        Work((1024, 12_288)),
        (
            Ours(),
            Ours("strata-compile in 16 GiB", {"reserves": ["unused=8GiB"]}),
            Ours("strata-compile in 8 GiB", {"reserves": ["unused=16GiB"]}),
            Ours("strata-compile on 44 SMs", environment={"STRATA_SHARE_CARD": "44,88"}),
        ),
        machine="measured",
        card_bytes=24 * 1024 * MIB,
    ),
    "qwen36": Case("qwen36", "all resident", Work(), (Ours(),), _resident(2048, 4096)),
    "gpt-oss": Case("gpt-oss", "all resident", Work(), (Ours(),), _resident(2048, 4096)),
    "split": Case(
        "qwen3", "two stages on halves of one card", Work(), (_split("1"), _split("0")), (), "shares"
    ),
    "flash-next": Case(
        "flash-next",
        "all resident",
        Work((4096, 32_768)),
        (Ours(), _AMPERE),
        _FLASH_NEXT,
        starts=2,
        routing=True,
        operators=True,
    ),
    "flash-next-12gib": _smaller_card("flash-next", 12, Work((16_384,)), 0.0, 0.5),
    # With so few misses, a CPU share costs llama.cpp a quarter of its speed.
    "flash-next-24gib": _smaller_card("flash-next", 24, Work((16_384,)), 0.0),
    "flash-next-q8": Case("flash-next-q8", "all resident", Work(), (Ours(),), _FLASH_NEXT),
    **{
        model: Case(model, "all resident", Work(), (Ours(),), _resident(2048, 4096))
        for model in (
            "gemma4",
            "glm-flash",
            "glm-air",
            "minimax",
            "step",
            "laguna",
            "nemotron",
            "glm5",
            "deepseek4",
        )
    },
}
