"""From `build` to an answer on the cuda back end, with the stand-in's cards."""

import json
import os
import subprocess
import sys
import threading

import pytest

from support.answers import CHAT_TEXT, QUESTION
from support.command import run
from support.stand_in.errors import StatusError
from support.stand_in.machines import devices_for, gpu

ASK = "--backend", "cuda", "--prompt", QUESTION, "--max-tokens", "3"
ON_THE_STAND_IN = """
import atexit, sys
from strata_compile.cli.main import main
from support.stand_in.driver import Driver
from support.stand_in.install import installed
from support.stand_in.machines import devices_for, gpu

atexit.register(lambda: print(*sys.modules))
with installed(Driver(devices_for(gpu("H200")))):
    main()
"""


def built(talker, folder, *flags):
    outcome = run("build", talker.path, "--context", 64, *flags, "-o", folder)
    assert outcome.status == 0, outcome.stderr
    return folder


@pytest.fixture(scope="module")
def half_resident(talker, tmp_path_factory):
    return built(talker, tmp_path_factory.mktemp("half") / "out", "--gpu", "H200", "--max-experts", "50%")


def test_a_start_imports_neither_numba_nor_torch(talker, half_resident):
    result = subprocess.run(
        [sys.executable, "-c", ON_THE_STAND_IN, "generate", half_resident, *ASK],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    answer, modules = result.stdout.splitlines()
    assert answer == talker.text(CHAT_TEXT, 3) and "strata_compile.runtime.cuda.executor" in modules
    assert not {"numba", "torch", "huggingface_hub"} & set(modules.split())


def test_only_the_plans_card_starts_while_the_prompt_is_read_and_it_is_let_go(half_resident, stand_in):
    driver, retaining = stand_in(devices_for(gpu("RTX 3060"), gpu("H200"))), []

    def note(name):
        if name == "cuDevicePrimaryCtxRelease":
            retaining.append([device.retained for device in driver.devices])

    driver.before_call = note
    outcome = run("generate", half_resident, "--prompt", QUESTION * 20)
    assert outcome.status == 2 and "context of 64" in outcome.stderr
    assert retaining == [[0, 1]] and not driver.devices[1].retained


def test_a_card_that_fails_to_start_in_the_background_is_reported_by_the_load(half_resident, stand_in):
    driver, threads = stand_in(devices_for(gpu("H200"))), set()

    def refuse(_device):
        threads.add(threading.current_thread())
        raise StatusError("OUT_OF_MEMORY")

    driver.cuDevicePrimaryCtxRetain = refuse
    outcome = run("generate", half_resident, *ASK)
    assert outcome.status == 2 and outcome.stderr.count("too little memory") == 1 and len(threads) == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", [("split", "--layer-split", 1), ("peer", "--max-experts", 4)], ids=str)
def test_unequal_cards_answer_verify_and_are_timed(talker, stand_in, tmp_path, layout):
    stand_in(devices_for(gpu("RTX 3060"), gpu("RTX 2080 Ti")))
    artifact = built(
        talker, tmp_path / "out", "--gpu", "RTX 3060", "--gpu", "RTX 2080 Ti", "--layout", *layout
    )
    assert run("generate", artifact, *ASK).stdout == talker.text(CHAT_TEXT, 3) + "\n"
    verified = json.loads(run("verify", artifact, "--json").stdout)
    assert verified["ok"] and 0 < verified["whole_model"]["single_error"] < 0.005
    timed = json.loads(run("bench", artifact, "--json").stdout)
    assert timed["decode_tokens_per_s"] > 0 and len(timed["links"]) == 2
