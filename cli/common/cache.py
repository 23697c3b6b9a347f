"""What the commands keep in the cache folder: one start at a time fills it, and old entries go."""

import gzip
import hashlib
import os
import shutil
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from strata_compile.cli.common.output import note
from strata_compile.formats.errors import StrataError
from strata_compile.formats.files import cache_folder, write_file
from strata_compile.formats.folders import replace_folder

_KEY = "[0-9a-f]" * 64
# How many of each kind stay. The patterns match nothing but entries, since the folder may be anybody's.
_MOST_ENTRIES = {
    f"builds/{_KEY}": 16,
    f"recompiled/{_KEY}": 16,
    f"machines/{_KEY}": 16,
    f"experts-*/{_KEY}": 64,
    f"weights/{_KEY}.json.gz": 4096,
    f"sm_*-{_KEY}.zip": 4096,
}
NO_CACHE = OSError, RuntimeError, StrataError  # the second is for a user who has no home at all


def entry_path(kind: str, *key: object) -> Path:
    return cache_folder() / kind / hashlib.sha256(repr(key).encode()).hexdigest()


def read_entry(path: Path) -> bytes:
    """Empty if it is absent or damaged, which gzip's checksum shows."""
    with suppress(OSError, EOFError, zlib.error):
        data = gzip.decompress(path.read_bytes())
        mark_used(path)
        return data
    return b""


def write_entry(path: Path, data: bytes) -> None:
    write_file(path, gzip.compress(data, 1))
    trim()


def write_folder_entry(path: Path, files: Mapping[str, bytes]) -> None:
    replace_folder(path, files)
    trim()


def mark_used(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


@contextmanager
def or_warn(what: str) -> Iterator[None]:
    """A cache that cannot be written stops nothing."""
    try:
        yield
    except NO_CACHE as error:
        warnings.warn(f"{what} not cached; set STRATA_CACHE_DIR. {error}", stacklevel=1)


@contextmanager
def one_at_a_time(kind: str) -> Iterator[None]:
    """Spares two starts the same work. Entries appear by one rename, so they are whole even without it."""
    from filelock import FileLock, Timeout

    with ExitStack() as stack:
        with suppress(*NO_CACHE):
            (folder := cache_folder() / kind).mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder / "lock")
            try:
                stack.enter_context(lock.acquire(timeout=1))
            except Timeout:
                note("Waiting for another start, which is measuring or building.")
                stack.enter_context(lock.acquire())
        yield


def trim() -> None:
    for pattern, most in _MOST_ENTRIES.items():
        with suppress(OSError):  # another start is doing the same
            entries = sorted(cache_folder().glob(pattern), key=lambda path: path.lstat().st_mtime_ns)
            for entry in entries[:-most]:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
