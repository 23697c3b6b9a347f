"""The stamp of the kernels' ABI. A cubin is launched only under the stamp that it was built with.

Kernels and runtime agree on argument structs, the batch record, tables, slots, pages and pools. None of these
can change unless a template does, or the Python that fills one. So the stamp is a digest of those files, and
nobody has to remember to raise it.
"""

import hashlib
from functools import cache
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_PATTERNS = (
    *("templates/**/*.cuh", "templates/**/*.j2", "codegen/**/*.py", "formats/codings/*.py"),
    *(f"formats/graph/{name}.py" for name in ("operators", "fusion", "weights", "caches", "memory", "draft")),
    *(f"formats/kernels/{name}.py" for name in ("batch", "form", "launch", "matches")),
    *(f"formats/kernels/{name}.py" for name in ("program", "scratch", "slot")),
    *(f"formats/{name}.py" for name in ("dtypes/kv_types", "dtypes/quant", "model", "plans/eviction")),
)


@cache
def kernel_abi() -> str:
    return stamp_of(_ROOT)


def stamp_of(root: Path) -> str:
    """Files are read as text, so that a checkout's line endings do not count."""
    texts = sorted(
        (path.relative_to(root).as_posix(), path.read_text("utf-8")) for path in stamped_files(root)
    )
    return hashlib.sha256("\0".join(part for pair in texts for part in pair).encode()).hexdigest()[:16]


def stamped_files(root: Path) -> list[Path]:
    return [path for pattern in _PATTERNS for path in root.glob(pattern)]
