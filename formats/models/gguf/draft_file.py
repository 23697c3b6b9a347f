"""A model's MTP layer, which drafts. It lies in the model's own GGUF, or in one that has nothing else.

An *assistant* is such a file with several small layers of its own, which count as one.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from strata_compile.formats.errors import InputError
from strata_compile.formats.model import Attention, DenseWeights, Model, MoeLayer
from strata_compile.formats.models.experts import Checkpoint, ExpertLayer, Stack
from strata_compile.formats.models.files.contents import DRAFT_FILE, is_safetensors, only_model
from strata_compile.formats.models.files.folder import Folder, first_shard, shards_of
from strata_compile.formats.models.gguf.model import has_draft_layer, join_shards, read_gguf
from strata_compile.formats.models.settings import ModelSettings
from strata_compile.formats.models.tensor import Tensor

_APART = "draft:"  # before the names of files that are not the model's own
ASSISTANT = "-assistant"  # after its model's architecture
Fetch = Callable[[str], Path]


@dataclass(frozen=True)
class _DraftLayer:
    source: str
    tensors: Sequence[Tensor]
    experts: tuple[ExpertLayer, ...] = ()
    geometry: tuple[MoeLayer, ...] = ()


def draft_files(folder: Folder, name: str | None, around: Folder) -> list[str]:
    """Where a model's may be: in its GGUF, or else `around` that, with the likest names first."""
    if not is_safetensors(folder, name := name or only_model(folder)) and has_draft_layer(folder, name):
        return [folder.source(shards_of(name)[0])]
    own = PurePosixPath(name).name.lower()

    def unlikeness(other: str) -> tuple[int, str]:
        stem = PurePosixPath(other).name.lower().removeprefix("mtp-")
        return -len(os.path.commonprefix([own, stem])), other  # noqa: RUF071 - of names, not of paths

    named = {first_shard(each) for each in around.names if DRAFT_FILE.search(each)}
    sources = map(around.source, sorted(named, key=unlikeness))
    return [each for each in sources if each != folder.source(first_shard(name))]


def with_draft_layer(
    trunk: Checkpoint, fetch: Fetch, folder: Folder, name: str | None
) -> tuple[Checkpoint, Fetch]:
    """The model with that file's draft layer as its last, and the way to all their files."""
    if name is None or is_safetensors(folder, name):
        raise InputError(
            f"{folder.source(name or '')} is no GGUF file.\nName the GGUF that has the MTP layer."
        )
    model = trunk.model
    draft = _without_experts(model, folder, name) or _with_experts(model, folder, name)
    mark = "" if draft.source == model.source else _APART
    joined = replace(
        model,
        layer_count=model.layer_count + 1,
        layers=model.layers + draft.geometry,
        # These two are for estimates, which a model with a graph does without.
        dense=model.dense and replace(model.dense, layers=(*model.dense.layers, DenseWeights(0, 0))),
        attention=model.attention and (*model.attention, Attention()),
        draft=draft.source,
    )
    tensors = [each._replace(file=mark + each.file) for each in draft.tensors]
    layers = tuple(_marked(layer, mark) for layer in draft.experts)

    def fetch_any(file: str) -> Path:
        return folder.fetch(file.removeprefix(_APART)) if mark and file.startswith(_APART) else fetch(file)

    return Checkpoint(joined, trunk.layers + layers, [*trunk.tensors, *tensors]), fetch_any


def _with_experts(model: Model, folder: Folder, name: str) -> _DraftLayer:
    draft = read_gguf(folder, name, draft=True)
    own = draft.model
    _require_alike(model, own.source, own.hidden, own.layer_count - 1, own.experts, own.top_k)
    return _DraftLayer(own.source, draft.tensors, draft.layers, own.layers)


def _without_experts(model: Model, folder: Folder, name: str) -> _DraftLayer | None:
    shards = shards_of(name)
    source, header = folder.source(shards[0]), join_shards(folder, shards)
    settings = ModelSettings(source, header.metadata)
    architecture = settings.name("general.architecture") or ""
    if architecture.endswith(ASSISTANT):
        _require_alike(model, source, settings.count(f"{architecture}.embedding_length_out"))
        prefix = f"blk.{model.layer_count}.assistant."
        return _DraftLayer(source, [each._replace(name=prefix + each.name) for each in header.tensors])
    blocks, drafts = (
        settings.optional_count(f"{architecture}.{key}") for key in ("block_count", "nextn_predict_layers")
    )
    prefix = f"blk.{blocks - drafts}."
    tensors = [each for each in header.tensors if each.name.startswith(prefix)]
    if not any(each.name == f"{prefix}ffn_down.weight" for each in tensors):
        return None
    _require_alike(model, source, settings.count(f"{architecture}.embedding_length"), blocks - drafts)
    return _DraftLayer(source, tensors)


def _require_alike(model: Model, source: str, *stated: int) -> None:
    """`stated` has the first few of the facts. Architectures are compared as families, since a checkpoint and
    a GGUF name them differently."""
    facts = {
        "hidden size": model.hidden,
        "number of layers": model.layer_count,
        "number of experts": model.experts,
        "number of experts for a token": model.top_k,
    }
    for (fact, wanted), found in zip(facts.items(), stated, strict=False):
        if found != wanted:
            raise InputError(
                f"{source} is the MTP layer of another model: its {fact} is {found}, not {wanted}.\n"
                f"Name the one that was published with {model.name}."
            )


def _marked(layer: ExpertLayer, mark: str) -> ExpertLayer:
    def marked(stack: Stack) -> Stack:
        return replace(stack, files=[mark + file for file in stack.files])

    gate, biases = layer.gate and marked(layer.gate), tuple(map(marked, layer.biases))
    return ExpertLayer(layer.index, gate, marked(layer.up), marked(layer.down), biases)
