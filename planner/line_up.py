"""A profile's layers matched with a model's, whether it counts them all or only the MoE layers."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError
from strata_compile.formats.id_ranges import format_ranges
from strata_compile.formats.model import Model
from strata_compile.formats.profiles.profile import Profile
from strata_compile.planner.arrays import Floats, Ints


def ranks_of(profile: Profile, model: Model) -> Ints:
    """The profile's pairs [ranks, 2] by MoE layer. Those in dense layers go."""
    rows = _rows(profile, model)
    layer, expert = profile.pairs[np.isin(profile.pairs[:, 0], rows)].T
    return np.stack([np.searchsorted(rows, layer), expert], axis=1)


def counts_of(profile: Profile, model: Model) -> Floats | None:
    """[MoE layers, experts], if the profile has counts."""
    if profile.counts is None:
        return None
    return np.pad(profile.counts[_rows(profile, model)], ((0, 0), (0, model.experts - profile.experts)))


def tokens_of(profile: Profile, model: Model) -> Ints | None:
    """Ids [MoE layers, tokens, top_k], if the profile has a trace of every MoE layer. −1 is no expert."""
    layers = traced_layers(profile, model)
    return None if layers is None else tokens_between(layers, model, 0, profile.tokens)


def traced_layers(profile: Profile, model: Model) -> list[NDArray[np.int32]] | None:
    """What `tokens_of` gives, layer by layer as the profile has it, so that a long trace is not copied."""
    if profile.trace is None or untraced_layers(profile, model):
        return None
    return [profile.trace[row] for row in _rows(profile, model)]


def tokens_between(layers: list[NDArray[np.int32]], model: Model, start: int, stop: int) -> Ints:
    ids = np.stack([layer[start:stop] for layer in layers], dtype=np.int64)
    return np.pad(ids, ((0, 0), (0, 0), (0, model.top_k - ids.shape[2])), constant_values=-1)


def untraced_layers(profile: Profile, model: Model) -> list[int]:
    """The MoE layers that a trace leaves out, as llama.cpp's does with those that lie on a card."""
    rows = zip(model.layers, _rows(profile, model), strict=True)
    return [layer.index for layer, row in rows if profile.trace is not None and row not in profile.trace]


def _rows(profile: Profile, model: Model) -> Sequence[int]:
    """The profile's number for each of the model's MoE layers."""
    indices = [layer.index for layer in model.layers]
    covered = list(profile.named_layers or range(profile.layers))
    fits = profile.experts == model.experts if profile.states_experts else profile.experts <= model.experts
    named = f" ({format_ranges(covered)})" if profile.named_layers else ""
    shape = f"is for {len(covered)} layers{named} × {profile.experts} experts"
    if profile.trace is None:
        shape = f"the profile {shape}"
    else:
        top_k = next(iter(profile.trace.values())).shape[1]
        fits, shape = fits and top_k <= model.top_k, f"the trace {shape}, top-{top_k}"
    if fits and covered in (indices, list(range(model.layer_count))):
        return indices
    if fits and covered == list(range(len(indices))):
        return covered
    raise InputError(
        f"{profile.origin}: {shape}, but {model.name} has {len(indices)} MoE layers "
        f"({format_ranges(indices)} of {model.layer_count}) × {model.experts} experts, top-{model.top_k}.\n"
        "Give one that was recorded with this model."
    )
