"""What `--compile` does to the fallback."""

import pytest
import torch

from strata_compile.formats.artifact import read_artifact
from strata_compile.formats.errors import StrataError
from strata_compile.integrations import load_model
from strata_compile.integrations.generation import decoder
from strata_compile.integrations.generation import stepper as stepping
from strata_compile.integrations.generation.stepper import Stepper
from support.artifacts import build_for
from support.scheduling import answer
from support.tiny_models import plain, save_tiny
from support.whole_models import BOUNDS, artifact_for, errors

pytestmark = pytest.mark.torch

IDS = list(range(40, 80))


@pytest.fixture(autouse=True)
def _nothing_compiled_before():
    torch.compiler.reset()


@pytest.fixture
def graphs(monkeypatch):
    """Those that reach the compiler, which leaves them as they are."""
    seen = []
    monkeypatch.setattr(stepping, "_BACKEND", lambda graph, _inputs: seen.append(graph) or graph)
    return seen


@torch.no_grad()
def compiled_errors(checkpoint, artifact, backend):
    """Of the steps after prompts of several lengths. None of them may compile again."""
    lm = load_model(artifact, backend=backend, dtype=torch.float32)
    expected, found = plain(checkpoint)(torch.tensor([IDS])).logits[0], []
    with lm.routed_experts:
        stepper = Stepper(lm, len(IDS), 8)
        assert stepper.compilable
        stepper.compile()
        with torch.compiler.set_stance("fail_on_recompile"):
            for kept, prompt in ((0, 1), (0, 2), (0, 30), (8, 9)):
                stepper.keep(kept)
                stepper.extend(IDS[stepper.length : prompt])
                logits = torch.stack([stepper.step(token) for token in IDS[prompt:]])
                found.append(errors(logits, expected[prompt:]))
    return torch.cat(found)


@pytest.mark.parametrize(
    ("family", "plan"), [("deepseek_v3", "one card"), ("glm4_moe", "split"), ("qwen3_next", "one card")]
)
def test_one_graph_serves_every_length(family, plan, graphs, tmp_path, monkeypatch):
    checkpoint = save_tiny(family, tmp_path / "model", dtype=torch.float32)
    artifact = artifact_for(checkpoint, tmp_path, monkeypatch, plan)
    assert compiled_errors(checkpoint, artifact, "cpu").max() < BOUNDS["cpu"]
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=pytest.mark.exhaustive), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_inductors_step_equals_transformers(where, tmp_path):
    checkpoint = save_tiny("glm4_moe", tmp_path / "model", dtype=torch.float32)
    found = compiled_errors(checkpoint, build_for(checkpoint, tmp_path / "artifact"), where)
    # The rounding in a card's experts may change a few tokens' later experts.
    assert found.quantile(0.75 if where == "cuda" else 1) < BOUNDS[where]


@pytest.mark.parametrize(
    ("family", "device", "compiled", "count", "remark"),
    [
        ("glm4_moe", "cpu", True, 1, ""),
        ("glm4_moe", "cpu", False, 0, "Try --compile"),
        ("glm4_moe", "cuda", True, 0, ""),
        ("gpt_oss", "cpu", True, 0, "Decoding is not compiled"),
        ("gpt_oss", "cpu", False, 0, ""),
    ],
)
def test_it_compiles_at_the_start_or_says_that_it_does_not(
    family, device, compiled, count, remark, graphs, tmp_path, monkeypatch
):
    monkeypatch.setattr(decoder, "_COMPILED_DEVICES", (device,))
    checkpoint = save_tiny(family, tmp_path / "model", dtype=torch.float32)
    expected = plain(checkpoint).generate(torch.tensor([IDS]), max_new_tokens=4, do_sample=False)[0, -4:]
    artifact = read_artifact(build_for(checkpoint, tmp_path / "artifact"))
    with decoder.open_decoder(artifact, "cpu", None, None, compiled) as opened:
        assert len(graphs) == count
        assert opened.remark.startswith(remark) if remark else opened.remark is None
        assert answer(opened, IDS, 4)[1] == expected.tolist()
    assert len(graphs) == count


def test_a_compiler_that_fails_is_an_error(tiny_qwen, monkeypatch):
    def missing(_graph, _inputs):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(stepping, "_BACKEND", missing)
    with pytest.raises(StrataError, match=r"find C compiler.\nRun with --no-compile"):
        Stepper(plain(tiny_qwen), 16).compile()
