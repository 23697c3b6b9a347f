"""One sequence's KV cache, and the two ways to extend it: a prompt in chunks, and a step of one token."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import torch
from transformers import Cache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, LinearAttentionCacheLayerMixin, LinearAttentionLayer

from strata_compile.formats.errors import InputError, StrataError
from strata_compile.integrations.attention import for_any_length
from strata_compile.integrations.generation.cache import SequenceCache
from strata_compile.integrations.rope import RopeScaling

_BACKEND = "inductor"
_FIRST_TOKENS = 7  # before the step that is compiled; no size of a model, which the compiler would tie it to


class Steps(Protocol):
    """What generating needs of a `Stepper`. Logits are float32 [vocabulary]."""

    capacity: int
    rope: RopeScaling

    def reset(self) -> None: ...

    def extend(self, ids: Sequence[int]) -> torch.Tensor: ...

    def step(self, token: int) -> torch.Tensor: ...


class Stepper:
    def __init__(self, lm: PreTrainedModel, capacity: int, chunk_tokens: int = 512) -> None:
        """`capacity` is in tokens."""
        self.capacity, self.chunk_tokens = capacity, longest_chunk(lm, chunk_tokens, capacity)
        self.continues = _continues(lm)  # whether a chunk may follow other tokens
        self.rope, self._lm = RopeScaling(lm), lm
        self._compiled: Callable[..., Any] | None = None
        self.reset()

    @property
    def compilable(self) -> bool:
        """Whether one compilation serves every length. A sliding window or an index would need more."""
        plain = {type(layer) for layer in self._cache.layers} <= {DynamicLayer, LinearAttentionLayer}
        return plain and self._lm._can_compile_fullgraph and not self.rope.varies

    def compile(self) -> None:
        """Fuses the step, now. A prompt is never compiled."""
        if self.capacity <= _FIRST_TOKENS:
            return
        self._compiled = torch.compile(self._lm, backend=_BACKEND, dynamic=True)
        try:
            self.extend([0] * _FIRST_TOKENS)
            self.step(0)
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = getattr(error, "inner_exception", error)
            summary = str(cause).strip().partition("\n")[0].rstrip(".")
            raise StrataError(
                f"Cannot compile the step of {self._lm.config.model_type}: {type(cause).__name__}: "
                f"{summary}.\nRun with --no-compile."
            ) from error
        self.reset()

    def reset(self) -> None:
        self.length, self._cache = 0, SequenceCache(config=self._lm.config)

    def keep(self, tokens: int) -> None:
        """Forgets all but the first `tokens`, or everything where the cache cannot go back. See `length`."""
        if tokens and (tokens == self.length or self._cache.rewind(self.length, tokens)):
            self.length = tokens
        else:
            self.reset()

    def extend(self, ids: Sequence[int], prompt_tokens: int = 0) -> torch.Tensor:
        """Appends at least one token, and gives the logits after the last.

        `prompt_tokens` is the length of the whole prompt, if more of it follows.
        """
        with self.rope.for_length(max(self.length + len(ids), prompt_tokens)):
            for chunk in torch.split(self._claim(ids), self.chunk_tokens, dim=1):
                logits = last_logits(self._lm, chunk, self._cache)
        return logits

    def step(self, token: int) -> torch.Tensor:
        """As `extend`, for one token after a prompt."""
        compiled = self._compiled if self.length > 1 else None  # the compiler takes 1 for a constant
        return last_logits(self._lm, self._claim([token]), self._cache, compiled)

    def _claim(self, ids: Sequence[int]) -> torch.Tensor:
        require_room(len(ids), self.length, self.capacity)
        self.length += len(ids)
        return torch.tensor([ids], device=self._lm.device)


def last_logits(
    lm: PreTrainedModel,
    ids: torch.Tensor,
    cache: Cache,
    compiled: Callable[..., Any] | None = None,
    **options: Any,
) -> torch.Tensor:
    """From ids [1, tokens] to float32 logits [vocabulary]."""
    # transformers is renaming this argument.
    name = "cache" if "cache" in inspect.signature(lm.forward).parameters else "past_key_values"
    run = lm if compiled is None else compiled
    with torch.no_grad(), for_any_length():
        output = run(input_ids=ids, use_cache=True, logits_to_keep=1, **{name: cache}, **options)
    logits: torch.Tensor = output.logits[0, -1].float()
    return logits


def longest_chunk(lm: PreTrainedModel, wanted: int, capacity: int) -> int:
    if not cast(Any, lm)._supports_default_dynamic_cache():
        raise InputError(f"{lm.config.model_type} has a cache of its own, which only `load_model` can run.")
    return wanted if _continues(lm) else capacity


def _continues(lm: PreTrainedModel) -> bool:
    """Some recurrent layers, Jamba's among them, start afresh whenever they are given several tokens."""
    layers = SequenceCache(config=lm.config).layers
    recurrent = any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in layers)
    return not recurrent or lm.config.model_type.startswith("qwen4_exp")


def require_room(tokens: int, length: int, capacity: int) -> None:
    if not 0 < tokens <= capacity - length:
        raise InputError(f"Cannot add {tokens:,} tokens to {length:,} in a cache of {capacity:,}.")
