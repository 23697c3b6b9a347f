import csv
import random
import struct
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest

from strata_compile.formats.errors import InputError
from strata_compile.formats.models.source import open_weights, read_model
from support.checkpoints import (
    EXPERTS,
    FFN,
    HIDDEN,
    TOP_K,
    blocks,
    finish,
    floats,
    gguf_layer,
    gguf_writer,
    write_gguf,
    write_header_only,
    write_split_gguf,
)
from support.real_data import DATA

TENSOR_LISTS = DATA / "models"


@pytest.fixture
def path(tmp_path: Path) -> Path:
    return tmp_path / "tiny.gguf"


def assert_same_bytes(source: Path, files: list[Path]) -> None:
    """Compares every matrix with what `gguf` reads."""
    expected = {tensor.name: tensor.data for file in files for tensor in gguf.GGUFReader(file).tensors}
    weights = open_weights(str(source))
    for layer in weights.model.layers:
        roles = ("gate", "up", "down") if layer.gate else ("up", "down")
        for expert in range(EXPERTS):
            slices = [
                expected[f"blk.{layer.index}.ffn_{role}_exps.weight"][expert].tobytes() for role in roles
            ]
            assert [matrix.tobytes() for matrix in weights.matrices(layer.index, expert)] == slices
            assert layer.blob_bytes == sum(map(len, slices))


def patch(path: Path, offset: int, data: bytes) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def test_mixed_types_with_dense_and_draft_layers(path: Path) -> None:
    dense = {
        "token_embd.weight": floats(10, HIDDEN),
        "blk.0.ffn_up.weight": floats(FFN, HIDDEN),
        "blk.2.ffn_up_shexp.weight": floats(FFN, HIDDEN),
    }
    left_out = {"per_layer_token_embd.weight": floats(99, 8), "blk.11.nextn.enorm.weight": floats(HIDDEN)}
    experts = gguf_layer(10, ("Q4_0", "Q8_0", "BF16")) | gguf_layer(2) | gguf_layer(11)
    write_gguf(path, experts | dense | left_out, block_count=12, nextn_predict_layers=1)

    model = read_model(str(path))
    assert (model.name, model.source, model.architecture) == ("Tiny", str(path), "qwen3moe")
    assert (model.hidden, model.experts, model.top_k, model.layer_count) == (HIDDEN, EXPERTS, TOP_K, 11)
    assert [(layer.index, layer.ffn, layer.gate, layer.up, layer.down) for layer in model.layers] == [
        (2, FFN, "Q8_0", "Q8_0", "Q8_0"),
        (10, FFN, "Q4_0", "Q8_0", "BF16"),
    ]
    assert model.dense_bytes == sum(tensor.nbytes for tensor in dense.values())
    assert_same_bytes(path, [path])


@pytest.mark.parametrize("alignment", [8, 4096])
def test_alignment(path: Path, alignment: int) -> None:
    writer = gguf_writer(path)
    writer.add_custom_alignment(alignment)
    finish(writer, {"output_norm.weight": floats(3)} | gguf_layer(0))
    assert_same_bytes(path, [path])


def test_version_2(path: Path) -> None:
    patch(write_gguf(path), 4, struct.pack("<I", 2))
    assert_same_bytes(path, [path])


def test_long_vocabulary_is_skipped(path: Path) -> None:
    writer = gguf_writer(path)
    writer.add_token_list([f"tøken{number}" for number in range(20_000)])
    writer.add_token_types([1] * 20_000)
    finish(writer, gguf_layer(0))
    weights = open_weights(str(path))
    assert path.read_bytes().endswith(weights.matrices(0, EXPERTS - 1)[2].tobytes())


def test_fused_gate_and_up(path: Path) -> None:
    fused = blocks("Q4_0", EXPERTS, 2 * FFN, HIDDEN)
    down = floats(EXPERTS, HIDDEN, FFN)
    write_gguf(path, {"blk.0.ffn_gate_up_exps.weight": fused, "blk.0.ffn_down_exps.weight": down})
    weights = open_weights(str(path))
    assert weights.model.layers[0].ffn == FFN
    expected = [fused[0][3, :FFN], fused[0][3, FFN:], down[3]]
    assert [matrix.tobytes() for matrix in weights.matrices(0, 3)] == [part.tobytes() for part in expected]


def test_gateless_experts_in_a_latent_width(path: Path) -> None:
    tensors = gguf_layer(1, hidden=96)
    del tensors["blk.1.ffn_gate_exps.weight"]
    write_gguf(path, tensors, "nemotron_h_moe", moe_latent_size=96, expert_used_count=[0, 3])
    model = read_model(str(path))
    assert (model.activation, model.hidden, model.top_k, model.layers[0].gate) == ("relu2", 96, 3, None)
    assert_same_bytes(path, [path])


def test_biases_count_as_dense(path: Path) -> None:
    bias = floats(EXPERTS, FFN, dtype=np.float32)
    write_gguf(path, gguf_layer(0, ("MXFP4",) * 3) | {"blk.0.ffn_up_exps.bias": bias}, "gpt-oss")
    model = read_model(str(path))
    assert (model.dense_bytes, model.layers[0].blob_bytes) == (bias.nbytes, 3 * FFN * HIDDEN // 32 * 17)


def test_types_that_gguf_does_not_know(path: Path) -> None:
    entries = [
        ("blk.0.ffn_gate_exps.weight", [EXPERTS, 33, HIDDEN], 144, EXPERTS * 33 * 37),
        ("blk.0.ffn_up_exps.weight", [EXPERTS, 33, HIDDEN], 42, EXPERTS * 33 * 18),
        ("blk.0.ffn_down_exps.weight", [EXPERTS, HIDDEN, 33], 145, EXPERTS * HIDDEN * 21),
    ]
    write_header_only(gguf_writer(path), entries)
    (layer,) = read_model(str(path)).layers
    assert (layer.gate, layer.up, layer.down) == ("TYPE_144", "Q2_0", "TYPE_145")
    assert layer.blob_bytes == 33 * 37 + 33 * 18 + HIDDEN * 21


@pytest.mark.skipif(not TENSOR_LISTS.is_dir(), reason="needs the tensor lists of real models")
@pytest.mark.parametrize(
    ("name", "hidden", "experts", "blocks_and_drafts", "moe_layers"),
    [
        ("glm-4.5-air", 4096, 128, (47, 1), range(1, 46)),
        ("qwen3.6-35b-a3b.ik", 2048, 256, (40, 0), range(40)),
    ],
)
def test_real_tensor_lists(
    path: Path, name: str, hidden: int, experts: int, blocks_and_drafts: tuple[int, int], moe_layers: range
) -> None:
    rows = csv.reader((TENSOR_LISTS / f"{name}.tsv").read_text().splitlines()[1:], delimiter="\t")
    ids = {kind.name.lower(): kind.value for kind in gguf.GGMLQuantizationType}
    entries = [
        (tensor, [int(size) for size in reversed(shape.split("x"))], ids.get(dtype, 200), int(size_bytes))
        for tensor, shape, dtype, size_bytes in rows
    ]
    keys = dict(zip(("block_count", "nextn_predict_layers"), blocks_and_drafts, strict=True))
    write_header_only(
        gguf_writer(path, keys=keys | {"embedding_length": hidden, "expert_count": experts}), entries
    )
    model = read_model(str(path))
    path.unlink()

    assert [layer.index for layer in model.layers] == list(moe_layers)
    for layer in model.layers:
        own = [
            entry for entry in entries if entry[0].startswith(f"blk.{layer.index}.") and "_exps" in entry[0]
        ]
        assert layer.blob_bytes * experts == sum(entry[3] for entry in own)


class TestSplit:
    @pytest.fixture
    def shards(self, tmp_path: Path) -> list[Path]:
        return write_split_gguf(
            tmp_path, {"output.weight": floats(4, HIDDEN)} | gguf_layer(0) | gguf_layer(1)
        )

    def test_any_shard_or_the_folder_names_the_model(self, shards: list[Path]) -> None:
        assert len(shards) == 4
        models = {read_model(str(source)) for source in (*shards, shards[0].parent)}
        assert [model.source for model in models] == [str(shards[0])]
        assert_same_bytes(shards[1], shards)

    def test_splitting_changes_only_the_source(self, tmp_path: Path, path: Path) -> None:
        tensors = {"output.weight": floats(4, HIDDEN)} | gguf_layer(0) | gguf_layer(1)
        split = read_model(str(write_split_gguf(tmp_path, tensors)[0]))
        assert read_model(str(write_gguf(path, tensors))) == replace(split, source=str(path))

    @pytest.mark.parametrize("number", [0, 3])
    def test_missing_shard_is_named(self, shards: list[Path], number: int) -> None:
        shards[number].unlink()
        with pytest.raises(InputError, match=f"{shards[number].name}: this shard is missing"):
            read_model(str(shards[1]))

    def test_short_shard_is_named(self, shards: list[Path]) -> None:
        shards[2].write_bytes(shards[2].read_bytes()[:-100])
        with pytest.raises(InputError, match=f"{shards[2].name}: the file is cut short"):
            read_model(str(shards[1]))

    def test_renamed_shard(self, shards: list[Path], path: Path) -> None:
        with pytest.raises(InputError, match=r"shard 2 of 4(?s:.*)-00002-of-00004\.gguf"):
            read_model(str(shards[1].rename(path)))


@pytest.mark.parametrize(
    ("offset", "data", "cause"),
    [
        (0, b"<htm", "not a GGUF file"),
        (0, b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (4, struct.pack("<I", 1), "of version 1"),
        (4, struct.pack(">I", 3), "big-endian"),
        (8, struct.pack("<Q", 1 << 60), "claims 1,152,921,504,606,846,976 tensors"),
        (16, struct.pack("<Q", 1 << 40), "metadata keys"),
        (24, struct.pack("<Q", 1 << 50), "bytes for a name, and the limit is 256"),
    ],
)
def test_bad_preamble(path: Path, offset: int, data: bytes, cause: str) -> None:
    patch(write_gguf(path), offset, data)
    with pytest.raises(InputError, match=f"tiny.gguf: (?s:.*){cause}"):
        read_model(str(path))


@pytest.mark.parametrize("length", [0, 4, 23, 100, 500, 5000, -1])
def test_truncated(path: Path, length: int) -> None:
    path.write_bytes(write_gguf(path).read_bytes()[:length])
    with pytest.raises(InputError, match="cut short" if length else "empty"):
        read_model(str(path))


def test_a_piece_that_was_downloaded_twice_gets_a_warning(path: Path, recwarn) -> None:
    data = write_gguf(path).read_bytes()
    read_model(str(path))
    assert not recwarn
    path.write_bytes(data[:-100] + data[-1100:])
    with pytest.warns(UserWarning, match=r"1,0\d\d bytes after its last tensor"):
        read_model(str(path))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"expert_used_count": None}, "expert_used_count is missing"),
        ({"expert_used_count": 5}, "to 5 of 4 experts"),
        ({"expert_used_count": [1, 2]}, "the same for every layer"),
        ({"expert_count": "many"}, "expert_count is many"),
        ({"expert_count": 8}, "each of 8 experts"),
        ({"embedding_length": 128}, "takes 64 inputs"),
        ({"block_count": 1}, "block_count is 1"),
        ({"nextn_predict_layers": 2}, "only draft layers"),
    ],
)
def test_metadata_at_odds_with_the_tensors(path: Path, keys: dict[str, object], cause: str) -> None:
    with pytest.raises(InputError, match=cause):
        read_model(str(write_gguf(path, None, "qwen3moe", **keys)))


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("down", (EXPERTS, FFN, HIDDEN), "are 32 × 64"),
        ("gate", (EXPERTS, HIDDEN, HIDDEN), "are 64 × 64"),
        ("down", None, "have gate and up matrices"),
        ("gate", None, "only one has gate"),
    ],
)
def test_inconsistent_experts(path: Path, name: str, shape: tuple[int, ...] | None, cause: str) -> None:
    tensors = gguf_layer(0) | gguf_layer(1)
    del tensors[f"blk.1.ffn_{name}_exps.weight"]
    if shape:
        tensors[f"blk.1.ffn_{name}_exps.weight"] = floats(*shape)
    with pytest.raises(InputError, match=cause):
        read_model(str(write_gguf(path, tensors)))


def test_dense_model(path: Path) -> None:
    write_gguf(path, {"blk.0.ffn_up.weight": floats(FFN, HIDDEN)}, "llama", expert_count=None)
    with pytest.raises(InputError, match="llama model is dense"):
        read_model(str(path))


@pytest.mark.filterwarnings("ignore:.*bytes after its last tensor")
def test_any_damage_to_the_header_is_an_input_error_or_harmless(path: Path) -> None:
    writer = gguf_writer(path)
    writer.add_token_list(["a", "bc"])
    writer.add_token_types([1, 1])
    finish(writer, gguf_layer(0))
    intact, header_bytes = path.read_bytes(), gguf.GGUFReader(path).data_offset
    choose, refused = random.Random(0), 0
    for offset in range(header_bytes):
        patch(path, 0, intact[:offset] + bytes([choose.choice([0, 1, 9, 255])]))
        try:
            assert read_model(str(path)).layers[0].blob_bytes < len(intact)
        except InputError as error:
            assert str(error).startswith(str(path))
            refused += 1
    assert refused > header_bytes / 2
