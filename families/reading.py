"""From what a user types as MODEL to its graph and its dense weights."""

from strata_compile.families import gpt_oss, granitemoe, llama, qwen3moe, qwen3next, qwen4exp, qwen35moe
from strata_compile.families.builder import Builder
from strata_compile.families.errors import NoFamilyError
from strata_compile.families.family import Headers
from strata_compile.families.from_checkpoint import checkpoint_headers
from strata_compile.families.from_gguf import gguf_headers
from strata_compile.families.weights import MappedWeights
from strata_compile.formats.graph.checks import graph_fault
from strata_compile.formats.graph.operators import Graph, WeightSource
from strata_compile.formats.models.builtin import find_builtin
from strata_compile.formats.models.contents import entry_file, is_safetensors, only_model
from strata_compile.formats.models.pack import pack_layout
from strata_compile.formats.models.source import locate

FAMILIES = (
    gpt_oss.FAMILY,
    granitemoe.FAMILY,
    llama.FAMILY,
    qwen3moe.FAMILY,
    qwen3next.FAMILY,
    qwen35moe.FAMILY,
    qwen4exp.FAMILY,
)


def read_graph(source: str, *, vocabulary: bool = False) -> Graph:
    """From the headers. A sound model that cannot be compiled whole raises `NoFamilyError`.

    With `vocabulary`, a GGUF's is held against the embedding, for which a start need not wait.
    """
    headers = _headers(source, vocabulary=vocabulary)
    # The file agrees with itself once the graph is built, so what is left is beyond the kernels.
    if fault := graph_fault(graph := _graph(headers)):
        raise NoFamilyError(headers.tensors.source, fault)
    return graph


def dense_weights(source: str) -> WeightSource:
    """Those of `read_graph(source)`. Whoever reads them must check the files' `Watch` afterwards."""
    headers = _headers(source)
    _graph(headers)
    return MappedWeights(headers.tensors.folder, headers.tensors.source, headers.tensors.taken)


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


def _graph(headers: Headers) -> Graph:
    builder = Builder(headers.keys, headers.tensors)
    headers.family.build(builder, headers.keys)
    headers.tensors.require_all_taken(headers.family.architecture)
    return builder.graph()
