"""llama.cpp's importance matrix, whose GGUF form counts the tokens that each expert saw."""

import mmap
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from strata_compile.formats.errors import InputError
from strata_compile.formats.models.gguf_header import read_gguf_header
from strata_compile.formats.profiles.counts import Counts, bad_counts, checked

_COUNTS = re.compile(r"blk\.(\d{1,3})\.ffn_down_exps\.weight\.counts")


@dataclass(frozen=True)
class _OneFile:
    """The data as the folder that a GGUF header is read from."""

    data: bytes | mmap.mmap
    origin: Path
    title: str = ""
    names: frozenset[str] = frozenset()

    def source(self, name: str = "") -> str:
        return str(self.origin)

    def start(self, name: str, length: int) -> tuple[bytes, int]:
        return self.data[:length], len(self.data)

    def fetch(self, name: str) -> Path:
        return self.origin


def parse_imatrix(data: bytes | mmap.mmap, origin: Path) -> Counts:
    tensors = read_gguf_header(_OneFile(data, origin), origin.name).tensors
    found = {int(match[1]): tensor for tensor in tensors if (match := _COUNTS.fullmatch(tensor.name))}
    if not found:
        raise InputError(
            f"{origin}: this GGUF has no blk.N.ffn_down_exps.weight.counts, so it is not the imatrix of a "
            "Mixture-of-Experts model.\nGive the file that llama-imatrix writes, not the model."
        )
    kinds = {(tensor.type, tensor.size_bytes) for tensor in found.values()}
    kind, size_bytes = min(kinds)
    if len(kinds) > 1 or kind != "F32":
        raise bad_counts(origin, "they must be F32, and as many in every layer")
    uses = np.zeros((max(found) + 1, size_bytes // 4))
    for layer, tensor in found.items():
        uses[layer] = np.frombuffer(data[tensor.offset : tensor.offset + size_bytes], "<f4")
    return Counts(checked(uses, origin), tuple(sorted(found)))
