import pytest
import torch
from transformers import Cache

from strata_compile.formats.errors import InputError, StrataError
from strata_compile.integrations import load_model
from strata_compile.integrations.fused.ring import RingLayer
from strata_compile.integrations.fused.step import FusedPass
from strata_compile.integrations.fused.weights import dense_weights, why_unfused
from strata_compile.integrations.generation.generator import Generator
from strata_compile.integrations.generation.prefix import PrefixCache
from strata_compile.integrations.generation.sampling import Sampling
from strata_compile.integrations.generation.stepper import Stepper
from strata_compile.integrations.generation.transformers_pass import last_logits
from support.artifacts import build_for
from support.tiny_models import EXPERTS, VOCABULARY, plain, save_tiny, tiny_tokenizer

pytestmark = pytest.mark.torch

TEXT = torch.randint(VOCABULARY, (2300,), generator=torch.Generator().manual_seed(0)).tolist()
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
SHAPES = {
    "qwen3": ("qwen3_moe", {"head_dim": 128, "num_attention_heads": 16}),
    "qwen3, 12 heads a group": ("qwen3_moe", {"head_dim": 72, "num_attention_heads": 24}),
    "qwen3, 4,608 columns": ("qwen3_moe", {"head_dim": 128, "num_attention_heads": 36, "vocab_size": 389}),
    "qwen3, bias": (
        "qwen3_moe",
        {"attention_bias": True, "norm_topk_prob": False, "rope_parameters": YARN},
    ),
    "mixtral": ("mixtral", {"sliding_window": 40}),
    "granite": ("granitemoe", {"num_key_value_heads": 4}),
    "gpt-oss": ("gpt_oss", {"head_dim": 64}),
}
BOUNDS = {torch.float16: 0.005, torch.bfloat16: 0.04}  # 16-bit keys, values and prompts, against float32


def loaded(folder, family, dtype=torch.bfloat16, *slot_limits, backend="cuda", settings=None, **options):
    checkpoint = save_tiny(family, folder / "model", dtype=dtype, **settings or {})
    artifact = build_for(checkpoint, folder / "artifact", *slot_limits, cpu_share=0.0, **options)
    return load_model(artifact, backend=backend, dtype=dtype)


def stepped(stepper, start, end):
    """The logits after each of TEXT[start:end]."""
    stepper.reset()
    stepper.extend(TEXT[:start])
    return torch.stack([stepper.step(token).clone() for token in TEXT[start:end]]).cpu()


def errors(folder, shape, dtype, spans, **more):
    """Of each fused step in the spans, against transformers alone in float32."""
    family, settings = SHAPES[shape]
    lm = loaded(folder, family, dtype, settings=settings | more)
    with lm.routed_experts, torch.no_grad():
        all_wanted = plain(folder / "model")(torch.tensor([TEXT[: spans[-1][1]]])).logits[0]
        wanted = torch.cat([all_wanted[start:end] for start, end in spans])
        stepper = Stepper(lm, len(TEXT), 200)
        found = torch.cat([stepped(stepper, *span) for span in spans])
        assert isinstance(stepper._pass, FusedPass)
        assert (stepper.captured, stepper.remark) == (True, None)
        lm.routed_experts.check()
    return (found - wanted).norm(dim=1) / wanted.norm(dim=1)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_fused_step_equals_transformers(shape, dtype, tmp_path):
    """Every expert is chosen, so no rounding can flip a near tie in a router and mislead later tokens."""
    end = len(TEXT) if shape in ("qwen3, 12 heads a group", "mixtral") else 300
    settings = {"num_hidden_layers": 2, "num_experts_per_tok": EXPERTS}
    assert errors(tmp_path, shape, dtype, [(1, 70), (end - 40, end)], **settings).max() < BOUNDS[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["qwen3", "qwen3, bias", "mixtral", "granite", "gpt-oss"])
def test_a_fused_router_chooses_as_transformers_does(shape, tmp_path):
    """In one layer, a flipped tie affects its own token alone."""
    found = errors(tmp_path, shape, torch.float16, [(1, 101)], num_hidden_layers=1)
    assert (found < BOUNDS[torch.float16]).sum() >= 97


@pytest.mark.gpu
def test_placement_changes_no_bit(tmp_path, monkeypatch):
    def logits(name, *slot_limits, **options):
        lm = loaded(tmp_path / name, "qwen3_moe", torch.bfloat16, *slot_limits, **options)
        with lm.routed_experts as experts:
            stepper = Stepper(lm, 64)
            found = stepped(stepper, 5, 64)
            assert stepper.captured
            assert len(experts.handoffs) == (name.startswith("split"))
            return found

    wanted = logits("resident")
    assert torch.equal(logits("half", 16), wanted)
    monkeypatch.setenv("STRATA_SHARE_CARD", "64,32")
    assert torch.equal(logits("peer", 16, 16, layout="peer"), wanted)
    assert torch.equal(logits("split", 16, 16, layout="split"), wanted)
    monkeypatch.setenv("STRATA_SPLIT_P2P", "0")
    assert torch.equal(logits("split through the host", 16, 16, layout="split"), wanted)


@pytest.mark.gpu
def test_a_fused_answer_is_one_replay_a_token(tmp_path):
    lm = loaded(tmp_path, "qwen3_moe")
    with lm.routed_experts:
        stepper = Stepper(lm, 64, 16)
        generator, prefix = Generator(lm, tiny_tokenizer(), stepper), PrefixCache(stepper)
        generator.stop_tokens = set()
        generator.warm_up()
        for sampling in (Sampling(), Sampling(1.2, 0.8, 40, 0.9, seed=1)):
            first = prefix.read(TEXT[:40])
            pieces = generator.decode(TEXT[:40], first, 11, sampling)
            answer = [next(pieces).token]
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                answer += [piece.token for piece in pieces]
            calls = {event.key: event.count for event in profile.key_averages()}
            assert calls["cudaGraphLaunch"] == calls["cudaLaunchKernel"] == 10  # the other sets the token
            again = generator.decode(TEXT[:40], prefix.read(TEXT[:40]), 11, sampling)
            assert [piece.token for piece in again] == answer
            assert prefix.reused_tokens
        with pytest.raises(InputError, match="Token 384 is not among"):
            stepper.step(VOCABULARY)
        lm.model.layers[1].self_attn.v_proj.weight[0, 0] = torch.nan
        with pytest.raises(StrataError, match="not numbers"):
            list(generator.decode(TEXT[:40], first, 3))
    with pytest.raises(StrataError, match="closed"):
        stepper.step(0)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_prompts_in_chunks_fill_the_rings(family, tmp_path):
    lm = plain(save_tiny(family, tmp_path, **{"sliding_window": 8} if family == "mixtral" else {}))
    weights, rings = dense_weights(lm), []
    for layer in weights.layers:
        blank = torch.full((2, 1, weights.kv_heads, layer.window_tokens or 40, weights.width), torch.nan)
        rings.append(RingLayer(*blank, is_sliding=bool(layer.window_tokens)))
    cache, ends = Cache(layers=rings), [3, 4, 9, 29, 30, 35, 40]
    chunks = torch.tensor([TEXT[:40]]).tensor_split(ends[:-1], dim=1)
    found = torch.stack([last_logits(lm, chunk, cache) for chunk in chunks])
    with torch.no_grad():
        wanted = lm(torch.tensor([TEXT[:40]])).logits[0, [end - 1 for end in ends]]
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3)
    assert (family == "qwen3_moe") == all(ring.places == 40 for ring in rings)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("deepseek_v3", {}, "no dense kernels for deepseek_v3"),
        ("qwen3_moe", {"head_dim": 256}, "not 256"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "experts in every layer"),
        ("qwen3_moe", {"rope_parameters": YARN | {"rope_type": "dynamic"}}, "fixed frequencies"),
    ],
    ids=["family", "wide", "dense layer", "dynamic"],
)
def test_what_the_kernels_cannot_run_is_named(family, settings, cause, tmp_path):
    lm = loaded(tmp_path, family, backend="cpu", settings=settings)
    with lm.routed_experts:
        assert cause in why_unfused(lm)
