"""A dense part from another file than the experts. tests/runtime/test_routers.py has the types."""

import pytest
import torch

from strata_compile.integrations import load_model
from strata_compile.runtime import InputError
from support.artifacts import build_for
from support.command import run
from support.tiny_gguf import TinyGguf
from support.tiny_models import FAMILIES, save_tiny
from support.whole_models import BOUNDS, random_ids, worst_error

pytestmark = pytest.mark.torch


@pytest.mark.parametrize("family", FAMILIES)
def test_another_model_of_the_same_geometry_is_refused(family, tmp_path):
    artifact = build_for(save_tiny(family, tmp_path / "model"), tmp_path / "artifact")
    with pytest.raises(InputError, match=r"other is not the model whose experts are in .*routers differ"):
        load_model(artifact, backend="cpu", dense=save_tiny(family, tmp_path / "other", seed=1))


def test_a_gguf_takes_the_checkpoint_that_it_was_made_from_but_not_a_fine_tune(tmp_path):
    made = TinyGguf()
    artifact = build_for(*made.write(tmp_path), tmp_path / "artifact")
    made.original.save_pretrained(tmp_path / "base")
    lm = load_model(artifact, backend="cpu", dense=tmp_path / "base")
    assert worst_error(lm, made.original, random_ids(1, 16)) < BOUNDS["cpu"]
    for tensor in made.original.state_dict().values():
        tensor.add_(0.002 * tensor.std() * torch.randn_like(tensor))
    made.original.save_pretrained(tmp_path / "tuned")
    with pytest.raises(InputError, match="routers differ in 2 of 2 layers"):
        load_model(artifact, backend="cpu", dense=tmp_path / "tuned")


def test_no_profile_is_recorded_from_two_models(tiny_qwen, tmp_path):
    (text := tmp_path / "text.txt").write_text("The ferry leaves at noon.")
    other, trace = save_tiny("qwen3_moe", tmp_path / "other", seed=1), tmp_path / "trace.csv"
    outcome = run("profile", "record", tiny_qwen, "--dense", other, "--text", text, "-o", trace)
    assert outcome.status == 2 and "routers differ" in " ".join(outcome.stderr.split())
    assert not trace.exists()
