import json
from dataclasses import replace

import pytest

from strata_compile.formats.manifest_file import dump_manifest, read_manifest
from strata_compile.formats.units import MIB
from strata_compile.planner.plan import PlanOptions, plan
from support.command import run
from support.plans import machine_of, skewed_tokens, toy_gpu, toy_model, trace_of

MODEL = toy_model([8 * MIB] * 3)
MACHINE = machine_of(toy_gpu(max_experts=9), toy_gpu(max_experts=7, gb_per_s=400))
TRACES = [trace_of(MODEL, skewed_tokens(MODEL, 100, seed), f"work{seed}.csv") for seed in (0, 1)]


def explain(folder, manifest, *flags):
    (folder / "manifest.json").write_bytes(dump_manifest(manifest))
    outcome = run("explain", folder, *flags)
    assert outcome.status == 0
    return " ".join(outcome.stdout.split())


def test_it_shows_memory_hit_rates_limits_and_what_lost(tmp_path):
    text = explain(tmp_path, plan(MODEL, MACHINE, TRACES))
    for part in ("KV cache", "data that it was planned from", "held out", "work1.csv", "fetching misses"):
        assert part in text
    for part in ("left to gain", "capacity-aware", "legacy", "split", "single", "gpu0, gpu1 are nominal"):
        assert part in text


def test_each_alternative_is_what_planning_that_way_gives(tmp_path):
    summary = json.loads(explain(tmp_path, plan(MODEL, MACHINE, TRACES), "--json"))
    assert len(summary["alternatives"]) == 4
    for other in summary["alternatives"]:
        manifest = plan(MODEL, MACHINE, TRACES, PlanOptions(other["policy"], other["layout"]))
        assert summary["times"]["token_us"] < manifest.prediction.times.token_us <= other["token_us"]
        assert other["token_us"] < 1.02 * manifest.prediction.times.token_us


def test_measured_cards_are_not_called_nominal(tmp_path):
    text = explain(tmp_path, plan(MODEL, machine_of(replace(toy_gpu(), measured=True))))
    assert "Hit rate: 100.0%, if all experts are used equally often" in text
    assert "nominal" not in text
    assert "stay on the host" not in text


@pytest.mark.exhaustive
def test_no_quantisation_is_advised_against_a_slot_limit(tmp_path):
    flags = "--gpu", "RTX 5080", "--gpu", "RTX 3090", "--max-experts", "25%", "--policy", "legacy"
    run("plan", "qwen3.8-flash-next-iq3_s", *flags, "-o", tmp_path / "m.json")
    assert json.loads(run("explain", tmp_path / "m.json", "--json").stdout)["smaller_quant"] is None
    assert "slot limits are too low" in run("explain", tmp_path / "m.json").stdout


@pytest.mark.exhaustive
def test_a_quantisation_that_it_names_does_fit(tmp_path):
    cards = ("--gpu", "RTX 5080", "--gpu", "RTX 3090")
    run("plan", "qwen3.8-flash-next-iq3_s", *cards, "-o", tmp_path / "m.json")
    name = json.loads(run("explain", tmp_path / "m.json", "--json").stdout)["smaller_quant"]["name"]
    layout = read_manifest(tmp_path / "m.json").settings.layout  # another may be faster with a few misses
    assert json.loads(run("plan", name, *cards, "--layout", layout, "--json").stdout)["miss_rate"] == 0


def test_a_quantisations_size_counts_the_n_gram_table_since_that_is_downloaded_too(tmp_path):
    run("plan", "qwen3.8-flash-next-q2_0", "--gpu", "RTX 3090", "-o", tmp_path / "m.json")
    listed = json.loads(run("explain", tmp_path / "m.json", "--json").stdout)["quantisations"]
    experts_bytes, table_bytes = 48 * 512 * 1_382_400, 320_000_000 * 90
    assert 0 < listed[-1]["weights_bytes"] - experts_bytes - table_bytes < 5e9


@pytest.mark.exhaustive
def test_each_usual_quantisation_gets_the_speed_that_its_own_plan_has(tmp_path):
    inputs = "--gpu", "RTX 3060", "--ram", "24GiB"
    run("plan", "qwen3-30b-a3b-q5_k_m", *inputs, "-o", tmp_path / "m.json")
    listed = {
        each["name"]: each
        for each in json.loads(run("explain", tmp_path / "m.json", "--json").stdout)["quantisations"]
    }
    assert [name for name, each in listed.items() if not each["fits_the_host"]] == ["Q8_0", "Q6_K"]
    for name in ("Q8_0", "Q5_K_M", "IQ4_XS", "Q2_K"):
        own = json.loads(run("plan", f"qwen3-30b-a3b-{name}", *inputs, "--json").stdout)
        for key in ("decode_tokens_per_s", "prompt_tokens_per_s"):
            assert listed[name][key] == pytest.approx(own[key], rel=0.01)
    text = run("explain", tmp_path / "m.json", "--html", tmp_path / "plan.html").stdout
    for report in (text, (tmp_path / "plan.html").read_text("utf-8")):
        assert (
            report.index("Decode: about")
            < report.index("Prompts: about")
            < report.index("Policy fastest")
            < report.index("IQ4_XS")
        )


def test_a_model_without_a_family_is_said_to_have_no_speed(tmp_path):
    assert "Tokens a second are not predicted" in explain(tmp_path, plan(MODEL, MACHINE))
