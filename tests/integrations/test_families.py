"""Whole tiny models against transformers alone."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from strata_compile.integrations import load_model
from support.tiny_models import FAMILIES, HIDDEN, LAYERS, plain, randomise, save_tiny, tiny_config
from support.whole_models import BOUNDS, artifact_for, errors, random_ids, worst_error

pytestmark = pytest.mark.torch


@pytest.fixture
def distance(tmp_path, monkeypatch):
    """Of a checkpoint on an artifact from a reference: the worse of a prompt and a few tokens."""

    def measure(checkpoint, reference, backend, dtype=torch.float32):
        lm = load_model(artifact_for(checkpoint, tmp_path, monkeypatch), backend=backend, dtype=dtype)
        with lm.routed_experts:
            assert lm.device.type == backend
            return max(worst_error(lm, reference, random_ids(*shape)) for shape in [(2, 24), (1, 8)])

    return measure


def rewritten(checkpoint, folder, tensors, **settings):
    shutil.copytree(checkpoint, folder)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers(family, backend, distance, tmp_path):
    checkpoint = save_tiny(family, tmp_path / "model")
    assert distance(checkpoint, plain(checkpoint), backend) < BOUNDS[backend]


@pytest.mark.parametrize("family", FAMILIES)
def test_wrong_experts_would_show(family, tmp_path):
    reference, ids = plain(save_tiny(family, tmp_path)), random_ids(1, 24)
    with torch.no_grad():
        right = reference(ids).logits
        *_, down = (
            each for name, each in reference.named_parameters() if name.endswith(".experts.down_proj")
        )
        down.copy_(down.roll(1, 0))
        assert errors(reference(ids).logits, right).max() > 2 * BOUNDS["cuda"]


@pytest.mark.parametrize(("dtype", "bound"), [(torch.bfloat16, 0.08), (torch.float16, 0.02)])
def test_16_bit_types(tiny_qwen, backend, distance, dtype, bound):
    assert distance(tiny_qwen, plain(tiny_qwen), backend, dtype) < bound


def test_mxfp4(backend, distance, tmp_path):
    checkpoint = save_tiny("gpt_oss", tmp_path / "model")
    floats, generator = load_file(checkpoint / "model.safetensors"), torch.Generator().manual_seed(0)
    packed = dict(floats)
    for name in [name for name in floats if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, columns, rows = packed.pop(name).shape
        shape = experts, rows, columns // 32
        blocks = torch.randint(0, 256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(121, 123, shape, generator=generator, dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(blocks, scales)
    quantised = rewritten(
        checkpoint, tmp_path / "mxfp4", packed, quantization_config={"quant_method": "mxfp4"}
    )
    reference = plain(rewritten(checkpoint, tmp_path / "floats", floats))
    assert distance(quantised, reference, backend) < LAYERS * 0.02  # the bound of int8 activations


def test_fp8_with_dense_weights_in_ragged_blocks(backend, distance, tmp_path):
    checkpoint = save_tiny("deepseek_v3", tmp_path / "model", intermediate_size=288)
    floats, generator = load_file(checkpoint / "model.safetensors"), torch.Generator().manual_seed(0)
    coded = dict(floats)
    for name in [name for name in floats if "_proj" in name]:
        rows, columns = floats[name].shape
        scales = (1 + 3 * torch.rand(-(-rows // 128), -(-columns // 128), generator=generator)) / 300
        spread = torch.kron(scales, torch.ones(128, 128))[:rows, :columns]
        coded |= {name: (floats[name] / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        floats[name] = coded[name].float() * spread
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    quantised = rewritten(checkpoint, tmp_path / "fp8", coded, quantization_config=method)
    reference = plain(rewritten(checkpoint, tmp_path / "floats", floats))
    assert distance(quantised, reference, backend) < BOUNDS[backend]


def test_a_multimodal_checkpoint_gives_its_language_model(tmp_path, monkeypatch):
    vision = {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": HIDDEN,
    }
    text = tiny_config("qwen4_exp_text").to_dict()
    config = AutoConfig.for_model("qwen4_exp", text_config=text, vision_config=vision)
    whole = randomise(AutoModelForImageTextToText.from_config(config, experts_implementation="eager")).eval()
    whole.save_pretrained(tmp_path / "model", max_shard_size="1MB")

    lm = load_model(artifact_for(tmp_path / "model", tmp_path, monkeypatch), backend="cpu")
    assert not [name for name in lm.state_dict() if "visual" in name or "ngram_embedding" in name]
    assert worst_error(lm, whole, random_ids(2, 24)) < BOUNDS["cpu"]
