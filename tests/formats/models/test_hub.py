import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download

from strata_compile.formats.errors import InputError, StrataError
from strata_compile.formats.models.source import open_weights, read_model
from support.checkpoints import (
    finish,
    floats,
    gguf_layer,
    gguf_writer,
    separate_experts,
    write_gguf,
    write_safetensors,
    write_split_gguf,
)
from support.hub import COMMIT, REPO, MockHub, serving

GRANITE = "hf:ibm-granite/granite-3.1-1b-a400m-instruct"
LARGE = floats(1024, 1024)


@pytest.fixture
def hub(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[MockHub]:
    monkeypatch.setenv("HF_TOKEN", "hf_stranger")
    with serving(tmp_path / "tiny", tmp_path, monkeypatch) as server:
        yield server


def assert_same_as_local(source: str, local: Path) -> None:
    remote, expected = open_weights(source), open_weights(str(local))
    assert remote.model == replace(expected.model, source=remote.model.source)
    assert all(map(np.array_equal, remote.matrices(1, 3), expected.matrices(1, 3)))


def test_blocks_whose_scales_and_biases_lie_in_other_shards(hub: MockHub) -> None:
    shards: list[dict[str, np.ndarray]] = [{}, {}, {}]
    for name in ("gate_up_proj", "down_proj"):
        stem, groups = f"model.layers.1.mlp.experts.{name}", 2 if name == "gate_up_proj" else 1
        shards[0][f"{stem}_blocks"] = floats(4, 64, groups, 8).view(np.uint8)
        shards[1][f"{stem}_scales"] = np.full((4, 64, groups), 120, np.uint8)
        shards[2][f"{stem}_bias"] = floats(4, 64)
    write_safetensors(hub.folder, *shards, model_type="gpt_oss")
    assert read_model(f"hf:{REPO}").layers[0].up == "MXFP4"
    assert not list(Path(constants.HF_HUB_CACHE).rglob("*.safetensors"))
    assert_same_as_local(f"hf:{REPO}", hub.folder)
    assert np.array_equal(open_weights(f"hf:{REPO}").biases(1)[:, 64:], shards[2][f"{stem}_bias"])


def test_planning_fetches_the_header_and_the_samples_once(hub: MockHub) -> None:
    writer = gguf_writer(hub.folder / "tiny.gguf")
    writer.add_token_list([f"token{number:07}" for number in range(5_000)])
    finish(writer, {"output.weight": LARGE} | gguf_layer(1))

    model = read_model(f"hf:{REPO}")
    assert model.source == f"hf:{REPO}/tiny.gguf@{COMMIT}"
    assert read_model(model.source) == read_model(f"hf:{REPO}/tiny.gguf@v1") == model
    assert 100_000 < hub.served_bytes.total() < 200_000
    assert_same_as_local(model.source, hub.folder)


def test_only_shards_with_experts_are_downloaded(hub: MockHub) -> None:
    write_safetensors(hub.folder, {"lm_head.weight": LARGE}, separate_experts(1) | {"embed.weight": LARGE})
    assert read_model(f"hf:{REPO}").source == f"hf:{REPO}@{COMMIT}"
    assert hub.served_bytes.total() < 100_000

    assert_same_as_local(f"hf:{REPO}@{COMMIT}", hub.folder)
    assert hub.served_bytes["model-00001-of-00002.safetensors"] < 50_000
    assert hub.served_bytes["model-00002-of-00002.safetensors"] > LARGE.nbytes


def test_cached_files_are_not_fetched_again(hub: MockHub, monkeypatch: pytest.MonkeyPatch) -> None:
    write_gguf(hub.folder / "tiny.gguf")
    hf_hub_download(REPO, "tiny.gguf")
    hub.served_bytes.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same_as_local(f"hf:{REPO}", hub.folder)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert_same_as_local(f"hf:{REPO}", hub.folder)
    assert not hub.served_bytes


def test_a_model_once_opened_opens_without_the_hub(hub: MockHub) -> None:
    write_split_gguf(hub.folder, gguf_layer(0) | gguf_layer(1))
    source = open_weights(f"hf:{REPO}").model.source
    hub.hangs_up = True
    assert_same_as_local(source, hub.folder)
    assert_same_as_local(f"hf:{REPO}", hub.folder)


def test_several_ggufs_are_listed_and_each_can_be_named(hub: MockHub) -> None:
    write_gguf(hub.folder / "tiny-Q8_0.gguf")
    (hub.folder / "Q4").mkdir()
    write_split_gguf(hub.folder / "Q4", gguf_layer(0) | gguf_layer(1))
    with pytest.raises(InputError, match="2 models") as raised:
        read_model(f"hf:{REPO}")
    choices = [line.strip() for line in str(raised.value).splitlines()[1:]]
    assert [read_model(choice).source for choice in choices] == choices
    assert read_model(f"hf:{REPO}/Q4").source == choices[0]
    assert read_model(f"hf:{REPO}/Q4/tiny-00002-of-00003.gguf").source == choices[0]


def test_server_that_ignores_ranges(hub: MockHub) -> None:
    hub.honours_ranges = False
    write_gguf(hub.folder / "tiny.gguf", {"output.weight": LARGE} | gguf_layer(1))
    model = read_model(f"hf:{REPO}")
    assert model == replace(read_model(str(hub.folder)), source=model.source, samples=())
    open_weights(model.source)
    assert_same_as_local(model.source, hub.folder)


def test_samples_take_few_requests_and_then_none(hub: MockHub) -> None:
    others = {f"blk.0.kind{number}.weight": floats(64, 64) for number in range(50)}
    local = read_model(str(write_gguf(hub.folder / "tiny.gguf", others | gguf_layer(1))))
    assert read_model(f"hf:{REPO}").samples == local.samples
    assert (len(local.samples), hub.requests) == (16, 18)  # with the list of files, and the header
    hub.hangs_up = True
    assert read_model(f"hf:{REPO}").samples == local.samples


def test_a_damaged_cache_entry_is_a_miss(hub: MockHub) -> None:
    write_gguf(hub.folder / "tiny.gguf")
    model = read_model(f"hf:{REPO}")
    entries = [file for file in Path(constants.HF_ASSETS_CACHE).rglob("*") if file.is_file()]
    assert len(entries) == 2 + len(model.samples)  # with the header, and the revision's commit
    for file in entries:
        file.write_bytes(file.read_bytes()[:-1] + b"\xff\xfe")
    assert read_model(f"hf:{REPO}") == model


def test_gated_repository_needs_its_token(hub: MockHub, monkeypatch: pytest.MonkeyPatch) -> None:
    write_gguf(hub.folder / "tiny.gguf")
    hub.token = "hf_member"
    with pytest.raises(InputError, match=r"gated(?s:.*)HF_TOKEN"):
        read_model(f"hf:{REPO}")
    monkeypatch.setenv("HF_TOKEN", "hf_member")
    assert_same_as_local(f"hf:{REPO}", hub.folder)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("hf:tiny", "not of the form"),
        (f"hf:{REPO}@/v1", "not of the form"),
        (f"hf:{REPO}@a/../v1", "not of the form"),
        pytest.param(f"hf:{REPO}/{'a' * 1024}", "the limit is 1,024 characters", id="long"),
        ("hf:org/-x-", "not a valid repository name"),
        ("hf:org/other", "no such repository"),
        (f"hf:{REPO}@v2", "no such revision"),
        (f"hf:{REPO}/shrot.gguf", "Did you mean short.gguf"),
        (f"hf:{REPO}/short.gguf", "cut short"),
        (f"hf:{REPO}/empty.gguf", "the file is empty"),
    ],
)
def test_bad_source(hub: MockHub, source: str, cause: str) -> None:
    short = write_gguf(hub.folder / "short.gguf")
    short.write_bytes(short.read_bytes()[:-1])
    (hub.folder / "empty.gguf").touch()
    with pytest.raises(InputError, match=cause):
        read_model(source)


def test_no_hub_and_no_cache(hub: MockHub, monkeypatch: pytest.MonkeyPatch) -> None:
    hub.hangs_up = True
    with pytest.raises(StrataError, match="Check the connection"):
        read_model(f"hf:{REPO}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StrataError, match="HF_HUB_OFFLINE is set"):
        read_model(f"hf:{REPO}")


@pytest.mark.real_model
def test_granite_from_headers_alone(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path))
    model = read_model(GRANITE)
    assert (len(model.layers), model.experts, model.top_k, model.hidden) == (24, 32, 8, 1024)
    assert {(layer.ffn, layer.up) for layer in model.layers} == {(512, "BF16")}
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) < 100_000


@pytest.mark.real_model
def test_granite_weights() -> None:
    weights = open_weights(GRANITE)
    with Path(hf_hub_download(GRANITE.removeprefix("hf:"), "model.safetensors")).open("rb") as file:
        # The safetensors package needs torch for BF16, so this follows the format's specification instead.
        table = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start, end = table["model.layers.10.block_sparse_moe.input_linear.weight"]["data_offsets"]
        fused = np.fromfile(file, np.uint8, count=end - start, offset=start)
    assert np.array_equal(weights.matrices(10, 31)[:2], fused.reshape(32, 2, -1)[31])


def test_a_quantisation_names_its_gguf(hub: MockHub) -> None:
    (hub.folder / "Q8_0").mkdir()
    shards = write_split_gguf(hub.folder / "Q8_0", gguf_layer(0) | gguf_layer(1))
    names = "t-Q4_K.gguf", "t-F16-Q4_K_M.gguf", "t-UD-Q4_K_XL.gguf", "t.iq2_xxs.gguf", "mmproj-Q4_K.gguf"
    for name in names:
        write_gguf(hub.folder / name)
    for quant, name in zip(("Q4_K", "q4_k_m@v1", "Q4_K_XL", "IQ2_XXS"), names, strict=False):
        assert read_model(f"hf:{REPO}:{quant}").source == f"hf:{REPO}/{name}@{COMMIT}"
    assert_same_as_local(f"hf:{REPO}:Q8_0", shards[0])
    with pytest.raises(InputError, match=r"in F16\.\nIt has IQ2_XXS, Q4_K, Q4_K_M, Q8_0, UD-Q4_K_XL\."):
        read_model(f"hf:{REPO}:F16")
    write_gguf(hub.folder / "other-Q4_K.gguf")
    with pytest.raises(InputError, match=r"2 models are in Q4_K\. Name one:\n.*other-Q4_K.*\n.*t-Q4_K"):
        read_model(f"hf:{REPO}:Q4_K")
