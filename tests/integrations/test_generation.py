import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytestmark = pytest.mark.torch

from strata_compile.engine import Sampling  # noqa: E402
from strata_compile.engine.decoder import Request  # noqa: E402
from strata_compile.engine.generator import Generator  # noqa: E402
from strata_compile.formats.errors import InputError, StrataError  # noqa: E402
from strata_compile.integrations import load_model  # noqa: E402
from strata_compile.integrations.generation.decoder import TransformersDecoder  # noqa: E402
from strata_compile.integrations.generation.prefix import PrefixCache  # noqa: E402
from strata_compile.integrations.generation.stepper import Stepper  # noqa: E402
from strata_compile.integrations.tokenizer import adapted  # noqa: E402
from support.artifacts import build_for  # noqa: E402
from support.scheduling import answer as answer_of  # noqa: E402
from support.tiny_models import FAMILIES, plain, save_tiny, tiny_tokenizer  # noqa: E402

PROMPT, OTHER_PROMPT = list(range(40, 53)), [70, 9, 200]  # longer and shorter than gpt-oss's window
NEW, CHUNK = 10, 5


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    made = {}

    def build(family):
        if family not in made:
            folder = tmp_path_factory.mktemp(family)
            checkpoint = save_tiny(family, folder / "model", dtype=torch.float32)
            made[family] = build_for(checkpoint, folder / "artifact"), plain(checkpoint)
        return made[family]

    return build


def expected(reference, prompt, **options):
    ids = torch.tensor([prompt])
    options = {"do_sample": False, "attention_mask": torch.ones_like(ids), **options}
    return reference.generate(ids, max_new_tokens=NEW, **options)[0, len(prompt) :].tolist()


def tokens(generator, prompt, *arguments):
    return [piece.token for piece in generator.generate(prompt, NEW, *arguments)]


@pytest.mark.parametrize("family", FAMILIES)
def test_it_equals_transformers(family, built, tokenizer, backend):
    artifact, reference = built(family)
    answers = [expected(reference, prompt) for prompt in (PROMPT, OTHER_PROMPT)]
    lm = load_model(artifact, backend=backend, dtype=torch.float32)
    with lm.routed_experts:
        generator = Generator(TransformersDecoder(lm, Stepper(lm, 32, CHUNK)), adapted(tokenizer))
        assert [tokens(generator, prompt) for prompt in (PROMPT, OTHER_PROMPT)] == answers


@pytest.fixture(scope="module")
def generator(built, tokenizer):
    reference = built("mixtral")[1]
    return Generator(TransformersDecoder(reference, Stepper(reference, 32)), adapted(tokenizer))


def test_a_seed_repeats_an_answer(generator):
    first, again, other = (tokens(generator, PROMPT, Sampling(temperature=1, seed=n)) for n in (5, 5, 6))
    assert first == again != other


def test_a_filter_that_leaves_one_token_gives_the_greedy_answer(generator):
    greedy, hot = tokens(generator, PROMPT), {"temperature": 5, "seed": 1}
    assert tokens(generator, PROMPT, Sampling(**hot)) != greedy
    for option in ({"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}):
        assert tokens(generator, PROMPT, Sampling(**hot, **option)) == greedy


def test_a_grammar_a_bias_and_logprobs_apply(built, generator, tokenizer):
    sampling = Sampling(logit_bias={tokenizer.convert_tokens_to_ids("7"): 50})
    grammar = generator.grammars.compile("start: /[0-9][a-c][0-9]/")
    pieces = list(generator.generate(PROMPT, NEW, sampling, grammar=grammar, logprobs=1))
    assert "".join(piece.text for piece in pieces) in ("7a7", "7b7", "7c7")
    assert (pieces[-1].ending, generator.decoder.step()) == ("stop", [])
    wanted = built("mixtral")[1](torch.tensor([PROMPT])).logits[0, -1].log_softmax(0).tolist()
    assert pieces[0].logprobs.chosen == pytest.approx(wanted[pieces[0].token], abs=1e-4)
    assert pieces[0].logprobs.likeliest[0][0] == wanted.index(max(wanted))


def test_a_penalty_counts_the_prompt_and_the_answer(built, generator):
    answer = expected(built("mixtral")[1], PROMPT, repetition_penalty=0.5)
    assert tokens(generator, PROMPT, Sampling(repetition_penalty=0.5)) == answer != tokens(generator, PROMPT)


def test_an_answer_ends_at_a_stop_token_and_at_the_end_of_the_cache(generator, tokenizer, monkeypatch):
    pieces = list(generator.generate(PROMPT, 1000))
    assert [piece.ending for piece in pieces] == [None] * (31 - len(PROMPT)) + ["length"]
    answer = [piece.token for piece in pieces]
    assert "".join(piece.text for piece in pieces) == tokenizer.decode(answer, skip_special_tokens=True)
    monkeypatch.setattr(generator, "stop_tokens", {answer[4]})
    *before, last = generator.generate(PROMPT, 1000)
    assert (len(before), last.ending) == (answer.index(answer[4]), "stop")
    assert "".join(piece.text for piece in [*before, last]) == tokenizer.decode(answer[: len(before)])


def test_after_a_fault_in_the_last_layer_nothing_half_written_is_reused(built, tokenizer):
    reference = built("mixtral")[1]
    stepper = Stepper(reference, 32, CHUNK)
    generator = Generator(TransformersDecoder(reference, stepper, PrefixCache(stepper)), adapted(tokenizer))
    tokens(generator, PROMPT)
    assert (tokens(generator, PROMPT), generator.request.reused_tokens) == (expected(reference, PROMPT), 12)
    with (
        reference.model.layers[-1].register_forward_pre_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        tokens(generator, PROMPT)
    assert (tokens(generator, PROMPT), generator.request.reused_tokens) == (expected(reference, PROMPT), 0)


def test_requests_take_turns_and_only_their_owner_reuses_an_answer(built):
    reference = built("mixtral")[1]
    stepper = Stepper(reference, 48, CHUNK)
    decoder = TransformersDecoder(reference, stepper, PrefixCache(stepper))
    left, first, second = Request(PROMPT, 2), Request(PROMPT, 2), Request(OTHER_PROMPT, 2)
    for request in (left, first, second):
        decoder.add(request)
    assert decoder.step() == []
    decoder.end(left)
    results = [result for _ in range(6) for result in decoder.step()]
    wanted = [(each, token) for each in (first, second) for token in expected(reference, each.prompt)[:2]]
    assert (results, first.reused_tokens) == (wanted, CHUNK)
    later = [*PROMPT, *answer_of(decoder, PROMPT, NEW)[1], 7, 8]
    for owner, reused in (("", len(later) - 3), ("other", 0)):
        request, found = answer_of(decoder, later, NEW, owner=owner)
        assert (found, request.reused_tokens) == (expected(reference, later), reused)


def test_logits_that_are_not_numbers_are_an_error(built, generator):
    hook = built("mixtral")[1].lm_head.register_forward_hook(lambda *call: call[-1] * torch.nan)
    with hook, pytest.raises(StrataError, match="not numbers"):
        tokens(generator, PROMPT)


def test_a_family_with_a_cache_of_its_own_is_refused(tmp_path):
    with pytest.raises(InputError, match="minimax has a cache of its own"):
        Stepper(plain(save_tiny("minimax", tmp_path / "model", num_local_experts=8, head_dim=32)), 64)


def test_a_recurrent_family_keeps_its_state_through_a_long_prompt(tmp_path):
    settings = {"num_experts": 8, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False}
    lm, ids = plain(save_tiny("jamba", tmp_path / "model", **settings)), list(range(3, 44))
    with torch.no_grad():
        expected = lm(torch.tensor([ids])).logits[0, -2:]
    stepper = Stepper(lm, 64, chunk_tokens=16)
    for _ in range(2):
        stepper.reset()
        found = torch.stack([stepper.extend(ids[:-1]), stepper.step(ids[-1])])
        assert (found - expected).norm() / expected.norm() < 1e-3
