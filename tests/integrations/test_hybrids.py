"""Flash-Next and the Qwen hybrids in `load_model`, against transformers alone."""

from types import SimpleNamespace

import pytest
import torch

from strata_compile import engine
from strata_compile.formats.errors import InputError
from strata_compile.integrations import load_model
from strata_compile.integrations.dense.mapped_embedding import MappedEmbedding
from strata_compile.integrations.generation.stepper import Stepper
from strata_compile.integrations.gguf import qwen4exp
from support import family_models
from support.artifacts import build_for
from support.command import run
from support.tiny_models import plain, save_tiny
from support.whole_models import BOUNDS, artifact_for, errors

pytestmark = pytest.mark.torch

FLASH_NEXT, END = "qwen4_exp_text", 2
# With few heads, many blocks tie at a score of 0, and any of them may be chosen.
INDEXER = {"indexer_budget": 12, "indexer_n_heads": 16}
IDS = [*range(40, 49), END, 7, END, END, *range(300, 200, -5), END, *range(90, 96)]


def saved(family, folder):
    return save_tiny(family, folder / "model", dtype=torch.float32, **INDEXER if family == FLASH_NEXT else {})


@pytest.mark.parametrize(
    ("family", "plan"),
    [
        (FLASH_NEXT, "one card"),
        (FLASH_NEXT, "split"),
        ("qwen3_next", "one card"),
        ("qwen3_5_moe_text", "one card"),
    ],
)
@torch.no_grad()
def test_a_prompt_and_its_steps_equal_transformers(family, plan, backend, tmp_path, monkeypatch):
    """Flash-Next goes in chunks, past its indexer's budget and past ends of text."""
    checkpoint = saved(family, tmp_path)
    lm = load_model(
        artifact_for(checkpoint, tmp_path, monkeypatch, plan), backend=backend, dtype=torch.float32
    )
    with lm.routed_experts:
        stepper = Stepper(lm, len(IDS), 7)
        logits = torch.stack([stepper.extend(IDS[:20]), *map(stepper.step, IDS[20:])])
    found = errors(logits, plain(checkpoint)(torch.tensor([IDS])).logits[0, 19:])
    # The rounding in a card's experts may change a few tokens' later experts or blocks.
    assert found.quantile(0.75 if backend == "cuda" else 1) < BOUNDS[backend]


@pytest.fixture
def flash_next(tmp_path):
    lm = load_model(build_for(saved(FLASH_NEXT, tmp_path), tmp_path / "artifact"), backend="cpu")
    with lm.routed_experts:
        yield lm


def test_the_n_gram_table_stays_in_its_file(flash_next):
    assert isinstance(flash_next.model.layers[1].ple.ple_embedding.ngram_embedding, MappedEmbedding)
    assert not [name for name in flash_next.state_dict() if "ngram_embedding" in name]


def test_flash_next_stops_where_its_file_sets_a_limit(flash_next):
    with pytest.warns(UserWarning, match="only up to 12 tokens"):
        qwen4exp._limit_context(SimpleNamespace(model=SimpleNamespace(source="model.gguf")), flash_next)
    stepper = Stepper(flash_next, len(IDS))
    stepper.extend(IDS[:11])
    stepper.step(IDS[11])
    with pytest.raises(InputError, match="only up to 12 tokens"):
        stepper.step(IDS[12])


@pytest.mark.parametrize("split", [1, family_models.LAYERS])
def test_an_mtp_layer_is_left_out_even_where_it_has_a_stage_to_itself(tmp_path, split):
    own = family_models.draft_layer("qwen4exp")
    own["keys"][".attention.compress_ratios"] = [0, 4, 4]
    source, cards = family_models.write_model(tmp_path, "qwen4exp", **own), ["--gpu", "RTX 3090"] * 2
    assert run("build", source, *cards, "--layer-split", split, "-o", tmp_path / "a").status == 0
    with engine.load(tmp_path / "a", backend="cpu") as compiled:
        expected = compiled.generate(IDS[:9], max_tokens=4).tokens
    lm = load_model(tmp_path / "a", backend="cpu")
    with lm.routed_experts:
        assert (
            lm.generate(torch.tensor([IDS[:9]]), max_new_tokens=4, do_sample=False)[0, 9:].tolist()
            == expected
        )
