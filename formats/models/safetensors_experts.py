"""Finding the experts among a checkpoint's safetensors, and refusing layouts that would be misread."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from strata_compile.formats.errors import InputError
from strata_compile.formats.models.experts import Role, Stack, unstack
from strata_compile.formats.models.tensor import Tensor
from strata_compile.formats.quant import TYPES_BY_NAME

# Groups: what precedes the layer's number, that number, the expert's unless they are stacked, and the rest.
_EXPERT = re.compile(
    r"(.*?layers\.)(\d{1,9})\.(?:\w+\.)*?"
    r"(?:experts\.(?:(\d{1,9})\.)?|block_sparse_moe\.(?=(?:in|out)put_linear\.))(.+)"
)
_DRAFT = re.compile(r"(?:\w+\.)*?mtp[._]")
_MATRICES: dict[str, Role] = {
    **dict.fromkeys(("gate_proj", "w1"), "gate"),
    **dict.fromkeys(("up_proj", "w3"), "up"),
    **dict.fromkeys(("down_proj", "w2", "output_linear"), "down"),
    **dict.fromkeys(("gate_up_proj", "input_linear"), "gate_up"),
}
_ROLES = _MATRICES | {f"{name}.weight": role for name, role in _MATRICES.items()}
_FLOATS = ("F16", "BF16", "F32")
_CAUSES = {
    "_blocks": "are MXFP4 blocks with separate scales",
    "qweight": "are quantised with GPTQ or AWQ",
    "weight_packed": "are packed by compressed-tensors",
    "scale": "are quantised with separate scales, as in FP8 checkpoints",
    "bias": "have biases",
}
_INTERLEAVED = ("gpt_oss", "openai_privacy_filter")


@dataclass(frozen=True)
class Split:
    """A checkpoint's tensors by what they are. Those of draft layers are left out."""

    matrices: dict[tuple[int, Role], dict[int | None, Tensor]]  # by expert; None for a stacked tensor
    dense: list[Tensor]
    layer_prefix: str  # what precedes a layer's number in a name


def unreadable(source: str, cause: str) -> InputError:
    return InputError(
        f"{source}: the experts {cause}, which cannot be read from safetensors.\n"
        "Use a GGUF of the model, from the hub or from llama.cpp's convert_hf_to_gguf.py."
    )


def split_tensors(source: str, tensors: Iterable[Tensor], layer_count: int) -> Split:
    matrices: dict[tuple[int, Role], dict[int | None, Tensor]] = defaultdict(dict)
    dense, strangers, prefixes = [], [], set()
    for tensor in tensors:
        if "mtp" in tensor.name and _DRAFT.match(tensor.name):
            continue
        match = _EXPERT.fullmatch(tensor.name)
        if match is None:
            dense.append(tensor)
            continue
        prefix, layer, expert, rest = match.groups()
        if int(layer) >= layer_count:
            continue
        if rest not in _ROLES:
            strangers.append(tensor.name)
            continue
        prefixes.add(prefix)
        group, key = matrices[int(layer), _ROLES[rest]], int(expert) if expert else None
        if group.setdefault(key, tensor) is not tensor:
            raise unreadable(source, f"come in several sets ({group[key].name} and {tensor.name})")
    if strangers:
        raise unreadable(source, _cause(strangers))
    if len(prefixes) > 1:
        raise unreadable(source, f"come in several sets (under {' and '.join(sorted(prefixes)[:2])})")
    for prefix in prefixes:
        dense = [tensor for tensor in dense if _layer(tensor, prefix) < layer_count]
    return Split(matrices, dense, min(prefixes, default=""))


def expert_stacks(
    source: str, split: Split, model_type: str, experts: int, widths: Collection[int]
) -> dict[int, dict[Role, Stack]]:
    if model_type in _INTERLEAVED:
        raise unreadable(source, f"of {model_type} are transposed, with gate and up interleaved")
    stacks: dict[int, dict[Role, Stack]] = defaultdict(dict)
    for (layer, role), group in split.matrices.items():
        _check_floats(source, next(iter(group.values())))
        stacked = group.keys() == {None}
        stacks[layer][role] = (
            unstack(source, group[None], experts) if stacked else _gather(source, group, experts)
        )
    for layer, by_role in stacks.items():
        if None in split.matrices.get((layer, "down"), ()):
            _refuse_transposed(source, by_role, widths)
    return stacks


def _layer(tensor: Tensor, prefix: str) -> int:
    match = re.match(r"\d{1,9}", tensor.name[len(prefix) :]) if tensor.name.startswith(prefix) else None
    return int(match[0]) if match else -1


def _cause(names: list[str]) -> str:
    for sign, cause in _CAUSES.items():
        if name := next((name for name in names if sign in name), None):
            return f"{cause} ({name})"
    return f"have an unknown layout ({names[0]})"


def _check_floats(source: str, tensor: Tensor) -> None:
    if tensor.type not in _FLOATS:
        raise unreadable(source, f"are of type {tensor.type} ({tensor.name})")
    is_shape = len(tensor.shape) in (2, 3) and all(tensor.shape)
    if not is_shape or tensor.size_bytes != TYPES_BY_NAME[tensor.type].size_bytes(math.prod(tensor.shape)):
        raise InputError(
            f"{source}: {tensor.name} has {tensor.size_bytes:,} bytes and shape {list(tensor.shape[:4])}, "
            f"which make no {tensor.type} matrices.\nThe file is damaged; download it again."
        )


def _gather(source: str, group: dict[int | None, Tensor], experts: int) -> Stack:
    """One stack from a tensor per expert."""
    first = next(iter(group.values()))
    if group.keys() != set(range(experts)):
        absent = next((expert for expert in range(experts) if expert not in group), None)
        found = f"{len(group)} of them" if absent is None else f"none for expert {absent}"
        raise InputError(
            f"{source}: config.json says {experts} experts, but of tensors like {first.name} "
            f"there are {found}.\nCheck that config.json and all the shards belong to one model."
        )
    tensors = [group[expert] for expert in range(experts)]
    for tensor in tensors:
        if (tensor.type, tensor.shape, tensor.size_bytes) != (first.type, first.shape[-2:], first.size_bytes):
            raise InputError(
                f"{source}: {tensor.name} is {tensor.type} {list(tensor.shape[:4])}, but a layer's experts "
                "must be matrices of one type and shape.\nCheck that all the shards belong to one model."
            )
    rows, columns = first.shape
    files, offsets = [tensor.file for tensor in tensors], [tensor.offset for tensor in tensors]
    return Stack(first.name, first.type, rows, columns, first.size_bytes, files, offsets)


def _refuse_transposed(source: str, stacks: dict[Role, Stack], widths: Collection[int]) -> None:
    """Stacked tensors are [experts, out, in] in some models and [experts, in, out] in others.

    Only the shapes tell. A fused gate and up has twice down's inner size along its outputs, so the pair
    always settles it, even where one of the two is square. Separate square matrices do not.
    """
    down = stacks["down"]
    if fused := stacks.get("gate_up"):
        transposed = (fused.rows, fused.columns) == (down.columns, 2 * down.rows)
    else:
        transposed = down.columns in widths
    if transposed:
        certainty = "may be" if fused is None and down.rows in widths else "are"
        raise unreadable(source, f"{certainty} stored transposed ({down.name})")
