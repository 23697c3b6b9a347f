"""From what a user types as MODEL to its graph and its dense weights."""

from strata_compile.families import (
    deepseek2,
    deepseek4,
    gemma4,
    glm4moe,
    glm5_next,
    gpt_oss,
    granitemoe,
    laguna,
    llama,
    minimax_m2,
    nemotron_h_moe,
    qwen3moe,
    qwen3next,
    qwen4exp,
    qwen35moe,
    step35,
)
from strata_compile.families.builder import Builder
from strata_compile.families.errors import NoFamilyError
from strata_compile.families.family import Headers
from strata_compile.families.from_checkpoint import checkpoint_headers
from strata_compile.families.from_gguf import gguf_headers
from strata_compile.families.tensors import Tensors
from strata_compile.families.weights import MappedWeights
from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.checks import graph_fault
from strata_compile.formats.graph.operators import ModelGraph, WeightSource
from strata_compile.formats.models.files.contents import entry_file, is_safetensors, only_model
from strata_compile.formats.models.generated.builtin import find_builtin
from strata_compile.formats.models.pack import pack_layout
from strata_compile.formats.models.source import locate

FAMILIES = (
    deepseek2.FAMILY,
    deepseek4.FAMILY,
    gemma4.FAMILY,
    glm4moe.FAMILY,
    glm5_next.FAMILY,
    gpt_oss.FAMILY,
    granitemoe.FAMILY,
    laguna.FAMILY,
    llama.FAMILY,
    minimax_m2.FAMILY,
    nemotron_h_moe.FAMILY,
    qwen3moe.FAMILY,
    qwen3next.FAMILY,
    qwen35moe.FAMILY,
    qwen4exp.FAMILY,
    step35.FAMILY,
)


def read_graph(source: str, draft: str | None = None, *, vocabulary: bool = False) -> ModelGraph:
    """From the headers. A sound model that cannot be compiled whole raises `NoFamilyError`.

    `draft` is the GGUF with its MTP layer. With `vocabulary`, a GGUF's is held against the embedding, for
    which a start need not wait.
    """
    headers = _headers(source, vocabulary=vocabulary)
    # The file agrees with itself once the graph is built, so what is left is beyond the kernels.
    if fault := graph_fault(graph := _graph(headers, _draft_headers(draft, headers))):
        raise NoFamilyError(headers.tensors.source, fault)
    return graph


def dense_weights(source: str, draft: str | None = None) -> WeightSource:
    """Those of `read_graph`. Whoever reads them must check the files' `Watch` afterwards."""
    headers = _headers(source)
    _graph(headers, of_draft := _draft_headers(draft, headers))
    return _mapped(headers.tensors, _mapped(of_draft.tensors) if of_draft else None)


def _mapped(tensors: Tensors, others: MappedWeights | None = None) -> MappedWeights:
    return MappedWeights(tensors.folder, tensors.source, tensors.taken, others)


def _draft_headers(source: str | None, model: Headers) -> Headers | None:
    if source is None:
        return None
    if not model.family.drafts:
        raise InputError(f"{source}: no kernels serve the MTP layer of {model.family.architecture}.")
    folder, name = locate(source)
    draft = gguf_headers(folder, name or only_model(folder), FAMILIES, draft=True)
    if draft.family is not model.family:
        raise InputError(
            f"{source} is the MTP layer of another model: its architecture is {draft.family.architecture}, "
            f"not {model.family.architecture}.\nName the one that was published with {model.tensors.source}."
        )
    return draft


def _headers(source: str, *, vocabulary: bool = False) -> Headers:
    if model := find_builtin(source):
        raise NoFamilyError(model.source, "a built-in name describes only its experts")
    folder, name = locate(source)
    if pack_layout(folder, name):
        raise NoFamilyError(folder.source(), "a Strata pack describes only its experts")
    name = name or only_model(folder)
    if is_safetensors(folder, name):
        return checkpoint_headers(folder, entry_file(folder, name), FAMILIES)
    return gguf_headers(folder, name, FAMILIES, vocabulary=vocabulary)


def _graph(headers: Headers, draft: Headers | None) -> ModelGraph:
    builder = Builder(headers.keys, headers.tensors, (draft.keys, draft.tensors) if draft else None)
    headers.family.build(builder, headers.keys)
    for each in filter(None, (headers, draft)):
        each.tensors.require_all_taken(headers.family.architecture)
    return builder.graph()
