"""A profile's layers matched with a model's, whether it counts them all or only the MoE layers."""

from collections.abc import Sequence

import numpy as np

from strata_compile.formats.errors import InputError
from strata_compile.formats.id_ranges import format_ranges
from strata_compile.formats.model import Model
from strata_compile.formats.profile import Profile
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
    """Ids [MoE layers, tokens, top_k], if the profile has a trace. −1 is no expert."""
    if profile.trace is None:
        return None
    ids = np.stack([profile.trace[row] for row in _rows(profile, model)]).astype(np.int64)
    return np.pad(ids, ((0, 0), (0, 0), (0, model.top_k - ids.shape[2])), constant_values=-1)


def _rows(profile: Profile, model: Model) -> Sequence[int]:
    """The profile's number for each of the model's MoE layers."""
    indices = [layer.index for layer in model.layers]
    if profile.trace is None:
        covered, fits = list(range(profile.layers)), profile.experts == model.experts
        shape = f"the profile is for {profile.layers} layers × {profile.experts} experts"
    else:  # a trace states no shape, and may never name the last experts
        covered, top_k = list(profile.trace), next(iter(profile.trace.values())).shape[1]
        fits = profile.experts <= model.experts and top_k <= model.top_k
        shape = (
            f"the trace is for {len(covered)} layers ({format_ranges(covered)}) × {profile.experts} "
            f"experts, top-{top_k}"
        )
    if fits and covered in (indices, list(range(model.layer_count))):
        return indices
    if fits and covered == list(range(len(indices))):
        return covered
    raise InputError(
        f"{profile.origin}: {shape}, but {model.name} has {len(indices)} MoE layers "
        f"({format_ranges(indices)} of {model.layer_count}) × {model.experts} experts, top-{model.top_k}.\n"
        "Give one that was recorded with this model."
    )
