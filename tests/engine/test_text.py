from dataclasses import replace

import pytest
from gguf import TokenType

from strata_compile.engine.text import TextStream
from support.vocabularies import byte_level_keys, sentencepiece_keys, tokenizer_of


def parts(stream, ids):
    """The reasoning and the answer."""
    return tuple(map("".join, zip(*map(stream.add, ids), stream.add(None, last=True), strict=True)))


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
        pieces.append(stream.add(ids.pop(0), last=not ids)[1])
    assert ("".join(pieces), stream.stopped) == (shown, shown != text)
    assert any(pieces[:-1])


@pytest.mark.parametrize("prompt", ["a tide", "a 潮", "a\n", "a "])
def test_a_continuation_keeps_its_first_space(prompt):
    tokenizer = tokenizer_of(sentencepiece_keys())
    stream = TextStream(tokenizer, [], False, tokenizer.encode(prompt))
    assert parts(stream, tokenizer.encode("tide\n汐  a"))[1] == " tide\n汐  a"


@pytest.mark.parametrize(
    ("tokens", "shown"),
    [
        (["a", "<0x0A>", "<0xE6>", "a", "▁", "a"], "a\n\ufffda a"),
        (["a", "<0xE6>", "<0xBD>"], "a\ufffd\ufffd"),
        (["a", "<0xEF>", "<0xBF>", "<0xBD>"], "a\ufffd"),
    ],
    ids=["stray", "cut short", "the replacement character itself"],
)
def test_bytes_that_make_no_character_are_marked_and_lose_no_text(tokens, shown):
    tokenizer = tokenizer_of(sentencepiece_keys())
    assert (
        parts(TextStream(tokenizer, [], False), map(tokenizer.codec.pipeline.token_to_id, tokens))[1] == shown
    )


def test_only_the_final_channel_is_the_answer(tokenizer):
    reply = (
        "<|channel|>analysis<|message|>Add them.<|end|><|start|>assistant<|channel|>final<|message|>It is 4"
    )
    for special, stops, expected in ((False, ["them"], ("Add them.", "It is 4")), (True, [], ("", reply))):
        stream = TextStream(tokenizer, stops, special)
        assert parts(stream, tokenizer.encode(reply, add_special_tokens=False)) == expected


def test_a_special_token_stays_hidden_from_a_stop_string_that_is_part_of_it(tokenizer):
    stream = TextStream(tokenizer, ["<|", "start"], special=False)
    assert parts(stream, tokenizer.encode("the<|im_start|> tide"))[1] == "the tide"


@pytest.mark.parametrize("kind", [TokenType.USER_DEFINED, TokenType.CONTROL, None])
@pytest.mark.parametrize(
    ("phase", "reply", "wanted"),
    [
        ("start", "\n<think>\nSTOP 潮\n\nb\n</think>\n\n  c STOP d", ("STOP 潮\n\nb", "  c ")),
        ("start", "<think>\n\n</think>\n\nc", ("", "c")),
        ("start", "<think>a </th", ("a </th", "")),
        ("start", " <thin air", ("", " <thin air")),
        ("start", "<th", ("", "<th")),
        ("opened", "\na\n</think>\n\nc", ("a", "c")),
        ("reasoning", "\na</think>c", ("\na", "c")),
        ("answer", "\n c", ("", "\n c")),
    ],
)
def test_reasoning_comes_apart_from_the_answer(kind, phase, reply, wanted):
    tokenizer = tokenizer_of(byte_level_keys(dict.fromkeys(["<think>", "</think>"], kind) if kind else None))
    tokenizer = replace(tokenizer, chat_templates={"default": "</think>"})
    stream, ids, pieces = TextStream(tokenizer, ["STOP"], False, (), phase), tokenizer.encode(reply), []
    while ids and not stream.stopped:
        pieces.append(stream.add(ids.pop(0), last=not ids))
    assert tuple(map("".join, zip(*pieces, strict=True))) == wanted


def test_tags_are_text_when_quoted_within_the_answer_or_outside_a_chat():
    tokenizer = tokenizer_of(byte_level_keys(dict.fromkeys(["<think>", "</think>"], TokenType.USER_DEFINED)))
    quoting = tokenizer.encode_plain("a</think>b") + tokenizer.encode("</think>c<think>d</think>")
    assert parts(TextStream(tokenizer, [], False, (), "opened"), quoting) == (
        "a</think>b",
        "c<think>d</think>",
    )
    reply = "<think>a</think>b"
    for special, phase in ((False, None), (True, "start")):
        assert parts(TextStream(tokenizer, [], special, (), phase), tokenizer.encode(reply)) == ("", reply)


@pytest.mark.parametrize("reply", ["<think> is a tag.", "\n<think>a</think>b"])
def test_an_answer_may_start_by_quoting_the_opening_tag(reply):
    tokenizer = tokenizer_of(byte_level_keys(dict.fromkeys(["<think>", "</think>"], TokenType.USER_DEFINED)))
    assert parts(TextStream(tokenizer, [], False, (), "start"), tokenizer.encode_plain(reply)) == ("", reply)


def test_an_opening_tag_may_be_a_token_and_a_word():
    tokenizer = tokenizer_of(byte_level_keys(dict.fromkeys(["<|channel>", "<channel|>"], TokenType.CONTROL)))
    ids = tokenizer.encode("<|channel>thought\na<channel|>b")
    assert parts(TextStream(tokenizer, [], False, (), "start"), ids) == ("a", "b")
