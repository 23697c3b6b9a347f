"""Flash-Next with a static cache. transformers' own forward keeps state in Python and reads a host table."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel

from strata_compile.formats.errors import InputError
from strata_compile.integrations import ops
from strata_compile.integrations.flash_next import layers as parts
from strata_compile.integrations.flash_next.attention import Positions, attention_state
from strata_compile.integrations.flash_next.ngrams import Ngrams
from strata_compile.integrations.generation.alias import alias
from strata_compile.integrations.generation.compiling import region

_PARTS: tuple[Callable[..., Any], ...] = (
    parts.ngram_part,
    parts.linear_part,
    parts.indexed_part,
    parts.experts_part,
)


def is_flash_next(lm: PreTrainedModel) -> bool:
    return type(lm).__name__ == "Qwen4ExpForCausalLM"


class FlashNext:
    def __init__(self, lm: PreTrainedModel, capacity: int, *, compiled: bool) -> None:
        self._lm, self._length = alias(lm), 0
        self._step_parts = tuple(map(region, _PARTS)) if compiled else _PARTS
        self._token = torch.zeros(1, dtype=torch.long, device=lm.device)
        self._position = torch.zeros_like(self._token)
        experts, layers = getattr(lm, "routed_experts", None), self._lm.model.layers
        self._handoffs = {each.layer: n for n, each in enumerate(experts.handoffs)} if experts else {}
        self._states = [
            attention_state(layer.self_attn, capacity)
            if hasattr(layer, "self_attn")
            else parts.linear_state(layer.linear_attn)
            for layer in layers
        ]
        tables = {number: layer.ple for number, layer in enumerate(layers) if layer.ple is not None}
        self._ngrams = {number: Ngrams(ple.ple_embedding) for number, ple in tables.items()}
        self._ngram_states = {number: parts.convolution_state(ple.conv1d) for number, ple in tables.items()}
        self._rows = {
            number: ple.conv1d.weight.new_zeros(1, ple.key_proj.in_features) for number, ple in tables.items()
        }

    def reset(self) -> None:
        self._length = 0
        for ngrams in self._ngrams.values():
            ngrams.reset()
        for state in [*self._states, self._ngram_states.values()]:
            for tensor in state:
                tensor.zero_()

    def rewind(self, length: int, kept: int) -> bool:
        return False

    @torch.no_grad()
    def extend(self, ids: torch.Tensor) -> torch.Tensor:
        start, tokens = self._length, ids[0].tolist()
        self._reach(start + len(tokens))
        rows = {number: each.append(tokens).to(self._rows[number]) for number, each in self._ngrams.items()}
        return self._run(_PARTS, ids[0], torch.arange(start, self._length, device=ids.device), rows, start)

    @torch.no_grad()
    def prepare(self, token: int, position: int) -> None:
        self._reach(position + 1)
        self._token.fill_(token)
        self._position.fill_(position)
        for number, ngrams in self._ngrams.items():
            self._rows[number].copy_(ngrams.append([token]))

    @torch.no_grad()
    def step(self) -> torch.Tensor:
        return self._run(self._step_parts, self._token, self._position, self._rows, None)

    def _reach(self, length: int) -> None:
        limit, message = vars(self._lm).get("strata_limit", (length, ""))
        if length > limit:
            raise InputError(message)
        self._length = length

    def _run(
        self,
        functions: tuple[Callable[..., Any], ...],
        ids: torch.Tensor,
        positions: torch.Tensor,
        rows: dict[int, torch.Tensor],
        start: int | None,
    ) -> torch.Tensor:
        (ngram_part, linear_part, indexed_part, experts_part), trunk = functions, self._lm.model
        streams = trunk.embed_tokens(ids).repeat(1, trunk.config.hc_count)
        at = self._positions(streams, positions)
        for number, (layer, state) in enumerate(zip(trunk.layers, self._states, strict=True)):
            if number in self._handoffs:
                key, device = layer.mlp.experts.strata_key, state[0].device
                streams = ops.hand_off(streams, key, self._handoffs[number], device)
                at = Positions(*(each.to(device) for each in at))
            if number in rows:
                streams = ngram_part(layer.ple, streams, rows[number], self._ngram_states[number])
            if isinstance(state, parts.LinearState):
                streams = linear_part(layer.attn_hyper_connection, layer.linear_attn, streams, state)
            else:
                streams = indexed_part(
                    layer.attn_hyper_connection, layer.self_attn, streams, state, at, start
                )
            streams = experts_part(layer.mlp_hyper_connection, layer.mlp, streams)
        logits: torch.Tensor = self._lm.lm_head(trunk.hyper_connection_mixer(streams[-1:]))[0].float()
        return logits

    def _positions(self, like: torch.Tensor, positions: torch.Tensor) -> Positions:
        trunk = self._lm.model
        both = torch.cat([positions, positions - (trunk.config.indexer_compress_ratio - 1)])
        # Without its hooks: the check of a limit there waits for the card, and `_reach` has made it.
        angles = torch.stack(trunk.rotary_emb.forward(like, both.expand(3, 1, -1))).transpose(1, 2)
        return Positions(positions, *angles.chunk(2, dim=1))
