"""What drafts gain over the same model without them. The two take turns, and their tokens must agree."""

import colorsys
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from statistics import median
from typing import Any

from benchmarks.resident import TableError
from benchmarks.versus.cases import Case, Ours
from benchmarks.versus.drafted import Drafted
from benchmarks.versus.routing import sequence
from benchmarks.versus.setting import Options, Setting
from benchmarks.versus.side import Work
from benchmarks.versus.worker import Worker
from strata_compile.engine.chat import encode_prompt
from strata_compile.formats.kernels.scratch import WINDOW_TOKENS
from strata_compile.formats.tokenizer import open_tokenizer
from strata_compile.formats.units import GIB

_CODE = "\n".join(map(inspect.getsource, (colorsys.rgb_to_hls, colorsys.rgb_to_hsv)))
_EDIT = "Rename the variable `maxc` to `brightest` in this code. Give all the code."
_TASKS = {
    "a code edit": f"```python\n{_CODE}```\n\n{_EDIT}",
    "prose": "Write a long story about a lighthouse keeper who finds a letter in a bottle.",
}
_GRANITE = {"all resident": {}, "half resident": {"max_experts": "50%", "cpu_share": 0}}
_FLASH_NEXT = {
    "all resident": Case("flash-next", "", Work(), (Ours(),)),
    "12 GiB": Case("flash-next", "", Work(), (Ours(),), machine="measured", card_bytes=12 * GIB),
}
_ACCEPTANCES = 0.78, 0.62, 0.2
_PROMPT_TOKENS, _ANSWER_TOKENS, _MINIATURE_TOKENS, _ROUNDS = 32, 384, 24, 3
_COLUMNS = "tokens a second without | with drafts | ratio | drafted | accepted | hit rate without | with |"


def report(options: Options) -> Iterator[str]:
    count = _MINIATURE_TOKENS if options.miniature else _ANSWER_TOKENS
    with Setting(options) as setting, ExitStack() as stack:

        def start(case: Case, inputs: Mapping[str, Any]) -> Worker:
            worker, artifact = (
                stack.enter_context(closing(Worker("drafted:Drafting", {}))),
                setting.new_path(),
            )
            inputs = {"machine": setting.machine(case), **inputs}
            worker.begin("build", setting.file(case.model).path, inputs, None, artifact)
            worker.begin("load", artifact, setting.backend)
            worker.begin("capture", setting.file(case.model).tokens(WINDOW_TOKENS))
            return worker

        cases = {name: case for name, case in _FLASH_NEXT.items() if options.wants(f"flash-next {name}")}
        pairs, real = dict[str, Sequence[Worker]](), dict[str, Worker]()
        for case in cases.values():
            setting.prepare(case)
            setting.start_file("flash-next-mtp")
        if options.granite:
            setting.prepare(case := Case("granite", "", Work(), (Ours(),)))
        setting.wait_for_quiet()
        for name, each in reversed(cases.items()):  # the machine is measured before anything else runs
            pairs[name] = (
                start(each, {}),
                start(each, {"draft_model": str(setting.file("flash-next-mtp").path)}),
            )
        if options.granite:
            real = {name: start(case, inputs) for name, inputs in _GRANITE.items()}
        for worker in (*real.values(), *(each for pair in pairs.values() for each in pair)):
            worker.finish()
        setting.tell("loaded")
        if real:
            yield from _looked_up(str(options.granite), real, count)
        if pairs:
            yield from _simulated(setting.file("flash-next").vocabulary or 0, pairs, count)
        setting.tell("ended")


def _looked_up(source: str, workers: Mapping[str, Worker], count: int) -> Iterator[str]:
    tokenizer = open_tokenizer(source)
    yield f"\n| Granite, with look-up | task | {_COLUMNS}\n|---|---|{'--:|' * 7}"
    for name, worker in workers.items():
        for task, text in _TASKS.items():
            question = encode_prompt(tokenizer, text, 4096).ids, count, tokenizer.stop_tokens
            runs = [
                [worker.call("answer", each, *question) for each in ("off", "lookup")]
                for _ in range(2 * _ROUNDS)
            ]
            _require_same(*runs[0])
            yield f"| {name} | {task} | {_figures(*zip(*runs[1:], strict=True))}"


def _simulated(vocabulary: int, pairs: Mapping[str, Sequence[Worker]], count: int) -> Iterator[str]:
    """Each side first answers freely, and then warms up on text of the same subject."""
    length = _PROMPT_TOKENS + count
    text = sequence(vocabulary, 0, (1 + _ROUNDS) * length)
    warm_up, *texts = (text[first : first + length] for first in range(0, len(text), length))
    yield f"\n| Flash-Next, simulated | acceptance | {_COLUMNS}\n|---|--:|{'--:|' * 7}"
    for name, (plain, drafting) in pairs.items():
        free = [
            each.call("answer", source, warm_up[:_PROMPT_TOKENS], 48)
            for each, source in ((plain, "off"), (drafting, "mtp"))
        ]
        if free[0].hit_rate == 1:  # the CPU's share has other bits
            _require_same(*free)
        sides = (plain, "off"), (drafting, "mtp")
        for worker, source in sides:
            worker.call("forced", source, warm_up, _PROMPT_TOKENS, _ACCEPTANCES[0])
        for acceptance in _ACCEPTANCES:
            turns = (
                [worker.call("forced", source, each, _PROMPT_TOKENS, acceptance) for worker, source in sides]
                for each in texts
            )
            without, runs = zip(*turns, strict=True)
            _require_same(without[0], runs[0])
            yield f"| {name} | {acceptance} | {_figures(without, runs)}"


def _require_same(plain: Drafted, drafted: Drafted) -> None:
    if plain.tokens != drafted.tokens:
        raise TableError("The answer with drafts is not the one without.")


def _figures(plain: Sequence[Drafted], drafted: Sequence[Drafted]) -> str:
    """Medians."""
    without, with_drafts = (median(each.tokens_per_s for each in side) for side in (plain, drafted))
    counts = median(each.drafted for each in drafted), median(each.accepted for each in drafted)
    hit_rates = (median(each.hit_rate for each in side) for side in (plain, drafted))
    cells = [f"{without:,.1f}", f"{with_drafts:,.1f}", f"**{with_drafts / without:.2f}×**"]
    return (
        " | ".join([*cells, *(f"{each:.0f}" for each in counts), *(f"{each:.1%}" for each in hit_rates)])
        + " |"
    )
