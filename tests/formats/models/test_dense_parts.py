import pytest

from strata_compile.formats.model import DenseParts, DenseWeights
from strata_compile.formats.models.source import read_model
from support.checkpoints import blocks, floats, gguf_layer, separate_experts, write_gguf, write_safetensors


@pytest.mark.parametrize("tied", [False, True])
def test_gguf(tmp_path, tied):
    tensors = {
        "token_embd.weight": blocks("Q8_0", 10, 64),
        "per_layer_token_embd.weight": floats(99, 8),
        "rope_freqs.weight": floats(3),
        "blk.0.attn_q.weight": blocks("Q4_0", 2, 64),
        "blk.1.attn_output.weight": floats(5),
        "blk.1.ffn_up_shexp.weight": floats(6),
        "blk.2.nextn.enorm.weight": floats(64),
        "output_norm.weight": floats(64),
    } | ({} if tied else {"output.weight": floats(10, 64)})
    path = write_gguf(tmp_path / "m.gguf", tensors | gguf_layer(1), block_count=3, nextn_predict_layers=1)
    assert read_model(str(path)).dense == DenseParts(
        layers=(DenseWeights(4 * 18, 128), DenseWeights(22, 11)),
        embedding=DenseWeights(20 * 34, 640),
        head=DenseWeights(128, 64) if tied else DenseWeights(1408, 704),
        other=DenseWeights(6, 3),
        tied=tied,
    )


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("trunk", ["model.", "model.language_model."])
def test_safetensors(tmp_path, trunk, tied):
    tensors = {
        f"{trunk}embed_tokens.weight": floats(10, 64),
        f"{trunk}layers.0.mlp.up_proj.weight": floats(7),
        f"{trunk}layers.1.input_layernorm.weight": floats(64),
        f"{trunk}norm.weight": floats(64),
        "model.visual.layers.0.norm.weight": floats(3),
        "model.visual.embeddings.weight": floats(2),
    } | ({} if tied else {"lm_head.weight": floats(10, 64)})
    tensors |= {name.replace("model.", trunk): matrix for name, matrix in separate_experts(1).items()}
    assert read_model(str(write_safetensors(tmp_path, tensors))).dense == DenseParts(
        layers=(DenseWeights(14, 7), DenseWeights(128, 64)),
        embedding=DenseWeights(1280, 640),
        head=DenseWeights(128, 64) if tied else DenseWeights(1408, 704),
        other=DenseWeights(10, 5),
        tied=tied,
    )
