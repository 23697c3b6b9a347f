"""The parts of a Flash-Next layer, on transformers' modules and on states that change in place.

Each takes and gives the residual streams, [tokens, streams * hidden].
"""

import sys
from typing import Any, NamedTuple

import torch
from torch.nn.functional import conv1d, silu, softplus
from transformers.activations import ACT2FN

from strata_compile.integrations.flash_next.attention import AttentionState, Positions, indexed_attention

_LENGTH_EPSILON = 1e-6


class LinearState(NamedTuple):
    latest: torch.Tensor  # the convolution's inputs
    memory: torch.Tensor  # float32 [value heads, key width, value width]


def linear_state(module: Any) -> LinearState:
    shape = module.num_v_heads, module.head_k_dim, module.head_v_dim
    latest = convolution_state(module.conv1d)
    return LinearState(latest, latest.new_zeros(shape, dtype=torch.float32))


def convolution_state(conv: Any) -> Any:
    return conv.weight.new_zeros((conv.kernel_size[0] - 1) * conv.dilation[0], conv.in_channels)


def ngram_part(ple: Any, streams: torch.Tensor, rows: torch.Tensor, latest: torch.Tensor) -> Any:
    shape = len(streams), ple.hc_count, ple.hidden_size
    key, query = ple.norm_key(ple.key_proj(rows)).view(shape), ple.norm_query(streams).view(shape)
    match = (key * query).sum(-1, keepdim=True) / ple.hidden_size**0.5
    gate = (match.abs().clamp_min(1e-6).sqrt() * match.sign()).sigmoid()
    value = (gate * ple.value_proj(rows)[:, None]).flatten(1)
    return streams + (value + silu(_convolve(ple.conv1d, ple.norm_conv(value), latest)))


def linear_part(mixer: Any, module: Any, streams: torch.Tensor, state: LinearState) -> Any:
    x, _, shares = mixer(streams)
    mixed = ACT2FN[module.activation](_convolve(module.conv1d, module.in_proj_qkv(x), state.latest))
    query, key, value = mixed.split([module.key_dim, module.key_dim, module.value_dim], dim=-1)
    query, key = (
        each.unflatten(1, (module.num_k_heads, -1)).repeat_interleave(
            module.num_v_heads // module.num_k_heads, dim=1
        )
        for each in (query, key)
    )
    value, rate = value.unflatten(1, (module.num_v_heads, -1)), module.in_proj_b(x).sigmoid()
    decay = -module.A_log.float().exp() * softplus(module.in_proj_a(x).float() + module.dt_bias)
    if len(x) == 1:
        read = _delta_rule(query[0], key[0], value[0], decay[0], rate[0], state.memory)
    else:
        read, memory = sys.modules[type(module).__module__].torch_chunk_gated_delta_rule(
            *(each[None] for each in (query, key, value)),
            g=decay[None],
            beta=rate[None],
            initial_state=state.memory[None],
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        state.memory.copy_(memory[0])
    gated = module.norm(read.reshape(-1, module.head_v_dim), module.in_proj_z(x).view(-1, module.head_v_dim))
    return _inject(streams, module.out_proj(gated.view(len(x), -1)), shares)


def indexed_part(
    mixer: Any, module: Any, streams: torch.Tensor, state: AttentionState, at: Positions, start: int | None
) -> Any:
    x, _, shares = mixer(streams)
    return _inject(streams, indexed_attention(module, x, state, at, start), shares)


def experts_part(mixer: Any, module: Any, streams: torch.Tensor) -> Any:
    x, _, shares = mixer(streams)
    return _inject(streams, module(x[None])[0], shares)


def _inject(streams: torch.Tensor, result: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    return streams + (result[:, None] * shares[..., None]).flatten(1)


def _convolve(conv: Any, x: torch.Tensor, latest: torch.Tensor) -> Any:
    """Causal, and channel by channel."""
    window = torch.cat([latest, x])
    latest.copy_(window[len(x) :])
    if len(x) > 1:
        return conv1d(window.T[None], conv.weight, dilation=conv.dilation, groups=conv.groups)[0].T
    return (window[:: conv.dilation[0]].float() * conv.weight[:, 0].T).sum(0, keepdim=True).to(x.dtype)


def _delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    decay: torch.Tensor,
    rate: torch.Tensor,
    memory: torch.Tensor,
) -> Any:
    """For one token. The first three are [heads, width]."""
    query, key = _unit(query)[..., None] * query.shape[-1] ** -0.5, _unit(key)[..., None]
    memory.mul_(decay.exp()[:, None, None])
    surprise = (value - (memory * key).sum(1)) * rate[:, None]
    memory.addcmul_(key, surprise[:, None])
    return (memory * query).sum(1).to(value.dtype)


def _unit(x: torch.Tensor) -> torch.Tensor:
    x = x.float()
    return x * (x.square().sum(-1, keepdim=True) + _LENGTH_EPSILON).rsqrt()
