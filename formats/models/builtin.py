"""Models known by name: geometry alone, to plan and compile for before any download."""

import difflib
import re

from strata_compile.formats.model import Model
from strata_compile.formats.models.flash_next import flash_next_models

BUILTINS = {model.source: model for model in flash_next_models()}


def find_builtin(name: str) -> Model | None:
    return BUILTINS.get(_normalise(name))


def near_builtins(name: str) -> list[str]:
    wanted = _normalise(name)
    return [known for known in BUILTINS if wanted in known] or difflib.get_close_matches(wanted, BUILTINS, 1)


def _normalise(name: str) -> str:
    return re.sub(r"[\s:]+", "-", name.strip().lower())
