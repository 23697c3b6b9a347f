import pytest
from gguf import TokenType

from strata_compile.formats.errors import InputError
from strata_compile.formats.tokenizer import open_tokenizer
from support.family_models import CHAT_TEMPLATE, VOCABULARY, write_model
from support.vocabularies import AWKWARD, PIECES, byte_level_keys, sentencepiece_keys, tokenizer_of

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


FAULTS = [
    (byte_level_keys, "pre", "kimi-k2", "is 'kimi-k2', and the known pre-tokenizers are gpt-2"),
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
    assert tokenizer_of(byte_level_keys(added)).stop_tokens == {0, 2, VOCABULARY}


def test_the_files_sampling_settings_are_read():
    stated = {"temp": 0.6000000238418579, "top_k": -1, "top_p": 95.0, "penalty_repeat": 1.5}
    with pytest.warns(UserWarning, match="top_p of 95"):
        tokenizer = tokenizer_of(byte_level_keys() | {f"general.sampling.{k}": v for k, v in stated.items()})
    assert tokenizer.sampling == {"temperature": 0.6, "top_k": 0, "repetition_penalty": 1.5}
