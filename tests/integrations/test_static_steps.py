"""Flash-Next's static form, and compiled steps."""

from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytestmark = pytest.mark.torch

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from strata_compile.formats.errors import InputError, StrataError  # noqa: E402
from strata_compile.integrations import load_model  # noqa: E402
from strata_compile.integrations.flash_next import attention  # noqa: E402
from strata_compile.integrations.generation import compiling  # noqa: E402
from strata_compile.integrations.generation.stepper import Stepper, just_logits  # noqa: E402
from strata_compile.integrations.generation.transformers_pass import TransformersPass  # noqa: E402
from strata_compile.integrations.gguf import qwen4exp  # noqa: E402
from support.artifacts import build_for  # noqa: E402
from support.tiny_models import plain, save_tiny  # noqa: E402
from support.whole_models import BOUNDS, artifact_for  # noqa: E402

FLASH_NEXT, END = "qwen4_exp_text", 2
# With few heads, many blocks tie at a score of 0, and any of them may be chosen.
SETTINGS = {
    FLASH_NEXT: {
        "indexer_budget": 12,
        "indexer_n_heads": 16,
        "layer_types": ["linear_attention", "linear_attention", "full_attention", "full_attention"],
    },
    "qwen3_next": {"linear_value_head_dim": 64},  # unequal heads, which only the fallback takes
}
IDS = [*range(40, 49), END, 7, END, END, *range(300, 200, -5), END, *range(90, 96)]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    made = {}

    def build(family):
        if family not in made:
            folder = tmp_path_factory.mktemp(family)
            checkpoint = save_tiny(family, folder / "model", dtype=torch.float32, **SETTINGS.get(family, {}))
            with torch.no_grad():
                expected = plain(checkpoint)(torch.tensor([IDS])).logits[0]
            made[family] = build_for(checkpoint, folder / "artifact"), expected
        return made[family]

    return build


def stepper_for(lm, chunk=7, **options):
    stepper = Stepper(lm, len(IDS), chunk, static=True)
    stepper._pass = TransformersPass(lm, len(IDS), static=True, **options)
    return stepper


def errors(stepper, expected, prompt):
    """Of each token's logits, in a prompt, steps, a second prompt and more steps."""
    stepper.reset()
    found = {prompt - 1: stepper.extend(IDS[:prompt])}
    found |= {place: stepper.step(IDS[place]).clone() for place in range(prompt, len(IDS) - 6)}
    found[len(IDS) - 4] = stepper.extend(IDS[-6:-3])
    found |= {place: stepper.step(IDS[place]).clone() for place in range(len(IDS) - 3, len(IDS))}
    wanted = expected[list(found)]
    return (torch.stack(list(found.values())).cpu() - wanted).norm(dim=1) / wanted.norm(dim=1)


def worst(found, backend):
    """The rounding in a card's experts may change a few tokens' later experts or blocks."""
    return found.quantile(0.75) if backend == "cuda" else found.max()


def test_flash_next_equals_transformers_past_the_indexers_budget(built, backend, monkeypatch):
    artifact, expected = built(FLASH_NEXT)
    lm = load_model(artifact, backend=backend, dtype=torch.float32)
    monkeypatch.setattr(attention, "_MOST_PAIRS", 300)
    with lm.routed_experts:
        for chunk, prompt in ((7, 1), (7, 29), (64, 30)):
            stepper = stepper_for(lm, chunk)
            assert worst(errors(stepper, expected, prompt), backend) < BOUNDS[backend]
            assert stepper.captured == (backend == "cuda"), stepper.uncaptured
        with pytest.raises(InputError, match="Token 384 is not among"):
            stepper._pass.prepare(384, 1)


def test_flash_next_chooses_blocks_in_a_replay(built):
    artifact, expected = built(FLASH_NEXT)
    lm = load_model(artifact, backend="cpu", dtype=torch.float32)
    with lm.routed_experts:
        stepper = stepper_for(lm)
        stepper._replays[just_logits] = make_fx(lambda: stepper._pass.step())()
        assert errors(stepper, expected, 3).max() < BOUNDS["cpu"]


@pytest.mark.parametrize(
    ("family", "kinds"), [(FLASH_NEXT, 4), ("glm4_moe", 2), ("gpt_oss", 2), ("qwen3_next", 2)]
)
def test_layers_of_one_kind_share_a_graph(family, kinds, built, monkeypatch):
    artifact, expected = built(family)
    lm, graphs = load_model(artifact, backend="cpu", dtype=torch.float32), []
    monkeypatch.setattr(compiling, "_BACKEND", lambda graph, _inputs: graphs.append(graph) or graph)
    with lm.routed_experts:
        stepper = stepper_for(lm, compiled=True)
        assert len(graphs) == kinds
        assert errors(stepper, expected, 9).max() < BOUNDS["cpu"]
        torch.testing.assert_close(lm(torch.tensor([IDS])).logits[0], expected, atol=1e-3, rtol=1e-3)
        assert len(graphs) == kinds


def check_inductor(built, family, backend, dtype):
    artifact, expected = built(family)
    lm = load_model(artifact, backend=backend, dtype=dtype)
    with lm.routed_experts:
        stepper = stepper_for(lm, compiled=True)
        with torch.compiler.set_stance("fail_on_recompile"):
            found = errors(stepper, expected, 9)
        assert stepper.captured == (backend == "cuda"), stepper.uncaptured
        if dtype == torch.float32:
            assert worst(found, backend) < BOUNDS[backend]
        else:  # rounding changes some tokens' experts, with or without the compiler
            assert found.median() < 2 * errors(stepper_for(lm), expected, 9).median() < 0.3


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "dtype"), [(FLASH_NEXT, torch.bfloat16), ("glm4_moe", torch.float32)])
def test_a_compiled_step_is_captured(family, dtype, built):
    check_inductor(built, family, "cuda", dtype)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [FLASH_NEXT, "deepseek_v3", "gpt_oss"])
def test_a_compiled_step_equals_transformers(family, built):
    check_inductor(built, family, "cpu", torch.float32)


def test_a_compiler_that_fails_is_an_error(built, monkeypatch):
    def missing(_graph, _inputs):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(compiling, "_BACKEND", missing)
    lm = load_model(built(FLASH_NEXT)[0], backend="cpu", dtype=torch.float32)
    with lm.routed_experts, pytest.raises(StrataError, match=r"find C compiler.\nRun with --no-compile"):
        TransformersPass(lm, 8, compiled=True)


def test_a_cache_that_is_not_static_is_not_compiled(tiny_qwen):
    with pytest.raises(StrataError, match="Cannot compile the step of qwen3_moe: its cache is not static"):
        TransformersPass(plain(tiny_qwen), 8, static=False, compiled=True)


def test_flash_next_across_a_split(tmp_path, monkeypatch, backend):
    checkpoint = save_tiny(FLASH_NEXT, tmp_path / "model", **SETTINGS[FLASH_NEXT])
    artifact = artifact_for(checkpoint, tmp_path, monkeypatch, "split")
    lm = load_model(artifact, backend=backend, dtype=torch.float32)
    with lm.routed_experts, torch.no_grad():
        expected = plain(checkpoint)(torch.tensor([IDS])).logits[0]
        assert worst(errors(stepper_for(lm), expected, 9), backend) < BOUNDS[backend]


def test_flash_next_stops_where_its_file_sets_a_limit(built):
    lm = load_model(built(FLASH_NEXT)[0], backend="cpu", dtype=torch.float32)
    with pytest.warns(UserWarning, match="only up to 12 tokens"):
        qwen4exp._limit_context(SimpleNamespace(model=SimpleNamespace(source="model.gguf")), lm)
    with lm.routed_experts:
        stepper = stepper_for(lm)
        stepper.extend(IDS[:11])
        stepper.step(IDS[11])
        with pytest.raises(InputError, match="only up to 12 tokens"):
            stepper.step(IDS[12])
