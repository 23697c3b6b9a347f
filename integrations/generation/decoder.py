"""Decodes through transformers, for a model that has no family and for a cluster."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from transformers import PreTrainedModel

from strata_compile.engine.decoder import Wanted
from strata_compile.engine.sampling import Draws, Sampling
from strata_compile.formats.artifact import Artifact
from strata_compile.formats.batch import NO_TOKEN
from strata_compile.integrations.generation.prefix import PrefixCache, least_chunk
from strata_compile.integrations.generation.stepper import Stepper, Steps
from strata_compile.integrations.loading import load_part
from strata_compile.runtime import Experts
from strata_compile.runtime.cpu.sampling import sample
from strata_compile.runtime.experts import session_of

_LEAST_CHUNK_TOKENS = 512
_COMPILED_DEVICES = ("cuda",)


class TransformersDecoder:
    remark: str | None = None

    def __init__(self, lm: PreTrainedModel, stepper: Steps, prefix: PrefixCache | None = None) -> None:
        """Without `prefix`, which is over the same stepper, it reuses nothing."""
        self.context, self.vocabulary = stepper.capacity, lm.config.get_text_config().vocab_size
        self.reused_tokens = 0
        self._lm, self._stepper, self._prefix = lm, stepper, prefix

    @property
    def experts(self) -> Experts:
        experts: Experts = vars(self._lm)["routed_experts"]
        return experts

    def tokens(self, prompt: Sequence[int], sampling: Sampling, wanted: Wanted) -> Iterator[int]:
        stepper, sequence = self._stepper, list(prompt)
        if self._prefix is None:
            stepper.reset()
            logits = stepper.extend(prompt)
        elif (read := self._prefix.read(prompt, wanted)) is None:
            return
        else:
            logits, self.reused_tokens = read, self._prefix.reused_tokens
        draws = Draws(sampling, prompt, self.vocabulary)
        while True:
            sequence.append(self._checked(sample(logits.cpu().numpy(), draws.after(sequence[-1]))))
            yield sequence[-1]
            if stepper.rope.switches_after(len(sequence) - 1):
                stepper.reset()
                logits = stepper.extend(sequence)
            else:
                logits = stepper.step(sequence[-1])

    def forget(self) -> None:
        if self._prefix:
            self._prefix.forget()

    def _checked(self, token: int) -> int:
        """No token goes out that may have come from weights which changed under the model."""
        if hasattr(self._lm, "routed_experts"):
            session_of(self.experts).watch.check()
            if token == NO_TOKEN:
                self.experts.check()  # a fault on a card makes the result NaN, and this knows the cause
        return token


@contextmanager
def open_decoder(
    artifact: Artifact,
    backend: str | None,
    model: str | None,
    dense: str | None,
    compiled: bool,
    one_answer: bool,
) -> Iterator[TransformersDecoder]:
    """For `one_answer`, no prompt is cut for reuse."""
    lm = load_part(artifact, backend=backend, model=model, dense=dense)
    with vars(lm)["routed_experts"] as experts:
        settings = session_of(experts).backend.manifest.settings
        stepper = Stepper(lm, settings.context, settings.chunk_tokens)
        prefix = None if one_answer else PrefixCache(stepper, least_chunk(lm, _LEAST_CHUNK_TOKENS))
        decoder = TransformersDecoder(lm, stepper, prefix)
        if lm.device.type in _COMPILED_DEVICES:
            if compiled and stepper.compilable:
                stepper.compile()
            elif compiled:
                decoder.remark = "Decoding is not compiled: no one compiled step suits every length."
            elif stepper.compilable:
                decoder.remark = "Try --compile, which makes decoding faster."
        yield decoder
