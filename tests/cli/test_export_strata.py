"""The exported files, fed to a model of the stock engine's fill rule."""

import json
import struct
from dataclasses import replace
from pathlib import Path

import pytest

from strata_compile.formats.manifest_file import dump_manifest
from strata_compile.formats.profiles.profile import read_profile
from strata_compile.planner.plan import PlanOptions, plan
from support.command import run
from support.plans import machine_of, skewed_tokens, toy_gpu, toy_model, trace_of

MODEL = toy_model([1024, 2048, 1536, 1024])


def exported(folder, *gpus, model=MODEL, profiled=True, **options):
    profiles = [trace_of(model, skewed_tokens(model, 64))] * profiled
    manifest = plan(model, machine_of(*gpus), profiles, PlanOptions(**options))
    (folder / "manifest.json").write_bytes(dump_manifest(manifest))
    outcome = run("export", folder, "--to", "strata", "-o", folder / "out", "--json")
    assert outcome.status == 0, outcome.stderr
    config = json.loads((folder / "out/planned-config.json").read_text())
    return manifest, config, " ".join(json.loads(outcome.stdout)["notes"])


def flags_of(config):
    return dict(zip(config["args"][::2], config["args"][1::2], strict=True))


def engine_fill(config, model=MODEL, stage_bytes=()):
    """By card, the pairs that the engine loads."""
    flags = flags_of(config)
    data = Path(flags["--expert-profile"]).read_bytes()
    ranks = list(struct.iter_unpack("<HH", data[24 : 24 + 4 * struct.unpack_from("<I", data, 20)[0]]))
    assert config["env"]["STRATA_PEER_HOT"] == "0"

    def prefix(pairs, free_bytes):
        for count, (layer, _) in enumerate(pairs):
            if (free_bytes := free_bytes - model.layers[layer].slot_bytes) < 0:
                return pairs[:count]
        return pairs

    if "layer_split" in config:
        edges = [0, *config["layer_split"], model.layer_count]
        held = [
            prefix([pair for pair in ranks if edges[n] <= pair[0] < edges[n + 1]], size)
            for n, size in enumerate(stage_bytes)
        ]
    else:
        held = [prefix(ranks, int(flags["--expert-cache"]) * max(m.blob_bytes for m in model.layers))]
        if "--peer-device" in flags:
            held.append(ranks[len(held[0]) :][: int(flags["--peer-slots"])])
    return dict(zip(config["gpu"], map(set, held), strict=True))


def planned(manifest):
    return {
        card.gpu: {(held.layer, expert) for held in card.layers for expert in held.residents}
        for card in manifest.cards
    }


@pytest.mark.parametrize("budget_bytes", [9000, 12_000, 16_384])
@pytest.mark.parametrize("options", [{"layout": "single"}, {"peer_device": 1}, {"policy": "capacity-aware"}])
def test_the_engine_holds_the_planned_placement(tmp_path, budget_bytes, options):
    manifest, config, notes = exported(
        tmp_path, toy_gpu(budget_bytes), toy_gpu(15_000), static=True, **options
    )
    assert engine_fill(config) == planned(manifest)
    assert flags_of(config)["--adapt-every"] == "0"
    assert "missing" not in notes
    assert len(read_profile(tmp_path / "out/planned-profile.bin").pairs) == 32


def test_each_stage_starts_with_its_planned_experts(tmp_path):
    manifest, config, notes = exported(tmp_path, toy_gpu(9000), toy_gpu(9000), layer_split=(2,))
    assert engine_fill(config, stage_bytes=[card.arena_bytes for card in manifest.cards]) == planned(manifest)
    assert "cannot be expressed" in notes
    assert "--adapt-every" not in config["args"]


def test_a_split_at_layer_one_moves_to_two(tmp_path):
    _, config, notes = exported(tmp_path, toy_gpu(9000), toy_gpu(9000), layer_split=(1,))
    assert config["layer_split"] == [2]
    assert "later than planned" in notes


def test_an_expert_that_slips_into_the_primary_is_reported(tmp_path):
    model = toy_model([256, 4096], experts=4)
    manifest, config, notes = exported(
        tmp_path, toy_gpu(4 * 4096 + 256), toy_gpu(768), model=model, policy="capacity-aware"
    )
    assert len(engine_fill(config, model)[0]) > len(planned(manifest)[0])
    assert "others are added" in notes


def test_only_one_peer_is_used(tmp_path):
    model = toy_model([2**24] * 4)
    manifest, config, notes = exported(tmp_path, *[toy_gpu(2**27)] * 3, model=model, layout="peer")
    assert (len(manifest.cards), len(engine_fill(config, model))) == (3, 2)
    assert "Left out: gpu" in notes


def test_the_engines_own_memory_comes_first(tmp_path):
    model = replace(toy_model([2**28] * 4), architecture="qwen4exp")
    manifest, config, notes = exported(tmp_path, toy_gpu(), model=model)
    held = engine_fill(config, model)[0]
    assert held < planned(manifest)[0]
    assert 0 <= 8 * 2**30 - 1000 * 2**20 - 5.7e9 - len(held) * 2**28 < 2**28
    assert "are missing" in notes


def test_without_a_profile_the_engine_keeps_its_ranking(tmp_path):
    _, config, notes = exported(tmp_path, toy_gpu(9000), toy_gpu(9000), profiled=False, peer_device=1)
    assert set(flags_of(config)) == {"--expert-cache", "--peer-device", "--peer-slots", "--max-context"}
    assert (config["env"], len(list((tmp_path / "out").iterdir()))) == ({}, 1)
    assert "--dump-routing" in notes


def test_an_export_is_replaced_but_a_working_config_is_not(tmp_path):
    exported(tmp_path, toy_gpu(9000))
    _, config, _ = exported(tmp_path, toy_gpu(12_000))
    (tmp_path / "out/planned-profile.bin").unlink()
    (tmp_path / "out/planned-config.json").write_text(json.dumps({**config, "exe": "strata"}))
    assert run("export", tmp_path, "--to", "strata", "-o", tmp_path / "out").status == 2
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["planned-config.json"]
    assert (
        "Give -o a folder"
        in run("export", tmp_path, "--to", "strata", "-o", tmp_path / "manifest.json").stderr
    )
