"""From an answer's pieces to blocks of reasoning, text and calls, which each API spells in its own way."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from strata_compile.engine.generator import Piece
from strata_compile.engine.serving.errors import ApiError
from strata_compile.engine.serving.fields import Document, Options
from strata_compile.engine.serving.task import Task
from strata_compile.engine.serving.tokens import Tokens
from strata_compile.engine.serving.worker import Job

Kind = Literal["reasoning", "text", "call"]
_Part = tuple[Kind, str, str, bool]  # as the fields of a block: its kind, name, text and whether it is broken


@dataclass
class Block:
    kind: Kind
    index: int  # among its answer's blocks
    name: str = ""  # of a call
    text: str = ""  # of a call, the JSON of its arguments
    broken: bool = False  # it began as a call and was none. What it said follows as text
    key: str = field(default_factory=lambda: secrets.token_hex(12))


@dataclass
class PartialAnswer:
    """One answer, as far as it has come."""

    index: int
    pieces: list[Piece] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    reasoning_tokens: int = 0

    @property
    def was_cut(self) -> bool:
        return self.pieces[-1].ending == "length"

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.blocks if block.kind == "call" and not block.broken]

    def text_of(self, kind: Kind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)


@dataclass(frozen=True)
class Run:
    """What a reply tells of."""

    model: str
    tokens: Tokens
    task: Task
    jobs: Sequence[Job]  # one for each choice


class Reply(ABC):
    """A subclass emits events from the hooks, which run once for all the pieces that came together."""

    def __init__(self, run: Run) -> None:
        self.run, self.key, self.created = run, secrets.token_hex(16), int(time.time())
        self.choices = [PartialAnswer(index) for index in range(len(run.jobs))]
        self._unfinished, self._events = len(run.jobs), list[str]()
        self._asked_at = self._begun_at = self._latest_at = time.perf_counter()
        self._first_tokens = 0  # those that had come by `_begun_at`

    @property
    def is_finished(self) -> bool:
        return not self._unfinished

    @property
    def prompt_tokens(self) -> int:
        return len(self.run.jobs[0].request.prompt)

    @property
    def reused_tokens(self) -> int:
        return min(job.request.reused_tokens for job in self.run.jobs)

    @property
    def answer_tokens(self) -> int:
        return sum(len(choice.pieces) for choice in self.choices)

    @property
    def draft_usage(self) -> dict[str, int]:
        """No API has a place for these, so they are there only where something was drafted."""
        drafted = sum(job.request.drafted_tokens for job in self.run.jobs)
        accepted = sum(job.request.accepted_tokens for job in self.run.jobs)
        return {"drafted_tokens": drafted, "accepted_tokens": accepted} if drafted else {}

    def summary(self) -> str:
        """For the log, with times as the client sees them."""
        prompt = f"prompt {self.prompt_tokens:,} tokens"
        if not self.answer_tokens:
            return f"{prompt}; ended after {time.perf_counter() - self._asked_at:,.1f} s with no answer"
        line = f"{prompt} ({self.reused_tokens:,} reused) in {self._begun_at - self._asked_at:,.1f} s"
        line += f"; answer {self.answer_tokens:,} tokens"
        if later := self.answer_tokens - self._first_tokens:
            line += f" at {later / (self._latest_at - self._begun_at):,.1f} tokens/s"
        return line if self.is_finished else f"{line}; broken off"

    def add(self, index: int, pieces: Sequence[Piece]) -> None:
        self._latest_at = time.perf_counter()
        if not self._first_tokens:
            self._begun_at, self._first_tokens = self._latest_at, len(pieces)
        choice, new = self.choices[index], list[str]()
        for piece in pieces:
            choice.pieces.append(piece)
            if piece.reasoning:
                choice.reasoning_tokens = len(choice.pieces)
            for kind, name, text, broken in _parts(piece):
                if name or not choice.blocks or choice.blocks[-1].kind != kind:
                    self._extend(choice, new, is_over=True)
                    choice.blocks.append(Block(kind, len(choice.blocks), name))
                    self.on_block(choice, choice.blocks[-1])
                choice.blocks[-1].broken = broken
                new.append(text)
        self._extend(choice, new, is_over=bool(pieces[-1].ending))
        self.on_pieces(choice, pieces)
        if pieces[-1].ending:
            self._unfinished -= 1
            self.on_ending(choice)

    def _extend(self, choice: PartialAnswer, new: list[str], *, is_over: bool) -> None:
        if text := "".join(new):
            choice.blocks[-1].text += text
            self.on_text(choice, choice.blocks[-1], text)
        new.clear()
        if is_over and choice.blocks:
            self.on_block_end(choice, choice.blocks[-1])

    def emit(self, data: Document | str, name: str | None = None) -> None:
        # In ASCII, since some clients also end a line at U+2028.
        line = data if isinstance(data, str) else json.dumps(data)
        self._events.append(f"event: {name}\ndata: {line}\n\n" if name else f"data: {line}\n\n")

    def take_events(self) -> str:
        events, self._events = self._events, []
        return "".join(events)

    @abstractmethod
    def whole(self) -> Document: ...

    @abstractmethod
    def on_start(self) -> None: ...

    @abstractmethod
    def on_block(self, choice: PartialAnswer, block: Block) -> None: ...

    @abstractmethod
    def on_text(self, choice: PartialAnswer, block: Block, text: str) -> None: ...

    @abstractmethod
    def on_ending(self, choice: PartialAnswer) -> None: ...

    @abstractmethod
    def on_error(self, error: ApiError) -> None: ...

    def on_block_end(self, choice: PartialAnswer, block: Block) -> None:
        return

    def on_pieces(self, choice: PartialAnswer, pieces: Sequence[Piece]) -> None:
        return


def _parts(piece: Piece) -> list[_Part]:
    """The end of an earlier call comes before any text, and a new call after it."""
    parts = list[_Part]()
    if piece.reasoning:
        parts.append(("reasoning", "", piece.reasoning, False))
    if piece.text:
        parts.append(("text", "", piece.text, False))
    if not piece.calls:
        return parts
    calls = list[_Part](("call", call.name or "", call.arguments, call.broken) for call in piece.calls)
    first_new = next((at for at, call in enumerate(piece.calls) if call.name), len(calls))
    return [*calls[:first_new], *parts, *calls[first_new:]]


class Body(Options, ABC):
    """Of a request for an answer, in one of the APIs."""

    @abstractmethod
    def task(self) -> Task: ...

    @abstractmethod
    def reply(self, run: Run) -> Reply: ...
