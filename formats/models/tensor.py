"""One entry of a model file's table of tensors, and the fingerprint of such a table."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple


# A checkpoint may list 100,000 of these, and a frozen dataclass takes several times as long to make.
class Tensor(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...]  # outermost first, as in NumPy
    file: str
    offset: int  # from the start of the file
    size_bytes: int


def fingerprint(settings: Mapping[str, object], tensors: Iterable[Tensor]) -> str:
    """Leaves out files and offsets, so that neither moving nor resharding a model changes it."""
    table = sorted(f"{tensor.name} {tensor.type} {tensor.shape}" for tensor in tensors)
    text = "\n".join([json.dumps(settings, sort_keys=True), *table])
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
