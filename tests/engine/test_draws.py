"""Grammars, penalties, biases and logprobs, on a tiny model that says anything."""

import json
import re
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from strata_compile.engine import Sampling
from strata_compile.engine.decoder import Request
from strata_compile.engine.generator import Generator
from strata_compile.engine.grammar import GrammarError, Grammars
from strata_compile.engine.opening import open_model
from strata_compile.formats.errors import InputError
from strata_compile.formats.tokenizer.tokenizer import from_pipeline
from support.scheduling import scheduler_of
from support.stand_in.machines import devices_like_the_card_at_hand

PROMPT = list(range(40, 53))


@pytest.fixture(scope="module")
def generator(talker):
    with open_model(talker.artifact(6), backend="cpu") as lm:
        yield Generator(scheduler_of(lm), talker.tokenizer)


def together(scheduler, *requests):
    results = defaultdict(list)
    for request in requests:
        scheduler.add(request)
    while scheduler.is_busy:
        for request, result in scheduler.step():
            results[request].append(result)
    return [results[request] for request in requests]


@pytest.mark.parametrize(("presence", "frequency"), [(0, 0), (2, 0), (0, 1.5), (-2, 0.75)])
def test_penalties_count_the_answer_and_not_the_prompt(talker, generator, presence, frequency):
    bias, wanted = {PROMPT[0]: 6.0, PROMPT[1]: 5.0, talker.tokens(PROMPT, 1)[0]: -100.0}, []
    for _ in range(10):
        scores = talker.exact.logits(PROMPT + wanted)[-1].copy()
        counts = np.bincount(np.array(wanted, int), minlength=len(scores))
        scores[list(bias)] += list(bias.values())
        wanted.append(int((scores - frequency * counts - presence * (counts > 0)).argmax()))
    sampling = Sampling(presence_penalty=presence, frequency_penalty=frequency, logit_bias=bias)
    assert [piece.token for piece in generator.generate(PROMPT, 10, sampling)] == wanted


def test_logprobs_are_the_models_own_and_change_no_token(talker, generator):
    sampling = Sampling(temperature=2, repetition_penalty=2, logit_bias={50: 3}, top_k=9, seed=1)
    plain, pieces = (list(generator.generate(PROMPT, 5, sampling, logprobs=each)) for each in (None, 3))
    assert [replace(piece, logprobs=None) for piece in pieces] == plain
    rows = talker.exact.logits(PROMPT + [piece.token for piece in pieces[:-1]])[-5:]
    for piece, row in zip(pieces, rows - np.logaddexp.reduce(rows, axis=1, keepdims=True), strict=True):
        tokens, logprobs = zip(*piece.logprobs.likeliest, strict=True)
        assert list(tokens) == np.argsort(-row)[:3].tolist()
        assert [piece.logprobs.chosen, *logprobs] == pytest.approx(row[[piece.token, *tokens]], abs=0.05)
    assert next(generator.generate(PROMPT, 1, logprobs=0)).logprobs.likeliest == ()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"presence_penalty": 2.5}, "presence-penalty is 2.5"),
        ({"frequency_penalty": float("nan")}, "frequency-penalty is nan"),
        ({"logit_bias": [1]}, "logit_bias is a list"),
        ({"logit_bias": {"7": 1}}, "the key '7'"),
        ({"logit_bias": {-1: 1}}, "the key -1"),
        ({"logit_bias": {7: float("inf")}}, "inf for token 7"),
        ({"logit_bias": {10**6: 1}}, "token 1000000, which is not among"),
    ],
)
def test_a_bad_setting_is_refused_by_name(generator, options, cause):
    with pytest.raises(InputError, match=cause):
        generator.decoder.add(Request(PROMPT, 1, Sampling(**options)))


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_each_request_of_a_batch_follows_its_own_grammar(talker, stand_in, kind):
    if kind == "cuda":
        stand_in(devices_like_the_card_at_hand(1))
    with open_model(talker.artifact(6), backend=kind, sequences=4) as lm:
        scheduler = scheduler_of(lm)
        grammars = Generator(scheduler, talker.tokenizer).grammars
        digits, word = grammars.compile("start: /[0-9]{4}/"), grammars.compile('start: "é" /[x-z]/')
        *bound, free = together(
            scheduler,
            Request(PROMPT, 9, grammar=digits),
            Request(PROMPT, 9, Sampling(temperature=1, seed=0), grammar=digits),
            Request(PROMPT, 9, grammar=word, logprobs=1),
            Request(PROMPT, 5),
        )
    assert re.fullmatch(r"\d{4} \d{4} é[x-z]", " ".join(map(talker.tokenizer.decode, bound)))
    assert free == talker.tokens(PROMPT, 5)


def test_an_answer_ends_where_its_grammar_does(generator):
    grammar = generator.grammars.compile('start: "<|im_end|>"')  # as text, a token for each character
    for most, text, ending in [(20, "<|im_end|>", "stop"), (10, "<|im_end|>", "stop"), (4, "<|im", "length")]:
        pieces = list(generator.generate(PROMPT, most, grammar=grammar))
        assert ("".join(each.text for each in pieces), len(pieces), pieces[-1].ending) == (
            text,
            len(text),
            ending,
        )


def test_a_stop_token_comes_only_where_the_text_is_whole(generator):
    eager = Sampling(logit_bias=dict.fromkeys(generator.stop_tokens, 100))
    pieces = list(generator.generate(PROMPT, 20, eager, grammar=generator.grammars.compile("start: /x{3,}/")))
    assert ([piece.text for piece in pieces], pieces[-1].ending) == (["x", "x", "x", ""], "stop")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "minLength"),
        ({"$ref": "#/$defs/absent"}, "absent"),
    ],
)
def test_a_grammar_that_does_not_compile_is_refused_with_its_cause(generator, schema, cause):
    with pytest.raises(InputError, match=cause):
        generator.grammars.compile(f"start: %json {json.dumps(schema)}")


def test_a_grammar_that_fails_later_ends_its_request_alone(talker):
    with open_model(talker.artifact(6), backend="cpu", sequences=2) as lm:
        scheduler = scheduler_of(lm)
        dead_end = Generator(scheduler, talker.tokenizer).grammars.compile(
            'start: /[0-9]/ /[a-c]/ no\nno: no "x"'
        )
        failed, free = together(scheduler, Request(PROMPT, 9, grammar=dead_end), Request(PROMPT, 6))
    assert isinstance(failed[-1], GrammarError)
    assert free == talker.tokens(PROMPT, 6)


def test_a_tokenizer_that_adds_a_space_and_pads_its_vocabulary_spells_forced_text_exactly():
    pieces = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    pipeline = Tokenizer(
        models.BPE({text: n for n, text in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    )
    pipeline.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    pipeline.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    pipeline.add_special_tokens(["</s>"])
    tokenizer, tokens = from_pipeline(pipeline, {}, {}, [0], {}), []
    grammar = Grammars(tokenizer, 300).compile('start: "a aé" /./')
    for _ in range(20):
        tokens.append(int(np.flatnonzero(np.unpackbits(grammar.allowed(), bitorder="little"))[-1]))
        if grammar.take(tokens[-1]):
            break
    assert tokenizer.decode(tokens) == "a aéa"
    with pytest.raises(InputError, match="lacks a stop token"):
        Grammars(replace(tokenizer, stop_tokens=frozenset()), 300).compile('start: "a"')
