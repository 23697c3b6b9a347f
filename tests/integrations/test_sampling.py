import pytest
import torch
import transformers

from strata_compile.engine import Sampling
from strata_compile.formats.batch import NO_TOKEN
from strata_compile.integrations.generation.graph import capture, rehearse
from strata_compile.integrations.generation.sampling import Sampler

pytestmark = pytest.mark.torch

LOGITS, PROMPT, DRAWS = torch.randn(24, generator=torch.Generator().manual_seed(0)) * 2, [0, 3, 15], 1500
WARPERS = {
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7},
        {"temperature": 3.0, "top_k": 5},
        {"repetition_penalty": 2.0, "temperature": 2.0, "top_p": 0.6},
        {"temperature": 2.0, "min_p": 0.3},
        {"temperature": 3.0, "top_k": 9, "top_p": 0.8, "min_p": 0.1},
    ],
    ids="-".join,
)
def test_tokens_come_as_often_as_in_transformers(options):
    scores = LOGITS[None]
    for name, value in options.items():
        scores = WARPERS[name](value)(torch.tensor([PROMPT]), scores)
    wanted, sampler = scores[0].softmax(0), Sampler(len(LOGITS), 1, torch.device("cpu"))
    tokens = [sampler.start(PROMPT, Sampling(seed=seed, **options))(LOGITS) for seed in range(DRAWS)]
    shares = torch.stack(tokens).bincount(minlength=len(LOGITS)) / DRAWS
    assert not shares[wanted == 0].any()
    assert ((shares - wanted).abs() <= 4 * (wanted / DRAWS).sqrt() + (wanted > 0) / DRAWS).all()


@pytest.mark.gpu
def test_one_graph_follows_each_answers_settings():
    logits, cuda = LOGITS.cuda(), torch.device("cuda", 0)
    on_card, on_host = Sampler(len(LOGITS), 20, cuda), Sampler(len(LOGITS), 20, torch.device("cpu"))
    choose = on_card.start(PROMPT, Sampling(temperature=1))
    assert not rehearse(lambda: choose(logits))[1]
    replay = capture(lambda: choose(logits), cuda)
    for sampling in (Sampling(1.5, 2.0, seed=1), Sampling(1.0, 3.0, 9, 0.8, 0.1, seed=2), Sampling(3.0)):
        assert on_card.start(PROMPT, sampling) == choose
        wanted = on_host.start(PROMPT, sampling)
        assert [int(replay()) for _ in range(20)] == [int(wanted(LOGITS)) for _ in range(20)]


@pytest.mark.parametrize(
    "options",
    [{"top_p": 1e-300}, {"min_p": 1}, {"top_k": 1}, {"temperature": 1e-5, "top_k": 10**30}],
    ids="-".join,
)
def test_extreme_settings_leave_the_likeliest(options, device):
    choose = Sampler(len(LOGITS), 9, device).start(PROMPT, Sampling(**{"temperature": 9, **options}))
    assert {int(choose(LOGITS.to(device))) for _ in range(9)} == {int(LOGITS.argmax())}


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_numbers_give_no_token(value, temperature, device):
    choose = Sampler(len(LOGITS), 2, device).start(PROMPT, Sampling(temperature=temperature))
    for spoilt in (LOGITS.index_fill(0, torch.tensor(7), value), torch.full_like(LOGITS, value)):
        assert choose(spoilt.to(device)) == NO_TOKEN
