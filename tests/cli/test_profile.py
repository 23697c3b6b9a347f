import json

import numpy as np
import pytest

from strata_compile.formats.manifest_file import read_manifest
from strata_compile.formats.profiles.profile import read_profile
from support.command import run


def heat(path, rows):
    path.write_text(json.dumps({"layers": [{"heat": row} for row in rows]}))
    return path


def trace(path, tokens, layers=(1, 2)):
    rows = (f"0,{pos},{layer},{a},{b},{c}\n" for pos, (a, b, c) in enumerate(tokens) for layer in layers)
    path.write_text("seq,pos,layer,e0,e1,e2\n" + "".join(rows))
    return path


def merged(tmp_path, *arguments):
    outcome = run("profile", "merge", *arguments, "-o", tmp_path / "merged.json")
    assert outcome.status == 0, outcome.stderr
    counts = read_profile(tmp_path / "merged.json").counts
    return counts / counts.sum(axis=1, keepdims=True).clip(min=1)


def shown(*files):
    return json.loads(run("profile", "show", *files, "--json").stdout)["profiles"]


@pytest.mark.parametrize(
    "weights", [("--weight", 3, "--weight", 1), ("--weight", 0.75, 0.25), ("--weight", "75%,25%")]
)
def test_weights_are_shares_whatever_the_lengths(tmp_path, weights):
    short, long = heat(tmp_path / "a", [[1, 1, 0], [2, 0, 0]]), heat(tmp_path / "b", [[0, 0, 9e6]] * 2)
    np.testing.assert_allclose(
        merged(tmp_path, short, long, *weights), [[0.375, 0.375, 0.25], [0.75, 0, 0.25]]
    )


def test_layers_line_up_however_they_are_numbered(tmp_path):
    moe_only, every = (
        heat(tmp_path / "a", [[1, 0, 0, 0], [0, 1, 0, 0]]),
        [[0] * 4, [0, 0, 1, 0], [0, 0, 0, 1]],
    )
    shares = merged(tmp_path, moe_only, heat(tmp_path / "b", every), trace(tmp_path / "c", [(0, 1, 2)]))
    np.testing.assert_allclose(shares[-2:] * 9, [[4, 1, 4, 0], [1, 4, 1, 3]], atol=1e-4)


def test_a_layer_that_one_profile_lacks_counts_as_even(tmp_path):
    files = heat(tmp_path / "a", [[1, 0], [0, 0]]), heat(tmp_path / "b", [[1, 0], [1, 0]])
    np.testing.assert_allclose(merged(tmp_path, *files), [[1, 0], [0.75, 0.25]])


def test_a_merge_of_traces_that_miss_the_last_expert_still_plans(tmp_path, small):
    files = trace(tmp_path / "a", [(0, 1, 2)]), trace(tmp_path / "b", [(7, 8, 9)] * 50, layers=(0, 1))
    merged(tmp_path, *files)
    flags = "--gpu", "H200", "--profile", tmp_path / "merged.json", "-o", tmp_path / "plan.json"
    assert run("plan", small.path, *flags).status == 0
    hot = np.array(read_manifest(tmp_path / "plan.json").heat) > 1000
    assert [np.flatnonzero(row).tolist() for row in hot] == [[0, 1, 2, 7, 8, 9]] * 2


def test_ranks_merge_and_choose_but_tell_no_skew(tmp_path):
    (ranks := tmp_path / "ranks").write_text('{"layer_0": [3, 1, 0, 2]}')
    counts = heat(tmp_path / "a", [[1, 2, 3, 4]])
    assert np.argsort(-merged(tmp_path, ranks, counts, "--weight", "1,0")[0]).tolist() == [3, 1, 0, 2]
    first, _ = shown(ranks, counts)
    assert (first["hottest"]["50"], first["miss_rates"]) == (None, [None, pytest.approx(0.4)])


def test_skew_and_prediction(tmp_path):
    rows = [[70, 20, 6, 4]], [[1, 2, 3, 4]], [[5, 5, 5, 5]], [[1, 2]]
    files = [heat(tmp_path / str(n), each) for n, each in enumerate(rows)]
    skewed, rising, even, _ = shown(*files)
    assert skewed["hottest"] == pytest.approx({"10": 0.28, "25": 0.7, "50": 0.9})
    assert even["hottest"] == pytest.approx({"10": 0.1, "25": 0.25, "50": 0.5})
    assert skewed["miss_rates"] == pytest.approx([0.1, 0.7, 0.5, None])
    assert rising["miss_rates"] == pytest.approx([0.9, 0.3, 0.5, None])
    assert "70.0%" in run("profile", "show", *files).stdout


def test_profiles_of_other_models_are_refused(tmp_path):
    narrow = trace(tmp_path / "narrow", np.arange(30).reshape(-1, 3))
    for rows in ([[1] * 128] * 2, [[1] * 30] * 5, [[1] * 29] * 2):
        outcome = run("profile", "merge", narrow, heat(tmp_path / "other", rows), "-o", tmp_path / "out")
        assert (outcome.status, "not of one model" in outcome.stderr) == (2, True)


@pytest.mark.parametrize("weights", ["1", "1,2,3", "0,0", "1,-1", "1,nan", "1,inf", "a,b"])
def test_bad_weights_are_refused(tmp_path, weights):
    file = heat(tmp_path / "a", [[1, 2]])
    outcome = run("profile", "merge", file, file, "--weight", weights, "-o", tmp_path / "out")
    assert (outcome.status, "--weight" in outcome.stderr) == (2, True)


def test_only_a_profile_is_overwritten(tmp_path):
    file, notes = heat(tmp_path / "a", [[1, 2]]), tmp_path / "notes.txt"
    notes.write_text("mine")
    for command in (["merge", file], ["record", "model", "--text", notes]):
        for output in (notes, notes / "under", tmp_path):
            outcome = run("profile", *command, "-o", output)
            assert (outcome.status, str(output) in outcome.stderr, notes.read_text()) == (2, True, "mine")
    for _ in range(2):
        assert run("profile", "merge", file, "-o", tmp_path / "out.json.gz").status == 0


def test_a_merge_does_not_replace_one_of_its_traces(tmp_path):
    path = trace(tmp_path / "a.csv", [(0, 1, 2)])
    before, outcome = path.read_bytes(), run("profile", "merge", path, path, "-o", path)
    assert (outcome.status, path.read_bytes()) == (2, before)
