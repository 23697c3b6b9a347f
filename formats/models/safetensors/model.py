"""A model from safetensors files and the config.json beside them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from strata_compile.formats.errors import InputError
from strata_compile.formats.limits import MOST_SAFETENSORS_VALUES
from strata_compile.formats.model import Model
from strata_compile.formats.models.activation import config_forms, formed_layers
from strata_compile.formats.models.bounds import Tally, check_counts, printable
from strata_compile.formats.models.dense import STAYS_ON_HOST, dense_parts
from strata_compile.formats.models.experts import Checkpoint
from strata_compile.formats.models.files.folder import Folder, read_shards, shards_of
from strata_compile.formats.models.files.head import Head, damaged
from strata_compile.formats.models.identity import fingerprint
from strata_compile.formats.models.json_text import count_values, parse_object, read_json, take_json
from strata_compile.formats.models.safetensors.config_attention import config_attention
from strata_compile.formats.models.safetensors.experts import split_tensors, unreadable
from strata_compile.formats.models.safetensors.layouts import read_layers
from strata_compile.formats.models.settings import ModelSettings
from strata_compile.formats.models.tensor import Tensor, check_tensors

INDEX_SUFFIX = ".safetensors.index.json"

_CONFIG = "config.json"
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
TOP_K_KEYS = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "top_k_experts",
    "moe_topk",
    "moe_top_k",
    "moe_k",
)
_LATENT = ("moe_latent_size", "routed_expert_hidden_size")
_PACKAGING_KEYS = ("_name_or_path", "transformers_version")

_LENGTH_BYTES = 8


def read_safetensors(folder: Folder, name: str, source: str) -> Checkpoint:
    """`name` is an index, a single file or any shard."""
    config = read_config(folder)
    model_type = config.name("model_type") or "unknown"
    layer_count = config.count("num_hidden_layers", "num_layers")
    # A dense model has no such counts, and its tensors tell that better.
    check_counts(
        config.source, layer_count, config.optional_count(*_EXPERTS), config.optional_count(*TOP_K_KEYS)
    )

    tensors = read_tensors(folder, name)
    split = split_tensors(source, tensors, layer_count)
    if not split.matrices:
        raise _no_experts(source, config, model_type)
    experts, top_k = config.count(*_EXPERTS), config.count(*TOP_K_KEYS)
    widths = {config.count("hidden_size"), config.optional_count(*_LATENT)} - {0}
    layers = read_layers(source, split, config, experts, widths)
    activation, formed = formed_layers(source, model_type, layers, config_forms(config, model_type))

    dense = [tensor for tensor in split.dense if not STAYS_ON_HOST.search(tensor.name)]
    identity = {key: value for key, value in config.values.items() if key not in _PACKAGING_KEYS}
    model = Model(
        name=_stated_name(config) or folder.title,
        source=source,
        fingerprint=fingerprint(identity, tensors),
        architecture=model_type,
        activation=activation,
        hidden=layers[0].up.columns,
        experts=experts,
        top_k=top_k,
        layer_count=layer_count,
        dense_bytes=sum(tensor.size_bytes for tensor in dense),
        layers=formed,
        dense=dense_parts(dense, split.layer_prefix, layer_count),
        attention=config_attention(config, layer_count),
        trained_context=config.hint("max_position_embeddings", "model_max_length") or None,
    )
    return Checkpoint(model, layers, [*split.expert_tensors(), *split.dense])


def read_config(folder: Folder) -> ModelSettings:
    """The language model's settings, which a multimodal model nests."""
    if _CONFIG not in folder.names:
        raise InputError(
            f"{folder.source(_CONFIG)}: the file is missing, and safetensors alone do not describe a model.\n"
            "Put the model's config.json beside them."
        )
    outer = read_json(folder, _CONFIG)
    inner = outer.pop("text_config", None)
    values = outer | inner if isinstance(inner, dict) else outer
    kept = {key: outer[key] for key in ("model_type", "_name_or_path") if outer.get(key)}
    if isinstance(kinds := values.get("layers_block_type"), list):  # which newer configs state alone
        values.setdefault("num_hidden_layers", len(kinds))
    return ModelSettings(folder.source(_CONFIG), values | kept)


def read_tensors(folder: Folder, name: str) -> list[Tensor]:
    shards = _indexed_shards(folder, name) if name.endswith(INDEX_SUFFIX) else shards_of(name)
    return read_safetensors_headers(folder, shards)


def _indexed_shards(folder: Folder, index: str) -> list[str]:
    files = read_json(folder, index).get("weight_map")
    if not isinstance(files, dict) or not files or not all(type(file) is str for file in files.values()):
        raise InputError(
            f"{folder.source(index)}: the index has no weight_map from tensors to files.\nDownload it again."
        )
    return sorted(set(files.values()))


def _no_experts(source: str, config: ModelSettings, model_type: str) -> InputError:
    if config.any_positive(*_EXPERTS):
        return unreadable(source, f"of {model_type} have unknown tensor names")
    return InputError(
        f"{source}: this {model_type} model is dense: it has no routed experts to place.\n"
        "Name a Mixture-of-Experts model."
    )


def _stated_name(config: ModelSettings) -> str:
    path = (config.text("_name_or_path") or "").replace("\\", "/")
    return printable(path.rstrip("/.").rpartition("/")[2])


def read_safetensors_headers(folder: Folder, shards: Sequence[str]) -> list[Tensor]:
    """The headers of a checkpoint's safetensors files: their tables of tensors.

    All are measured before any is parsed, so that a checkpoint past a limit is refused at once.
    """
    headers = read_shards(folder, shards, partial(_read, folder, Tally()))
    return [tensor for head, text in headers for tensor in _tensors(head, text)]


def _read(folder: Folder, tally: Tally, name: str) -> tuple[Head, bytes]:
    head = Head(folder, name, tally)
    head.read_to(_LENGTH_BYTES + 1)
    if head.data[_LENGTH_BYTES] != ord("{"):
        raise InputError(
            f"{head.source}: this is not a safetensors file: it starts with {head.data[:12]!r}.\n"
            "Download or copy it again."
        )
    text = take_json(head, _LENGTH_BYTES, _LENGTH_BYTES + int.from_bytes(head.data[:_LENGTH_BYTES], "little"))
    tally.add(head.source, count_values(text), "values in its headers", MOST_SAFETENSORS_VALUES)
    return head, text


def _tensors(head: Head, text: bytes) -> list[Tensor]:
    table = parse_object(text, head.source)
    table.pop("__metadata__", None)
    data_start = _LENGTH_BYTES + len(text)
    tensors = [_tensor(head, data_start, name, entry) for name, entry in table.items()]
    check_tensors(head, tensors)
    # The format allows none. They are the only sign of a piece that was downloaded twice and shifts the rest.
    if stray_bytes := head.size - data_start - sum(tensor.size_bytes for tensor in tensors):
        raise damaged(head.source, f"no tensor accounts for {stray_bytes:,} of its bytes")
    return tensors


def _tensor(head: Head, data_start: int, name: str, entry: Any) -> Tensor:
    try:
        dtype, shape, (start, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        if type(dtype) is str and {type(start), type(end), *map(type, shape)} == {int} and 0 <= start <= end:
            return Tensor(name, dtype, shape, head.name, data_start + start, end - start)
    except (KeyError, TypeError, ValueError):
        pass
    raise damaged(head.source, f"the entry of tensor {name[:60]!r} is malformed")
