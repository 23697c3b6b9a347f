"""Real vocabularies, against llama.cpp."""

import random

import gguf
import pytest

from strata_compile.formats.tokenizer import open_tokenizer
from support.llama_cpp import prepared, token_ids
from support.sample_text import TEXT
from support.vocabularies import AWKWARD, sample, tokenizer_of

pytestmark = pytest.mark.real_model


def recorded(path):
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    assert len(texts) > 40
    return texts, [
        list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()
    ]


def in_llama_cpp(path, text, folder):
    (folder / "text").write_bytes(text.encode())
    return token_ids(path, folder / "text")


@pytest.mark.parametrize("name", ["gpt-2", "starcoder", "qwen2", "qwen35", "llama-bpe", "llama-spm"])
def test_the_ids_are_those_that_llama_cpp_recorded(name):
    path, metadata = sample(name)
    if name == "qwen35":  # recorded without the original's NFC
        metadata["tokenizer.ggml.normalizer.nfc"] = False
    tokenizer, (texts, ids) = tokenizer_of(metadata), recorded(path)
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == ids
    assert list(map(tokenizer.decode, ids)) == texts


def test_sentencepiece_without_scores_gives_the_originals_ids():
    """The converter writes one score for all where it has only tokenizer.json."""
    path, metadata = sample("llama-spm")
    tokenizer = tokenizer_of(metadata | {"tokenizer.ggml.scores": [-1000.0] * 32000})
    texts, ids = recorded(path)
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == ids


def test_sentencepiece_breaks_ties_and_places_spaces_as_llama_cpp_does(tmp_path):
    path, choose = sample("llama-spm")[0], random.Random(0)
    parts = [*"ab=-.*\n\t0▁", " ", " ", "<s>", "</s>", "<unk>", "<0x0A>", "[INST]", "the", "ana", "é", "🦙"]
    runs = (choose.choice(parts) * choose.choice([1, 1, 1, 2, 3, choose.randrange(40)]) for _ in range(9000))
    text = TEXT + AWKWARD + "".join(runs) + "end"
    assert open_tokenizer(str(path)).encode(text) == in_llama_cpp(path, text, tmp_path)


@pytest.mark.parametrize(("pre", "name"), [("gpt-4o", "gpt-2"), ("tekken", "llama-bpe")])
def test_text_is_cut_as_in_llama_cpp(pre, name, tmp_path):
    """On other models' vocabularies, since llama.cpp has no sample of these."""
    path, metadata = tmp_path / "vocabulary.gguf", sample(name)[1] | {"tokenizer.ggml.pre": pre}
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"))
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert open_tokenizer(str(path)).encode(TEXT + AWKWARD) == in_llama_cpp(path, TEXT + AWKWARD, tmp_path)


def test_granites_gguf_gives_llama_cpps_ids(tmp_path):
    path, text = prepared() / "granite-Q4_K_M.gguf", f"<|start_of_role|>{TEXT.strip()}"
    assert open_tokenizer(str(path)).encode(text) == in_llama_cpp(path, text, tmp_path)
