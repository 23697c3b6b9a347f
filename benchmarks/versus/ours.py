"""Our side, by the path that `strata-compile generate` takes."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.versus.routing import miss_rates, sequence
from benchmarks.versus.side import Decode, Logits, Side, Work
from strata_compile.formats.artifact import read_artifact
from strata_compile.integrations import load_model
from strata_compile.integrations.anatomy import experts_modules
from strata_compile.integrations.generation.sampling import Sampler, Sampling
from strata_compile.integrations.generation.stepper import Stepper
from strata_compile.runtime.timing import LayerGraph
from strata_compile.runtime.verify import random_tokens

_OTHER_SUBJECTS, _TRACED_TOKENS, _REPLAYS = (1, 2), 384, 40


class Ours(Side):
    def load(self, artifact: Path, backend: str, work: Work, compiled: bool) -> None:
        self._manifest = read_artifact(artifact).manifest
        self._lm = load_model(artifact, backend=backend, strict=True)
        self._experts = self._lm.routed_experts
        chunk_tokens = self._manifest.settings.chunk_tokens
        self._stepper = Stepper(self._lm, work.capacity, chunk_tokens, compiled=compiled)
        self._choose = Sampler(work.vocabulary, work.capacity, self._lm.device).start([0], Sampling())
        self._decoded = np.zeros(2, np.int64)  # hits and misses
        # Compiling and capturing belong to loading, which overlaps with the other sides'.
        self.read([0] * 2)
        for _ in range(2):
            self.logits_after(0)
            self.choice_after(0)

    def read(self, prompt: Sequence[int]) -> Logits:
        self._stepper.reset()
        return self._stepper.extend(prompt).cpu().numpy().copy()

    def logits_after(self, token: int) -> Logits:
        return self._stepper.step(token).cpu().numpy().copy()

    def choice_after(self, token: int) -> int:
        return int(self._stepper.step(token, self._choose))

    def hit_rate(self) -> float:
        """Of all steps, warming up included, as llama.cpp counts its own."""
        return float(self._decoded[0] / self._decoded.sum())

    def describe(self) -> str:
        if self._stepper.remark:
            raise RuntimeError(self._stepper.remark)
        share = self._manifest.settings.cpu_share
        return (
            f"strata-compile, with a CPU share of {share:g}"
            if self._manifest.prediction.miss_rate
            else "strata-compile"
        )

    def transports(self) -> list[str]:
        return [handoff.transport for handoff in self._experts.handoffs]

    def generate(self, prompt: Sequence[int], count: int) -> tuple[list[int], float, float]:
        """Greedy tokens, and the seconds for the prompt and for them."""
        began = time.perf_counter()
        tokens = [int(self.read(prompt).argmax())]
        between = time.perf_counter()
        for _ in range(count):
            tokens.append(self.choice_after(tokens[-1]))
        ended = time.perf_counter()
        self._experts.check()
        return tokens, between - began, ended - between

    def routing(self, work: Work) -> tuple[float, float]:
        """`miss_rates` of the tokens that are decoded, against sequences on other subjects."""
        self._routed = self._trace(work.tokens[:_TRACED_TOKENS])
        others = [self._trace(sequence(work.vocabulary, each, _TRACED_TOKENS)) for each in _OTHER_SUBJECTS]
        return miss_rates(self._routed, np.concatenate(others, axis=1), self._experts.expert_count)

    def experts_us(self) -> float:
        """A token through a graph of the expert layers alone, routed as `routing` saw it."""
        model = self._manifest.model
        x, _, weights = random_tokens(model, 1, np.arange(model.experts), np.random.default_rng(0))
        graph = LayerGraph(self._experts, self._experts.layers, x, weights)
        layer_us = [graph.run(self._routed[:, token].copy()) for token in range(_REPLAYS)]
        return float(np.median(layer_us)) * len(model.layers)

    def _decode(self, first: Logits, tokens: Sequence[int], warm_up: int, timed: int) -> Decode:
        before = self._usage()
        decode = super()._decode(first, tokens, warm_up, timed)
        self._experts.check()
        self._decoded += self._usage() - before
        return decode

    def _usage(self) -> NDArray[np.int64]:
        return np.sum([(use.hits, use.misses) for use in self._experts.usage()], axis=0)

    def _trace(self, tokens: Sequence[int]) -> NDArray[np.int32]:
        """[layers, tokens, top_k]. Hooks cannot see into a graph, so the tokens go in as a prompt."""
        seen: dict[int, list[torch.Tensor]] = {layer: [] for layer in self._experts.layers}

        def note(layer: int, _module: torch.nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
            seen[layer].append(arguments[1].reshape(-1, self._experts.top_k))

        with ExitStack() as hooks, torch.no_grad():
            for layer, module in experts_modules(self._lm).items():
                hooks.enter_context(module.register_forward_pre_hook(partial(note, layer)))
            self._lm(torch.tensor([tokens], device=self._lm.device), logits_to_keep=1)
        return np.stack([torch.cat(ids).int().cpu().numpy() for ids in seen.values()])
