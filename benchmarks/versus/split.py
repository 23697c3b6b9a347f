"""A split over two halves of one card, end to end: hand-offs by peer access, and through the host."""

from collections.abc import Iterator
from contextlib import ExitStack, closing

import numpy as np

from benchmarks.cards import shared_card
from benchmarks.resident import TableError
from benchmarks.versus.setting import Setting
from benchmarks.versus.worker import Worker
from strata_compile.planner.options import PlanOptions

_SHARES, _ROUNDS, _TOKENS = "66,66", 5, 128


class Split(ExitStack):
    def __init__(self, setting: Setting) -> None:
        super().__init__()
        self._setting = setting
        self._sides = {
            value: self.enter_context(closing(Worker("benchmarks.versus.ours:Ours", _environment(value))))
            for value in "10"
        }

    def load(self) -> None:
        setting, middle = self._setting, self._setting.model.layer_count // 2
        with shared_card(_SHARES) as machine:
            options = PlanOptions(layer_split=(middle,), context=setting.work.capacity, cpu_share=0)
            artifact = setting.build(machine, options)
        setting.wait_for_weights()
        for worker in self._sides.values():
            worker.begin("load", artifact, setting.backend, setting.work, True)
        for worker in self._sides.values():
            worker.result()

    def report(self) -> Iterator[str]:
        work = self._setting.work
        prompt = work.tokens[: work.long_prompt]
        # The first round warms up.
        rounds = [
            {value: worker.call("generate", prompt, _TOKENS) for value, worker in self._sides.items()}
            for _ in range(1 + _ROUNDS)
        ]
        yield "| `STRATA_SPLIT_P2P` | hand-off | decode, tokens/s | its rounds | prompt, tokens/s |"
        yield "|---|---|--:|--:|--:|"
        for value, worker in self._sides.items():
            prompt_s, decode_s = np.array([each[value][1:] for each in rounds[1:]]).T
            rates = _TOKENS / decode_s
            yield (
                f"| {value} | {', '.join(worker.call('transports'))} | {np.median(rates):.1f} "
                f"| {rates.min():.1f} to {rates.max():.1f} | {len(prompt) / np.median(prompt_s):,.0f} |"
            )
        answers = {tuple(tokens) for each in rounds for tokens, *_ in each.values()}
        if len(answers) > 1:
            raise TableError(f"The rounds gave {len(answers)} different answers.")
        (tokens,) = answers
        yield f"\nEvery round gave the same {len(tokens)} greedy tokens, {len(set(tokens))} of them distinct."


def _environment(peer_access: str) -> dict[str, str]:
    return {"STRATA_SHARE_CARD": _SHARES, "STRATA_SPLIT_P2P": peer_access}
