"""Compiles a step layer by layer, so that all layers of one kind share a graph."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from transformers import Cache, PreTrainedModel
from transformers.cache_utils import LinearAttentionLayer, StaticLayer

from strata_compile.formats.errors import StrataError
from strata_compile.integrations.anatomy import decoder_layers
from strata_compile.integrations.generation.window import WindowLayer

_BACKEND = "inductor"
_CACHE_LAYERS: set[type] = {StaticLayer, WindowLayer, LinearAttentionLayer}
_MOST_GRAPHS = 256  # of one function; torch's own 8 would not last a process through a few models


def region(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, backend=_BACKEND, fullgraph=True, dynamic=False)


def compile_now(lm: PreTrainedModel, step: Callable[[], object]) -> None:
    """Runs a first step. Compiling waits for the card, so it must be over before a capture's rehearsal."""
    from torch._dynamo import config, exc

    try:
        with config.patch(recompile_limit=_MOST_GRAPHS, accumulated_recompile_limit=_MOST_GRAPHS):
            step()
    except (exc.TorchDynamoException, exc.FailOnRecompileLimitHit) as error:
        cause = getattr(error, "inner_exception", error)
        summary = str(cause).strip().partition("\n")[0].rstrip(".")
        raise uncompilable(lm, f"{type(cause).__name__}: {summary}") from error


def uncompilable(lm: PreTrainedModel, cause: str) -> StrataError:
    return StrataError(f"Cannot compile the step of {lm.config.model_type}: {cause}.\nRun with --no-compile.")


def compile_layers(lm: PreTrainedModel, cache: Cache) -> None:
    """Changes an alias, whose layers then use this cache alone."""
    layers, run = decoder_layers(lm)[1], region(_run_layer)
    if len(layers) != len(cache.layers) or {type(each) for each in cache.layers} - _CACHE_LAYERS:
        raise uncompilable(lm, "its cache holds more than each layer's keys and values, or its recurrence")
    for layer, held in zip(layers, cache.layers, strict=True):
        recurrent = type(held) is LinearAttentionLayer  # these reach into the cache's list of layers
        for module in layer.modules():
            if "layer_idx" in vars(module):
                vars(module)["layer_idx"] = 0 if recurrent else _NoNumber()
        own = Cache(layers=[held]) if recurrent else _LayerCache(held)
        vars(layer)["forward"] = partial(_enter, run, layer, own)


class _NoNumber:
    """In place of a layer's number, which would get it its own graph. Code that needs the number fails."""

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("its layers compute with their numbers")


class _LayerCache:
    def __init__(self, held: Any) -> None:
        self._held = held

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_args: Any, **_kwargs: Any) -> Any:
        return self._held.update(keys, values)


def _enter(run: Callable[..., Any], layer: Any, own: object, *args: Any, **kwargs: Any) -> Any:
    def narrowed(value: object) -> object:
        return own if isinstance(value, Cache) else value

    return run(layer, *map(narrowed, args), **{name: narrowed(value) for name, value in kwargs.items()})


def _run_layer(layer: Any, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)
