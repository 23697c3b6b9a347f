"""Decodes through transformers, for a model that has no family and for a cluster."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from transformers import PreTrainedModel

from strata_compile.engine.decoder import Wanted
from strata_compile.engine.sampling import Sampling
from strata_compile.formats.artifact import Artifact
from strata_compile.formats.batch import NO_TOKEN
from strata_compile.integrations.generation.prefix import PrefixCache, least_chunk
from strata_compile.integrations.generation.sampling import Sampler
from strata_compile.integrations.generation.stepper import Stepper, Steps
from strata_compile.integrations.loading import load_part
from strata_compile.runtime import Experts
from strata_compile.runtime.experts import session_of

_LEAST_CHUNK_TOKENS = 512


class TransformersDecoder:
    def __init__(self, lm: PreTrainedModel, stepper: Steps, prefix: PrefixCache | None = None) -> None:
        """Without `prefix`, which is over the same stepper, it reuses nothing."""
        self.context, self.vocabulary = stepper.capacity, lm.config.get_text_config().vocab_size
        self.reused_tokens = 0
        self._lm, self._stepper, self._prefix = lm, stepper, prefix
        self._sampler = Sampler(self.vocabulary, stepper.capacity, lm.device)

    @property
    def experts(self) -> Experts:
        experts: Experts = vars(self._lm)["routed_experts"]
        return experts

    @property
    def remark(self) -> str | None:
        return self._stepper.remark

    def tokens(self, prompt: Sequence[int], sampling: Sampling, wanted: Wanted) -> Iterator[int]:
        stepper, sequence = self._stepper, list(prompt)
        if self._prefix is None:
            stepper.reset()
            logits = stepper.extend(prompt)
        elif (read := self._prefix.read(prompt, wanted)) is None:
            return
        else:
            logits, self.reused_tokens = read, self._prefix.reused_tokens
        choose = self._sampler.start(prompt, sampling)
        chosen = choose(logits)
        while True:
            sequence.append(self._checked(int(chosen)))
            yield sequence[-1]
            if stepper.rope.switches_after(len(sequence) - 1):
                stepper.reset()
                chosen = choose(stepper.extend(sequence))
            else:
                chosen = stepper.step(sequence[-1], choose)

    def forget(self) -> None:
        if self._prefix:
            self._prefix.forget()

    def _checked(self, token: int) -> int:
        """No token goes out that may have come from weights which changed under the model."""
        if hasattr(self._lm, "routed_experts"):
            session_of(self.experts).watch.check()
            if token == NO_TOKEN:
                self.experts.check()  # a fault within a replay makes the result NaN, and this knows the cause
        return token


@contextmanager
def open_decoder(
    artifact: Artifact,
    backend: str | None,
    model: str | None,
    dense: str | None,
    compiled: bool,
    one_answer_tokens: int | None,
) -> Iterator[TransformersDecoder]:
    """For a single answer, the cache is only as long as that needs, and no prompt is cut for reuse."""
    lm = load_part(artifact, backend=backend, model=model, dense=dense)
    with vars(lm)["routed_experts"] as experts:
        settings = session_of(experts).backend.manifest.settings
        capacity = min(one_answer_tokens or settings.context, settings.context)
        stepper = Stepper(lm, capacity, settings.chunk_tokens, compiled=compiled)
        prefix = None if one_answer_tokens else PrefixCache(stepper, least_chunk(lm, _LEAST_CHUNK_TOKENS))
        yield TransformersDecoder(lm, stepper, prefix)
