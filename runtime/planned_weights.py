"""Finding the weights that an artifact was built for, and refusing others."""

import os
from pathlib import Path

from strata_compile.formats.cluster import Part
from strata_compile.formats.errors import InputError
from strata_compile.formats.model import Model
from strata_compile.formats.models.builtin import find_builtin
from strata_compile.formats.models.source import open_weights
from strata_compile.formats.models.weights import Weights
from strata_compile.formats.slot import require_kernels


def find_weights(
    planned: Model, moved_to: str | os.PathLike[str] | None, part: Part | None = None
) -> Weights:
    """The weights that the artifact was built for, and no others."""
    require_kernels(planned)
    if moved_to is None:
        require_in_place(planned)
    weights = open_weights(planned.source if moved_to is None else os.fspath(moved_to))
    if part is not None and part.end_layer <= weights.model.layer_count:
        weights.narrow(part.layers)
    if difference := _difference(planned, weights.model):
        weights.close()
        raise InputError(
            f"{weights.model.source} is not the model that the artifact was built for: {difference}.\n"
            f"Use {planned.name}, or build an artifact for this one."
        )
    return weights


def require_in_place(planned: Model) -> None:
    if Path(planned.source).is_absolute() and not Path(planned.source).exists():
        raise InputError(
            f"The artifact's weights are no longer at {planned.source}.\n"
            "Say where they are with --model, or with model= in Python."
        )


def _difference(planned: Model, found: Model) -> str | None:
    for name in ("hidden", "experts", "top_k", "activation"):
        if getattr(planned, name) != getattr(found, name):
            return f"its {name} is {getattr(found, name)}, not {getattr(planned, name)}"
    if planned.layers != found.layers:
        return "its layers have other numbers, sizes, types or functions"
    if planned.fingerprint != found.fingerprint and not find_builtin(planned.source):
        return "its other tensors differ"
    return None
