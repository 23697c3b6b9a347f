"""The token loop."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NoReturn

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from strata_compile.formats.errors import InputError, StrataError
from strata_compile.integrations.generation.sampling import NO_TOKEN, Sampler, Sampling
from strata_compile.integrations.generation.stepper import Steps
from strata_compile.integrations.generation.text import TextStream
from strata_compile.runtime.experts import session_of

Ending = Literal["stop", "length"]
_GREEDY = Sampling()


@dataclass(frozen=True)
class Piece:
    token: int
    text: str  # what became certain with this token, which may be nothing
    ending: Ending | None  # of the last piece


class Generator:
    """Answers one prompt at a time. Of the model's generation config, only the stop tokens count."""

    def __init__(self, lm: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, stepper: Steps) -> None:
        self._lm, self._tokenizer, self._stepper = lm, tokenizer, stepper
        self._vocabulary = lm.config.get_text_config().vocab_size
        self._sampler = Sampler(self._vocabulary, stepper.capacity, lm.device)
        ends = lm.generation_config.eos_token_id
        self.stop_tokens = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}

    def warm_up(self) -> None:
        """Allocates the cache and captures the steps, so that the first answer runs as all others do."""
        prompt = [0] * min(2, self._stepper.capacity)
        for sampling in (_GREEDY, Sampling(temperature=1)):
            self._stepper.reset()
            self._stepper.extend(prompt)
            for _ in range(min(2, self._stepper.capacity - len(prompt))):
                self._stepper.step(0, self._sampler.start(prompt, sampling))

    def generate(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        sampling: Sampling = _GREEDY,
        stops: Sequence[str] = (),
        *,
        special: bool = False,
    ) -> Iterator[Piece]:
        """Up to `max_tokens` pieces, as far as the cache lasts. `special` shows special tokens too."""
        self.check(prompt)
        self._stepper.reset()
        logits = self._stepper.extend(prompt)
        yield from self.decode(prompt, logits, max_tokens, sampling, stops, special=special)

    def decode(
        self,
        prompt: Sequence[int],
        logits: torch.Tensor,
        max_tokens: int,
        sampling: Sampling = _GREEDY,
        stops: Sequence[str] = (),
        *,
        special: bool = False,
    ) -> Iterator[Piece]:
        """As `generate`, once the stepper holds the prompt and has given its `logits`."""
        end = min(len(prompt) + max_tokens, self._stepper.capacity)
        text = TextStream(self._tokenizer, stops, special, prompt)
        choose = self._sampler.start(prompt, sampling)
        chosen, sequence = choose(logits), list(prompt)
        for length in range(len(prompt), end):
            token = int(chosen)
            self._check_files()
            if token == NO_TOKEN:
                self._raise_cause()
            stop, full = token in self.stop_tokens, length + 1 == end
            certain = text.add(None if stop else token, last=stop or full)
            ending: Ending | None = "stop" if stop or text.stopped else "length" if full else None
            yield Piece(token, certain, ending)
            if ending:
                return
            sequence.append(token)
            if self._stepper.rope.switches_after(length):
                self._stepper.reset()
                chosen = choose(self._stepper.extend(sequence))
            else:
                chosen = self._stepper.step(token, choose)

    def check(self, prompt: Sequence[int]) -> None:
        """Refuses a prompt that cannot run. Any thread may ask."""
        capacity, vocabulary = self._stepper.capacity, self._vocabulary
        if not 0 < len(prompt) < capacity:
            raise InputError(f"The prompt has {len(prompt):,} tokens. It needs from 1 to {capacity - 1:,}.")
        if not 0 <= min(prompt) <= max(prompt) < vocabulary:
            raise InputError(f"The prompt has tokens that are not among the model's {vocabulary:,}.")

    def _check_files(self) -> None:
        """No token goes out that may have come from weights which changed under the model."""
        if experts := getattr(self._lm, "routed_experts", None):
            session_of(experts).watch.check()

    def _raise_cause(self) -> NoReturn:
        """A fault within a replay makes the result NaN, and `check` knows the cause."""
        if experts := getattr(self._lm, "routed_experts", None):
            experts.check()
        raise StrataError(
            "The model's logits are not numbers. Check the artifact with `strata-compile verify`."
        )
