"""Flash-Next's indexed attention: a query sees its best blocks of tokens, and the unfinished one."""

from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

from strata_compile.integrations.attention import for_any_length
from strata_compile.integrations.generation.attention import attend_once

_MOST_PAIRS = 1 << 24  # of queries and keys in one mask


class Positions(NamedTuple):
    numbers: torch.Tensor  # [tokens]
    angles: torch.Tensor  # [cos and sin, tokens, 1, width]
    block_angles: torch.Tensor  # those of the first token in a block that ends here


class AttentionState(NamedTuple):
    keys: torch.Tensor  # [kv heads, places, width]
    values: torch.Tensor
    blocks: torch.Tensor  # the indexer's keys, [blocks, width]
    latest: torch.Tensor  # what the indexer has yet to pool, [block tokens - 1, width]


def attention_state(module: Any, capacity: int) -> AttentionState:
    indexer, zeros = module.indexer, module.k_norm.weight.new_zeros
    size, width = indexer.compress_ratio, indexer.index_head_dim
    blocks = capacity // size + 1  # the last token too has an unfinished block, if an empty one
    shape = module.config.num_key_value_heads, blocks * size, module.head_dim
    return AttentionState(zeros(shape), zeros(shape), zeros(blocks, width), zeros(size - 1, width))


def indexed_attention(
    module: Any, x: torch.Tensor, state: AttentionState, at: Positions, start: int | None
) -> Any:
    """On x [tokens, hidden]. A prompt has a `start`, and a step knows its position only from `at`."""
    heads = len(x), -1, module.head_dim
    query, gate = module.q_proj(x).view(len(x), -1, 2 * module.head_dim).chunk(2, dim=-1)
    query = _rotate(module.q_norm(query), at.angles)
    key = _rotate(module.k_norm(module.k_proj(x).view(heads)), at.angles)
    state.keys.index_copy_(1, at.numbers, key.transpose(0, 1))
    state.values.index_copy_(1, at.numbers, module.v_proj(x).view(heads).transpose(0, 1))
    probe = _index(module.indexer, x, state, at, start)
    if start is None:
        result = _attend_token(module, query, probe, state, at.numbers)
    else:
        rows = max(_MOST_PAIRS // (start + len(x)), 1)
        starts = range(start, start + len(x), rows)
        parts = zip(starts, torch.split(query, rows), torch.split(probe, rows), strict=True)
        result = torch.cat([_attend_prompt(module, *part, state) for part in parts])
    return module.o_proj((result * gate.sigmoid()).flatten(1))


def _rotate(x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    """Of x [tokens, heads, width], the first values of each head."""
    width = angles.shape[-1]
    turned = torch.cat([-x[..., width // 2 : width], x[..., : width // 2]], dim=-1)
    return torch.cat([x[..., :width] * angles[0] + turned * angles[1], x[..., width:]], dim=-1)


def _index(indexer: Any, x: torch.Tensor, state: AttentionState, at: Positions, start: int | None) -> Any:
    """Stores the keys of blocks, and gives the indexer's queries."""
    size, projected = indexer.compress_ratio, indexer.index_qk_proj(x)
    projected = projected.view(len(x), -1, indexer.index_head_dim)
    window = torch.cat([state.latest, projected[:, -1]])
    state.latest.copy_(window[len(x) :])
    # A step always writes its block, which nothing reads until its last token has.
    ends = slice(None) if start is None else slice((-1 - start) % size, None, size)
    pooled = window.unfold(0, size, 1)[ends].float().mean(-1).to(x.dtype)
    keys = _rotate(indexer.k_layernorm(pooled)[:, None], at.block_angles[:, ends])
    state.blocks.index_copy_(0, at.numbers[ends] // size, keys[:, 0])
    return _rotate(indexer.q_layernorm(projected[:, :-1]), at.angles)


def _best_blocks(probe: torch.Tensor, blocks: torch.Tensor, whole: torch.Tensor, most: int) -> torch.Tensor:
    """[tokens, most]. A token with fewer `whole` blocks than that gets later ones too."""
    scores = (probe.float() @ blocks.float().T).relu().sum(1)
    later = torch.arange(len(blocks), device=blocks.device) >= whole[:, None]
    return scores.masked_fill(later, -torch.inf).topk(most, sorted=False).indices


def _attend_token(
    module: Any, query: torch.Tensor, probe: torch.Tensor, state: AttentionState, position: torch.Tensor
) -> torch.Tensor:
    """Reads only the chosen keys, so a larger cache costs little."""
    size, keys, values = module.indexer.compress_ratio, state.keys, state.values
    most, whole = module.indexer.token_budget // size, (position + 1) // size
    if len(state.blocks) - 1 <= most:
        seen = torch.arange(keys.shape[1], device=keys.device) <= position
    else:
        best = _best_blocks(probe, state.blocks, whole, most)[0]
        places = torch.cat([best, whole])[:, None] * size + torch.arange(size, device=keys.device)
        seen = torch.cat([(best < whole)[:, None].expand(-1, size), places[-1:] <= position]).flatten()
        keys, values = (each.index_select(1, places.flatten()) for each in (keys, values))
    return attend_once(query[0].float(), keys.float(), values.float(), seen, module.scaling).to(query.dtype)


def _attend_prompt(
    module: Any, start: int, query: torch.Tensor, probe: torch.Tensor, state: AttentionState
) -> torch.Tensor:
    size, end, device = module.indexer.compress_ratio, start + len(query), query.device
    most, seen = module.indexer.token_budget // size, None
    if start or end // size > most:
        positions = torch.arange(start, end, device=device)
        seen = torch.arange(end, device=device) <= positions[:, None]
        if end // size > most:
            whole, blocks = (positions + 1) // size, state.blocks[: end // size + 1]
            chosen = torch.arange(len(blocks), device=device) == whole[:, None]
            chosen.scatter_(1, _best_blocks(probe, blocks, whole, most), True)
            seen &= chosen.repeat_interleave(size, dim=1)[:, :end]
    # With the kv heads as the batch, a group's heads share their keys without a copy.
    grouped = torch.unflatten(query.transpose(0, 1), 0, (len(state.keys), -1))
    keys, values = (each[:, None, :end].expand(-1, grouped.shape[1], -1, -1) for each in state[:2])
    # torch chooses the kernel for the current card. The CPU is -1, which changes nothing.
    with for_any_length(), torch.cuda.device(query.get_device()):
        result = scaled_dot_product_attention(
            grouped, keys, values, seen, is_causal=seen is None, scale=module.scaling
        )
    return result.flatten(0, 1).transpose(0, 1)
