import pytest
from gguf import TokenType

from strata_compile.engine.text import TextStream
from support.vocabularies import byte_level_keys, sentencepiece_keys, tokenizer_of


@pytest.fixture(scope="module")
def tokenizer():
    marks = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
    return tokenizer_of(byte_level_keys(dict.fromkeys(marks, TokenType.CONTROL)))


@pytest.mark.parametrize(
    ("text", "stops", "shown"),
    [
        ("naïve 潮汐 🌊👩‍🚀 .", [], "naïve 潮汐 🌊👩‍🚀 ."),
        ("the tide, the tides 潮汐 turn", ["des 潮", "turn"], "the tide, the ti"),
        ("no aaab", ["aab"], "no a"),
        ("the tide", ["tides", ""], "the tide"),
        ("the tide<|im_start|> turns", ["<|im_start|>"], "the tide"),
        ("the tide\n<|im_start|>user turns", ["\n<|im_start|>user"], "the tide"),
    ],
)
def test_text_comes_in_whole_characters_up_to_a_stop_string(tokenizer, text, stops, shown):
    stream, ids, pieces = TextStream(tokenizer, stops, special=False), tokenizer.encode(text), []
    while ids and not stream.stopped:
        pieces.append(stream.add(ids.pop(0), last=not ids))
    assert ("".join(pieces), stream.stopped) == (shown, shown != text)
    assert any(pieces[:-1])


@pytest.mark.parametrize("prompt", ["a tide", "a 潮", "a\n", "a "])
def test_a_continuation_keeps_its_first_space(prompt):
    tokenizer = tokenizer_of(sentencepiece_keys())
    stream = TextStream(tokenizer, [], False, tokenizer.encode(prompt))
    assert "".join(map(stream.add, tokenizer.encode("tide\n汐  a"))) == " tide\n汐  a"


def test_only_the_final_channel_is_the_answer(tokenizer):
    reply = (
        "<|channel|>analysis<|message|>Add them.<|end|><|start|>assistant<|channel|>final<|message|>It is 4"
    )
    for special, stops, expected in ((False, ["them"], "It is 4"), (True, [], reply)):
        stream = TextStream(tokenizer, stops, special)
        assert "".join(map(stream.add, tokenizer.encode(reply, add_special_tokens=False))) == expected


def test_a_special_token_stays_hidden_from_a_stop_string_that_is_part_of_it(tokenizer):
    stream = TextStream(tokenizer, ["<|", "start"], special=False)
    assert "".join(map(stream.add, tokenizer.encode("the<|im_start|> tide"))) == "the tide"
