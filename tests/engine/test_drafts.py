"""Drafts change how many passes an answer takes, and nothing else."""

import json
from collections import Counter
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import product
from random import Random

import numpy as np
import pytest

from strata_compile.engine import Sampling
from strata_compile.engine.decoder import Request
from strata_compile.engine.drafts.pace import Pace
from strata_compile.engine.generator import Generator
from strata_compile.engine.grammar import GrammarError, Grammars
from strata_compile.engine.opening import open_model
from strata_compile.formats.kernels.batch import Mode
from strata_compile.formats.tokenizer import open_tokenizer
from strata_compile.runtime.cpu.operators.match import find_match
from strata_compile.runtime.model.language_model import CacheFullError
from strata_compile.runtime.model.steps import Feed
from support.artifacts import machine_file_for
from support.command import run
from support.family_models import FLASH_NEXT, HIDDEN, HYBRIDS, VOCABULARY, draft_layer, write_model
from support.scheduling import answer, logged_steps, scheduler_of

A, B, C = LIKELY = [3 + ord(letter) for letter in "abc"]
PROMPT = Random(0).choices(LIKELY, k=54)  # so that answers cross a page's end
WITH_LAYER = (*HYBRIDS, FLASH_NEXT)


@pytest.fixture(scope="module")
def artifacts(tmp_path_factory):
    """The models mostly say one of three letters, so that even a random layer's drafts are often right."""

    @cache
    def artifact(architecture):
        folder = tmp_path_factory.mktemp(architecture)
        embedding, head = np.random.default_rng(1).standard_normal((2, VOCABULARY, HIDDEN)) / 4
        head *= np.where(np.isin(np.arange(VOCABULARY), LIKELY), 1, 0.01)[:, None]
        head[C] = -head[A] - head[B]
        own = draft_layer(architecture) if architecture in WITH_LAYER else {"tensors": {}}
        own["tensors"] |= {"token_embd.weight": np.float16(embedding), "output.weight": np.float16(head)}
        inputs = "--machine", machine_file_for(folder), "--context", 128, "--cpu-share", 0, "--max-experts", 9
        inputs += "--draft", "mtp" if architecture in WITH_LAYER else "auto"
        outcome = run("build", write_model(folder, architecture, **own), *inputs, "-o", folder / "artifact")
        assert outcome.status == 0, outcome.stderr
        return folder / "artifact"

    return artifact


@pytest.fixture(autouse=True)
def _any_window(monkeypatch):
    """Whatever passes take here."""
    random = Random(0)
    monkeypatch.setattr(Pace, "window", lambda _, chances, ahead: random.randint(1, len(chances)))
    monkeypatch.setattr(Pace, "ahead", lambda _, chances: random.randint(0, 3))


@pytest.fixture(scope="module")
def lm(artifacts):
    with open_model(artifacts("qwen35moe"), backend="cpu", sequences=4) as opened:
        yield opened


@pytest.fixture(scope="module")
def tokenizer(artifacts):
    return open_tokenizer(str(artifacts("qwen35moe").parent / "qwen35moe.gguf"))


def answered(lm, source, count=30, prompt=PROMPT, **options):
    with closing(scheduler_of(lm, draft=source)) as scheduler:
        return answer(scheduler, prompt, count, **options)


@pytest.mark.parametrize("architecture", ["qwen3moe", "gpt-oss", *WITH_LAYER])
@pytest.mark.stand_in_sweep(architecture=["qwen3moe"])
def test_every_source_gives_the_same_greedy_tokens(artifacts, backend, architecture):
    with open_model(artifacts(architecture), backend=backend) as lm:
        plain, expected = answered(lm, "off")
        assert plain.drafted_tokens == 0
        for source in ["lookup", "mtp", "auto"] if architecture in WITH_LAYER else ["lookup"]:
            steps = logged_steps(lm)
            request, tokens = answered(lm, source)
            assert tokens == expected
            assert 0 < request.accepted_tokens < request.drafted_tokens
            assert sum(mode != Mode.PROMPT for mode, _ in steps) <= len(tokens) - request.accepted_tokens + 2
        assert lm.held_blocks == 0


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(temperature=0.3, top_k=3, seed=1),
        Sampling(repetition_penalty=3, logit_bias=dict.fromkeys(range(40, 44), 0.01)),
        Sampling(presence_penalty=0.2, frequency_penalty=0.05, logit_bias={A: 0.1}),
    ],
)
@pytest.mark.stand_in_sweep(sampling=[])
def test_a_seed_penalties_and_log_probabilities_are_those_without_drafts(artifacts, backend, sampling):
    results = []
    with open_model(artifacts(FLASH_NEXT), backend=backend) as lm:
        for source in ("off", "auto"):
            with closing(scheduler_of(lm, draft=source)) as scheduler:
                scheduler.add(request := Request(PROMPT[:9], 16, sampling, logprobs=2))
                results.append([])
                while scheduler.is_busy:
                    results[-1] += [(token, request.latest_logprobs) for _, token in scheduler.step()]
    assert results[0] == results[1]
    assert request.accepted_tokens


@pytest.mark.parametrize("source", ["lookup", "mtp"])
def test_a_schema_holds_through_drafts(lm, tokenizer, source):
    schema = {
        "type": "array",
        "items": {"type": "string", "pattern": "^[abc]{3,5}$"},
        "minItems": 6,
        "maxItems": 6,
        "x-guidance": {"whitespace_flexible": False},
    }
    grammar = Grammars(tokenizer, VOCABULARY).compile(f"start: %json {json.dumps(schema)}")
    prompt, answers = tokenizer.encode('["abc","aab"]<|im_end|>["'), []
    for each in ("off", source):
        with closing(scheduler_of(lm, draft=each)) as scheduler:
            generator = Generator(scheduler, tokenizer)
            answers.append("".join(piece.text for piece in generator.generate(prompt, 100, grammar=grammar)))
    assert answers[0] == answers[1]
    assert len(json.loads(answers[1])) == 6
    assert generator.request.accepted_tokens


def test_a_grammar_that_is_too_complex_after_a_draft_fails_only_an_answer_that_goes_there(lm, tokenizer):
    rules = [f'r{n}: x x "{n}"' for n in range(2500)]
    choices = " | ".join(rule.partition(":")[0] for rule in rules)
    text = "\n".join([f'start: /[ac]/+ ("b" ({choices}))?', "x: /[0-9]/", *rules])
    options = {"prompt": [A, A, B] * 9, "grammar": Grammars(tokenizer, VOCABULARY).compile(text)}
    request, tokens = answered(lm, "lookup", 6, sampling=Sampling(logit_bias={A: 100}), **options)
    assert tokens == [A] * 6
    assert request.drafted_tokens > request.accepted_tokens
    with pytest.raises(GrammarError, match="2501 items"):
        answered(lm, "lookup", 6, sampling=Sampling(logit_bias={B: 100}), **options)


def test_an_answer_that_stops_among_its_drafts_is_reused_up_to_there(lm):
    _, whole = answered(lm, "off")
    for count in range(2, 14):
        with closing(scheduler_of(lm, draft="auto")) as scheduler:
            scheduler.add(request := Request(PROMPT, 30))
            tokens = []
            while len(tokens) < count:
                tokens += [token for _, token in scheduler.step()]
            scheduler.end(request)
            following, more = answer(scheduler, PROMPT + tokens, 4)
        assert tokens + more == whole[: count + 4]
        assert following.reused_tokens == len(PROMPT) + count - 1


def test_answers_that_run_together_share_the_window(lm):
    prompts = [PROMPT[n:] for n in range(3)]
    with closing(scheduler_of(lm, draft="auto")) as scheduler:
        answers = {Request(prompt, 12 + 5 * n, owner=str(n)): [] for n, prompt in enumerate(prompts)}
        for request in answers:
            scheduler.add(request)
        while scheduler.is_busy:
            for request, token in scheduler.step():
                answers[request].append(token)
    for request, tokens in answers.items():
        assert tokens == answered(lm, "off", request.max_tokens, request.prompt)[1]
        assert request.accepted_tokens


def test_look_up_sees_the_whole_text_of_an_answer_that_was_reused_and_parked(lm, monkeypatch):
    verify, found = lm.verify, []

    def once_without_room(feeds, draws, *rest):
        if len(found) == 3 and len(feeds) == 2 and not parked:
            if len(draws) == 2:
                parked.append(feeds[1].sequence)
                lm.write_history(feeds[1].sequence, [0] * lm.context)
            raise CacheFullError("no page")
        found.append(verdicts := verify(feeds, draws, *rest))
        for task, verdict in zip(scheduler._decoding, verdicts, strict=True):
            *history, token = task.tokens + verdict.tokens
            assert verdict.matched == find_match(np.int32(history), token)[0]
        return verdicts

    with closing(scheduler_of(lm, draft="lookup")) as scheduler:
        answer(scheduler, PROMPT, 1)
        lm.write_history(sequence := lm.new_sequence(), [0] * lm.context)
        lm.free(sequence)
        monkeypatch.setattr(lm, "verify", once_without_room)
        monkeypatch.setattr(scheduler._conversations, "make_room", lambda: False)
        requests, parked = [Request([*PROMPT, each], 20) for each in (A, B)], []
        for request in requests:
            scheduler.add(request)
        while scheduler.is_busy:
            assert all(isinstance(token, int) for _, token in scheduler.step())
    assert parked and requests[0].reused_tokens and requests[1].accepted_tokens


def test_drafts_end_with_the_context(lm):
    prompt = (PROMPT * 3)[: lm.context - 9]
    assert answered(lm, "auto", 9, prompt)[1] == answered(lm, "off", 9, prompt)[1]


def test_no_request_fails_for_the_memory_of_its_drafts(lm, monkeypatch):
    expected, verify, refused = answered(lm, "off")[1], lm.verify, []

    def without_room(feeds, draws, ahead, looks_up):
        if len(draws) == len(feeds) and not ahead:
            return verify(feeds, draws, ahead, looks_up)
        refused.append(feeds)
        raise CacheFullError("no page")

    monkeypatch.setattr(lm, "verify", without_room)
    assert answered(lm, "auto")[1] == expected
    assert refused


def _misfit(lm, source):
    """Pearson's statistic for the answers of three tokens, against the model's own probabilities."""
    letters = {"lookup": "aacccbccabccbb", "mtp": "aababbababaabc"}[source]  # after which it is often right
    prompt, answers = [LIKELY["abc".index(letter)] for letter in letters], 1500
    sampling = Sampling(temperature=1.5, logit_bias=dict.fromkeys(LIKELY, 100))
    with closing(scheduler_of(lm, draft=source, snapshots=False)) as scheduler:
        results = [answer(scheduler, prompt, 3, sampling=replace(sampling, seed=n)) for n in range(answers)]
    assert sum(request.accepted_tokens for request, _ in results) > answers / 10
    counts, statistic = Counter(tuple(tokens) for _, tokens in results), 0.0
    for tokens in product(LIKELY, repeat=3):
        sequence = lm.new_sequence()
        weights = np.exp(lm.logits([Feed(sequence, [*prompt, *tokens[:2]], 3)], Mode.PROMPT) / 1.5)
        lm.free(sequence)
        expected = answers * np.prod(weights[range(3), tokens] / weights[:, LIKELY].sum(axis=1))
        statistic += (counts[tokens] - expected) ** 2 / expected
    return statistic


@pytest.mark.exhaustive
@pytest.mark.parametrize("source", ["lookup", "mtp"])
def test_sampled_answers_keep_their_distribution_and_a_biased_rule_would_not(lm, source, monkeypatch):
    bound = 54.05  # with 26 degrees of freedom, exceeded once in a thousand
    assert _misfit(lm, source) < bound
    sample, random = lm._executor.sample, Random(0)

    def with_a_second_chance(batch, draws):
        """The usual slip: after a rejection, the token is drawn anew without leaving the draft out."""
        chosen, (_, *drafts) = sample(batch, draws), batch.feeds[0].tokens
        if chosen[: len(drafts)] == drafts:
            return chosen
        return sample(batch, [replace(draw, uniform=random.random()) for draw in draws])

    monkeypatch.setattr(lm._executor, "sample", with_a_second_chance)
    assert _misfit(lm, source) > bound
