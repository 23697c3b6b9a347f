"""Rotary factors that depend on the length, against one call of a fresh model in transformers alone."""

import pytest
import torch

from strata_compile.engine.generator import Generator
from strata_compile.integrations import load_model
from strata_compile.integrations.generation.decoder import TransformersDecoder
from strata_compile.integrations.generation.prefix import PrefixCache
from strata_compile.integrations.generation.stepper import Stepper
from strata_compile.integrations.tokenizer import adapted
from support.artifacts import build_for
from support.tiny_models import plain, save_tiny, tiny_tokenizer

pytestmark = pytest.mark.torch

LIMIT, CHUNK, CAPACITY = 16, 6, 64
TEXT = list(range(40, 90))
LONG = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": LIMIT,
    "short_factor": [1.0] * 16,
    "long_factor": [4.0] * 16,
}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 4.0}
MODELS = {
    "longrope": ("qwen3_moe", {"rope_parameters": LONG}),
    "dynamic": ("qwen3_moe", {"rope_parameters": DYNAMIC, "max_position_embeddings": LIMIT}),
    "amplitude": (
        "phimoe",
        {"rope_parameters": LONG | {"short_mscale": 1.0, "long_mscale": 1.5}, "num_local_experts": 8},
    ),
}


@pytest.fixture(scope="module", params=MODELS)
def checkpoint(request, tmp_path_factory):
    family, settings = MODELS[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    return save_tiny(family, folder, dtype=torch.float32, num_hidden_layers=2, **settings)


@torch.no_grad()
def at_once(checkpoint, ids):
    return plain(checkpoint)(torch.tensor([ids])).logits[0, -1]


def assert_close(found, expected):
    assert (found - expected).norm() < 1e-3 * expected.norm()


def test_chunks_give_the_result_of_one(checkpoint):
    stepper = Stepper(plain(checkpoint), CAPACITY, CHUNK)
    for length in (50, 25, LIMIT + 1, LIMIT, 9):
        stepper.reset()
        assert_close(stepper.extend(TEXT[:length]), at_once(checkpoint, TEXT[:length]))


def test_a_prefix_is_reused_only_under_the_same_factors(checkpoint):
    lm = plain(checkpoint)
    prefix = PrefixCache(Stepper(lm, CAPACITY, CHUNK))
    reused = []
    for length in (8, 14, 26, 38, 25, 13):
        assert_close([*prefix.read(TEXT[:length])][-1], at_once(checkpoint, TEXT[:length]))
        reused.append(prefix.reused_tokens)
    grows = lm.config.rope_parameters["rope_type"] == "dynamic"
    assert reused == ([0, 8, 0, 0, 0, 0] if grows else [0, 8, 0, 26, 24, 0])


@pytest.mark.parametrize("checkpoint", ["longrope", "amplitude"], indirect=True)
def test_an_answer_that_passes_the_limit_takes_the_long_factors_throughout(checkpoint):
    lm, prompt = plain(checkpoint), TEXT[: LIMIT - 2]
    stepper = Stepper(lm, CAPACITY, CHUNK)
    prefix = PrefixCache(stepper)
    generator = Generator(TransformersDecoder(lm, stepper, prefix), adapted(tiny_tokenizer()))
    generator.stop_tokens = set()
    answer = [piece.token for piece in generator.generate(prompt, 6)]
    assert_close(stepper.step(answer[-1]), at_once(checkpoint, prompt + answer))
    assert_close([*prefix.read(prompt)][-1], at_once(checkpoint, prompt))


def test_transformers_own_chunks_give_the_result_of_one(checkpoint, tmp_path):
    lm = load_model(build_for(checkpoint, tmp_path / "artifact"), backend="cpu")
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    for ids, padding in ((TEXT, 0), (TEXT[:25], 0), (TEXT[:LIMIT], 3)):
        padded = torch.tensor([[0] * padding + ids])
        found = lm.generate(padded, attention_mask=(padded != 0).long(), prefill_chunk_size=CHUNK, **options)
        assert_close(found.logits[0][0], at_once(checkpoint, ids))
