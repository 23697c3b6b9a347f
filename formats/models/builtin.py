"""Models known by name: geometry alone, to plan and compile for before any download."""

import difflib
import re

from strata_compile.formats.model import Model, MoeLayer
from strata_compile.formats.models.tensor import fingerprint
from strata_compile.formats.quant import TYPES_BY_NAME


def _flash_next(quant: str) -> Model:
    name = f"qwen3.8-flash-next-{quant.lower()}"
    hidden, ffn, layer_count = 2560, 640, 48
    blob_bytes = 3 * TYPES_BY_NAME[quant].size_bytes(hidden * ffn)
    return Model(
        name=f"Qwen3.8-Flash-Next {quant}",
        source=name,
        fingerprint=fingerprint({"built-in": name}, ()),
        architecture="qwen4exp",
        activation="swiglu",
        hidden=hidden,
        experts=512,
        top_k=10,
        layer_count=layer_count,
        dense_bytes=4_200_000_000,
        layers=tuple(MoeLayer(index, ffn, quant, quant, quant, blob_bytes) for index in range(layer_count)),
    )


BUILTINS = {model.source: model for model in (_flash_next("Q2_0"),)}


def find_builtin(name: str) -> Model | None:
    return BUILTINS.get(_normalise(name))


def near_builtins(name: str) -> list[str]:
    wanted = _normalise(name)
    return [known for known in BUILTINS if wanted in known] or difflib.get_close_matches(wanted, BUILTINS)


def _normalise(name: str) -> str:
    return re.sub(r"[\s:]+", "-", name.strip().lower())
