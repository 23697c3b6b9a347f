"""From a prompt's tokens to an answer's: what the token loop needs, and how a compiled model gives it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from strata_compile.engine.sampling import Draws, Sampling
from strata_compile.formats.batch import Mode
from strata_compile.runtime import Experts
from strata_compile.runtime.model.language_model import LanguageModel
from strata_compile.runtime.model.steps import Feed

Wanted = Callable[[], bool]


class Decoder(Protocol):
    """One sequence of a loaded model. What it has computed before changes no bit of an answer."""

    context: int  # in tokens
    vocabulary: int
    reused_tokens: int  # of the latest prompt

    @property
    def experts(self) -> Experts: ...

    @property
    def remark(self) -> str | None:
        """Why it is slower than it might be."""

    def tokens(self, prompt: Sequence[int], sampling: Sampling, wanted: Wanted) -> Iterator[int]:
        """Each is computed when it is asked for, and is NO_TOKEN if the logits are not numbers.

        There are none if, between two chunks of the prompt, the answer is no longer `wanted`.
        """

    def forget(self) -> None:
        """The next prompt reuses nothing."""


class CompiledDecoder:
    """It reuses any common start of two prompts, as far as the model can go back.

    A decoded row has other bits than it would have in a prompt, so an answer is never reused.
    """

    remark: str | None = None

    def __init__(self, lm: LanguageModel) -> None:
        self.experts, self.context, self.vocabulary = lm.experts, lm.context, lm.vocabulary
        self.reused_tokens = 0
        self._lm, self._sequence = lm, lm.new_sequence()
        self._prompt: list[int] = []  # the sequence's first tokens, as far as they were computed as a prompt

    def tokens(self, prompt: Sequence[int], sampling: Sampling, wanted: Wanted) -> Iterator[int]:
        lm, sequence, draws = self._lm, self._sequence, Draws(sampling, prompt, self.vocabulary)
        self.reused_tokens = self._keep_start_of(prompt[:-1])  # the last token runs, for its logits
        lm.expect(sequence, prompt[self.reused_tokens :])
        for start, end in lm.chunks(self.reused_tokens, len(prompt)):
            if not wanted():
                return
            chunk = prompt[start:end]
            if end < len(prompt):
                lm.logits([Feed(sequence, chunk, outputs=0)], Mode.PROMPT)
            else:
                (token,) = lm.sample([Feed(sequence, chunk)], Mode.PROMPT, [draws.after(chunk[-1])])
            self._prompt += chunk
        while True:
            yield token
            (token,) = lm.sample([Feed(sequence, (token,))], Mode.DECODE, [draws.after(token)])

    def forget(self) -> None:
        self._prompt.clear()

    def _keep_start_of(self, tokens: Sequence[int]) -> int:
        # A step that fails may take more with it than its own tokens, where a window has slid.
        most = min(len(tokens), len(self._prompt), self._lm.length(self._sequence))
        shared = next((at for at in range(most) if tokens[at] != self._prompt[at]), most)
        kept = self._lm.commit(self._sequence, shared)
        del self._prompt[kept:]
        return kept
