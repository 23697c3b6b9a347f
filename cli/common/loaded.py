"""The arguments of the commands that load an artifact, and the loading itself."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from strata_compile.cli.common.output import announce
from strata_compile.formats.errors import InputError

if TYPE_CHECKING:
    from strata_compile.formats.artifact import Artifact
    from strata_compile.formats.graph.operators import ModelGraph
    from strata_compile.formats.models.weights import Weights
    from strata_compile.runtime.experts import LoadedExperts
    from strata_compile.runtime.model.language_model import LanguageModel
    from strata_compile.runtime.model.verify import ModelReport


def _known_backend(name: str | None) -> str | None:
    """Refuses a slip at once, and not after the model has been read."""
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
class Whole:
    lm: "LanguageModel"
    graph: "ModelGraph"
    experts_source: str
    dense_source: str
    draft_source: str | None

    def against_the_cpu(self) -> "ModelReport | None":
        """None on the cpu back end, and where the context is too short."""
        from strata_compile.families import dense_weights
        from strata_compile.formats.models.source import open_weights
        from strata_compile.runtime.model.verify import verify_model

        if self.lm.experts.backend == "cpu":
            return None
        announce("Comparing the whole model with the CPU")
        with closing(open_weights(self.experts_source, self.draft_source)) as weights:
            dense = dense_weights(self.dense_source, self.draft_source)
            return verify_model(self.lm, self.graph, weights, dense)


@dataclass(frozen=True)
class Loaded:
    experts: "LoadedExperts"
    whole: Whole | None = None
    why_not_whole: str = ""  # a clause


@contextmanager
def loaded(
    artifact: "Artifact", backend: str, weights: "Weights", dense: str | None = None
) -> Iterator[Loaded]:
    """The whole model where that can be compiled, and else its experts. The weights have been checked."""
    from strata_compile.engine.opening import fitting_graph, start_checked
    from strata_compile.families import NoFamilyError
    from strata_compile.formats.graph.caches import with_kv_type
    from strata_compile.runtime.loading import start

    plan, source = artifact.manifest, dense or weights.model.source
    if plan.part is not None and len(plan.part.hosts) > 1:
        reason = "the artifact is one host's part of it"
    else:
        try:
            graph = with_kv_type(fitting_graph(source, weights.model), plan.settings.kv_type)
        except NoFamilyError as error:
            reason = error.reason
        except InputError as error:
            if dense or plan.model.graph:
                raise
            # A plan of version 1 never looked at the dense part, and its experts still run.
            reason = str(error).splitlines()[0].removeprefix(f"{source}: ").removesuffix(".")
        else:
            with start_checked(backend, artifact, graph, weights, source) as lm:
                yield Loaded(lm.experts, Whole(lm, graph, weights.model.source, source, weights.model.draft))
            return
    with start(backend, artifact, weights) as experts:
        yield Loaded(experts, why_not_whole=reason)
