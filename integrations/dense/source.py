"""What a model needs besides its routed experts, wherever it is read from."""

from collections.abc import Collection, Iterator
from typing import Protocol

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


class DenseSource(Protocol):
    def config(self) -> PreTrainedConfig:
        """For `AutoModelForCausalLM.from_config`, and with no quantisation in it."""

    def generation_config(self) -> GenerationConfig:
        """With the tokens that end an answer."""

    def tokenizer(self) -> PreTrainedTokenizerBase:
        """With the chat template, if the model has one."""

    def replace_modules(
        self, model: PreTrainedModel, dtype: torch.dtype, packed_types: Collection[str] = ()
    ) -> None:
        """Swaps in the modules whose weights stay in the file, or stay quantised in one of `packed_types`.

        `model` is still on the meta device.
        """

    def tensors(
        self, model: PreTrainedModel, unread: tuple[str, ...] = ()
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """One at a time, on the CPU, in any float type, and named as in `model.state_dict()`.

        Those whose names start with one of `unread` are left out.
        """
