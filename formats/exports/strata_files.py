"""What the Strata engine reads: an STRP profile, and the keys of its config that place experts."""

import json
import struct
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray


def dump_strp(pairs: NDArray[np.int64], layers: int, experts: int) -> bytes:
    """`pairs` is [ranks, 2] of (layer, expert), without repeats."""
    slots = np.full((layers, experts), -1, "<i4")
    slots[pairs[:, 0], pairs[:, 1]] = np.arange(len(pairs))
    header = struct.pack("<4s5I", b"STRP", 1, layers, experts, len(pairs), len(pairs))
    return header + pairs.astype("<u2").tobytes() + slots.tobytes()


def dump_strata_config(
    gpus: Sequence[int], layer_split: Sequence[int], args: Sequence[str], env: Mapping[str, str]
) -> bytes:
    split = {"layer_split": layer_split} if layer_split else {}
    config = {"gpu": gpus, "gpu_order": "as_given", **split, "args": args, "env": env}
    return f"{json.dumps(config, indent=2)}\n".encode()
