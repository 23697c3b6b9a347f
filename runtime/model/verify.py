"""Checks a whole model on its cards against the same graph on the CPU.

Rounding tips a router between close experts for most tokens, and that moves the logits as far as a wrong
kernel might. So the CPU follows the cards' choices, and counts those that it would not have made.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.artifact import Artifact
from strata_compile.formats.graph.operators import ModelGraph, WeightSource
from strata_compile.formats.kernels.batch import Mode
from strata_compile.formats.kernels.scratch import WINDOW_TOKENS
from strata_compile.formats.models.weights import Weights
from strata_compile.runtime.model.language_model import LanguageModel
from strata_compile.runtime.model.starting import start_model
from strata_compile.runtime.model.steps import AtRouter, Feed

_TOKENS = 88  # so that the prompt fills more than a page of the KV cache
_REGIMES = ("a prompt", "a window", "single tokens")
# Rounding to int8 alone gives Granite in Q4_K_M an error of 0.045 and tips 1%. A wrong rotation gives 1.
MOST_ERROR, MOST_TIPPED_SHARE = 0.2, 0.1


@dataclass(frozen=True)
class ModelAccuracy:
    """An error is the relative L2 distance of a token's logits, less their mean, at the worst token."""

    prompt_error: float
    window_error: float
    single_error: float
    tipped_share: float  # of the experts that the cards chose, those that the CPU would not have

    def __str__(self) -> str:
        worst = max(self.prompt_error, self.window_error, self.single_error)
        return (
            f"gives the CPU's logits (worst error {worst:.2g}, {self.tipped_share:.1%} of the routes tipped)"
        )


@dataclass(frozen=True)
class ModelReport:
    accuracy: ModelAccuracy
    faults: tuple[str, ...]


def verify_model(
    lm: LanguageModel, graph: ModelGraph, weights: Weights, dense: WeightSource
) -> ModelReport | None:
    """None where the context has no room for a token of each regime. The CPU lets go of its weights' pages
    layer by layer, so `weights` should be opened for this alone."""
    count = min(_TOKENS, lm.context)
    if not (rows := min(WINDOW_TOKENS, count // len(_REGIMES))):
        return None
    tokens = np.random.default_rng(0).integers(lm.vocabulary, size=count).tolist()
    routes: dict[int, list[NDArray[np.int32]]] = {layer: [] for layer in lm.experts.layers}
    found = _on_cards(lm, tokens, rows, lambda layer, ids: routes[layer].append(ids.copy()))
    replayed = _on_cards(lm, tokens, rows)
    tipped = []
    plan = lm.experts.manifest
    plan = replace(plan, settings=replace(plan.settings, context=count, chunk_tokens=count))

    def follow(layer: int, ids: NDArray[np.int32]) -> None:
        theirs = np.concatenate(routes[layer])
        tipped.append((theirs[:, :, None] != ids[:, None, :]).all(axis=2).mean())
        ids[:] = theirs

    with start_model("cpu", Artifact(plan, ()), graph, weights, dense, by_layer=True) as cpu:
        expected = cpu.logits([Feed(cpu.new_sequence(), tokens, len(found))], Mode.PROMPT, follow)
    prompt, window, single = errors = _errors(found, expected).reshape(-1, rows).max(axis=1).tolist()
    accuracy = ModelAccuracy(prompt, window, single, float(np.mean(tipped)))
    faults = [
        f"the logits of {regime} are {error:.2g} from the CPU's, which exceeds {MOST_ERROR}"
        for regime, error in zip(_REGIMES, errors, strict=True)
        if not error <= MOST_ERROR
    ]
    if accuracy.tipped_share > MOST_TIPPED_SHARE:
        share = accuracy.tipped_share
        faults.append(
            f"{share:.0%} of the chosen experts are not the CPU's, which exceeds {MOST_TIPPED_SHARE:.0%}"
        )
    shared = any(use.cpu_misses for use in lm.experts.usage())  # the CPU's share has other bits
    if not shared and not np.array_equal(found, replayed, equal_nan=True):
        faults.append("replayed single tokens give other logits than direct launches and a window do")
    return ModelReport(accuracy, tuple(faults))


def _on_cards(
    lm: LanguageModel, tokens: list[int], rows: int, at_router: AtRouter | None = None
) -> NDArray[np.float32]:
    """The last `rows` logits of a prompt, then those of a window and of single tokens. Without `at_router`,
    steps are replays of a graph, and the window's tokens go singly too."""
    sequence, prompt_end, logits = lm.new_sequence(), len(tokens) - 2 * rows, []
    try:
        for start, end in lm.chunks(0, prompt_end):
            outputs = max(end - max(start, prompt_end - rows), 0)
            logits.append(lm.logits([Feed(sequence, tokens[start:end], outputs)], Mode.PROMPT, at_router))
        if at_router:
            logits.append(lm.logits([Feed(sequence, tokens[prompt_end:-rows], rows)], Mode.VERIFY, at_router))
        for token in tokens[lm.length(sequence) :]:
            logits.append(lm.logits([Feed(sequence, [token])], Mode.DECODE, at_router))
    finally:
        lm.free(sequence)
    return np.concatenate(logits)


def _errors(found: NDArray[np.float32], expected: NDArray[np.float32]) -> NDArray[np.float64]:
    """Adding one number to all of a token's logits changes nothing, and must not hide a difference."""
    with np.errstate(all="ignore"):
        errors: NDArray[np.float64] = (found - expected).std(axis=1) / expected.std(axis=1, dtype=np.float64)
    return errors
