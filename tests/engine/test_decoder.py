"""The token loop on the compiled model."""

import random
from itertools import islice

import numpy as np
import pytest

from strata_compile.engine import Sampling
from strata_compile.engine.decoder import CompiledDecoder
from strata_compile.engine.generator import Generator
from strata_compile.engine.opening import open_model
from strata_compile.formats.batch import Mode
from strata_compile.formats.errors import InputError, StrataError
from strata_compile.runtime.model.steps import Feed
from support.answers import Talker
from support.artifacts import build_for
from support.family_models import HIDDEN, write_model

CHUNK, CONTEXT = 10, 128
TEXT, PROMPT = list(range(40, 130)), list(range(40, 53))


@pytest.fixture(scope="module")
def generator(talker):
    with open_model(talker.artifact(6), backend="cpu") as lm:
        yield Generator(CompiledDecoder(lm), talker.tokenizer)


def tokens(generator, prompt, count=10, **options):
    return [piece.token for piece in generator.generate(prompt, count, Sampling(**options))]


def first(decoder, prompt, count, wanted=lambda: True):
    return list(islice(decoder.tokens(prompt, Sampling(), wanted), count))


def next_logits(lm, sequence):
    """They depend on every key and value that the sequence holds."""
    return lm.logits([Feed(sequence, [5])], Mode.DECODE)


def counted(lm):
    """A list that grows by the rows of each of a prompt's steps."""
    sizes, step = [], lm._step

    def counting(feeds, mode, run):
        sizes.extend([len(feeds[0].tokens)] * (mode == Mode.PROMPT))
        return step(feeds, mode, run)

    lm._step, lm.most_rows = counting, CHUNK
    return sizes


def test_any_common_start_is_reused_and_changes_no_bit(talker, backend):
    answer = talker.tokens(TEXT[:13], 3)
    turns = [
        (TEXT[:13], [6, 7]),
        ([*TEXT[:13], *answer, *TEXT[16:35]], [7, 7, 8]),  # the answer comes back, and is computed again
        (TEXT[:35], [7, 7, 8]),
        (TEXT[:35], [1]),
        (TEXT[:30], [1]),
        (TEXT[:70], [10, 10, 10, 10]),
        ([*TEXT[:66], 9], [1]),
        ([9, *TEXT[1:11]], [5, 6]),
    ]
    with open_model(talker.artifact(6), backend=backend, sequences=2) as lm:
        reusing, fresh, sizes = CompiledDecoder(lm), CompiledDecoder(lm), counted(lm)
        for prompt, chunks in turns:
            sizes.clear()
            lm.most_rows = CHUNK
            found = first(reusing, prompt, 3)
            assert (sizes, reusing.reused_tokens) == (chunks, len(prompt) - sum(chunks))
            lm.most_rows = CONTEXT
            fresh.forget()
            assert (first(fresh, prompt, 3), fresh.reused_tokens) == (found, 0)
            np.testing.assert_array_equal(next_logits(lm, 0), next_logits(lm, 1))


def test_a_sliding_window_is_reused_as_far_as_it_reaches(tmp_path):
    talker, choose, reused = Talker(tmp_path, "gpt-oss"), random.Random(0), set()
    text = [choose.randrange(35, 130) for _ in range(250)]
    with open_model(talker.artifact(context=256), backend="cpu", sequences=2) as lm:
        reusing, fresh = CompiledDecoder(lm), CompiledDecoder(lm)
        for length in (100, 140, 240, 235, 70, 200):
            fresh.forget()
            assert first(reusing, text[:length], 4) == first(fresh, text[:length], 4)
            np.testing.assert_array_equal(next_logits(lm, 0), next_logits(lm, 1))
            reused.add(reusing.reused_tokens)
    assert reused == {0, 100, 140, 234, 70}


def test_an_abandoned_prompt_keeps_its_chunks(talker):
    with open_model(talker.artifact(6), backend="cpu") as lm:
        decoder, sizes = CompiledDecoder(lm), counted(lm)
        assert first(decoder, TEXT[:50], 3, lambda: len(sizes) < 2) == []
        assert (first(decoder, TEXT[:50], 3), decoder.reused_tokens) == (talker.tokens(TEXT[:50], 3), 20)


def test_sampled_and_penalised_answers_are_the_same_on_every_back_end(talker, generator, backend):
    with open_model(talker.artifact(6), backend=backend) as lm:
        ours = Generator(CompiledDecoder(lm), talker.tokenizer)
        ours.warm_up()
        assert tokens(ours, PROMPT) == talker.tokens(PROMPT, 10)
        for penalty in (0.5, 3.0):
            answer = talker.tokens(PROMPT, 10, repetition_penalty=penalty)
            assert tokens(ours, PROMPT, repetition_penalty=penalty) == answer != tokens(ours, PROMPT)
        sampled = {"repetition_penalty": 1.2, "temperature": 0.8, "top_k": 4, "seed": 5}
        assert tokens(ours, PROMPT, **sampled) == tokens(generator, PROMPT, **sampled)


def test_a_seed_repeats_an_answer(generator):
    one, again, other, *unseeded = (
        tokens(generator, PROMPT, temperature=1, seed=n) for n in (5, 5, 6, None, None)
    )
    assert one == again != other
    assert unseeded[0] != unseeded[1]


def test_tokens_come_as_often_as_the_filters_leave_them(talker, generator):
    logits, count = talker.exact.logits(PROMPT)[-1] / 0.5, 400
    kept = np.argsort(-logits)[:3]
    wanted = np.exp(logits[kept]) / np.exp(logits[kept]).sum()
    drawn = [tokens(generator, PROMPT, 1, temperature=0.5, top_k=3, seed=seed)[0] for seed in range(count)]
    assert set(drawn) == set(kept)
    assert (abs([drawn.count(token) / count for token in kept] - wanted) < 3 * (wanted / count) ** 0.5).all()


@pytest.mark.parametrize(
    "options",
    [
        {"top_p": 1e-300},
        {"min_p": 1},
        {"top_k": 1, "temperature": 1e300},
        {"temperature": 1e-5, "top_k": 10**30},
    ],
    ids="-".join,
)
def test_extreme_settings_leave_the_likeliest(talker, backend, options):
    with open_model(talker.artifact(6), backend=backend) as lm:
        generator = Generator(CompiledDecoder(lm), talker.tokenizer)
        assert tokens(generator, PROMPT, 3, **{"temperature": 9} | options) == talker.tokens(PROMPT, 3)


@pytest.mark.parametrize(
    "options", [{"temperature": float("nan")}, {"top_k": -1}, {"top_p": 0}, {"min_p": 2}, {"seed": -1}]
)
def test_sampling_out_of_range_is_refused(options):
    with pytest.raises(InputError, match=next(iter(options)).replace("_", "-")):
        Sampling(**options)


def test_an_answer_ends_at_a_stop_token_and_at_the_end_of_the_context(talker, generator, monkeypatch):
    prompt = TEXT + TEXT[: CONTEXT - len(TEXT) - 9]
    pieces, answer = list(generator.generate(prompt, 1000)), talker.tokens(prompt, 9)
    assert [piece.ending for piece in pieces] == [None] * 8 + ["length"]
    assert "".join(piece.text for piece in pieces) == talker.tokenizer.decode(answer)
    monkeypatch.setattr(generator, "stop_tokens", {answer[4]})
    *before, last = generator.generate(prompt, 1000)
    assert (len(before), last.ending) == (answer.index(answer[4]), "stop")
    assert "".join(piece.text for piece in [*before, last]) == talker.tokenizer.decode(answer[: len(before)])


@pytest.mark.parametrize("context", [1, 2, 3, 4])
def test_the_shortest_contexts_warm_up(talker, context):
    with open_model(talker.artifact(context=context), backend="cpu") as lm:
        generator = Generator(CompiledDecoder(lm), talker.tokenizer)
        generator.warm_up()
        assert context == 1 or tokens(generator, [40]) == talker.tokens([40], context - 1)


def test_logits_that_are_not_numbers_are_an_error(talker, tmp_path):
    path = write_model(tmp_path, tensors={"output_norm.weight": np.full(HIDDEN, np.nan, np.float32)})
    with (
        open_model(build_for(path, tmp_path / "artifact"), backend="cpu") as lm,
        pytest.raises(StrataError, match="not numbers"),
    ):
        tokens(Generator(CompiledDecoder(lm), talker.tokenizer), PROMPT)
