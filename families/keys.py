"""A model's settings under GGUF's names, without the architecture's. An error uses the file's own name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from strata_compile.families.errors import NoFamilyError, faulty
from strata_compile.formats.errors import InputError
from strata_compile.formats.kernels.form import LARGEST
from strata_compile.formats.models.settings import ModelSettings

_BY_LAYER = ("attention.head_count", "attention.head_count_kv")
_BY_KIND = ("attention.key_length", "attention.value_length")


@dataclass(frozen=True)
class Keys:
    """A look-up without a default is of a key that must be there."""

    source: str
    values: Mapping[str, object]
    spelled: Callable[[str], str]
    from_gguf: bool

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def of_layer(self, layer: int) -> "Keys":
        """With the layer's own counts and size of heads, where those differ."""
        listed = [key for key in _BY_LAYER if isinstance(self.values.get(key), list)]
        keys = self.sliding if self.sliding is not self and self.sliding_window(layer) else self
        return keys.but({key: self.entry(key, layer) for key in listed}) if listed else keys

    @cached_property
    def sliding(self) -> "Keys":
        """With the size of a head in the layers that slide."""
        own = {key: self.values[f"{key}_swa"] for key in _BY_KIND if f"{key}_swa" in self}
        return self.but(own) if own else self

    def but(self, changes: Mapping[str, object]) -> "Keys":
        return replace(self, values={**self.values, **changes})

    def count(self, key: str, default: int | None = None) -> int:
        """Zero counts as absent. One given for each layer must be the same in all."""
        name = self.spelled(key)
        if count := ModelSettings(self.source, {name: self.values.get(key)}).optional_count(name):
            return count
        if default is None:
            raise self.wrong(key, "above zero")
        return default

    def number(self, key: str, default: float | None = None, *, above: float = 0) -> float:
        """In float32's digits, so that a GGUF and the config that it was made from give the same."""
        value = self._value(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) <= LARGEST:
            raise self.wrong(key, "a finite number")
        if (number := float(str(np.float32(value)))) <= above:
            raise self.wrong(key, f"above {above:g}")
        return number

    def integers(self, key: str, count: int | None = None, *, least: int = 0) -> tuple[int, ...]:
        """The first `count` of a list, or else all of it. One number alone is a list too."""
        listed: list[Any] = value if isinstance(value := self.values.get(key), list) else [value]
        if len(listed) < (count or 0) or not all(type(each) is int and each >= least for each in listed):
            raise self.wrong(key, f"{f'{count:,} ' if count else ''}whole numbers, none below {least}")
        return tuple(listed[:count])

    def flag(self, key: str, default: bool | None = None) -> bool:
        if (value := self._value(key, default)) not in (False, True):
            raise self.wrong(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self._value(key, default), str):
            raise self.wrong(key, "text")
        return value

    @cached_property
    def hidden(self) -> int:
        return self.count("embedding_length")

    @cached_property
    def epsilon(self) -> float:
        usual, other = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
        return self.number(other if other in self and usual not in self else usual)

    @cached_property
    def streams(self) -> int:
        return self.count("hyper_connection.count")

    @cached_property
    def layer_count(self) -> int:
        """Draft layers are not counted."""
        return self.count("block_count") - self.count("nextn_predict_layers", 0)

    @cached_property
    def heads(self) -> int:
        return self.count("attention.head_count")

    @cached_property
    def kv_heads(self) -> int:
        if self.heads % (kv_heads := self.count("attention.head_count_kv", self.heads)):
            raise self.wrong("attention.head_count_kv", f"a divisor of the {self.heads:,} query heads")
        return kv_heads

    @cached_property
    def head_dim(self) -> int:
        """Converters state the keys' and the values' together, so only one of them is a key that was lost."""
        usual = self.hidden // self.heads
        implied = usual and self.values.get("attention.value_length") in (None, usual)
        return self.count("attention.key_length", usual if implied else None)

    @cached_property
    def expert_groups(self) -> tuple[int, int]:
        """How many there are, and how many of them a token's experts come from."""
        if (groups := self.count("expert_group_count", 1)) == 1:
            return 1, 1
        if self.count("expert_count") % groups:
            raise self.wrong("expert_group_count", f"a divisor of the {self.count('expert_count'):,} experts")
        if (kept := self.count("expert_group_used_count")) > groups:
            raise self.wrong("expert_group_used_count", f"at most the {groups:,} groups")
        return (groups, kept) if kept < groups else (1, 1)

    @cached_property
    def delta_heads(self) -> tuple[int, int, int]:
        """A gated delta net's key heads, its value heads and their size. GGUF gives them Mamba's names."""
        key_heads, value_heads = self.count("ssm.group_count"), self.count("ssm.time_step_rank")
        if value_heads % key_heads:
            raise self.wrong("ssm.group_count", f"a divisor of the {value_heads:,} value heads")
        value_dim, rest = divmod(self.count("ssm.inner_size"), value_heads)
        if rest:
            raise self.wrong("ssm.inner_size", f"a multiple of the {value_heads:,} value heads")
        if value_dim != (key_dim := self.count("ssm.state_size")):
            sizes = f"key heads of {key_dim:,} and value heads of {value_dim:,}"
            raise NoFamilyError(self.source, f"its linear attention has {sizes}, and kernels take one size")
        return key_heads, value_heads, key_dim

    @cached_property
    def ngram_heads(self) -> int:
        """As many for each length of n-gram, from two tokens up."""
        if (tokens := self.count("ple.ngram_size")) < 2:
            raise self.wrong("ple.ngram_size", "at least 2")
        return (tokens - 1) * self.count("ple.heads_per_ngram")

    @cached_property
    def ngram_layer(self) -> int | None:
        """The one that has the n-gram table. A checkpoint counts them from 1."""
        key, first = "ple.layers", int(not self.from_gguf)
        layers = {each - first for each in self.integers(key, least=first)} if key in self else set()
        if any(layer >= self.layer_count for layer in layers):
            raise self.wrong(key, f"among the {self.layer_count} layers")
        if len(layers) > 1:
            raise NoFamilyError(self.source, f"it has {len(layers)} n-gram tables, and kernels take one")
        return min(layers, default=None)

    def block_tokens(self, layer: int) -> int:
        """Of the blocks that the layer's indexer chooses among. Zero where it has none."""
        key = "attention.compress_ratios"
        size = self.count(key, 0 if self.from_gguf else None)
        return 0 if size and isinstance(self.values[key], list) and not self.entry(key, layer) else size

    def is_recurrent(self, layer: int) -> bool:
        """The last layer of each interval has full attention, unless the file lists the others."""
        if (key := "attention.recurrent_layers") in self:
            return bool(self.entry(key, layer))
        return (layer + 1) % self.count("full_attention_interval", 4) != 0

    def sliding_window(self, layer: int, period: int = 1, *, full_first: bool = False) -> int | None:
        """The last layer of each period sees everything, unless the file lists the layers that slide."""
        key = "attention.sliding_window_pattern"
        listed = isinstance(self.values.get(key), list)
        slides = self.entry(key, layer) if listed else (layer + (not full_first)) % self.count(key, period)
        return self.count("attention.sliding_window") if slides else None

    def optional_number(self, key: str, layer: int) -> float | None:
        """Of all layers, or of each. Zero is none."""
        value = self.entry(key, layer) if isinstance(self.values.get(key), list) else self.values.get(key)
        return self.but({key: value}).number(key) if value else None

    def require(self, key: str) -> None:
        if key not in self:
            raise faulty(self.source, f"{self.spelled(key)} is missing")

    def require_usual(self, key: str, *usual: object) -> None:
        """For a setting that changes the answer, and that no family follows. A list is of each layer's."""
        value = self.values.get(key)
        if any(each not in (None, *usual) for each in (value if isinstance(value, list) else [value])):
            raise NoFamilyError(self.source, f"no family follows {self.spelled(key)} = {value!r:.60}")

    def wrong(self, key: str, wanted: str) -> InputError:
        if key not in self:
            return faulty(self.source, f"{self.spelled(key)} is missing")
        return ModelSettings(self.source, {}).wrong(self.spelled(key), self.values[key], wanted)

    def entry(self, key: str, layer: int) -> object:
        if not isinstance(entries := self.values[key], list) or layer >= len(entries):
            count = f"of the {self.layer_count} layers" if "block_count" in self else "layer"
            raise self.wrong(key, f"a list with an entry for each {count}")
        return entries[layer]

    def _value(self, key: str, default: object) -> object:
        return self.values[key] if key in self else default
