"""Real vocabularies, and Granite's Q4_K_M alone, against their originals and against llama.cpp."""

import math
import re

import gguf
import pytest

torch = pytest.importorskip("torch")

from transformers import AutoTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer  # noqa: E402

from strata_compile.formats.models.folder import LocalFolder  # noqa: E402
from strata_compile.formats.models.gguf_header import read_gguf_header  # noqa: E402
from strata_compile.integrations import load_model, load_tokenizer  # noqa: E402
from strata_compile.integrations.gguf.file import Keys  # noqa: E402
from strata_compile.integrations.gguf.source import open_gguf  # noqa: E402
from strata_compile.integrations.gguf.tokenizer import build_tokenizer  # noqa: E402
from support.artifacts import build_for  # noqa: E402
from support.llama_cpp import prepared, program, token_ids  # noqa: E402
from support.sample_text import TEXT  # noqa: E402

pytestmark = pytest.mark.real_model

AWKWARD = (
    "It'S 1234567 o'clock,  2 x\n\n3. naïve cafe\u0301 🦙 你好 HTTPServer camelCase a/b.\n/c \t\r\n   end "
)
CONTEXT = 256


def vocabulary(name):
    path = prepared() / "llama.cpp" / "models" / f"ggml-vocab-{name}.gguf"
    return path, read_gguf_header(LocalFolder(path.parent), path.name, vocabulary=True).metadata


@pytest.mark.parametrize("name", ["gpt-2", "starcoder", "qwen2", "qwen35"])
def test_the_ids_are_those_that_llama_cpp_recorded(name):
    path, metadata = vocabulary(name)
    if name == "qwen35":  # recorded without the original's NFC, which the next test covers
        metadata["tokenizer.ggml.normalizer.nfc"] = False
    tokenizer = build_tokenizer(Keys(str(path), metadata))
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    recorded = [
        list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()
    ]
    assert len(texts) > 40
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == recorded


@pytest.mark.parametrize(("name", "original"), [("qwen2", Qwen2Tokenizer), ("qwen35", Qwen3_5Tokenizer)])
def test_qwens_tokenizers_are_transformers_own(name, original):
    metadata, text = vocabulary(name)[1], TEXT + AWKWARD + "नमस्ते q\u0301x"
    ids = {token: i for i, token in enumerate(metadata["tokenizer.ggml.tokens"])}
    merges = [tuple(merge.split(" ")) for merge in metadata["tokenizer.ggml.merges"]]
    assert build_tokenizer(Keys("", metadata)).encode(text) == original(vocab=ids, merges=merges).encode(text)


def test_gpt_oss_text_is_cut_as_in_llama_cpp(tmp_path):
    """On GPT-2's vocabulary, since gpt-oss's own is not at hand."""
    metadata = vocabulary("gpt-2")[1] | {"tokenizer.ggml.pre": "gpt-4o"}
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", metadata.pop("general.architecture"))
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    (tmp_path / "text").write_bytes((TEXT + AWKWARD).encode())
    expected = token_ids(tmp_path / "vocabulary.gguf", tmp_path / "text")
    assert build_tokenizer(Keys("", metadata)).encode(TEXT + AWKWARD) == expected


def test_granites_tokenizer_is_the_original():
    dense = open_gguf(str(prepared() / "granite-Q4_K_M.gguf"))
    tokenizer, original = dense.tokenizer(), AutoTokenizer.from_pretrained(prepared() / "tokenizer")
    assert tokenizer.get_vocab() == original.get_vocab()
    assert tokenizer(TEXT + AWKWARD) == original(TEXT + AWKWARD)
    chat = [{"role": "system", "content": AWKWARD}, {"role": "user", "content": TEXT + "<|tool_call|>"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert ids == original.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    for skip in (False, True):
        expected = original.decode(ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False)
        assert tokenizer.decode(ids, skip_special_tokens=skip) == expected
    assert dense.generation_config().eos_token_id == [original.eos_token_id]


@torch.no_grad()
def test_granites_perplexity_is_within_1_percent_of_llama_cpps(tmp_path, backend):
    path, text = prepared() / "granite-Q4_K_M.gguf", TEXT.strip()
    (tmp_path / "text").write_text(text)
    options = ["-c", CONTEXT, "-b", CONTEXT, "-t", torch.get_num_threads(), "--no-escape"]
    result = program("llama-perplexity", "-m", path, "-f", tmp_path / "text", *options)
    theirs = float(re.search(r"Final estimate: PPL = ([\d.]+)", result.stdout + result.stderr)[1])

    artifact = build_for(path, tmp_path / "artifact")
    ids = load_tokenizer(artifact).encode(text)
    assert ids == token_ids(path, tmp_path / "text")
    model = load_model(artifact, backend=backend)
    # As llama-perplexity does: whole chunks, each on its own, and only their second halves count.
    chunks = torch.tensor(ids[: len(ids) // CONTEXT * CONTEXT], device=model.device).view(-1, CONTEXT)
    logits = torch.cat([model(chunk[None]).logits[0, CONTEXT // 2 : -1] for chunk in chunks])
    ours = math.exp(
        torch.nn.functional.cross_entropy(logits.float(), chunks[:, CONTEXT // 2 + 1 :].flatten())
    )
    print(f"perplexity over {len(logits)} tokens: {ours:.4f}, and {theirs:.4f} in llama-perplexity")
    assert ours == pytest.approx(theirs, rel=0.01)
