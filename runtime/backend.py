"""What a back end does for `Experts`, which has checked the arguments by then."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Protocol

from numpy.typing import NDArray

from strata_compile.formats.artifact import Artifact
from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.operators import ModelGraph, WeightSource
from strata_compile.formats.kernels.scratch import WINDOW_TOKENS
from strata_compile.formats.manifest import Card, Manifest
from strata_compile.formats.model import Model, MoeLayer
from strata_compile.runtime.tensors.view import View
from strata_compile.runtime.usage import UsageCounts

if TYPE_CHECKING:
    from strata_compile.runtime.cuda.packed import PackedLauncher
    from strata_compile.runtime.cuda.transfers.link_timing import HostLinkTiming, PairTiming
    from strata_compile.runtime.model.steps import HostExecutor
    from strata_compile.runtime.model.store import Bounds

Key = tuple[int, int]  # a layer and an expert


@dataclass(frozen=True)
class Call:
    """One layer on some tokens. The four tensors are all on the host, or all on its stage's card."""

    layer: MoeLayer
    x: View
    ids: View
    weights: View
    y: View
    of_a_prompt: bool = False  # however few its tokens are
    addend: int = 0  # on a card: the address of float32 [tokens, hidden] to add to y,
    workspace: int = 0  # and of a workspace to use in place of the card's own
    # Launches the kernels that make the addend. It is given a stream, and whether they follow a kernel.
    # The last of them must wait for earlier work before it lets the next kernel start.
    make_addend: Callable[[int, bool], None] | None = None

    @property
    def tokens(self) -> int:
        return self.x.shape[0]

    @property
    def is_prompt(self) -> bool:
        """A prompt leaves residents and scores as they are, and streams its misses."""
        return self.of_a_prompt or self.tokens > WINDOW_TOKENS

    def chunks(self, size: int) -> list["Call"]:
        """Of nearly one size, so that the end of a prompt is a prompt too."""
        if self.tokens <= size:
            return [self] if self.tokens else []
        count = -(-self.tokens // size)
        return [
            Call(self.layer, self.x.rows(*at), self.ids.rows(*at), self.weights.rows(*at), self.y.rows(*at))
            for at in pairwise(n * self.tokens // count for n in range(count + 1))
        ]


@dataclass(frozen=True)
class Transfer:
    stage: int  # the receiving one
    source: View
    target: View


@dataclass(frozen=True)
class Stage:
    device: int | None  # where its tensors are, as in `View`
    stream: int  # its own, on which it works unless the caller names another
    direct: bool = False  # whether the hand-off to it uses peer access
    current: Callable[[], AbstractContextManager[object]] = nullcontext  # makes its device the current one


class Memory(Protocol):
    """What a `Buffer` holds."""

    view: View

    def settle(self) -> None:
        """Waits for the work that is under way."""

    def write(self, stored: NDArray[Any]) -> None: ...

    def read(self) -> NDArray[Any]: ...


@dataclass(frozen=True)
class Slot:
    gpu: int
    expert: int
    memory: Memory


class Backend(Protocol):
    """A stream of None is the stage's own."""

    name: str
    manifest: Manifest  # where the experts really are
    stages: tuple[Stage, ...]

    def run(self, call: Call, stream: int | None = None) -> None:
        """Starts a call. One on host tensors has finished when this returns."""

    def take_back(self, rows: int, end_layer: int) -> None:
        """Those rows, as bits, of the latest window of each layer below `end_layer` are to train no scores.

        That window has finished, and the next call has not begun. A call of one token is no window.
        """

    def hand_off(self, transfer: Transfer, streams: tuple[int | None, int | None] = (None, None)) -> None: ...

    def capture(self, steps: Sequence[Call | Transfer]) -> Callable[[int | None], None]:
        """A function that starts these steps on a stream. It stays valid until the back end closes."""

    def wait(self, stage: int | None = None, stream: int | None = None) -> None:
        """Returns when the work on that stream of that stage is done; without a stage, all work."""

    def raise_faults(self) -> None:
        """Raises what has gone wrong in finished work since this was last called."""

    def allocate(self, stage: int, shape: tuple[int, ...], dtype: str) -> Memory: ...

    def slots(self, layer: MoeLayer) -> list[Slot]:
        """Those that hold a copy of an expert now."""

    def counts(self) -> dict[tuple[int, int], UsageCounts]:
        """By gpu and layer, once all work is done."""

    def ceded_slots(self) -> dict[int, int]:
        """By gpu: those that sequences have taken from the experts."""

    def packed_launcher(self, stage: int, stream: int, type_name: str) -> "PackedLauncher":
        """For dense matrices of that type, on the stage's card."""

    def executor(
        self, artifact: Artifact, graph: ModelGraph, dense: WeightSource, bounds: "Bounds", *, by_layer: bool
    ) -> "HostExecutor":
        """Loads the dense weights, to run the whole graph. This back end owns all that it takes."""

    def time_host_links(self) -> dict[int, "HostLinkTiming"]:
        """By gpu."""

    def time_links(self) -> dict[tuple[int, int], "PairTiming"]:
        """By sender and receiver, for each ordered pair of the cards."""

    def close(self) -> None: ...


def not_numbers_error(layer: int) -> InputError:
    """A router still picks experts from NaN, the same for every token, which looks like a perfect profile."""
    return InputError(
        f"The model's activations are not numbers in layer {layer}, so its routing means nothing.\n"
        "Its weights may be damaged. Download or convert it again."
    )


def bad_id_error(model: Model, layer: int) -> InputError:
    return InputError(
        f"Layer {layer} was given an expert id outside 0 to {model.experts - 1}, in this call or in one that "
        "has not been checked. That token's result is NaN."
    )


def stage_cards(manifest: Manifest) -> list[Card]:
    """Those on which the caller's tensors lie: the stages of a split, or else the primary alone."""
    return [card for card in manifest.cards if card.role != "peer"]


def stage_of_layers(manifest: Manifest) -> list[int]:
    """For each of the model's layers, dense ones too."""
    stages = enumerate(stage_cards(manifest))
    return [stage for stage, card in stages for _ in range(card.first_layer, card.end_layer)]
