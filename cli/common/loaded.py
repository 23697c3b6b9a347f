"""The arguments of the commands that load an artifact, and the loading itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from strata_compile.cli.common.output import announce

if TYPE_CHECKING:
    from strata_compile.formats.models.weights import Weights
    from strata_compile.runtime import Experts


def _known_backend(name: str | None) -> str | None:
    """Refuses a slip at once, and not after torch has been imported."""
    if name is None:
        return None
    from strata_compile.runtime.loading import choose_backend

    return choose_backend(name)


ArtifactArgument = Annotated[
    Path, typer.Argument(metavar="DIR", help="An artifact, from `build`.", show_default=False)
]
BackendOption = Annotated[
    str | None,
    typer.Option(
        "--backend",
        metavar="cuda|cpu",
        callback=_known_backend,
        help="By default cuda where there is a GPU, else cpu.",
    ),
]
ModelOption = Annotated[
    str | None, typer.Option("--model", metavar="MODEL", help="Where the weights are, if they have moved.")
]


@dataclass(frozen=True)
class Loaded:
    experts: "Experts"
    weights: "Weights"


@contextmanager
def loaded(folder: Path, backend: str | None, model: str | None) -> Iterator[Loaded]:
    from strata_compile.formats.artifact import read_artifact
    from strata_compile.runtime.loading import load_with_weights

    artifact = read_artifact(folder)
    announce("Loading the experts")
    with load_with_weights(artifact, backend, model) as (experts, weights):
        yield Loaded(experts, weights)
