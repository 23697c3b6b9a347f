"""llama.cpp's side, through peer/driver.cpp."""

import ctypes
import re
import sys
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.versus.side import Logits, Side, Work
from strata_compile.runtime.cpu.host import default_threads

_Log = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)
_WARNING, _ERROR = 3, 4
_SIGNATURES = {  # the result, then the arguments
    "load": (c_void_p, c_char_p, c_int, _Log),
    "has_card": (c_bool,),
    "open": (c_void_p, c_void_p, c_int, c_int, c_int, c_size_t, c_float),
    "feed": (c_void_p, c_void_p, POINTER(c_int), c_int, c_int),
    "close": (None, c_void_p),
}
_CACHE_COUNTS = re.compile(r"ubatch <= 8: hits = (\d+), misses = (\d+)")


@dataclass(frozen=True)
class Context:
    micro_batch: int
    cache_mib: int = 0
    cpu_share: float = 0.0


class Llama(Side):
    def __init__(self) -> None:
        self._log = _Log(self._note)
        self._lines: list[str] = []
        self._errors: list[str] = []
        self._session: int | None = None

    def load(self, peer: Path, file: Path, host_layers: int, needs_card: bool) -> None:
        self._library = ctypes.CDLL(str(peer.resolve() / "lib" / "libdriver.so"))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self._library, f"driver_{name}")
            function.restype, function.argtypes = result, arguments
        if needs_card and not self._library.driver_has_card():
            raise RuntimeError("llama.cpp sees no card")
        self._model = self._checked(self._library.driver_load(bytes(file), host_layers, self._log))
        if unpinned := [line for line in self._lines if "pinned memory" in line and "failed" in line]:
            raise RuntimeError(unpinned[0])

    def open(self, work: Work, context: Context) -> None:
        self.close()
        self._logits_type = c_float * work.vocabulary
        sizes = work.capacity, context.micro_batch, default_threads(), context.cache_mib << 20
        self._session = self._checked(self._library.driver_open(self._model, *sizes, context.cpu_share))

    def close(self) -> float | None:
        """Ends the context, and gives its cache's hit rate in decode, which llama.cpp tells only then."""
        self._lines.clear()
        if self._session:
            self._library.driver_close(self._session)
        self._session = None
        counts = _CACHE_COUNTS.search("".join(self._lines))
        return int(counts[1]) / (int(counts[1]) + int(counts[2])) if counts else None

    def read(self, prompt: Sequence[int]) -> Logits:
        self._length = 0
        return self._feed(prompt).copy()

    def logits_after(self, token: int) -> Logits:
        return self._feed([token]).copy()

    def choice_after(self, token: int) -> int:
        return int(self._feed([token]).argmax())

    def touch(self, work: Work, tokens: int) -> None:
        """Makes it allocate all that it will for so many at a time."""
        self.read(work.tokens[:tokens])
        for token in work.tokens[:3]:
            self.choice_after(token)

    def _feed(self, tokens: Sequence[int]) -> Logits:
        count = len(tokens)
        address = self._library.driver_feed(self._session, (c_int * count)(*tokens), count, self._length)
        self._length += count
        return np.frombuffer(self._logits_type.from_address(self._checked(address)), np.float32)

    def _checked(self, address: int | None) -> int:
        if not address:
            raise RuntimeError(" ".join(self._errors[-3:]) or "llama.cpp failed, and did not say why")
        return address

    def _note(self, level: int, text: bytes, _context: int) -> None:
        self._lines.append(line := text.decode(errors="replace"))
        if level == _ERROR:
            self._errors.append(line)
        if level == _ERROR or (level == _WARNING and "MoE cache" in line):
            sys.stderr.write(line)
