"""The card's sampler, against a sort of the same logits."""

import numpy as np
import pytest

from strata_compile.formats.batch import Mode
from strata_compile.runtime.model.steps import Draw, Feed
from support.graphs import RandomModel

SHAPE = RandomModel(vocabulary=9001, windows=(None,))
SEEN = np.random.default_rng(0).random(SHAPE.vocabulary) < 0.5
SETTINGS = [
    {"temperature": 1},
    {"temperature": 0.2, "top_p": 0.9},
    {"temperature": 3, "top_p": 0.3},
    {"temperature": 1e6, "top_k": 5},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    {"temperature": 1, "top_k": 500, "min_p": 0.2},
    {"temperature": 1, "top_k": 10**6, "top_p": 1e-9},
    {"temperature": 0.5, "top_k": 3, "repetition_penalty": 2.5, "seen": SEEN},
    {"repetition_penalty": 100, "seen": SEEN},
    {"temperature": 1e-30, "min_p": 1},
]


def _shares(logits, draw):
    """Each token's probability, as the manual defines the settings."""
    scores = logits.astype(np.float64)
    if draw.seen is not None:
        factors = np.where(scores < 0, draw.repetition_penalty, 1 / draw.repetition_penalty)
        scores = np.where(draw.seen, scores * factors, scores)
    order = np.argsort(-scores)[: draw.top_k or None]
    ratios = np.exp((scores[order] - scores.max()) / max(draw.temperature, 1e-12))
    kept = (ratios.cumsum() - ratios < draw.top_p * ratios.sum()) & (ratios >= draw.min_p)
    shares = np.zeros(len(logits))
    shares[order] = ratios * kept
    return shares / shares.sum()


@pytest.fixture(scope="module")
def sampling(backend):
    with SHAPE.load(backend) as model:
        feeds = [Feed(model.new_sequence(), SHAPE.tokens(8), 8)]
        yield model, feeds, model.logits(feeds, Mode.VERIFY)


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda each: ",".join(each))
def test_a_token_is_drawn_where_its_share_lies(sampling, settings):
    model, feeds, logits = sampling
    model.commit(feeds[0].sequence, 0)
    draws = [Draw(uniform=each, **settings) for each in (0, 0.07, 0.3, 0.5, 0.62, 0.81, 0.99, 1 - 2**-53)]
    for row, draw, token in zip(logits, draws, model.sample(feeds, Mode.VERIFY, draws), strict=True):
        shares = _shares(row, draw)
        assert shares[token] > 0
        assert shares[:token].sum() - 1e-5 <= draw.uniform <= shares[: token + 1].sum() + 1e-5
