"""What a step is made of, and what a back end does with one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.kernels.batch import Mode
from strata_compile.runtime.model.store import Store

# Is told each MoE layer and the experts that it chose, as [rows, top_k], before they run. On the CPU it may
# put others in their places. The array is valid only during the call.
AtRouter = Callable[[int, NDArray[np.int32]], None]


@dataclass(frozen=True)
class Feed:
    """Tokens to append to a sequence."""

    sequence: int
    tokens: Sequence[int]
    outputs: int = 1  # so many of the last go on to the head


class Bias(NamedTuple):
    """Finite amounts to add to the scores of distinct tokens."""

    tokens: NDArray[np.intp]
    amounts: NDArray[np.float32]


@dataclass(frozen=True)
class Draw:
    """How one token is sampled. The defaults are greedy.

    The settings apply in this order, except that `bias` and `allowed` come before the temperature.
    `top_p` keeps the likeliest until their share reaches it. It and `top_k` keep ties with the last.
    """

    repetition_penalty: float = 1.0
    seen: NDArray[np.bool_] | None = None  # [vocabulary]: the tokens that the penalty applies to
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0  # the random number, from 0 up to 1
    bias: Bias | None = None
    # Gives a bit for each token that may be drawn, the lowest first. A card makes the logits meanwhile.
    allowed: Callable[[], NDArray[np.uint8]] | None = None
    logits_out: NDArray[np.float32] | None = None  # [vocabulary]: gets the model's own logits

    @property
    def is_greedy(self) -> bool:
        is_plain = self.repetition_penalty == 1 and self.bias is None and self.allowed is None
        return self.temperature == 0 and is_plain


class Verdict(NamedTuple):
    """Of one feed of a token and its drafts."""

    tokens: list[int]  # the drafts that were right, and the token that was drawn after them
    drafts: list[int]  # the draft layer's for what follows those
    matched: int  # the length of the match for the text that they end, or 0
    following: list[int]  # what followed that match


class Batch(NamedTuple):
    """Feeds that have been checked, and given their pages. Their rows follow one another."""

    mode: Mode
    feeds: Sequence[Feed]
    positions: Sequence[int]  # of each feed's first token
    rows: int
    read_ngrams: Callable[[], NDArray[np.uint8]] | None = None  # gives [rows, bytes] of an n-gram table
    ahead: int = 0  # the draft layer goes on for so many tokens, and the feeds have pages for those too
    goes_on: bool = False  # a prompt's step without outputs, which more follow. It need not finish on return
    looks_up: bool = False  # the feeds join their histories, and each gets a match
    # On a later host of a cluster: waits for the values that the host before it sends, and writes them there.
    receive: Callable[[NDArray[np.uint8]], None] | None = None

    @property
    def outputs(self) -> list[int]:
        rows: list[int] = []
        end = 0
        for feed in self.feeds:
            end += len(feed.tokens)
            rows += range(end - feed.outputs, end)
        return rows


class Executor(Protocol):
    """Runs a graph on a back end. Each method has finished when it returns, unless its batch `goes_on`.
    Such a step has finished once `stages_at_once` - 1 more have returned, or after `finish`.

    A recurrent state takes a prompt's rows in at once. Other rows wait for the sequence's next step, which
    takes in those before its own first position, so they can be taken back. Position 0 starts afresh.
    """

    name: str  # differs where the same tokens leave other layouts of bytes in the blocks
    stages_at_once: int  # so many of a prompt's steps may be under way, each on another stage

    @property
    def stores(self) -> Sequence[Store]:
        """One for each stage."""

    @property
    def most_rows(self) -> int:
        """Of a prompt's step. It may change when slots are ceded or given back."""

    @property
    def least_rows(self) -> int:
        """Of a prompt's step that is worth its reading of the experts."""

    @property
    def streams_misses(self) -> bool:
        """Whether a prompt's step fetches experts, and so is costly however short."""

    def prompt_rows(self, length: int) -> int:
        """The most that a step should have in a prompt so long, since nothing else is served meanwhile."""

    def logits(self, batch: Batch, at_router: AtRouter | None = None) -> NDArray[np.float32]:
        """[outputs, vocabulary], for any number of outputs."""

    def sample(self, batch: Batch, draws: Sequence[Draw]) -> list[int]:
        """A token or NO_TOKEN for each of up to WINDOW_TOKENS outputs. For drafts, all rows are outputs.
        Those of `batch.ahead` follow in the list: each feed's first, then each one's second, and so on. Last
        comes each feed's match, if the batch `looks_up`."""

    def write_history(self, sequence: int, tokens: NDArray[np.int32]) -> None:
        """From its start. formats/kernels/matches.py says what a history and a match are."""

    def finish(self) -> None:
        """After an error here or in a step, the steps that were under way are lost."""

    def draft_logits(self, feeds: int) -> NDArray[np.float32]:
        """[feeds, vocabulary], of the latest drafts."""

    def take_back(self, rows: int) -> None:
        """A bit for each row of the latest window that was rejected, and so is not to train the experts."""


class HostExecutor(Executor, Protocol):
    """One that runs on this machine, perhaps on its part of a graph."""

    def pass_on(self, batch: Batch, meanwhile: Callable[[], None]) -> NDArray[np.uint8]:
        """The values for the next host, which last until the next step. `meanwhile` is called once, and
        where there is a card, while that works."""


def accepted(tokens: Sequence[int], chosen: Sequence[int]) -> int:
    """How many of a feed's rows stand: the first, and each that has the token chosen for the row before."""
    count = 1
    while count < len(tokens) and tokens[count] == chosen[count - 1]:
        count += 1
    return count
