"""One entry of a model file's table of tensors."""

from typing import NamedTuple


# A checkpoint may list 100,000 of these, and a frozen dataclass takes several times as long to make.
class Tensor(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...]  # outermost first, as in NumPy
    file: str
    offset: int  # from the start of the file
    size_bytes: int
