"""The start of a file, read only as far as its header reaches."""

import json
from typing import Any

from strata_compile.formats.errors import InputError
from strata_compile.formats.models.folder import Starts

# The largest real headers are some 20 MB. The limit keeps a damaged length from pulling in the weights.
MAX_HEADER_BYTES = 100 << 20
_FIRST_READ_BYTES = 32 << 10
_LFS_POINTER = b"version https://git-lfs"


class Head:
    """`data` is what has been read so far, and `size` is that of the whole file."""

    def __init__(self, folder: Starts, name: str) -> None:
        self._folder = folder
        self._name = name
        self.source = folder.source(name)
        self.data, self.size = folder.start(name, _FIRST_READ_BYTES)
        if self.size == 0:
            raise InputError(f"{self.source}: the file is empty.\nDownload or copy it again.")
        if self.data.startswith(_LFS_POINTER):
            raise InputError(
                f"{self.source}: this is a Git LFS pointer, not the file itself.\n"
                "Run `git lfs pull` in its repository."
            )

    def check_end(self, end: int) -> None:
        """Refuses a header that claims to reach as far as `end`, if it cannot."""
        if end > MAX_HEADER_BYTES:
            raise self.damaged(f"its header claims to take {end:,} bytes or more")
        if end > self.size:
            raise self.cut_short(end)

    def read_to(self, end: int) -> None:
        """Makes `data` at least `end` bytes long."""
        if end > len(self.data):
            self.check_end(end)
            self.data, self.size = self._folder.start(self._name, max(end, 2 * len(self.data)))
            if end > len(self.data):
                raise self.cut_short(end)

    def json_object(self, start: int, end: int) -> dict[str, Any]:
        self.read_to(end)
        try:
            value = json.loads(self.data[start:end])
        except (ValueError, RecursionError) as error:
            raise self.damaged(f"its JSON does not parse ({error})") from error
        if not isinstance(value, dict):
            raise self.damaged("its JSON is not an object")
        return value

    def damaged(self, cause: str) -> InputError:
        return InputError(f"{self.source}: the file is damaged: {cause}.\nDownload or convert it again.")

    def cut_short(self, needed_bytes: int) -> InputError:
        return InputError(
            f"{self.source}: the file is cut short: it has {self.size:,} bytes "
            f"and needs at least {needed_bytes:,}.\nDownload or copy it again."
        )


def read_json(folder: Starts, name: str) -> dict[str, Any]:
    head = Head(folder, name)
    return head.json_object(0, head.size)
