"""llama.cpp's side, through peer/driver.cpp."""

import ctypes
import re
import sys
import time
from array import array
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.versus.side import CHECKED_STEPS, Decode, Logits, Side, rate
from strata_compile.runtime.cpu.host import default_threads

_Log = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)
_WARNING, _ERROR = 3, 4
_SIGNATURES = {  # the result, then the arguments
    "load": (c_void_p, c_char_p, c_int, _Log),
    "has_card": (c_bool,),
    "open": (c_void_p, c_void_p, c_int, c_int, c_int, c_int, c_int, c_bool, c_bool, c_size_t, c_float),
    "feed": (c_void_p, c_void_p, POINTER(c_int), c_int, c_int, c_int, c_int),
    "close": (None, c_void_p),
}
_CACHE_COUNTS = re.compile(r"ubatch <= 8: hits = (\d+), misses = (\d+)")
_CACHE_SLOTS = re.compile(r" layers, \w+: +(\d+) slots ")  # for each kind of layer


@dataclass(frozen=True)
class Flags:
    micro_batch: int
    cache_mib: int = 0
    cpu_share: float = 0.0
    flash_attention: bool = True
    host_layers: int | None = None  # of a model that was loaded with all of its experts on the host
    sequences: int = 1
    unified: bool = False  # whether they share one KV buffer

    def __str__(self) -> str:
        cache = f"--moe-cache-mib {self.cache_mib} --moe-cache-cpu-share {self.cpu_share:g} "
        attention = "" if self.flash_attention else "-fa off "
        layers = "" if self.host_layers is None else f"--n-cpu-moe {self.host_layers} "
        batch = f"-np {self.sequences} {'-kvu ' * self.unified}" if self.sequences > 1 else ""
        return f"{layers}{cache if self.cache_mib else ''}{attention}{batch}-ub {self.micro_batch}"


class Llama(Side):
    def __init__(self) -> None:
        self._log = _Log(self._note)
        self._lines: list[str] = []
        self._errors: list[str] = []
        self._session: int | None = None
        self._moved: int | None = None

    def load(self, peer: Path, file: Path, host_layers: int, on_card: bool) -> None:
        self._library = ctypes.CDLL(str(peer.resolve() / "lib" / "libdriver.so"))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self._library, f"driver_{name}")
            function.restype, function.argtypes = result, arguments
        if self._library.driver_has_card() != on_card:
            raise RuntimeError(f"llama.cpp sees {'no' if on_card else 'a'} card")
        self._host_layers = host_layers
        self._model = self._checked(self._library.driver_load(bytes(file), host_layers, self._log))
        # libllama is among the driver's libraries, so its functions are found too.
        vocabulary, count = self._library.llama_model_get_vocab, self._library.llama_vocab_n_tokens
        vocabulary.restype = c_void_p
        self._vocabulary = count(c_void_p(vocabulary(c_void_p(self._model))))
        if unpinned := [line for line in self._lines if "pinned memory" in line and "failed" in line]:
            raise RuntimeError(unpinned[0])

    def open(self, context: int, flags: Flags, outputs: int = 1) -> None:
        self.close()
        if flags.host_layers is not None and flags.host_layers < self._host_layers:
            move = self._library.driver_move
            move.restype = c_void_p
            self._moved = self._checked(move(c_void_p(self._model), flags.host_layers))
        sizes = flags.sequences, context, flags.micro_batch, outputs, default_threads()
        choices = flags.flash_attention, flags.unified, flags.cache_mib << 20, flags.cpu_share
        self._session = self._checked(self._library.driver_open(self._model, *sizes, *choices))

    def cache_slots(self) -> int:
        """The experts that the open context's cache has room for."""
        return sum(map(int, _CACHE_SLOTS.findall("".join(self._lines))))

    def close(self) -> float | None:
        """Ends the context, and gives its cache's hit rate in decode, which llama.cpp tells only then."""
        self._lines.clear()
        if self._session:
            self._library.driver_close(self._session)
        if self._moved:
            self._library.driver_move_back(c_void_p(self._moved))
        self._session = self._moved = None
        counts = _CACHE_COUNTS.search("".join(self._lines))
        return int(counts[1]) / (int(counts[1]) + int(counts[2])) if counts else None

    def read(self, prompt: Sequence[int]) -> Logits:
        self._length = 0
        return self._feed(prompt).copy()

    def logits_after(self, token: int) -> Logits:
        return self._feed([token]).copy()

    def choice_after(self, token: int) -> int:
        return int(self._feed([token]).argmax())

    def score(self, prompt: Sequence[int]) -> Logits:
        """The logits after each of its tokens, in a context of their own."""
        self.open(len(prompt), Flags(len(prompt)), outputs=len(prompt))
        self._length = 0
        return self._feed(prompt, len(prompt)).reshape(len(prompt), -1).copy()

    def together(
        self, prompts: Sequence[Sequence[int]], answers: Sequence[Sequence[int]], warm_up: int
    ) -> Decode:
        """All in each batch. The prompts are of one length, and so are the answers, which are fed."""
        count, self._length = len(prompts), 0

        def after(tokens: Sequence[int]) -> Logits:
            return self._feed(tokens, sequences=count).reshape(count, -1)

        steps, times = list(zip(*answers, strict=True)), []
        first = [token for prompt in prompts for token in prompt]
        logits = [after(tokens).copy() for tokens in (first, *steps[:CHECKED_STEPS])]
        for tokens in steps[CHECKED_STEPS:]:
            after(tokens).argmax(axis=1)
            times.append(time.perf_counter())
        return Decode(np.concatenate(logits), rate(times[max(warm_up - CHECKED_STEPS, 0) :], count))

    def _feed(self, tokens: Sequence[int], outputs: int = 1, sequences: int = 1) -> Logits:
        count, size = len(tokens) // sequences, sequences * outputs * self._vocabulary
        ids = (c_int * len(tokens)).from_buffer(array("i", tokens))
        address = self._library.driver_feed(self._session, ids, sequences, count, self._length, outputs)
        self._length += count
        return np.frombuffer((c_float * size).from_address(self._checked(address)), np.float32)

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
