import json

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
    summary = json.loads(run("plan", MODEL, *CARDS, "-o", tmp_path / "m.json", "--json").stdout)
    manifest = read_manifest(tmp_path / "m.json")
    owners = [place.gpu for place in manifest.places()]
    assert {card["gpu"]: card["experts"] for card in summary["cards"]} == {
        0: owners.count(0),
        1: owners.count(1),
    }
    assert summary["host"] == {"experts": owners.count(None), "expert_bytes": owners.count(None) * 1_382_400}
    assert summary["miss_rate"] == pytest.approx(owners.count(None) / len(owners), abs=1e-6)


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
