"""Tiny checkpoints on artifacts, and their distance from transformers alone."""

from contextlib import ExitStack

import torch

from support.artifacts import build_for
from support.tiny_models import EXPERTS, LAYERS

_ALL = LAYERS * EXPERTS
# Slot limits by card, and the plan's options.
PLANS = {
    "one card": ((None,), {}),
    "half resident": ((_ALL // 2,), {}),
    "peer": ((_ALL // 2, _ALL // 2), {"layout": "peer"}),
    "split": ((None, None), {"layout": "split", "layer_split": (LAYERS // 2,)}),
}
# For logits. A card is allowed the runtime's bound for float types in each layer.
BOUNDS = {"cpu": 1e-4, "cuda": LAYERS * 0.005}


def artifact_for(checkpoint, folder, monkeypatch, plan="one card", **more):
    """On a GPU, the cards of a plan are shares of it."""
    slot_limits, options = PLANS[plan]
    if len(slot_limits) > 1:
        monkeypatch.setenv("STRATA_SHARE_CARD", "8,4,4")
    return build_for(checkpoint, folder / "artifact", *slot_limits, **options, **more)


def random_ids(*shape, seed=0):
    return torch.randint(3, 384, shape, generator=torch.Generator().manual_seed(seed))


def errors(found, expected):
    """Relative L2, by token."""
    found = found.float().cpu()
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1)


@torch.no_grad()
def worst_error(lm, reference, ids):
    """A near tie in a router may fall either way, so the reference follows `lm` where the two differ.

    That must be rare.
    """
    routed, agreed = [], []

    def note(_module, arguments):
        routed.append([tensor.cpu() for tensor in arguments[1:]])

    def follow(_module, arguments):
        (x, own_ids, own_weights), (ids, weights) = arguments, routed.pop(0)
        same = (own_ids.sort().values == ids.sort().values).all(-1, keepdim=True)
        agreed.append(same)
        return x, own_ids.where(same, ids), own_weights.where(same, weights.float())

    with ExitStack() as hooks:
        for model, hook in (lm, note), (reference, follow):
            for name, module in model.named_modules():
                if name.endswith(".experts"):
                    hooks.enter_context(module.register_forward_pre_hook(hook))
        worst = errors(lm(ids.to(lm.device)).logits, reference(ids).logits).max()
    assert torch.cat(agreed).float().mean() > 0.9
    return worst.item()
