"""A model's MTP layer, which drafts. It lies in the model's own GGUF, or in one that has nothing else."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePosixPath

from strata_compile.formats.errors import InputError
from strata_compile.formats.model import Attention, DenseWeights, Model
from strata_compile.formats.models.contents import DRAFT_FILE, is_safetensors, only_model
from strata_compile.formats.models.experts import Checkpoint, ExpertLayer, Stack
from strata_compile.formats.models.folder import Folder, first_shard, shards_of
from strata_compile.formats.models.gguf_model import has_draft_layer, read_gguf

_APART = "draft:"  # before the names of files that are not the model's own
Fetch = Callable[[str], Path]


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
    draft, model = read_gguf(folder, name, draft=True), trunk.model
    _require_alike(model, draft.model)
    mark = "" if draft.model.source == model.source else _APART
    joined = replace(
        model,
        layer_count=model.layer_count + 1,
        layers=model.layers + draft.model.layers,
        # These two are for estimates, which a model with a graph does without.
        dense=model.dense and replace(model.dense, layers=(*model.dense.layers, DenseWeights(0, 0))),
        attention=model.attention and (*model.attention, Attention()),
        draft=draft.model.source,
    )
    tensors = [each._replace(file=mark + each.file) for each in draft.tensors]
    layers = tuple(_marked(layer, mark) for layer in draft.layers)

    def fetch_any(file: str) -> Path:
        return folder.fetch(file.removeprefix(_APART)) if mark and file.startswith(_APART) else fetch(file)

    return Checkpoint(joined, trunk.layers + layers, [*trunk.tensors, *tensors]), fetch_any


def _require_alike(model: Model, draft: Model) -> None:
    """Architectures are compared as families, since a checkpoint and a GGUF name them differently."""
    facts = {
        "hidden size": (draft.hidden, model.hidden),
        "number of layers": (draft.layer_count - 1, model.layer_count),
        "number of experts": (draft.experts, model.experts),
        "number of experts for a token": (draft.top_k, model.top_k),
    }
    for fact, (found, wanted) in facts.items():
        if found != wanted:
            raise InputError(
                f"{draft.source} is the MTP layer of another model: its {fact} is {found}, not {wanted}.\n"
                f"Name the one that was published with {model.name}."
            )


def _marked(layer: ExpertLayer, mark: str) -> ExpertLayer:
    def marked(stack: Stack) -> Stack:
        return replace(stack, files=[mark + file for file in stack.files])

    gate, biases = layer.gate and marked(layer.gate), tuple(map(marked, layer.biases))
    return ExpertLayer(layer.index, gate, marked(layer.up), marked(layer.down), biases)
