"""Refuses to go on without the packages of an extra, and says how to get them."""

import re
from importlib import metadata
from importlib.util import find_spec

from strata_compile.formats.errors import StrataError

# As in pyproject.toml. The advice names these, since on PyPI this project's own name may be a stranger's.
LEAST_VERSIONS = {
    "torch": {"torch": "2.8", "transformers": "5.17"},
    "serve": {"fastapi": "0.115", "prometheus-client": "0.20", "uvicorn": "0.30"},
}


class _MissingExtraError(StrataError, ImportError):
    pass


def require_extra(extra: str, purpose: str) -> None:
    least = LEAST_VERSIONS[extra]
    faults = {name: fault for name, version in least.items() if (fault := _fault(name, version))}
    if faults:
        wanted = " ".join(f'"{name}>={least[name]}"' for name in faults)
        raise _MissingExtraError(
            f"{purpose} needs {', '.join(least)} (the {extra} extra), but {' and '.join(faults.values())}.\n"
            f"Run: pip install {wanted}"
        )


def _fault(name: str, least: str) -> str | None:
    if find_spec(name.replace("-", "_")) is None:
        return f"{name} is not installed"
    try:
        version = metadata.version(name)
    except metadata.PackageNotFoundError:  # a source tree on the path
        return None
    return f"{name} {version} is too old" if _numbers(version) < _numbers(least) else None


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]+", version)[:2]]
