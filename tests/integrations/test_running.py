"""Layouts, generation, compilation and capture."""

import gc

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._subclasses import FakeTensorMode
from transformers import CompileConfig, StaticCache

from strata_compile.formats.artifact import read_artifact
from strata_compile.integrations import load_model, load_tokenizer
from strata_compile.integrations.stages import connect_stages, device_map
from strata_compile.runtime import InputError, StrataError
from support.artifacts import build_for
from support.tiny_models import EXPERTS, HIDDEN, LAYERS, TOP_K, plain, save_tiny
from support.whole_models import BOUNDS, PLANS, artifact_for, errors, random_ids, worst_error

pytestmark = pytest.mark.torch

PROMPTS = ["The ferry to the island leaves twice a day", "Tides"]


@pytest.fixture
def loaded(tiny_qwen, tmp_path, monkeypatch):
    models = []

    def load(backend, plan="one card", checkpoint=tiny_qwen):
        artifact = artifact_for(checkpoint, tmp_path, monkeypatch, plan)
        models.append(load_model(artifact, backend=backend, dtype=torch.float32, strict=True))
        return models[-1]

    torch.compiler.reset()
    counters.clear()
    yield load
    torch.compiler.reset()
    for lm in models:
        lm.routed_experts.close()


def generation_error(lm, checkpoint, artifact, **options):
    """The median over the steps of a padded batch. The reference reads each row alone, without a cache."""
    batch = load_tokenizer(artifact)(PROMPTS, padding=True, padding_side="left", return_tensors="pt")
    batch, steps, reference = batch.to(lm.device), 6, plain(checkpoint)
    options |= {"return_dict_in_generate": True, "output_logits": True, "do_sample": False}
    result = lm.generate(**batch, min_new_tokens=steps, max_new_tokens=steps, **options)
    medians = []
    for row, logits in enumerate(torch.stack(result.logits, 1)):
        ids = result.sequences[row, int((batch.attention_mask[row] == 0).sum()) : -1].cpu()
        with torch.no_grad():
            medians.append(errors(logits, reference(ids[None]).logits[0, -steps:]).quantile(0.5))
    return max(medians)


@pytest.mark.parametrize("plan", PLANS)
def test_every_plan_reads_and_generates(loaded, tiny_qwen, tmp_path, backend, plan):
    lm = loaded(backend, plan)
    experts = lm.routed_experts
    assert (len(experts.residency), len(experts.handoffs)) == (len(PLANS[plan][0]), plan == "split")
    assert worst_error(lm, plain(tiny_qwen), random_ids(2, 24)) < BOUNDS[backend]
    for cache in ("dynamic", "static"):
        options = {"cache_implementation": cache, "disable_compile": True}
        assert generation_error(lm, tiny_qwen, tmp_path / "artifact", **options) < BOUNDS[backend]


@pytest.mark.parametrize("family", ["gpt_oss", "qwen4_exp_text", "granitemoe"])
def test_other_kinds_of_cache_across_a_split(loaded, tmp_path, backend, family):
    checkpoint = save_tiny(family, tmp_path / "model")
    lm = loaded(backend, "split", checkpoint)
    assert generation_error(lm, checkpoint, tmp_path / "artifact") < BOUNDS[backend]


def test_generate_compiles_one_whole_graph(loaded, tmp_path, backend):
    """On a card that is transformers' default: inductor, and a CUDA graph."""
    checkpoint = save_tiny("qwen3_moe", tmp_path / "model", num_hidden_layers=2)
    artifact = build_for(checkpoint, tmp_path / "artifact", EXPERTS, cpu_share=0)
    lm = load_model(artifact, backend=backend, dtype=torch.float32)
    quick = {"backend": "aot_eager", "mode": None} if backend == "cpu" else {}
    config = CompileConfig(fullgraph=True, **quick)
    config._compile_all_devices = True
    with lm.routed_experts:
        error = generation_error(
            lm, checkpoint, artifact, cache_implementation="static", compile_config=config
        )
    assert error < BOUNDS[backend]
    assert (counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]) == (1, 0)


def test_a_split_compiles_once_with_its_operators_whole(loaded, tiny_qwen, backend):
    lm, reference = loaded(backend, "split"), plain(tiny_qwen)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lm, fullgraph=True, backend=counter)
    with torch.no_grad():
        for ids in (random_ids(1, 12, seed=seed) for seed in range(2)):
            logits = compiled(ids.to(lm.device), use_cache=False).logits
            assert errors(logits, reference(ids).logits).median() < BOUNDS[backend]
    (graph,) = counter.graphs
    calls = [str(node.target) for node in graph.graph.nodes if "strata" in str(node.target)]
    assert sorted(calls) == ["strata.hand_off.default"] + ["strata.routed_experts.default"] * LAYERS


@pytest.mark.parametrize("plan", PLANS)
@torch.no_grad()
def test_a_captured_model_follows_its_input(loaded, tiny_qwen, backend, plan):
    """The CPU has no graphs, and only repeats the call."""
    lm, reference = loaded(backend, plan), plain(tiny_qwen)
    ids, positions = random_ids(1, 6).to(lm.device), torch.arange(6, device=lm.device)[None]
    mask = torch.ones(1, 1, 6, 6, dtype=torch.bool, device=lm.device).tril()
    logits = torch.empty(1, 6, lm.config.vocab_size, device=lm.device)

    def step():
        logits.copy_(lm(ids, attention_mask=mask, position_ids=positions, use_cache=False).logits)

    step()
    replay = step
    if backend == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        replay = graph.replay
    for seed in (1, 2):
        ids.copy_(random_ids(1, 6, seed=seed))
        replay()
        lm.routed_experts.check()
        assert errors(logits, reference(ids.cpu()).logits).median() < BOUNDS[backend]


@pytest.mark.parametrize("plan", ["one card", "split"])
@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3"])
def test_weights_and_cache_stay_within_the_reserves(backend, family, plan, tmp_path, monkeypatch):
    checkpoint, context = save_tiny(family, tmp_path / "model"), 64
    artifact = artifact_for(checkpoint, tmp_path, monkeypatch, plan, context=context)
    cards = read_artifact(artifact).manifest.cards
    reserved = {name: sum(card.reserves[name] for card in cards) for name in ("dense weights", "KV cache")}
    if backend == "cuda":
        gc.collect()
        torch.cuda.init()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    lm = load_model(artifact, backend=backend, dtype=None if backend == "cuda" else torch.bfloat16)
    assert lm.dtype == torch.bfloat16
    if backend == "cuda":
        rounding = 512 * (len(lm.state_dict()) + len(list(lm.buffers())))  # by torch's allocator
        assert torch.cuda.max_memory_allocated() - before <= reserved["dense weights"] + rounding

    cache = StaticCache(config=lm.config, max_cache_len=context)
    with lm.routed_experts, torch.no_grad():
        lm(random_ids(1, context).to(lm.device), past_key_values=cache)
    for card in cards:
        layers = slice(card.first_layer, card.end_layer)
        parts = torch.nn.ModuleList(lm.model.layers[layers])
        parts += [lm.model.embed_tokens] if card is cards[0] else []
        parts += [lm.model.norm, lm.lm_head] if card is cards[-1] else []
        assert sum(tensor.nbytes for tensor in parts.parameters()) <= card.reserves["dense weights"]
        held = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers[layers])
        assert held <= card.reserves["KV cache"]
    if backend == "cuda":
        assert (
            torch.cuda.max_memory_allocated() - before <= sum(reserved.values()) + cards[0].reserves["margin"]
        )


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "deepseek_v3"])
def test_on_two_devices_everything_follows_its_stage(loaded, tmp_path, family):
    """Fake tensors need no cards, and refuse to mix devices as real ones do."""
    lm = loaded("cpu", checkpoint=save_tiny(family, tmp_path / "model"))
    first, second = torch.device("meta"), torch.device("cpu")
    devices = [first, first, second, second]
    places = device_map(lm, devices)
    assert (places[""], places["model.norm"], places["lm_head"]) == (first, second, second)
    connect_stages(lm, devices, 0, [2])
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        for path, module in lm.named_modules():
            device = places[max((known for known in places if f"{path}.".startswith(known)), key=len)]
            for held in (module._parameters, module._buffers):
                held |= {n: torch.empty(t.shape, device=device) for n, t in held.items() if t is not None}
        ids = torch.ones(2, 12, dtype=torch.long, device=first)
        result = lm(ids, attention_mask=torch.ones_like(ids))
    assert result.logits.device == first
    assert [layer.keys.device for layer in result.past_key_values.layers] == devices


def test_the_operator_takes_any_strides_and_agrees_with_its_fake(loaded, backend):
    lm = loaded(backend)
    module = lm.model.layers[1].mlp.experts
    x = torch.randn(5 * HIDDEN + 1, device=lm.device)[1:].view(5, HIDDEN)
    ids = torch.randint(EXPERTS, (TOP_K, 5), device=lm.device).T
    weights = torch.rand(5, 2 * TOP_K, device=lm.device)[:, ::2]
    expected = lm.routed_experts.forward(1, *(t.cpu().contiguous().numpy() for t in (x, ids, weights)))
    torch.testing.assert_close(module(x, ids, weights).cpu(), torch.from_numpy(expected))
    arguments = x, ids, weights, module.strata_key, 1
    torch.library.opcheck(torch.ops.strata.routed_experts, arguments, test_utils=("test_faketensor",))


def test_faults_reach_the_caller(loaded, backend):
    lm = loaded(backend)
    ids = random_ids(1, 4).to(lm.device)
    last = lm.model.layers[-1].mlp.experts
    with last.register_forward_pre_hook(lambda _, given: (given[0], given[1] + EXPERTS, given[2])):
        with pytest.raises(InputError, match="Layer 3 was given an expert id outside"):
            lm.generate(ids, max_new_tokens=1, do_sample=False)
        with pytest.raises(InputError, match="Layer 3 was given an expert id outside"):
            for _ in range(2):  # on a card, the second pass learns of the first one's fault
                lm(ids).logits.cpu()
    lm.routed_experts.close()
    with pytest.raises(StrataError, match="closed"):
        lm(ids)
