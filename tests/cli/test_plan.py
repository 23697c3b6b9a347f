import json
import re

import pytest

from strata_compile.formats.manifest_file import read_manifest
from strata_compile.formats.units import MIB
from support.command import run
from support.fake_nvml import FakeCard, install_nvml
from support.plans import strp

MODEL = "qwen3.8-flash-next-q2_0"
CARDS = ("--gpu", "RTX 5080", "--gpu", "rtx3060")


def test_the_table_shows_cards_reserves_and_the_prediction():
    outcome = run("plan", MODEL, *CARDS)
    assert outcome.status == 0
    for text in ("RTX 5080", "RTX 3060", "dense weights", "700 MiB", "host", "miss rate", "no profile"):
        assert text in outcome.stdout


def test_json_agrees_with_the_manifest(tmp_path):
    summary = json.loads(run("plan", MODEL, *CARDS, "--static", "-o", tmp_path / "m.json", "--json").stdout)
    manifest = read_manifest(tmp_path / "m.json")
    owners = [place.gpu for place in manifest.places()]
    assert {card["gpu"]: card["experts"] for card in summary["cards"]} == {
        0: owners.count(0),
        1: owners.count(1),
    }
    assert summary["host"] == {"experts": owners.count(None), "expert_bytes": owners.count(None) * 1_382_400}
    assert summary["miss_rate"] == pytest.approx(owners.count(None) / len(owners), abs=1e-6)


@pytest.mark.exhaustive
def test_a_file_and_names_give_the_same_bytes(tmp_path):
    (tmp_path / "machine.toml").write_text('[[gpu]]\nname = "5080"\n[[gpu]]\nname = "RTX 3060"\n')
    run("plan", MODEL, *CARDS, "-o", tmp_path / "a.json")
    run("plan", MODEL, "--machine", tmp_path / "machine.toml", "-o", tmp_path / "b.json")
    assert (tmp_path / "a.json").read_bytes() == (tmp_path / "b.json").read_bytes()


def test_every_input_reaches_the_plan(tmp_path):
    (tmp_path / "hot.strp").write_bytes(strp(48, 512, [(0, 0), (47, 511)]))
    flags = "--gpu P40 --policy capacity-aware --peer-device 2 --peer-slots 1"
    flags += " --peer-reserve-mib 10 --vram-reserve-mib 20000"
    arguments = ("--gpu", "H100", "--gpu", "T4", *flags.split(), "--expert-profile", tmp_path / "hot.strp")
    assert run("plan", MODEL, *arguments, "-o", tmp_path / "m.json").status == 0
    primary, peer = read_manifest(tmp_path / "m.json").cards
    assert (primary.reserves["margin"], peer.reserves["margin"]) == (20000 * MIB, 10 * MIB)
    assert (peer.gpu, [(held.layer, held.residents) for held in peer.layers]) == (2, [(47, (511,))])


def test_the_flags_of_a_split_reach_the_plan(tmp_path):
    flags = "--layout split --layer-split 20 --static --context 100 --cpu-share 0.25"
    reserves = ("--reserve", "draft model=800MiB", "--reserve", "vision = 1 GiB @gpu1")
    assert run("plan", MODEL, *CARDS, *flags.split(), *reserves, "-o", tmp_path / "m.json").status == 0
    manifest = read_manifest(tmp_path / "m.json")
    first, second = manifest.cards
    assert (first.end_layer, first.reserves["draft model"], second.reserves["vision"]) == (
        20,
        800 * MIB,
        2**30,
    )
    assert (manifest.settings.static, manifest.settings.context, manifest.settings.cpu_share) == (
        True,
        100,
        0.25,
    )


@pytest.mark.parametrize(("most", "held"), [("100", [100, 100]), ("0.5%", [122, 122]), ("10%", [2457, 1000])])
@pytest.mark.sweep(most=["10%"])
def test_max_experts_limits_each_card_and_a_lower_limit_holds(tmp_path, most, held):
    (tmp_path / "machine.toml").write_text(
        '[[gpu]]\nname = "3090"\n[[gpu]]\nname = "3090"\nmax_experts = 1000\n'
    )
    flags = "--machine", tmp_path / "machine.toml", "--policy", "capacity-aware", "--max-experts", most
    summary = json.loads(run("plan", MODEL, *flags, "--json").stdout)
    assert [card["experts"] for card in summary["cards"]] == held


def test_the_environment_reaches_the_plan(monkeypatch, tmp_path):
    monkeypatch.setenv("STRATA_PEER_CAPACITY_AWARE", "1")
    (tmp_path / "hot.strp").write_bytes(strp(48, 512, [(0, 0)]))
    outcome = run("plan", MODEL, *CARDS, "--peer-device", 1, "--profile", tmp_path / "hot.strp", "--json")
    assert json.loads(outcome.stdout)["policy"] == "capacity-aware"


def test_without_cards_this_machine_is_probed(monkeypatch, tmp_path):
    install_nvml(monkeypatch, FakeCard(uuid="GPU-1234"))
    run("plan", MODEL, "-o", tmp_path / "m.json")
    assert read_manifest(tmp_path / "m.json").machine.gpus[0].uuid == "GPU-1234"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--machine", "machine.toml"), "Give one of them"),
        (("--gpu", "RTX 3095"), "no card named 'RTX 3095'"),
        (("--gpu", "RTX 5080, RTX 3090"), '--gpu "RTX 5080" --gpu "RTX 3090"'),
        (("--gpu", "RTX", "3090"), "'3090' follows no flag"),
        (("--max-experts", "0.5"), "a share of the model's 24,576 such as 50%"),
        (("--max-experts", "101%"), "--max-experts is '101%'"),
        (("--ram", "64"), "Give a size with its unit"),
        (("--ram", "lots"), "--ram: 'lots' is not a size"),
        (("--layer-split", "16;32"), "such as 16,32"),
        (("--reserve", "draft=800"), "as in draft=800MiB"),
        (("--reserve", "draft=lots"), "--reserve draft: 'lots' is not a size"),
        (("--profile", "absent.strp"), "absent.strp: cannot read the profile"),
        (("--policy", "slowest"), "Choose from: fastest, capacity-aware, legacy"),
        (("--peer-slots", "-1"), "--peer-slots is -1"),
        (("--vram-reserve-mib", "16000"), "short: it has"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(tmp_path, arguments, message):
    outcome = run("plan", MODEL, *CARDS, *arguments, "-o", tmp_path / "m.json")
    assert (outcome.status, outcome.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert message in outcome.stderr


def test_it_leads_with_both_speeds_as_ranges_and_with_what_limits_them():
    text = " ".join(run("plan", MODEL, "--gpu", "RTX 5070").stdout.partition("Policy")[0].split())
    summary = json.loads(run("plan", MODEL, "--gpu", "RTX 5070", "--json").stdout)
    for name, key in (("Decode", "decode"), ("Prompts", "prompt")):
        shown = re.search(rf"{name}: about ([\d,]+) tokens/s \(([\d,]+) to ([\d,]+)\)", text).groups()
        rate = summary["speed"][key]
        assert rate["low"] < summary[f"{key}_tokens_per_s"] < rate["high"]
        wanted = [rate["tokens_per_s"], rate["low"], rate["high"]]
        assert [int(each.replace(",", "")) for each in shown] == pytest.approx(wanted, rel=0.05)
    assert "fetching experts from RAM over PCIe" in text
    assert "nominal" in text


def test_ram_is_shown_by_item_and_the_system_keeps_its_share():
    def planned(ram, *flags):
        return json.loads(run("plan", MODEL, "--gpu", "RTX 5070", "--ram", ram, *flags, "--json").stdout)

    roomy, tight, static = planned("64GB"), planned("32GiB"), planned("32GiB", "--static")
    memory, all_bytes = roomy["host_memory"], 48 * 512 * 1_382_400
    assert (memory["absent_bytes"], roomy["warnings"]) == (roomy["host"]["expert_bytes"], [])
    assert memory["absent_bytes"] + memory["copies_bytes"] == all_bytes
    assert memory["pinned_bytes"] == all_bytes + memory["tables_bytes"]
    assert tight["host_memory"]["pinned_bytes"] == 28 * 1024 * MIB
    assert ["28.0 GiB of RAM that the system can spare" in each for each in tight["warnings"]] == [True]
    assert tight["decode_tokens_per_s"] < roomy["decode_tokens_per_s"]
    assert (static["host_memory"]["copies_bytes"], static["warnings"]) == (0, [])
    shown = run("plan", MODEL, "--gpu", "RTX 5070", "--ram", "64GiB").stdout
    assert all(row in shown for row in ("left to the system", "RAM taken", "residents' copies", "pinned"))


@pytest.mark.parametrize("host", ["", 'bandwidth = "45 GB/s"', 'ram = "64 GiB"'])
@pytest.mark.exhaustive
def test_no_listed_plan_is_faster_than_fastest(tmp_path, host):
    cards = '[[gpu]]\nname = "RTX 3090"\n[[gpu]]\nname = "RTX 3060"\nlink = "6 GB/s"\n'
    (tmp_path / "machine.toml").write_text(f"[host]\n{host}\n{cards}")
    flags = "--machine", tmp_path / "machine.toml", "--context", 131_072, "--json"

    def turn_s(plan):
        return 1 / plan["decode_tokens_per_s"] + 8 / plan["prompt_tokens_per_s"]

    def planned(*more):
        return json.loads(run("plan", "qwen3.8-flash-next-ud-q4_k_xl", *flags, *more).stdout)

    chosen = planned()
    assert len(chosen["alternatives"]) >= 3
    assert turn_s(chosen) <= min(map(turn_s, chosen["alternatives"]))
    assert turn_s(chosen) <= min(
        turn_s(planned(*more)) for more in (("--policy", "legacy"), ("--layout", "split"))
    )


def test_a_host_that_is_short_of_ram_is_not_said_to_swap():
    def shown(ram):
        return " ".join(run("plan", "gpt-oss-20b-mxfp4", "--gpu", "RTX 4060", "--ram", ram).stdout.split())

    roomy, tight = shown("64GiB"), shown("4GiB")
    assert "Residents follow the workload, and the CPU computes 0% of the misses." in roomy
    assert "Residents are fixed, and the CPU computes the experts that cannot be pinned." in tight
    assert ["RAM taken" in roomy, "RAM wanted" in tight, "takes no misses" in tight] == [True, True, False]
