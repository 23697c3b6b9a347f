"""Our side for a model that has no family: transformers, with `--compile`, around the artifact's experts."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.versus.ours import OurSide
from benchmarks.versus.side import Logits
from strata_compile.engine.sampling import Sampling
from strata_compile.integrations import load_model
from strata_compile.integrations.generation.sampling import Sampler
from strata_compile.integrations.generation.stepper import Stepper


class Fallback(OurSide):
    def load(self, artifact: Path, backend: str) -> None:
        lm, settings = load_model(artifact, backend=backend, strict=True), self._plan.settings
        self._experts = vars(lm)["routed_experts"]
        self._stepper = Stepper(lm, settings.context, settings.chunk_tokens, compiled=True)
        vocabulary = len(self.read([0] * 2))
        self._choose = Sampler(vocabulary, settings.context, lm.device).start([0], Sampling())

    def details(self) -> list[str]:
        if self._stepper.uncaptured:
            raise RuntimeError(self._stepper.uncaptured)
        return super().details()

    def read(self, prompt: Sequence[int]) -> Logits:
        self._stepper.reset()
        return self._stepper.extend(prompt).cpu().numpy().copy()

    def logits_after(self, token: int) -> Logits:
        return self._stepper.step(token).cpu().numpy().copy()

    def choice_after(self, token: int) -> int:
        return int(self._stepper.step(token, self._choose))
