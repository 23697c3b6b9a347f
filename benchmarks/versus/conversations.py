"""Long conversations, context on demand, and several sequences at once.

All sides load at once, as processes of their own, and each is timed while the others sleep.
"""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from statistics import median

import numpy as np

from benchmarks.resident import TableError
from benchmarks.versus.cases import Case, Ours
from benchmarks.versus.llama import Flags
from benchmarks.versus.routing import sequence
from benchmarks.versus.rows import compare
from benchmarks.versus.served import CLOSER, PARALLEL, Reply, Tokens
from benchmarks.versus.setting import Options, Setting
from benchmarks.versus.side import Logits, Work
from benchmarks.versus.worker import MEASURING_S, Worker
from strata_compile.formats.units import GIB, MIB, format_size

_CARD_BYTES = 24 * GIB
_GROWING, _FIXED, _LLAMA = "qwen3 on 24 GiB", "qwen3 on 24 GiB with `--context 4k`", "llama.cpp"
_HYBRID, _RESIDENT_HYBRID = "flash-next on 24 GiB", "flash-next resident"
_SIDES = {
    name: Case(model, name, Work(), (Ours(name, inputs),), card_bytes=card_bytes)
    for name, model, inputs, card_bytes in (
        (_GROWING, "qwen3", {}, _CARD_BYTES),
        (_FIXED, "qwen3", {"context": "4k"}, _CARD_BYTES),  # which holds all of its experts
        (_HYBRID, "flash-next-q8", {}, _CARD_BYTES),
        (_RESIDENT_HYBRID, "flash-next-q8", {}, None),
    )
}
_THEIR_FLAGS = Flags(512), Flags(512, sequences=PARALLEL), Flags(512, sequences=PARALLEL, unified=True)
_OPENER_TOKENS, _TURN_ANSWER_TOKENS = 3, 16


@dataclass(frozen=True)
class Sizes:
    """In tokens, but for `rounds`, of which the median counts."""

    history: int = 65_536
    message: int = 1000
    turn: int = 200
    longest: int = 131_072
    short: int = 32
    answer: int = 192
    warm_up: int = 32
    rounds: int = 3


_MINIATURE = Sizes(history=300, message=100, turn=40, longest=400, short=12, answer=20, warm_up=2, rounds=1)


def report(options: Options) -> Iterator[str]:
    with Setting(options) as setting, _Run(setting) as run:
        run.load()
        yield from run.report()
    if run.failures:
        raise TableError("\n".join(run.failures))


class _Run(ExitStack):
    def __init__(self, setting: Setting) -> None:
        super().__init__()
        self.failures: list[str] = []
        self._setting, self._sizes = setting, _MINIATURE if setting.options.miniature else Sizes()
        self._workers: dict[str, Worker] = {}
        self._readings: list[int] = []  # of the card's memory, while Qwen3 grows

    def load(self) -> None:
        setting, options, workers = self._setting, self._setting.options, self._workers
        sides = {name: case for name, case in _SIDES.items() if options.wants(name)}
        for name, case in sides.items():
            setting.prepare(case)
            workers[name] = self.enter_context(closing(Worker("served:Served", {})))
        if options.peer and options.wants(_LLAMA) and _FIXED in sides:
            workers[_LLAMA] = self.enter_context(closing(Worker("llama:Llama", {})))
            workers[_LLAMA].begin(
                "load", options.peer, setting.file("qwen3").path, 0, setting.backend == "cuda"
            )
        for name, case in sides.items():
            file, artifact = setting.file(case.model), setting.new_path()
            setting.wait_for_kernels(case.model, None)
            inputs = {"machine": setting.machine(case), **case.ours[0].inputs}
            workers[name].begin("build", file.path, inputs, None, artifact)
            workers[name].begin("load", artifact, setting.backend)
            workers[name].begin("start", self._chat(name, 7, self._sizes.turn))
            setting.tell(f"loading {name}")
        for worker in workers.values():
            worker.finish(MEASURING_S)
        setting.tell("loaded")

    def report(self) -> Iterator[str]:
        yield "Speeds are in tokens a second. Logits have their relative distance and their equal choices."
        for title, names, part in (
            ("A short chat at first", (_GROWING, _FIXED), self._short),
            ("Turns", (_GROWING,), self._turns),
            ("The longest prompt", (_GROWING,), self._longest),
            ("A short chat afterwards", (_GROWING, _FIXED), self._short),
            ("Memory", (_GROWING,), self._memory),
            ("Four sequences", (_FIXED,), partial(self._together, peer=self._workers.get(_LLAMA))),
            ("Turns", (_HYBRID,), self._turns),
            ("Four sequences", (_RESIDENT_HYBRID,), self._together),
        ):
            if self._workers.keys() >= set(names):
                yield f"\n### {title}: {names[0]}\n"
                try:
                    with self._setting.memory.readings() as readings:
                        yield from (f"- {line}" for line in part(*names))
                except Exception as error:  # the other parts are still worth having
                    traceback.print_exc()
                    self.failures.append(f"{title}, {names[0]}: {error}")
                    yield f"- FAILED: {error}"
                self._readings += readings
                self._setting.tell(f"{title} ended")

    def _short(self, *names: str) -> Iterator[str]:
        sizes, prompt = self._sizes, self._chat(names[0], 2, self._sizes.short)
        rounds = [
            [self._workers[name].call("reply", [prompt], sizes.answer, sizes.warm_up) for name in names]
            for _ in range(sizes.rounds)
        ]
        logits = [self._workers[name].call("logits", [prompt], rounds[0][0].answers) for name in names]
        yield self._checked("The two plans' logits", *logits)
        speeds = []
        for name, replies in zip(names, zip(*rounds, strict=True), strict=True):
            speeds.append([reply.tokens_per_s for reply in replies])
            yield (
                f"{name}, with {self._workers[name].call('about')}: {_spread(speeds[-1])}, "
                f"first token in {replies[0].first_token_s:.3f} s."
            )
        yield f"Context on demand changes the speed by **{median(speeds[0]) / median(speeds[1]) - 1:+.1%}**."

    def _turns(self, name: str) -> Iterator[str]:
        """The last turn is then read from cold for another owner, which checks all that came before."""
        sizes, call = self._sizes, self._workers[name].call

        def ask(prompt: Tokens, owner: str = "") -> Reply:
            reply: Reply = call("reply", [prompt], _TURN_ANSWER_TOKENS, 2, owner)
            return reply

        def turn(prompt: Tokens, reply: Reply, subject: int) -> list[int]:
            return [*prompt, *reply.answers[0], CLOSER, *self._chat(name, subject, sizes.turn - 1)]

        def line(title: str, prompt: Tokens, reply: Reply) -> str:
            return (
                f"{title}: {len(prompt) - reply.reused_tokens:,} of {len(prompt):,} tokens computed, first "
                f"token in {reply.first_token_s:.3f} s, with {reply.residents:,} experts on the card."
            )

        yield f"It has {call('about')}."
        cold = ask(history := self._chat(name, 1, sizes.history))
        yield line("From cold", history, cold)
        reused = ask(second := turn(history, cold, 3))
        yield line(f"A turn of {sizes.turn}", second, reused)
        before = call("logits", [second], reused.answers)
        other = ask(question := self._chat(name, 4, sizes.short))
        yield line("Another chat, which parks it", question, other)
        left, host_bytes = call("park")
        yield f"That left {left:,} tokens on the card. With all parked, RAM has {format_size(host_bytes)}."
        restored = ask(third := turn(second, reused, 5))
        yield f"It is back in **{restored.resumed_s:.3f} s**. {line('Its next turn', third, restored)}"
        yield self._checked(
            "Logits before and after parking", before, call("logits", [second], reused.answers)
        )
        after = call("logits", [third], restored.answers)
        yield self._chosen("That turn's tokens", restored.answers, after)
        fresh = ask(third, "another")
        yield line("That turn from cold", third, fresh)
        yield self._checked(
            "Logits against cold", after, call("logits", [third], restored.answers, "another")
        )
        cold_s = min(cold.first_token_s, fresh.first_token_s)
        yield (
            f"Of the shorter cold time, a turn takes **{reused.first_token_s / cold_s:.1%}**, "
            f"and one that was parked {restored.first_token_s / cold_s:.1%}."
        )
        call("forget")

    def _longest(self, name: str) -> Iterator[str]:
        sizes, call = self._sizes, self._workers[name].call
        prompt = self._chat(name, 6, sizes.longest)
        reply = call("reply", [prompt], sizes.answer // 2, sizes.warm_up)
        yield (
            f"{len(prompt) - reply.reused_tokens:,} tokens take **{reply.first_token_s:.1f} s**. It then "
            f"decodes at {reply.tokens_per_s:,.1f}, with {reply.residents:,} experts on the card."
        )
        yield self._chosen("Its tokens", reply.answers, call("logits", [prompt], reply.answers))

    def _memory(self, name: str) -> Iterator[str]:
        """The card's at its peak, less what is left once that side has ended."""
        self._workers[name].close()
        peak_bytes = max(self._readings) - self._setting.memory.settled_bytes()
        yield f"Its peak was **{peak_bytes / MIB:,.0f} MiB** of the card's {_CARD_BYTES // MIB:,}."
        if peak_bytes > _CARD_BYTES:
            self.failures.append(f"{name} took more than its card has.")

    def _together(self, name: str, peer: Worker | None = None) -> Iterator[str]:
        """llama.cpp is fed our answers, and so sees nearly the same routing."""
        sizes, call = self._sizes, self._workers[name].call
        prompts = [self._chat(name, 1 + n, sizes.short) for n in range(PARALLEL)]
        counts, bare, one, four = (sizes.answer, sizes.warm_up), [], [], []
        for _ in range(sizes.rounds):
            four.append((batch := call("reply", prompts, *counts)).tokens_per_s)
        for _ in range(3 * sizes.rounds):  # since the difference is small
            one.append((lone := call("reply", prompts[:1], *counts)).tokens_per_s)
            tokens, speed = call("bare", prompts[0], *counts)
            bare.append(speed)
        logits = call("logits", prompts, batch.answers)
        alone = [call("logits", [p], [answer]) for p, answer in zip(prompts, batch.answers, strict=True)]
        yield f"It has {call('about')}."
        yield self._checked("Logits together and alone", logits, np.stack(alone, 1).reshape(logits.shape))
        yield self._chosen("The scheduler's tokens", batch.answers, logits)
        same = sum(a == b for a, b in zip(tokens, lone.answers[0], strict=True))
        yield f"A bare loop: {_spread(bare)}. A lone request has {same}/{len(tokens)} of its tokens."
        yield f"A lone request: {_spread(one)}, or **{median(one) / median(bare) - 1:+.1%}**."
        yield f"Four: {_spread(four)}, or **{median(four) / max(median(one), median(bare)):.2f}×** one."
        for flags in _THEIR_FLAGS if peer else ():
            assert peer
            count = flags.sequences
            peer.call("open", sizes.short + sizes.answer, flags)
            theirs = peer.call("together", prompts[:count], batch.answers[:count], sizes.warm_up)
            ours, mine = (four, logits) if count > 1 else (one, alone[0])
            check = self._checked("Logits", mine, theirs.logits)
            yield (
                f"llama.cpp `{flags}`: {theirs.tokens_per_s:,.1f}, of which ours is "
                f"**{median(ours) / theirs.tokens_per_s:.2f}×**. {check}"
            )

    def _chat(self, name: str, subject: int, length: int) -> list[int]:
        """Messages, and the opening of an answer."""
        vocabulary = self._setting.file(_SIDES[name].model).vocabulary
        assert vocabulary
        tokens = sequence(vocabulary, subject, length)
        for end in range(length - 1 - _OPENER_TOKENS, 0, -self._sizes.message):
            tokens[end] = CLOSER
        return tokens

    def _checked(self, title: str, one: Logits, other: Logits) -> str:
        holds, figures = compare(one, other)
        if not holds:
            self.failures.append(f"{title}: {figures}")
        return f"{title}: {'the same bits' if holds and np.array_equal(one, other) else figures}."

    def _chosen(self, title: str, answers: Sequence[Tokens], logits: Logits) -> str:
        """Random logits have near ties at the top, so some choices may differ."""
        same = int((np.transpose(answers).ravel()[: len(logits)] == logits.argmax(axis=1)).sum())
        if not (holds := 2 * same > len(logits) and np.isfinite(logits).all()):
            self.failures.append(f"{title} are not those of the logits.")
        return f"{title}: {same}/{len(logits)} are the logits' choices{'' if holds else ', WRONG'}."


def _spread(speeds: Sequence[float]) -> str:
    return f"{median(speeds):,.1f} ({min(speeds):,.1f} to {max(speeds):,.1f})"
