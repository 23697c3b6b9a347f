"""The real Granite on each kind of plan, against transformers alone in float32."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from strata_compile.integrations import load_model, load_tokenizer
from support.artifacts import build_for
from support.sample_text import TEXT

pytestmark = pytest.mark.real_model

REPO = "ibm-granite/granite-3.1-1b-a400m-instruct"
HALF = 24 * 16
PLANS = {
    "one card": ((None,), {}),
    "half resident": ((HALF,), {}),
    "peer": ((HALF, HALF), {"layout": "peer"}),
    "split": ((None, None), {"layout": "split", "layer_split": (12,)}),
}


@pytest.fixture(scope="module")
def reference():
    """The text's tokens, and the log-probabilities after each."""
    ids = AutoTokenizer.from_pretrained(REPO)(TEXT, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(REPO, dtype=torch.float32, experts_implementation="eager")
    with torch.no_grad():
        return ids, model(ids).logits[0].log_softmax(-1)


@pytest.mark.parametrize("plan", PLANS)
def test_placement_does_not_change_the_answer(reference, plan, tmp_path):
    (ids, expected), (slot_limits, options) = reference, PLANS[plan]
    artifact = build_for(f"hf:{REPO}", tmp_path / "artifact", *slot_limits, **options)
    assert load_tokenizer(artifact)(TEXT).input_ids == ids[0].tolist()
    assert ids.numel() >= 500

    lm = load_model(artifact, backend="cpu")
    with lm.routed_experts as experts, torch.no_grad():
        found = lm(ids).logits[0].log_softmax(-1)
        assert [card.resident for card in experts.residency] == (
            [2 * HALF] if plan == "one card" else [HALF] * len(slot_limits)
        )
    divergence = (expected.exp() * (expected - found)).sum(-1, dtype=torch.float64).mean()
    agreement = (found.argmax(-1) == expected.argmax(-1)).float().mean()
    print(f"{plan}: {ids.numel()} tokens, mean KL {divergence:.2e}, top-1 agreement {agreement:.2%}")
    assert divergence <= 0.002
    assert agreement >= 0.98
