"""The types in which the KV cache may hold keys and values."""

from typing import Literal, cast, get_args

from strata_compile.formats.errors import InputError

KvType = Literal["f16", "q8_0", "q4_0"]
KV_TYPES: tuple[KvType, ...] = get_args(KvType)  # the default first, and each smaller than the one before
KV_BITS: dict[KvType, int] = {"f16": 16, "q8_0": 8, "q4_0": 4}  # of a number, or of its code
KV_BLOCK = 32  # so many codes share a float16 scale


def kv_type_named(name: str) -> KvType:
    if name.lower() not in KV_TYPES:
        raise InputError(f"There is no KV type {name!r:.40}. Choose from: {', '.join(KV_TYPES)}.")
    return cast("KvType", name.lower())


def kv_bytes(kv_type: KvType, numbers: int) -> int:
    scales = 0 if kv_type == "f16" else -(-numbers // KV_BLOCK)
    return numbers * KV_BITS[kv_type] // 8 + 2 * scales
