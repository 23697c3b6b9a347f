"""What a back end does for `Experts`, which has checked the arguments by then."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from strata_compile.formats.manifest import Place
from strata_compile.formats.model import MoeLayer
from strata_compile.runtime.view import View


@dataclass(frozen=True)
class Call:
    """One layer on some tokens. The four tensors are all on the host, or all on the back end's card."""

    layer: MoeLayer
    x: View
    ids: View
    weights: View
    y: View

    @property
    def tokens(self) -> int:
        return self.x.shape[0]

    def chunks(self, size: int) -> list["Call"]:
        if self.tokens <= size:
            return [self] if self.tokens else []
        return [
            Call(self.layer, *(view.rows(at, at + size) for view in (self.x, self.ids, self.weights, self.y)))
            for at in range(0, self.tokens, size)
        ]


class Memory(Protocol):
    """What a `Buffer` holds."""

    view: View

    def write(self, stored: NDArray[Any]) -> None: ...

    def read(self) -> NDArray[Any]: ...


class Backend(Protocol):
    name: str
    device: int | None  # where its tensors are, as in `View`
    stream: int  # its own, on which it works unless the caller names another

    def run(self, call: Call, stream: int) -> None:
        """Starts a call. One on host tensors has finished when this returns."""

    def capture(self, calls: Sequence[Call]) -> Callable[[int], None]:
        """A function that starts these calls on a stream. It stays valid until the back end closes."""

    def wait(self, stream: int | None) -> None:
        """Returns when the work on that stream is done; for None, all work."""

    def take_refusal(self) -> int | None:
        """A layer that has met an id out of range since this was last asked."""

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Memory: ...

    def slot(self, place: Place) -> Memory:
        """The bytes of a resident expert."""

    def close(self) -> None: ...
