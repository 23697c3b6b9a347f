import tracemalloc
from enum import IntEnum
from pathlib import Path

import gguf
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from transformers import AutoModelForCausalLM  # noqa: E402

from strata_compile.formats.errors import InputError, StrataError  # noqa: E402
from strata_compile.integrations import load_model  # noqa: E402
from strata_compile.integrations.dense.mapped_embedding import MappedEmbedding  # noqa: E402
from strata_compile.integrations.gguf import source  # noqa: E402
from strata_compile.integrations.gguf.source import open_gguf  # noqa: E402
from strata_compile.integrations.gguf.values import BAND_WEIGHTS, MappedRows  # noqa: E402
from support.artifacts import build_for  # noqa: E402
from support.hub import REPO, serving  # noqa: E402
from support.sample_text import TEXT  # noqa: E402
from support.tiny_gguf import TinyGguf  # noqa: E402
from support.tiny_models import HIDDEN, VOCABULARY, save_tiny  # noqa: E402

pytestmark = pytest.mark.torch

Type = gguf.GGMLQuantizationType
NewType = IntEnum("NewType", {"F8_E4M3": 43, "OF_A_FORK": 140})
FLOATS = np.random.default_rng(0).standard_normal((VOCABULARY, HIDDEN), np.float32)


@pytest.fixture
def made():
    return TinyGguf()


def dense_tensors(path, dtype=torch.float32):
    dense = open_gguf(path)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(dense.config(), dtype=dtype)
    return dense.tensors(model)


def assert_originals(made, path):
    expected = {name: value for name, value in made.original.state_dict().items() if ".experts." not in name}
    torch.testing.assert_close(dict(dense_tensors(path)), expected, rtol=0, atol=0)


@torch.no_grad()
def test_a_split_file_alone_gives_the_originals_logits(made, tmp_path, backend):
    shards = made.write(tmp_path, split_max_tensors=10, small_first_shard=True)
    model = load_model(build_for(shards[-1], tmp_path / "artifact"), backend=backend, dtype=torch.float32)
    ids = torch.arange(100, 140)[None]
    found = model(ids.to(model.device)).logits.cpu()
    torch.testing.assert_close(found, made.original(ids).logits, rtol=0, atol=1e-3)


def test_any_shard_or_the_folder_will_do(made, tmp_path):
    shards = made.write(tmp_path, split_max_tensors=10, small_first_shard=True)
    assert len(shards) == 4
    for path in (*shards, str(tmp_path)):
        assert_originals(made, path)
    Path(shards[2]).unlink()
    with pytest.raises(InputError, match=r"00003-of-00004.gguf: this shard is missing"):
        open_gguf(shards[0])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path / "served", tmp_path, monkeypatch) as server:
        yield server


def test_from_the_hub_the_tokenizer_needs_only_headers(made, hub):
    shards = [Path(shard) for shard in made.write(hub.folder, split_max_tensors=10)]
    name = f"hf:{REPO}/{shards[1].name}"
    assert open_gguf(name).tokenizer().encode(TEXT) == made.tokenizer.encode(TEXT)
    assert all(hub.served_bytes[shard.name] < shard.stat().st_size / 4 for shard in shards)
    assert_originals(made, name)


def test_experts_and_draft_layers_are_not_read(made, tmp_path):
    made.keys |= {".block_count": 3, ".nextn_predict_layers": 1}
    made.tensors["blk.2.nextn.eh_proj.weight"] = FLOATS
    left = [name for name in made.tensors if "_exps" in name or "nextn" in name]
    made.tensors |= {name: made.tensors.pop(name) for name in left}  # so that they come last
    (path,) = made.write(tmp_path)
    tensors = dense_tensors(path)
    with Path(path).open("r+b") as file:
        file.truncate(Path(path).stat().st_size - sum(made.tensors[name].nbytes for name in left))
    assert len(list(tensors)) == len(made.tensors) - len(left)


@pytest.mark.parametrize(
    "kind", [Type.F16, Type.BF16, Type.Q8_0, Type.Q5_1, Type.MXFP4], ids=lambda t: t.name
)
def test_dense_tensors_are_dequantised(made, tmp_path, kind):
    raw = gguf.quantize(FLOATS, kind)
    made.tensors["output.weight"] = raw, kind
    found = dict(dense_tensors(*made.write(tmp_path)))["lm_head.weight"]
    np.testing.assert_array_equal(found, gguf.dequantize(raw, kind))


def test_fp8_takes_its_scale(made, tmp_path):
    stored = torch.from_numpy(FLOATS).to(torch.float8_e4m3fn)
    made.tensors["output.weight"] = stored.view(torch.int8).numpy(), NewType.F8_E4M3
    made.tensors |= {"output.scale": np.float32([0.25]), "output.input_scale": np.float32([3])}
    assert torch.equal(dict(dense_tensors(*made.write(tmp_path)))["lm_head.weight"], stored.float() / 4)


def test_a_large_tensor_is_never_whole_in_float32(made, tmp_path):
    repeats = 8 * BAND_WEIGHTS // FLOATS.size + 1
    raw = np.tile(gguf.quantize(FLOATS, Type.Q4_0), (repeats, 1))
    made.tensors["token_embd.weight"] = raw, Type.Q4_0
    del made.tensors["output.weight"]
    tensors = dense_tensors(*made.write(tmp_path), torch.bfloat16)
    tracemalloc.start()  # it sees NumPy's memory, and not torch's
    try:
        found = next(tensor for name, tensor in tensors if "embed_tokens" in name)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < found.nbytes
    assert torch.equal(found, torch.from_numpy(gguf.dequantize(raw, Type.Q4_0)).bfloat16())


def test_a_mapped_table_gives_its_rows_also_when_compiled(made, tmp_path):
    raw = gguf.quantize(FLOATS, Type.Q4_0)
    made.tensors |= {"table.weight": (raw, Type.Q4_0), "table.scale": np.float32([2])}
    file = open_gguf(*made.write(tmp_path))._file
    table = MappedEmbedding(MappedRows(file, file.tensor("table.weight")), torch.bfloat16)
    whole = torch.from_numpy(2 * gguf.dequantize(raw, Type.Q4_0)).bfloat16()
    assert not table.state_dict()
    for run in (table, torch.compile(table, fullgraph=True, backend="aot_eager")):
        for ids in ([[0, VOCABULARY - 1, 5, 5]], [[7, 8, 9, 1]], [[3], [2]], []):
            ids = torch.tensor(ids, dtype=torch.int64)
            assert torch.equal(run(ids), whole[ids])
    for row in (-1, VOCABULARY):
        with pytest.raises(InputError, match=f"table.weight has {VOCABULARY} rows"):
            table(torch.tensor([row]))


def test_the_tokenizer_and_chat_template_are_the_originals(made, tmp_path):
    tokenizer = open_gguf(*made.write(tmp_path)).tokenizer()
    chat = [{"role": "user", "content": TEXT + " naïve 🦙"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert ids == made.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    for skip in (False, True):
        assert tokenizer.decode(ids, skip_special_tokens=skip) == made.tokenizer.decode(ids, skip)
    assert (tokenizer.bos_token, tokenizer.eos_token) == ("<|endoftext|>", "<|im_end|>")


def test_added_tokens_keep_their_ids_and_some_end_an_answer(made, tmp_path):
    kinds = gguf.TokenType
    added = {"[PAD384]": kinds.UNUSED, "<think>": kinds.USER_DEFINED}
    added |= dict.fromkeys(("<|return|>", "<|end|>", "<|call|>"), kinds.CONTROL)
    made.keys["tokenizer.ggml.tokens"] += list(added)
    made.keys["tokenizer.ggml.token_type"] += map(int, added.values())
    made.keys |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    dense = open_gguf(*made.write(tmp_path))
    tokenizer, generation = dense.tokenizer(), dense.generation_config()
    assert tokenizer.encode("<think><|end|><|call|>") == [385, 387, 388]
    assert tokenizer.encode("[PAD384]") == made.tokenizer.encode("[PAD384]")
    assert tokenizer.decode([384, 385, 387], skip_special_tokens=True) == "<think>"
    assert generation.eos_token_id == [2, 0, 386, 388]
    assert (generation.do_sample, generation.temperature, generation.top_k) == (True, 0.6, 20)


def test_named_chat_templates(made, tmp_path):
    made.keys |= {"tokenizer.chat_templates": ["rag"], "tokenizer.chat_template.rag": "Documents"}
    tokenizer, chat = open_gguf(*made.write(tmp_path)).tokenizer(), [{"role": "user", "content": "Why?"}]
    assert tokenizer.apply_chat_template(chat, chat_template="rag", tokenize=False) == "Documents"
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "<|im_start|>user\nWhy?<|im_end|>\n"


FAULTS = [
    (".rope.freq_base", None, "qwen3moe.rope.freq_base is missing"),
    (".rope.freq_base", "high", "freq_base is 'high', and should be of type float"),
    (".attention.head_count", 0, "head_count is 0"),
    (".attention.head_count_kv", 4, r"implies shape \(128, 128\) for .*k_proj.*attn_k.weight of shape \(64"),
    (".rope.scaling.type", "longrope", "only none, linear and yarn"),
    (".rope.scaling.type", "yarn", "rope.scaling.factor is missing"),
    ("prism.hadamard.version", 1, "prism.hadamard.version is 1"),
    ("tokenizer.ggml.pre", "new", "pre is 'new', and the known pre-tokenizers are gpt-2"),
    ("blk.1.attn_gate.weight", FLOATS, "blk.1.attn_gate.weight is not known in a qwen3moe model"),
    ("blk.1.attn_q.bias", FLOATS[0], "blk.1.attn_q.bias has no place"),
    ("blk.1.attn_qkv.weight", FLOATS, "should have 256 rows"),
    ("blk.1.attn_qkv.weight", FLOATS[:256], "attn_q.weight of shape .* and blk.1.attn_qkv.weight"),
    ("blk.1.attn_q_norm.weight", None, "no tensor for the model's model.layers.1.self_attn.q_norm.weight"),
    ("blk.1.attn_q.scale", FLOATS[0], "should be one number"),
    ("blk.1.attn_k.weight", (FLOATS[:64], NewType.OF_A_FORK), "TYPE_140, which cannot be dequantised"),
    ("blk.1.attn_k.weight", FLOATS[:64].astype(np.int32), "I32, which cannot be dequantised"),
    ("token_embd.weight", None, "tensor token_embd.weight is missing"),
    ("token_embd.weight", FLOATS[:300], "384 tokens, but embeddings for 300"),
]


@pytest.mark.parametrize(("name", "value", "message"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_what_is_not_understood_is_an_error(made, tmp_path, name, value, message):
    entries = made.tensors if name.startswith(("blk.", "token_embd")) else made.keys
    entries[name] = value
    if value is None:
        del entries[name]
    (path,) = made.write(tmp_path)
    with pytest.raises(InputError, match=rf"(?s)tiny\.gguf: .*{message}.*--dense"):
        open_gguf(path).tokenizer()
        list(dense_tensors(path))


def test_another_architecture_needs_a_checkpoint(made, tmp_path):
    made.architecture = "olmoe"
    artifact = build_for(*made.write(tmp_path), tmp_path / "artifact")
    with pytest.raises(InputError, match=r"(?s)olmoe.*checkpoint of the model with --dense, or with dense="):
        load_model(artifact, backend="cpu")


def test_safetensors_are_refused(tmp_path):
    with pytest.raises(InputError, match="not a GGUF"):
        open_gguf(str(save_tiny("qwen3_moe", tmp_path)))


def test_a_transformers_without_the_family_is_named(made, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "CONFIG_MAPPING", {})
    with pytest.raises(StrataError, match=r"transformers \S+ has no qwen3_moe model"):
        open_gguf(*made.write(tmp_path)).config()
