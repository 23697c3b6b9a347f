import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from strata_compile.formats.errors import InputError
from strata_compile.formats.tokenizer import NoTokenizerJsonError, open_tokenizer
from support.checkpoints import separate_experts, write_safetensors

WORDS = ["<s>", "</s>", "<unk>", "a", "tide", "<stop>"]
CONFIG = {
    "bos_token": {"content": "<s>", "lstrip": False, "__type": "AddedToken"},
    "eos_token": "</s>",
    "pad_token": None,
    "add_bos_token": True,
    "chat_template": "one\nline",
}


@pytest.fixture
def folder(tmp_path):
    pipeline = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    pipeline.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    pipeline.add_special_tokens(["<s>", "</s>"])
    pipeline.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    pipeline.enable_truncation(2)
    pipeline.enable_padding(length=9)
    write_safetensors(tmp_path, separate_experts(0), eos_token_id=4)
    pipeline.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, "tokenizer_config.json", CONFIG)
    return tmp_path


def write(folder, name, values):
    (folder / name).write_text(json.dumps(values))


def test_a_prompt_gets_bos_and_is_neither_cut_nor_padded(folder):
    tokenizer = open_tokenizer(str(folder))
    assert tokenizer.encode("a tide</s>a") == [0, 3, 4, 1, 3]
    assert tokenizer.encode("a", add_special_tokens=False) == [3]
    assert tokenizer.named_tokens == {"bos_token": "<s>", "eos_token": "</s>"}


def test_the_generation_configs_stop_tokens_replace_the_models(folder):
    assert open_tokenizer(str(folder)).stop_tokens == {1, 4}
    write(folder, "generation_config.json", {"eos_token_id": [5, 2]})
    assert open_tokenizer(str(folder)).stop_tokens == {1, 2, 5}


def test_tokens_that_only_the_configs_list_are_added(folder):
    listed = {str(i): {"content": f"<{i}>", "special": i == 10} for i in range(11, 5, -1)}
    more = {"added_tokens_decoder": listed, "additional_special_tokens": ["<stop>"]}
    write(folder, "tokenizer_config.json", CONFIG | more)
    tokenizer = open_tokenizer(str(folder))
    assert tokenizer.encode("<6><11>a<stop>") == [0, 6, 11, 3, 5]
    assert tokenizer.control_tokens == {0, 1, 5, 10}


def test_an_older_checkpoint_names_its_tokens_in_another_file(folder):
    (folder / "tokenizer_config.json").unlink()
    write(folder, "special_tokens_map.json", {"eos_token": "<stop>"})
    tokenizer = open_tokenizer(str(folder))
    assert (tokenizer.stop_tokens, tokenizer.chat_template) == ({4, 5}, None)


def test_templates_in_files_replace_those_in_the_config(folder):
    named = [{"name": "default", "template": "D"}, {"name": "rag", "template": "R"}]
    write(folder, "tokenizer_config.json", CONFIG | {"chat_template": named})
    assert open_tokenizer(str(folder)).chat_templates == {"default": "D", "rag": "R"}
    (folder / "chat_template.jinja").write_text("F")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("T")
    assert open_tokenizer(str(folder)).chat_templates == {"default": "F", "tool_use": "T"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_a_windows_editor_saved_read_as_clean_ones(folder, encoding):
    (folder / "chat_template.jinja").write_text("naïve\nlines", "utf-8")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).write_text((folder / name).read_text("utf-8"), encoding, newline="\r\n")
    tokenizer = open_tokenizer(str(folder))
    assert (tokenizer.encode("a tide"), tokenizer.chat_template) == ([0, 3, 4], "naïve\nlines")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("tokenizer.json", b"{", "cannot read the tokenizer"),
        ("tokenizer.json", b"", "is empty"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("chat_template.jinja", b"na\xefve", "not Unicode"),
        ("tokenizer_config.json", b'{"eos_token": 2}', "eos_token is 2"),
        ("tokenizer_config.json", b'{"chat_template": [1]}', r"chat_template is \[1\]"),
        ("generation_config.json", b'{"eos_token_id": [[2]]}', r"eos_token_id is \[\[2\]\]"),
    ],
)
def test_a_fault_is_laid_to_its_file(folder, name, data, message):
    (folder / name).write_bytes(data)
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        open_tokenizer(str(folder))


def test_a_missing_tokenizer_json_is_told_apart(folder):
    (folder / "tokenizer.json").unlink()
    with pytest.raises(NoTokenizerJsonError, match=r"no tokenizer\.json"):
        open_tokenizer(str(folder))
