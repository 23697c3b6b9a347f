"""strata-compile bench"""

import getpass
import platform
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING

from strata_compile.cli.common import inputs
from strata_compile.cli.common.loaded import BackendOption, Loaded, ModelOption, loaded
from strata_compile.cli.common.output import JsonOption, announce, print_json, stderr
from strata_compile.cli.common.source import SourceArgument, artifact_of, is_artifact
from strata_compile.cli.common.whole_model import Running
from strata_compile.formats.errors import InputError, StrataError

if TYPE_CHECKING:
    from strata_compile.cli.reports.bench import Facts
    from strata_compile.formats.manifest import Manifest, Speed
    from strata_compile.formats.models.weights import Weights
    from strata_compile.runtime.model.timing import ModelTiming


_PATH = re.compile(r"""(?<![\w/])(?:[A-Za-z]:[\\/]|\\\\|~?/|\.\.?[\\/]|hf:)[^\s'"]*[^\s'".,:;)]""")
_UUID = re.compile(r"(?:GPU-)?[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_LEAST_CHARACTERS = 3  # a shorter name tells nothing, and may be a word


@inputs.with_inputs
def bench(
    source: SourceArgument,
    given: inputs.Given,
    backend: BackendOption = None,
    model: ModelOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check and time a model here. The report has the predictions too, and is fit to share."""
    from strata_compile.runtime.loading import choose_backend
    from strata_compile.runtime.weights.intact_weights import check_weights
    from strata_compile.runtime.weights.planned_weights import find_weights

    if given and is_artifact(source):
        flags = " or ".join(inputs.flags_of(given))
        raise InputError(f"{source} is planned already, so it does not take {flags}. Name the model instead.")
    private = [source, model or source]
    with _without_names(private):
        artifact = artifact_of(source, given, Running.of(given, backend, model, None, False))
        plan, backend = artifact.manifest, choose_backend(backend)
        private += [plan.model.source, plan.model.name, plan.model.draft or source]
        private += plan.part.hosts if plan.part else ()
        announce("Loading the model")
        with closing(find_weights(plan.model, model, plan.part)) as weights:
            check_weights(artifact, weights, dense=plan.model.graph is not None)
            with loaded(artifact, backend, weights) as run:
                document = _measure(run, weights, private, quiet=as_json)
    if as_json:
        print_json(document)


def _measure(run: Loaded, weights: "Weights", private: list[str], *, quiet: bool) -> dict[str, object]:
    """It prints each part once that is known, so that a failure leaves all that came before it."""
    from strata_compile.cli.reports import bench as report
    from strata_compile.runtime.diagnostics.timing import time_decode, time_host_links, time_links
    from strata_compile.runtime.model.timing import ModelTiming, time_model

    def show(lines: Iterable[str], before: str = "\n") -> None:
        if not quiet:
            print(before + "\n".join(lines), flush=True)

    experts, plan = run.experts, run.experts.manifest
    show(report.fact_lines(facts := _facts(run, plan)), before="")
    with stderr.status("Checking the links"):
        host_links = time_host_links(experts)
    if host_links:
        show(report.host_link_lines(plan, host_links))
    if broken := [f"gpu{gpu}" for gpu, link in host_links.items() if link.wrong_bytes]:
        raise StrataError(
            f"The link of {broken[0]} changes bytes, so nothing was timed. Suspect the hardware."
        )
    with stderr.status("Checking the links"):
        pairs = time_links(experts)
    for ends, pair in pairs.items():
        show(report.pair_lines(*ends, pair))

    checked = run.whole.against_the_cpu() if run.whole else None
    if checked and checked.faults:
        raise StrataError(f"The whole model is wrong, so nothing was timed: {checked.faults[0]}.")
    if checked:
        show([f"The whole model {checked.accuracy}."])
    with stderr.status("Timing"):
        layers, whole = time_decode(experts, weights), time_model(run.whole.lm) if run.whole else None
    predicted = _predicted(plan, whole) if whole and experts.backend == "cuda" else None
    show(report.layer_lines(experts.backend, layers))
    why_not = anonymous(run.why_not_whole, private) or "its context is too short"
    show(
        report.speed_lines(whole, predicted) if whole else [f"The whole model is not timed, since {why_not}."]
    )
    return {
        "backend": experts.backend,
        **asdict(layers),
        "links": [{"sender": ends[0], "receiver": ends[1], **asdict(pair)} for ends, pair in pairs.items()],
        "host_links": [{"gpu": gpu, **asdict(link)} for gpu, link in host_links.items()],
        "whole_model": checked and asdict(checked.accuracy),
        **(asdict(whole) if whole else {field.name: None for field in fields(ModelTiming)}),
        "predicted_prompt_tokens_per_s": predicted and predicted.prompt.tokens_per_s,
        "predicted_decode_tokens_per_s": predicted and predicted.undrafted_tokens_per_s,
        "setting": asdict(facts),
    }


def _facts(run: Loaded, plan: "Manifest") -> "Facts":
    from strata_compile.cli.reports.bench import CardFacts, facts_of

    if run.experts.backend != "cuda":
        return facts_of(plan, [], [], None)
    from strata_compile.runtime.cuda.device.cards import match_cards, visible_cards
    from strata_compile.runtime.cuda.device.driver import driver_version

    seen = match_cards({card.gpu: plan.machine.gpus[card.gpu] for card in plan.cards}, visible_cards())
    cards = [
        CardFacts(
            card.gpu, own.name, own.arch, own.memory_bytes, card.first_layer, card.end_layer,
            held.resident, held.planned,
        )
        for card, held in zip(plan.cards, run.experts.residency, strict=True)
        for own in [seen[card.gpu]]
    ]  # fmt: skip
    handoffs = [handoff.transport for handoff in run.experts.handoffs]
    return facts_of(plan, cards, handoffs, "{}.{}".format(*driver_version()))


def _predicted(plan: "Manifest", timing: "ModelTiming") -> "Speed | None":
    """For what was run: the experts that really fit, that prompt, and the misses of random tokens."""
    from strata_compile.planner.timing.speed import predict_speed

    length = timing.prompt_tokens
    return predict_speed(plan, context=length, prompt_tokens=length, miss_rate=timing.decode_miss_rate)


@contextmanager
def _without_names(private: list[str]) -> Iterator[None]:
    """In warnings and failures, which get pasted too. Bad input keeps its paths: the user has to mend it."""

    def hidden(message: object) -> str:
        paths = [Path(each).absolute() for each in private if Path(each).parts[1:] or Path(each).exists()]
        return anonymous(str(message), [*private, *(str(each) for n in paths for each in (n, *n.parents))])

    with warnings.catch_warnings():
        show = warnings.showwarning
        warnings.showwarning = lambda message, *where, **more: show(hidden(message), *where, **more)
        try:
            yield
        except InputError:
            raise
        except (StrataError, OSError) as error:
            raise StrataError(hidden(error)) from error


def anonymous(message: str, private: Iterable[str]) -> str:
    """Takes what names a person or a machine out of a message that will be shown to others.

    `private` are the paths and names that are known to occur. Only those may have spaces.
    """
    names = {*private, platform.node()}
    with suppress(OSError, KeyError):  # a user without a name
        names.add(getpass.getuser())
    known = sorted((name for name in names if len(name) >= _LEAST_CHARACTERS), key=len, reverse=True)
    for name in known:
        message = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)(?:[\\/][^\s'\"]*[^\s'\".,:;)])?", "/x", message)
    return _UUID.sub("[hidden]", _PATH.sub("[hidden]", message))
