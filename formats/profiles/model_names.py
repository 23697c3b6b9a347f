"""The name that a profile gives its model, and whether two names are of one model."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from strata_compile.formats.limits import MOST_NAME_CHARACTERS
from strata_compile.formats.model import Model

NAME_KEYS = ("model", "model_name", "model_id", "model_path", "general.name")

_MOST_NAMES = 8  # of one file
_AROUND = re.compile(r"[/\\]snapshots[/\\].*|@[^/\\]*$|(-\d{5}-of-\d{5})?\.(gguf|safetensors)$")
# What tells copies of a model apart, or is often left out of its name.
_PACKAGING = re.compile(
    r"(?<![a-z0-9])([it]?q\d(_[a-z0-9]{1,3})*|(mx|nv)?fp\d+(_moe)?|b?f(16|32)|int[48]|w\d+a\d+|\d+-?bit"
    r"|gguf|awq|gptq|mlx|ud|i1|hf|latest|instruct|chat|it)(?![a-z0-9])"
)


def names_under_keys(entries: Mapping[Any, Any]) -> tuple[str, ...]:
    """Only the first key counts, since the others restate it. A mixture has a list of names."""
    values = (entries.get(key) for key in NAME_KEYS)
    return next(filter(None, (tidy_names(each if isinstance(each, list) else [each]) for each in values)), ())


def tidy_names(values: Iterable[object]) -> tuple[str, ...]:
    """Each once, and fit to be printed."""
    texts = (value[:MOST_NAME_CHARACTERS].strip() for value in values if isinstance(value, str))
    names = dict.fromkeys("".join(filter(str.isprintable, text)) for text in texts)
    return tuple(filter(None, names))[:_MOST_NAMES]


def same_model(first: str, second: str) -> bool:
    """Whatever the folder, publisher, quantisation, case and punctuation. An empty name fits all."""
    ours, theirs = _spellings(first), _spellings(second)
    return not ours or not theirs or not ours.isdisjoint(theirs)


def other_models(names: Iterable[str], model: Model) -> tuple[str, ...]:
    """Those that are neither the model's own name nor that of its file or folder."""
    own = _spellings(model.name) | _spellings(model.source)
    return tuple(name for name in names if (theirs := _spellings(name)) and theirs.isdisjoint(own))


def _spellings(name: str) -> set[str]:
    """With and without what may be a publisher, as in `Qwen_Qwen3-30B-A3B`."""
    path = _AROUND.sub("", name.lower()).rstrip("/\\")
    for last in reversed(re.split(r"[/\\]|--", path)):
        bare = _PACKAGING.sub("", last)
        found = {re.sub(r"[^a-z0-9]", "", text) for text in (bare, *re.findall(r"^[a-z-]+_(.*)", bare))}
        if found := found - {"", "model"}:
            return found
    return set()
