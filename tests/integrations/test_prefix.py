import pytest
import torch

from strata_compile.integrations import load_model
from strata_compile.integrations.generation.prefix import PrefixCache, least_chunk
from strata_compile.integrations.generation.stepper import Stepper
from support.artifacts import build_for
from support.tiny_models import plain, save_tiny

pytestmark = pytest.mark.torch

CHUNK, CAPACITY, STEPS = 10, 64, [5, 6, 7]  # a whole chunk takes the experts' prompt kernels
TEXT = list(range(40, 90))
# Each prompt, and how much of it the one before leaves to reuse.
CONVERSATION = [
    (TEXT[:13], 0),
    ([*TEXT[:13], *STEPS, *TEXT[16:35]], 10),  # the answer comes back in the next prompt
    (TEXT[:35], 10),
    (TEXT[:35], 30),
    (TEXT[:30], 20),
    (TEXT[:31], 30),
    ([9, *TEXT[1:31]], 0),
]


def load(folder, family, backend, dtype=None, **settings):
    checkpoint = save_tiny(family, folder / "model", dtype=torch.float32, **settings)
    artifact = build_for(checkpoint, folder / "artifact", 16, cpu_share=0.0)
    return load_model(artifact, backend=backend, dtype=dtype)


def started(lm):
    stepper = Stepper(lm, CAPACITY, CHUNK)
    return stepper, PrefixCache(stepper)


def logits(stepper, first):
    return torch.stack([first, *(stepper.step(token) for token in STEPS)])


@pytest.mark.parametrize(
    ("family", "settings", "reuses"),
    [
        ("qwen3_moe", {}, [reused for _, reused in CONVERSATION]),
        ("deepseek_v3", {}, [reused for _, reused in CONVERSATION]),
        ("gpt_oss", {"sliding_window": 36}, [0, 10, 0, 0, 0, 30, 0]),  # 35 tokens and 3 steps slide it
        ("qwen3_next", {}, [0] * len(CONVERSATION)),
    ],
    ids=["full", "latent", "window", "recurrent"],
)
def test_reuse_changes_no_bit(family, settings, reuses, backend, tmp_path):
    lm = load(tmp_path, family, backend, **settings)
    with lm.routed_experts:
        (stepper, prefix), (alone, _) = started(lm), started(lm)
        computed = []
        for (prompt, _), reused in zip(CONVERSATION, reuses, strict=True):
            computed.clear()
            with lm.get_input_embeddings().register_forward_pre_hook(
                lambda _, x: computed.append(x[0].numel())
            ):
                first = prefix.read(prompt)
            assert (prefix.reused_tokens, sum(computed)) == (reused, len(prompt) - reused)
            found = logits(stepper, first)
            alone.reset()
            assert torch.equal(found, logits(alone, alone.extend(prompt)))


def test_a_prompt_runs_in_few_chunks_and_reuses_those_that_lead_both(backend, tmp_path):
    lm = load(tmp_path, "qwen3_moe", backend, torch.bfloat16, num_hidden_layers=2)
    text, computed = list(range(40, 140)), []
    turns = [
        (3, [3]),
        (19, [16, 3]),
        (23, [4, 3]),
        (27, [8, 3]),
        (24, [8]),
        (39, [32, 4, 3]),
        (40, [40]),
        (93, [40, 8, 4, 1]),
        (94, [2]),
    ]
    with lm.routed_experts:
        stepper, alone = Stepper(lm, 128, 40), Stepper(lm, 128, 40)
        prefix = PrefixCache(stepper, least_chunk(lm, 4))
        for length, chunks in turns:
            computed.clear()
            with lm.model.embed_tokens.register_forward_pre_hook(lambda _, x: computed.append(x[0].numel())):
                first = prefix.read(text[:length])
            assert (computed, prefix.reused_tokens) == (chunks, length - sum(chunks))
            found = logits(stepper, first)
            assert torch.equal(found, logits(alone, PrefixCache(alone, 4).read(text[:length])))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt_oss", {"sliding_window": 16}),
        ("qwen3_next", {}),
        ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False}),
    ],
)
def test_a_prompt_is_not_cut_where_nothing_could_be_reused(family, settings, tmp_path):
    lm = plain(save_tiny(family, tmp_path, **settings))
    stepper = Stepper(lm, CAPACITY, CAPACITY)
    whole = stepper.extend(TEXT)
    assert least_chunk(lm, 16) is None
    assert torch.equal(PrefixCache(stepper, least_chunk(lm, 16)).read(TEXT), whole)


def test_an_abandoned_prompt_keeps_its_chunks(backend, tmp_path):
    lm = load(tmp_path, "qwen3_moe", backend, torch.float32)
    with lm.routed_experts, torch.no_grad():
        stepper, prefix = started(lm)
        assert prefix.read(TEXT, lambda: stepper.length < 2 * CHUNK) is None
        found = logits(stepper, prefix.read(TEXT)).cpu()
        assert prefix.reused_tokens == 2 * CHUNK
        wanted = plain(tmp_path / "model")(torch.tensor([TEXT + STEPS])).logits[0, -len(found) :]
        assert (found - wanted).norm() < 0.02 * wanted.norm()


def test_a_spoilt_answer_does_not_reach_the_next_prompt(tiny_qwen):
    lm = plain(tiny_qwen)
    stepper, prefix = started(lm)
    wanted = prefix.read(TEXT[:15])
    with lm.get_input_embeddings().register_forward_hook(lambda *call: call[-1] * torch.nan):
        assert stepper.step(5).isnan().all()
    assert torch.equal(prefix.read(TEXT[:15]), wanted)
    assert prefix.reused_tokens == CHUNK


def test_a_longer_sequence_leaves_no_mark_on_dynamic_rope(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 4.0}
    lm = plain(save_tiny("qwen3_moe", tmp_path, max_position_embeddings=16, rope_parameters=rope))
    _, prefix = started(lm)
    wanted = prefix.read(TEXT[:25])
    prefix.read(TEXT)
    assert torch.equal(prefix.read(TEXT[:25]), wanted)
