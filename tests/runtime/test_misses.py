"""Slots that follow the workload, and the CPU's share. The cpu back end runs the policy's own statement."""

import numpy as np
import pytest

from strata_compile.formats.profiles.profile import read_profile
from strata_compile.runtime import InputError, load
from strata_compile.runtime.diagnostics.reference import accuracy
from support.artifacts import GeneratedModel
from support.command import run


def skewed_ids(model, tokens, rng):
    """Some experts are far likelier than others, and which ones changes now and then."""
    heat = rng.permuted(np.tile(np.arange(model.experts), (tokens // 20 + 1, 1)), axis=1).repeat(20, axis=0)
    keys = rng.gumbel(size=(tokens, model.experts)) - 1.5 * np.log1p(heat[:tokens])
    return np.argsort(-keys, axis=1)[:, : model.top_k].astype(np.int32)


def replay(generated, experts, batches):
    results = []
    for layer in experts.layers:
        ids = skewed_ids(generated.model, sum(batches), np.random.default_rng(layer))
        x, _, routing = generated.tokens(sum(batches))
        for chunk in np.split(np.arange(sum(batches)), np.cumsum(batches)[:-1]):
            results.append(experts.forward(layer, x[chunk], ids[chunk], routing[chunk]))
        assert (
            accuracy(results[-1], generated.reference(layer, x[chunk], ids[chunk], routing[chunk])).faults
            == []
        )
    return np.concatenate(results)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """More experts than `route` has threads."""
    shape = {"hidden": 64, "ffn": 32, "experts": 300, "top_k": 5, "layers": [("Q8_0",) * 3] * 2}
    return GeneratedModel(tmp_path_factory.mktemp("wide"), **shape)


@pytest.mark.parametrize(
    ("slots", "options"),
    [
        (120, {"cpu_share": 0}),
        (120, {"cpu_share": 0, "static": True}),
        (6, {"cpu_share": 0}),
        (0, {"cpu_share": 0}),
        (120, {"cpu_share": 0.4}),
        (120, {"cpu_share": 1}),
    ],
)
@pytest.mark.stand_in_sweep(slots=[120], options=[{"cpu_share": 0}, {"cpu_share": 0.4}])
def test_misses_are_the_policys_and_answers_stay_right(wide, backend, slots, options):
    steps, with_prompts = [1] * 40 + [3, 8], [70, 1, 1, 9]
    with (
        load(wide.artifact(slots, **options), backend=backend) as experts,
        load(wide.artifact(slots, **options), backend="cpu") as policy,
        load(wide.artifact(), backend=backend) as resident,
    ):
        stepped = [replay(wide, each, steps) for each in (experts, resident, policy)]
        # A prompt gives the CPU no share, so that is judged before one.
        cpu_misses, misses = np.sum([(use.cpu_misses, use.misses) for use in experts.usage()], axis=0)
        later = [replay(wide, each, with_prompts) for each in (experts, resident, policy)]
        assert experts.usage() == policy.usage()
        assert [(use.hits, use.misses) for use in resident.usage()] == [
            (5 * sum(steps + with_prompts), 0)
        ] * 2
    y, expected, _ = np.concatenate([stepped, later], axis=1)
    assert cpu_misses / misses == pytest.approx(options["cpu_share"], abs=0.2)
    if options["cpu_share"]:
        np.testing.assert_allclose(y, expected, atol=0.02 * np.abs(expected).max())
    else:
        np.testing.assert_array_equal(y, expected)


def test_rows_that_are_taken_back_train_no_scores(wide, backend):
    """Drafts here keep asking for the same experts, which would otherwise come to outrank the others."""

    def usage(backend, end_layer):
        rng, (x, _, routing) = np.random.default_rng(0), wide.tokens(4)
        with load(wide.artifact(40, cpu_share=0), backend=backend) as experts:
            for step, rows in enumerate([4, 4, 1, 4, 3, 1, 1, 2] * 3):
                ids = skewed_ids(wide.model, 4, rng)
                ids[2:] = 100 + 10 * (step // 4) + np.arange(10).reshape(2, 5)
                for layer in experts.layers:
                    experts.forward(layer, x[:rows], ids[:rows], routing[:rows])
                for taken_back in (0b0100, 0b1001 if rows < 3 else 0b1000):
                    experts.session.backend.take_back(taken_back, end_layer)
            return experts.usage()

    none, first, both = (usage("cpu", end_layer) for end_layer in range(3))
    assert first == (both[0], none[1])
    assert both[0].misses != none[0].misses
    assert usage(backend, 1) == first


@pytest.mark.parametrize(("static", "fetches"), [(False, 3), (True, 30)])
def test_a_repeated_token_is_fetched_once_unless_the_plan_is_static(small, backend, static, fetches):
    x, _, routing = small.tokens(1)
    with load(small.artifact(12, policy="capacity-aware", static=static), backend=backend) as experts:
        for _ in range(10):
            experts.forward(1, x, np.array([[9, 10, 11]]), routing)
        use = experts.usage()[0]
    assert (use.gpu, use.layer, use.hits, use.misses) == (0, 1, 30 - fetches, fetches)
    assert use.fetched_bytes == fetches * small.model.layers[0].blob_bytes


def test_what_it_saw_plans_the_next_build(small, backend, tmp_path):
    x, _, routing = small.tokens(2)
    with load(small.artifact(), backend=backend) as experts:
        with pytest.raises(InputError, match="no profile to save"):
            experts.save_profile(tmp_path / "seen")
        experts.forward(1, x, np.array([[9, 10, 11], [9, 10, 11]]), routing)
        experts.forward(2, x, np.array([[7, 3, 8], [7, 3, 8]]), routing)
        experts.save_profile(tmp_path / "seen")
    assert np.argwhere(read_profile(tmp_path / "seen").counts == 2)[:, 1].tolist() == [9, 10, 11, 3, 7, 8]

    (tmp_path / "machine.toml").write_text('[[gpu]]\nname = "RTX 3090"\nmax_experts = 6\n')
    inputs = "--machine", tmp_path / "machine.toml", "--profile", tmp_path / "seen"
    assert run("plan", small.path, *inputs, "-o", tmp_path / "plan.json").status == 0
    rows = [line.split(",") for line in run("export", tmp_path / "plan.json", "--to", "csv").stdout.split()]
    assert [row[1] for row in rows if row[2] == "gpu0"] == ["9", "10", "11", "3", "7", "8"]
