"""What `build` says of a model that `generate` and `serve` cannot simply run from its artifact."""

from collections.abc import Iterator

from strata_compile.families.reading import FAMILIES
from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.operators import Attend, ModelGraph
from strata_compile.formats.model import Model
from strata_compile.formats.models.files.contents import is_safetensors, only_model
from strata_compile.formats.models.gguf.keys import TRANSFORMERS_ARCHITECTURES
from strata_compile.formats.models.source import locate
from strata_compile.formats.tokenizer import NoTokenizerJsonError, UnknownTokenizerError, open_tokenizer

_WAYS_OUT = (
    "The file can still be planned and exported. `generate` and `serve` run it if --dense names a "
    "safetensors checkpoint of the model. To build it all the same, add --incomplete."
)


def whole_model_notes(model: Model, *, at_hand: bool, incomplete: bool) -> Iterator[str]:
    """A GGUF of an unknown architecture or tokenizer is refused, unless it may be `incomplete`."""
    only_experts = f"Only the experts are compiled, since {model.no_graph_reason}."
    if model.dense is None:
        yield "Only the experts are compiled. `generate` and `serve` need the model's own file, as --model."
    elif not at_hand:
        if model.no_graph_reason:
            yield only_experts
        elif model.graph is None:
            yield (
                f"The plan has no graph, and its model is not at {model.source}, so only the experts are "
                "compiled now. The rest follows when the model first runs."
            )
    elif model.graph is None and not (model.dense.embedding.parameters and _transformers_reads(model)):
        known = sorted(family.architecture for family in FAMILIES)
        if model.dense.embedding.parameters and model.architecture not in known and not incomplete:
            raise InputError(
                f"{model.source}: the architecture {model.architecture} is not supported. "
                f"These are: {', '.join(known)}.\n{_WAYS_OUT}"
            )
        yield f"{only_experts} `generate` and `serve` need a checkpoint of the same model, as --dense."
    else:
        if model.graph is None:
            yield f"{only_experts} The rest will run in transformers, which is slower and needs torch."
        yield from _tokenizer_notes(model, incomplete=incomplete)
    if (graph := model.trunk.graph) and model.architecture == "qwen4exp" and _sees_every_token(graph):
        yield (
            "The file gives no size for the indexer's blocks (qwen4exp.attention.compress_ratios), so "
            "attention sees every token, as in llama.cpp. Past the indexer's budget of tokens, that is not "
            "what the model was trained for. A file that has the size, or a checkpoint as --dense, mends it."
        )


def _sees_every_token(graph: ModelGraph) -> bool:
    return any(isinstance(each, Attend) and each.blocks is None for each in graph.operators)


def _transformers_reads(model: Model) -> bool:
    folder, name = locate(model.source)
    return model.architecture in TRANSFORMERS_ARCHITECTURES or is_safetensors(
        folder, name or only_model(folder)
    )


def _tokenizer_notes(model: Model, *, incomplete: bool) -> Iterator[str]:
    try:
        open_tokenizer(model.source)
    except InputError as error:
        if isinstance(error, UnknownTokenizerError) and not incomplete:
            raise InputError(f"{str(error).splitlines()[0]}\n{_WAYS_OUT}") from error
        if model.graph or not isinstance(error, NoTokenizerJsonError):  # transformers reads other files too
            yield f"`generate` and `serve` cannot read the tokenizer. {error}"
