"""Several cards. On a GPU they are shares of it, and the cpu back end runs the same artifacts."""

import json
import warnings
from contextlib import ExitStack, closing

import numpy as np
import pytest

from strata_compile.formats.artifact import read_artifact
from strata_compile.runtime import InputError, StrataError, load
from strata_compile.runtime.cuda.device.cards import visible_cards
from strata_compile.runtime.cuda.device.context import Context
from support.artifacts import SMALL, GeneratedModel, ModelInMemory
from support.command import run
from support.layouts import LAYOUTS, Chain, artifact_of, three_layers
from support.stand_in.machines import devices_like_the_card_at_hand

GREEN, SEPARATE, STAND_IN = "8,4,4", "all,all,all", "stand-in"


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    return three_layers(tmp_path_factory.mktemp("layouts"))


@pytest.fixture(
    params=[
        pytest.param((None, None), id="cpu"),
        pytest.param((STAND_IN, "0"), id="stand-in, host"),
        pytest.param((STAND_IN, "1"), id="stand-in, peer access"),
        pytest.param((GREEN, "0"), id="green, host", marks=pytest.mark.gpu),
        pytest.param((GREEN, "1"), id="green, peer access", marks=pytest.mark.gpu),
        pytest.param((SEPARATE, "0"), id="separate contexts", marks=pytest.mark.gpu),
    ]
)
def cards(request, stand_in, monkeypatch):
    """The back end's name."""
    shares, peer_access = request.param
    if shares is None:
        return "cpu"
    if shares == STAND_IN:
        stand_in(devices_like_the_card_at_hand(3), peer_access=peer_access == "1")
    else:
        monkeypatch.setenv("STRATA_SHARE_CARD", shares)
    monkeypatch.setenv("STRATA_SPLIT_P2P", peer_access)
    return "cuda"


def results_of(experts, generated):
    results = []
    for tokens in (1, 8, 9, 70):
        results += [experts.forward(layer, *generated.tokens(tokens)) for layer in experts.layers]
        chain = Chain(experts, tokens, "bfloat16")
        results += [chain.run(*generated.tokens(tokens, seed)) for seed in range(2)]
    return results


@pytest.fixture(scope="module")
def on_one_card():
    """Results by the kind of cards. The stand-in's are the same for every layout, and slow to come."""
    return {}


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "one card"])
@pytest.mark.stand_in_sweep(layout=[])
def test_every_layout_gives_one_cards_bits(generated, cards, layout, on_one_card, request):
    shares, _ = request.node.callspec.params["cards"]
    with (
        load(artifact_of(generated, "one card"), backend=cards) as one,
        load(artifact_of(generated, layout), backend=cards, strict=True) as several,
    ):
        assert len(several.residency) == len(LAYOUTS[layout][0])
        if shares != STAND_IN or shares not in on_one_card:
            on_one_card[shares] = results_of(one, generated)
        for ours, expected in zip(results_of(several, generated), on_one_card[shares], strict=True):
            np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize("layout", ["pair with misses", "three peers with misses", "three stages"])
@pytest.mark.stand_in_sweep(layout=[])
def test_a_prompt_of_several_chunks_has_one_cards_bits_and_the_policys_counts(cards, layout):
    layers = [*SMALL["layers"], SMALL["layers"][0]]
    model = ModelInMemory(**SMALL | {"layers": layers, "dense_layers": 0}, chunk_tokens=32)
    (slot_limits, options), arrays = LAYOUTS[layout], model.tokens(70)
    with (
        model.load(cards) as one,
        model.load(cards, *slot_limits, **options) as several,
        model.load("cpu", *slot_limits, **options) as policy,
    ):
        expected, y, _ = (Chain(each, 70, "float32").run(*arrays) for each in (one, several, policy))
        np.testing.assert_array_equal(y, expected)
        assert np.isfinite(y).all()
        assert several.usage() == policy.usage()
        assert any(use.fetched_bytes for use in several.usage())


@pytest.mark.gpu
@pytest.mark.alone
def test_ten_thousand_replays_agree_in_every_layout(generated, monkeypatch):
    monkeypatch.setenv("STRATA_SHARE_CARD", GREEN)
    with ExitStack() as stack:
        names = ("one card", "pair", "three peers", "split")
        loaded = [stack.enter_context(load(artifact_of(generated, name), backend="cuda")) for name in names]
        chains = [Chain(experts, 1, "float32") for experts in loaded]
        for arguments in zip(*(array[:, None] for array in generated.tokens(10_000)), strict=True):
            first, *others = (chain.run(*arguments).tobytes() for chain in chains)
            assert others == [first] * 3
        assert np.isfinite(np.frombuffer(first, np.float32)).all()


def test_a_bad_id_on_a_peers_layer_is_reported(generated, cards):
    x, ids, routing = generated.tokens(2)
    ids[1, 0] = 99
    with (
        load(artifact_of(generated, "pair"), backend=cards) as experts,
        pytest.raises(InputError, match="Layer 1"),
    ):
        experts.forward(1, x, ids, routing)


@pytest.mark.parametrize("elements", [0, 7, 100_000, 5_000_001])
@pytest.mark.stand_in_sweep(elements=[0, 7, 100_000])
def test_back_to_back_handoffs_overwrite_nothing_unread(generated, cards, elements):
    values = [np.random.default_rng(seed).random(elements, np.float32) for seed in range(3)]
    with load(artifact_of(generated, "three stages"), backend=cards) as experts:
        first, second = experts.handoffs
        sources = [experts.buffer(array) for array in values]
        between = experts.buffer(values[0] * 0, layer=first.layer)
        targets = [experts.buffer(array * 0, layer=second.layer) for array in values]

        def relay():
            for source, target in zip(sources, targets, strict=True):
                first.send(source, between)
                second.send(between, target)

        relay()
        np.testing.assert_array_equal([target.read() for target in targets], values)
        with experts.capture() as graph:
            relay()
        for source, array in zip(sources, values, strict=True):
            source.write(-array)
        graph.replay()
        np.testing.assert_array_equal([-target.read() for target in targets], values)


def test_a_handoff_refuses_tensors_that_do_not_match(generated, cards):
    with load(artifact_of(generated, "split"), backend=cards) as experts:
        (handoff,) = experts.handoffs
        source, target = (
            experts.buffer(np.ones(4, np.float32)),
            experts.buffer(np.ones(5, np.float32), layer=2),
        )
        with pytest.raises(InputError, match=r"source is float32 \[4\], and target float32 \[5\]"):
            handoff.send(source, target)
        with pytest.raises(InputError, match="both stream= and target_stream="):
            handoff.send(source, source, stream=0)
    with pytest.raises(StrataError, match="closed"):
        handoff.send(source, target)
    assert (handoff.layer, handoff.transport in ("peer", "host")) == (2, True)


def test_a_handoff_refuses_a_target_that_overlaps_its_source(generated):
    values = np.arange(8, dtype=np.float32)
    with (
        load(artifact_of(generated, "split"), backend="cpu") as experts,
        pytest.raises(InputError, match="target overlaps source"),
    ):
        experts.handoffs[0].send(values[:4], values[2:6])


@pytest.mark.gpu
def test_a_torch_graph_takes_in_peers_and_stages(generated, monkeypatch):
    torch = pytest.importorskip("torch")
    arrays = generated.tokens(1)
    x, ids, routing = (torch.from_numpy(array).cuda() for array in arrays)
    for shares in (GREEN, SEPARATE):
        monkeypatch.setenv("STRATA_SHARE_CARD", shares)
        graph, y = torch.cuda.CUDAGraph(), torch.empty_like(x)
        with load(artifact_of(generated, "three peers"), backend="cuda") as experts:
            with torch.cuda.graph(graph):
                experts.forward(0, x, ids, routing, out=y, stream=torch.cuda.current_stream())
            graph.replay()
            np.testing.assert_array_equal(y.cpu(), experts.forward(0, *arrays))


@pytest.mark.gpu
def test_forced_peer_access_fails_between_separate_contexts(generated, monkeypatch):
    monkeypatch.setenv("STRATA_SHARE_CARD", SEPARATE)
    monkeypatch.setenv("STRATA_SPLIT_P2P", "1")
    with pytest.raises(StrataError, match=r"STRATA_SPLIT_P2P is 1, but from .*context 0.* peer access"):
        load(artifact_of(generated, "split"), backend="cuda")


@pytest.mark.gpu
@pytest.mark.alone
def test_bench_times_every_transport_of_every_pair(generated, monkeypatch):
    monkeypatch.setenv("STRATA_SHARE_CARD", GREEN)
    links = json.loads(run("bench", artifact_of(generated, "split"), "--json").stdout)["links"]
    assert [(link["sender"], link["receiver"]) for link in links] == [(0, 1), (1, 0)]
    assert all(len(link["timings"]) == 10 and all(t["us"] for t in link["timings"]) for link in links)


@pytest.mark.gpu
@pytest.mark.alone
def test_with_memory_taken_away_outputs_stay_and_the_report_is_true(tmp_path):
    layers = [("Q8_0",) * 3] * 2
    generated = GeneratedModel(tmp_path, hidden=2048, ffn=512, experts=48, top_k=4, layers=layers)
    artifact, arguments = generated.artifact(vram_reserve_mib=64), generated.tokens(5)
    with load(artifact, backend="cuda", strict=True) as experts:
        expected = experts.forward(1, *arguments)

    with closing(Context(visible_cards()[0])) as thief:
        scratch_bytes = read_artifact(artifact).manifest.cards[0].reserves["scratch"]
        thief.allocate(thief.free_bytes() - scratch_bytes - (216 << 20))
        with pytest.raises(InputError, match="less memory than planned"):
            load(artifact, backend="cuda", strict=True)
        with pytest.warns(UserWarning, match="not the 96 planned"), load(artifact, backend="cuda") as experts:
            (card,) = experts.residency
            np.testing.assert_array_equal(experts.forward(1, *arguments), expected)
        with warnings.catch_warnings(action="ignore"):
            report = json.loads(run("verify", artifact, "--json").stdout)
    assert 20 < card.resident == card.planned - card.lost < 60
    assert (report["ok"], report["slots"]) == (True, card.resident)
