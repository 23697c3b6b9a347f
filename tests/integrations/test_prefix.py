from itertools import islice

import pytest
import torch

from strata_compile.integrations import load_model
from strata_compile.integrations.generation.prefix import PrefixCache
from strata_compile.integrations.generation.stepper import Stepper
from support.artifacts import build_for
from support.tiny_models import plain, save_tiny
from support.whole_models import BOUNDS

pytestmark = pytest.mark.torch

CHUNK, CAPACITY, STEPS = 10, 64, [5, 6, 7]  # a whole chunk takes the experts' prompt kernels
TEXT = list(range(40, 90))
# Each prompt, and how much of it the one before leaves to reuse.
CONVERSATION = [
    (TEXT[:13], 0),
    ([*TEXT[:13], *STEPS, *TEXT[16:35]], 16),  # the answer comes back in the next prompt
    (TEXT[:35], 13),
    (TEXT[:35], 34),
    (TEXT[:30], 29),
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


def read(prefix, prompt):
    return list(prefix.read(prompt))[-1]


def logits(stepper, first):
    return torch.stack([first, *(stepper.step(token) for token in STEPS)])


@pytest.mark.parametrize(
    ("family", "settings", "reuses"),
    [
        ("qwen3_moe", {}, [reused for _, reused in CONVERSATION]),
        ("deepseek_v3", {}, [reused for _, reused in CONVERSATION]),
        ("gpt_oss", {"sliding_window": 36}, [0, 16, 0, 0, 0, 30, 0]),  # 35 tokens and 3 steps slide it
        ("qwen3_next", {}, [0] * len(CONVERSATION)),
    ],
    ids=["full", "latent", "window", "recurrent"],
)
def test_reuse_gives_the_logits_of_a_fresh_run(family, settings, reuses, backend, tmp_path):
    lm = load(tmp_path, family, backend, torch.float32, **settings)
    with lm.routed_experts:
        (stepper, prefix), (alone, _) = started(lm), started(lm)
        computed = []
        for (prompt, _), reused in zip(CONVERSATION, reuses, strict=True):
            computed.clear()
            with lm.get_input_embeddings().register_forward_pre_hook(
                lambda _, x: computed.append(x[0].numel())
            ):
                first = read(prefix, prompt)
            assert (prefix.reused_tokens, sum(computed)) == (reused, len(prompt) - reused)
            found = logits(stepper, first)
            prefix.tokens += STEPS
            alone.reset()
            wanted = logits(alone, alone.extend(prompt))
            assert (found - wanted).norm() < BOUNDS[backend] * wanted.norm()


def test_a_layer_that_would_start_afresh_at_a_chunk_reuses_nothing(tmp_path):
    settings = {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False}
    stepper, prefix = started(plain(save_tiny("jamba", tmp_path, **settings)))
    whole = stepper.extend(TEXT)
    read(prefix, TEXT[:20])
    assert torch.equal(read(prefix, TEXT), whole)


def test_an_abandoned_prompt_keeps_its_chunks(backend, tmp_path):
    lm = load(tmp_path, "qwen3_moe", backend, torch.float32)
    with lm.routed_experts, torch.no_grad():
        stepper, prefix = started(lm)
        list(islice(prefix.read(TEXT), 2))
        found = logits(stepper, read(prefix, TEXT)).cpu()
        assert prefix.reused_tokens == 2 * CHUNK
        wanted = plain(tmp_path / "model")(torch.tensor([TEXT + STEPS])).logits[0, -len(found) :]
        assert (found - wanted).norm() < 0.02 * wanted.norm()


def test_a_spoilt_answer_does_not_reach_the_next_prompt(tiny_qwen):
    lm = plain(tiny_qwen)
    stepper, prefix = started(lm)
    wanted = read(prefix, TEXT[:15])
    with lm.get_input_embeddings().register_forward_hook(lambda *call: call[-1] * torch.nan):
        assert stepper.step(5).isnan().all()
    assert (read(prefix, TEXT[:15]) - wanted).norm() < BOUNDS["cpu"] * wanted.norm()
    assert prefix.reused_tokens == 14


def test_a_longer_sequence_leaves_no_mark_on_dynamic_rope(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 4.0}
    lm = plain(save_tiny("qwen3_moe", tmp_path, max_position_embeddings=16, rope_parameters=rope))
    _, prefix = started(lm)
    wanted = read(prefix, TEXT[:25])
    read(prefix, TEXT)
    assert torch.equal(read(prefix, TEXT[:25]), wanted)
