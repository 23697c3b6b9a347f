"""Cards that differ, or lack flash attention or bfloat16. They are pretended, and the CPU computes."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from strata_compile.integrations import load_model
from strata_compile.integrations.attention import suit_cards
from strata_compile.integrations.generation.stepper import Stepper
from support.artifacts import build_for
from support.tiny_models import plain, save_tiny
from support.whole_models import errors, random_ids

pytestmark = pytest.mark.torch

AMPERE, TURING = (8, 6), (7, 5)


class Machine:
    """It notes the current card at each attention, and whether the heads were grouped."""

    def __init__(self, patch, *capabilities, flash=True):
        self.current, self.calls, attend = 0, [], torch.nn.functional.scaled_dot_product_attention

        def noting(query, key, *arguments, **options):
            self.calls.append((self.current, key.shape[1] < query.shape[1]))
            return attend(query, key, *arguments, **options)

        def index(device):
            return getattr(device, "index", device)

        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
        patch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: flash)
        patch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        patch.setattr(torch.cuda, "get_device_capability", lambda device: capabilities[index(device)])
        patch.setattr(torch.cuda, "current_device", lambda: self.current)
        patch.setattr(torch.cuda, "set_device", lambda device: setattr(self, "current", index(device)))


def placed(checkpoint, cards, dtype=torch.float16):
    lm = plain(checkpoint)
    lm.set_attn_implementation("sdpa")
    suit_cards(lm, [torch.device("cuda", card) for card in cards], dtype)
    return lm.requires_grad_(False)


@pytest.mark.parametrize("cards", [(0, 0, 1, 1), (1, 1, 1, 0), (1, 1, 1, 1)])
def test_each_layer_attends_with_its_own_card_current(tiny_qwen, monkeypatch, cards):
    machine = Machine(monkeypatch, AMPERE, TURING)
    lm = placed(tiny_qwen, cards)
    lm(random_ids(1, 9))
    assert machine.calls == [(card, card == 0) for card in cards] and machine.current == 0

    monkeypatch.setattr(lm.model.layers[2].mlp, "forward", lambda _x: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        lm(random_ids(1, 9))
    assert machine.current == 0


@pytest.mark.parametrize(
    ("capability", "flash", "dtype", "grouped"),
    [
        pytest.param(AMPERE, True, torch.float16, True, id="with flash attention"),
        pytest.param(AMPERE, False, torch.float16, False, id="Windows"),
        pytest.param(TURING, True, torch.float16, False, id="before Ampere"),
        pytest.param(AMPERE, True, torch.float32, False, id="float32"),
    ],
)
def test_a_prompts_heads_are_grouped_only_for_flash_attention(
    tiny_qwen, monkeypatch, capability, flash, dtype, grouped
):
    """Without it, torch would hold all the scores of grouped heads at once."""
    ids = random_ids(2, 9)
    expected = plain(tiny_qwen)(ids).logits.detach()
    machine = Machine(monkeypatch, capability, flash=flash)
    lm = placed(tiny_qwen, (0,) * 4, dtype)
    first = lm(ids[:, :5], use_cache=True)
    assert machine.calls == [(0, grouped)] * 4
    later = [lm(part, past_key_values=first.past_key_values).logits for part in (ids[:, 5:8], ids[:, 8:])]
    torch.testing.assert_close(torch.cat([first.logits, *later], dim=1), expected, rtol=1e-4, atol=1e-4)


def test_such_a_model_still_compiles_as_one_graph(tiny_qwen, monkeypatch):
    with monkeypatch.context() as patch:
        Machine(patch, AMPERE, TURING)
        lm = placed(tiny_qwen, (1,) * 4)
    lm.set_experts_implementation("batched_mm")
    ids = random_ids(1, 9)
    found = torch.compile(lm, fullgraph=True, backend="eager")(ids).logits
    torch.testing.assert_close(found, plain(tiny_qwen)(ids).logits, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_gpt_oss_in_float16_survives_a_residual_beyond_its_range(backend, tmp_path):
    checkpoint = save_tiny("gpt_oss", tmp_path / "model", dtype=torch.float32)
    tensors = load_file(file := checkpoint / "model.safetensors")
    tensors["model.layers.1.mlp.experts.down_proj_bias"][:, :8] = 2e5
    save_file(tensors, file, {"format": "pt"})
    ids = random_ids(1, 9)
    expected = plain(checkpoint)(ids).logits[0]
    lm = load_model(build_for(checkpoint, tmp_path / "artifact"), backend=backend, dtype=torch.float16)
    with lm.routed_experts:
        assert errors(lm(ids.to(lm.device)).logits[0], expected).max() < 0.005
        compiled = torch.compile(lm, fullgraph=True, backend="eager")
        assert errors(compiled(ids.to(lm.device)).logits[0], expected).max() < 0.005
        assert errors(Stepper(lm, 16).extend(ids[0].tolist()), expected[-1]) < 0.005
