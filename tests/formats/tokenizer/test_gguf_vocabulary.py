import pytest
from gguf import TokenType

from strata_compile.engine.grammar import Grammars
from strata_compile.formats.errors import InputError
from strata_compile.formats.tokenizer import open_tokenizer
from support.family_models import CHAT_TEMPLATE, VOCABULARY, write_model
from support.vocabularies import (
    AWKWARD,
    PIECES,
    byte_level_keys,
    gemma_keys,
    sentencepiece_keys,
    tokenizer_of,
)

THE = 261  # "Ġthe"


def pieces(*names):
    return [259 + PIECES.index(name) for name in names]


def test_any_shard_or_its_folder_gives_the_tokenizer(tmp_path):
    write_model(tmp_path, split_max_tensors=9)
    for source in (max(tmp_path.iterdir()), tmp_path):
        tokenizer = open_tokenizer(str(source))
        assert tokenizer.encode("a the<|im_end|>") == [3 + ord("a"), THE, 2]
        assert tokenizer.decode(tokenizer.encode(AWKWARD)) == AWKWARD
        assert (tokenizer.chat_template, tokenizer.stop_tokens) == (CHAT_TEMPLATE, {0, 2})
        assert tokenizer.named_tokens == {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}


def test_a_vocabulary_longer_than_one_read_is_whole(tmp_path):
    added = {f"<|{'é' * (number % 40)}{number}|>": TokenType.CONTROL for number in range(4000)}
    tokenizer = open_tokenizer(str(write_model(tmp_path, keys=byte_level_keys(added))))
    assert tokenizer.encode("".join(added)) == list(range(VOCABULARY, VOCABULARY + len(added)))


@pytest.mark.parametrize(("bos", "eos"), [(True, False), (False, True), (True, True), (None, None)])
def test_the_file_says_whether_a_text_gets_bos_and_eos(bos, eos):
    flags = {"tokenizer.ggml.add_bos_token": bos, "tokenizer.ggml.add_eos_token": eos}
    tokenizer = tokenizer_of(byte_level_keys() | flags)
    assert tokenizer.encode(" the") == [0] * bool(bos) + [THE] + [2] * bool(eos)
    assert tokenizer.encode(" the", add_special_tokens=False) == [THE]


def test_added_tokens_keep_their_ids_and_some_end_an_answer():
    added = {"[PAD]": TokenType.UNUSED, "<think>": TokenType.USER_DEFINED}
    added |= dict.fromkeys(("<|return|>", "<|end|>", "<|call|>"), TokenType.CONTROL)
    pad, think, finish, end, call = range(VOCABULARY, VOCABULARY + 5)
    tokenizer = tokenizer_of(byte_level_keys(added))
    assert tokenizer.encode("<think><|end|><|call|>") == [think, end, call]
    assert tokenizer.encode("[PAD]") == [3 + byte for byte in b"[PAD]"]
    assert tokenizer.decode([pad, think, end, call + 9]) == "<think><|end|>"
    assert tokenizer.control_tokens == {0, 1, 2, finish, end, call}
    assert tokenizer.stop_tokens == {0, 2, finish, call}


def test_sentencepiece_merges_by_score_and_falls_back_on_bytes():
    tokenizer = tokenizer_of(sentencepiece_keys())
    assert tokenizer.encode("a tide") == [1, *pieces("▁a", "▁tide")]
    assert tokenizer.encode("ti ati") == [1, *pieces("▁t", "i", "▁a", "ti")]
    assert tokenizer.encode("     a") == [1, *pieces("▁▁▁", "▁▁", "▁a")]
    assert tokenizer.encode("a</s>aé") == [1, *pieces("▁a"), 2, *pieces("▁a"), 3 + 0xC3, 3 + 0xA9]
    assert tokenizer.decode(tokenizer.encode(AWKWARD, add_special_tokens=False)) == AWKWARD
    assert (tokenizer.bos_token_id, tokenizer.stop_tokens) == (1, {2})


def test_sentencepiece_puts_no_space_first_if_the_file_says_so():
    tokenizer = tokenizer_of(sentencepiece_keys() | {"tokenizer.ggml.add_space_prefix": False})
    assert tokenizer.encode("a a") == [1, *pieces("a", "▁a")]
    assert tokenizer.decode(pieces("▁a")) == " a"


def test_gemma_merges_as_listed_and_always_begins_with_bos():
    tokenizer = tokenizer_of(gemma_keys())
    assert tokenizer.encode("a tide<eos>é") == [0, *pieces("a", "▁", "ti", "de"), 1, 3 + 0xC3, 3 + 0xA9]
    assert tokenizer.decode(tokenizer.encode(" " + AWKWARD)) == "<bos> " + AWKWARD
    assert tokenizer.stop_tokens == {1, 2}


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("glm4 glm5 chatglm-bpe", "It|'S| |123|45|.\n\n| | camelCase你好|~x| \n"),
        ("minimax-m2", "It'S| |123|45|.\n\n| | camel|Case你好|~x| \n"),
        ("laguna", "It|'S| |1|2|3|4|5|.|\n\n| | camelCase你好|~x| |\n"),
        ("deepseek-llm", "It|'|S| |12345|.|\n|\n| | camelCase|你好|~|x| |\n"),
        ("deepseek-v3 joyai-llm hunyuan-dense hy_v4", "It|'S| |123|45|.\n\n| | camelCase|你好|~x| \n"),
        ("kimi-k2", "It'S| |123|45|.\n\n| | camelCase|你好|~x| \n"),
    ],
)
def test_each_pre_tokenizer_cuts_by_its_own_rule(names, words):
    for name in names.split():
        tokenizer = tokenizer_of(byte_level_keys() | {"tokenizer.ggml.pre": name})
        text = words.replace("|", "")
        cuts = tokenizer.codec.pipeline.pre_tokenizer.pre_tokenize_str(text)
        assert "|".join(text[start:end] for _, (start, end) in cuts) == words
        assert tokenizer.decode(tokenizer.encode(AWKWARD)) == AWKWARD  # so without BOS, and without NFC


def test_an_added_token_that_looks_like_a_bytes_name_is_its_own_text():
    keys = byte_level_keys()
    keys["tokenizer.ggml.token_type"][3 + 0xFC] = int(TokenType.USER_DEFINED)
    tokenizer = tokenizer_of(keys)
    assert tokenizer.encode("üé") == [3 + 0xFC, 3 + 0xC3, 3 + 0xA9]
    assert tokenizer.decode(tokenizer.encode("üé")) == "üé"
    grammar = Grammars(tokenizer, VOCABULARY).compile('start: "üé"')
    assert [grammar.take(token) for token in tokenizer.encode("üé")] == [False, False, True]


FAULTS = [
    (byte_level_keys, "pre", "new", "is 'new', and the known pre-tokenizers are gpt-2"),
    (byte_level_keys, "pre", "default", "is 'default'"),
    (byte_level_keys, "pre", None, "is missing"),
    (byte_level_keys, "model", "t5", "is 't5', and only gpt2"),
    (byte_level_keys, "merges", None, "is missing"),
    (byte_level_keys, "merges", ["q z"], "'q z' does not fit the vocabulary"),
    (byte_level_keys, "token_type", [1], f"should have {VOCABULARY} entries"),
    (byte_level_keys, "tokens", ["a", None], "should be an array of str"),
    (byte_level_keys, "eos_token_id", VOCABULARY, "outside the vocabulary"),
    (byte_level_keys, "normalizer.lowercase", True, "is True"),
    (byte_level_keys, "add_space_prefix", True, "is True"),
    (gemma_keys, "merges", None, "is missing"),
    (gemma_keys, "bos_token_id", None, "is missing"),
    (sentencepiece_keys, "scores", None, "is missing"),
    (sentencepiece_keys, "tokens", list(map(str, range(259 + len(PIECES)))), "lacks <0x00>"),
]


@pytest.mark.parametrize(("keys", "name", "value", "message"), FAULTS, ids=[fault[1] for fault in FAULTS])
def test_what_is_not_understood_is_refused_by_name(keys, name, value, message):
    with pytest.raises(InputError, match=rf"(?s)x\.gguf: tokenizer\.ggml\.{name} .*{message}.*--dense"):
        tokenizer_of(keys() | {f"tokenizer.ggml.{name}": value})


def test_half_of_a_character_is_refused():
    with pytest.raises(InputError, match=r"not valid Unicode: character 2 is '\\ud83d'"):
        tokenizer_of(byte_level_keys()).encode("a\ud83d")


def test_a_built_in_description_has_no_tokenizer():
    with pytest.raises(InputError, match=r"(?s)built-in.*--model"):
        open_tokenizer("qwen3.8-flash-next-q2_0")


def test_an_end_token_ends_an_answer_though_it_is_typed_user_defined():
    added = dict.fromkeys(["<|end_of_text|>", "</s>", "<eos>"], TokenType.USER_DEFINED)
    assert tokenizer_of(byte_level_keys(added)).stop_tokens == {0, 2, VOCABULARY, VOCABULARY + 2}


@pytest.mark.parametrize("kind", [TokenType.NORMAL, TokenType.CONTROL])
@pytest.mark.parametrize("end", ["[e~[", "<｜end▁of▁sentence｜>", "[EOS]", "[EOT]", "<|tool_response>"])
def test_a_familys_end_token_is_known_by_its_text_and_no_user_can_write_it(end, kind):
    tokenizer = tokenizer_of(byte_level_keys({end: kind, "</s>": TokenType.NORMAL}))
    assert tokenizer.stop_tokens == {0, 2, VOCABULARY}
    assert tokenizer.encode(end) == [VOCABULARY]
    assert tokenizer.encode_plain(end) == [3 + byte for byte in end.encode()]


def test_a_turns_end_and_a_calls_end_are_known_by_their_ids():
    keys = byte_level_keys(dict.fromkeys(["<|user|>", "<|assistant|>", "<|observation|>"], TokenType.CONTROL))
    keys |= {"tokenizer.ggml.eot_token_id": VOCABULARY, "tokenizer.ggml.eom_token_id": VOCABULARY + 2}
    assert tokenizer_of(keys).stop_tokens == {0, 2, VOCABULARY, VOCABULARY + 2}


def test_the_files_sampling_settings_are_read():
    stated = {"temp": 0.6000000238418579, "top_k": -1, "top_p": 95.0, "penalty_repeat": 1.5}
    with pytest.warns(UserWarning, match="top_p of 95"):
        tokenizer = tokenizer_of(byte_level_keys() | {f"general.sampling.{k}": v for k, v in stated.items()})
    assert tokenizer.sampling == {"temperature": 0.6, "top_k": 0, "repetition_penalty": 1.5}
