"""Typed look-ups in a model's settings: GGUF metadata, or config.json."""

from collections.abc import Mapping
from dataclasses import dataclass

from strata_compile.formats.errors import InputError


@dataclass(frozen=True)
class Settings:
    """Every look-up takes the names that a setting goes by, and uses the first that is present."""

    source: str
    values: Mapping[str, object]

    def text(self, *keys: str) -> str | None:
        return next((value for key in keys if isinstance(value := self.values.get(key), str) and value), None)

    def count(self, *keys: str) -> int:
        """A positive integer that the model cannot do without."""
        count = self.optional_count(*keys)
        if count == 0:
            others = f" (or {', '.join(keys[1:])})" if keys[1:] else ""
            raise InputError(
                f"{self.source}: {keys[0]}{others} is missing or zero.\n"
                "Use the model's original files, or convert it again."
            )
        return count

    def optional_count(self, *keys: str) -> int:
        """Zero where the setting is absent. One given per layer must be the same wherever it applies."""
        for key in keys:
            value = self.values.get(key)
            counts = [count for count in _as_list(value) if count not in (None, 0)]
            if any(type(count) is not int or count < 0 or count != counts[0] for count in counts):
                raise InputError(
                    f"{self.source}: {key} is {str(value)[:60]}.\n"
                    "It must be one positive integer, the same for every layer."
                )
            if counts and isinstance(counts[0], int):
                return counts[0]
        return 0

    def any_positive(self, *keys: str) -> bool:
        """Whether one of these numbers, or lists of numbers, is above zero."""
        numbers = (number for key in keys for number in _as_list(self.values.get(key)))
        return any(isinstance(number, int | float) and number > 0 for number in numbers)


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]
